"""Every family's logits are the same bits however they are computed, as Llama's are."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from harness.models import MIXTURE, folder_of
from partywall.engine import _native
from partywall.engine.page_budget import most_pages
from tests.support.engine import (
    Recorded,
    all_logits,
    digest_of,
    domain_of,
    drain,
    load,
    new_scheduler,
    random_tokens,
    run,
    solo,
)
from tests.support.families import FAMILIES
from tests.support.tiny import write_tiny_model

KERNEL_SETS = [kernels.name for kernels in _native.supported_kernels()]
# Past a span of attention, and many windows. A formula, since `random` may change between Pythons.
TOKENS = [(position**2 * 7919 + 13) % 256 for position in range(320)]
PROMPT = 250
REPLY = 30
# Between them, these have every kind of layer and of state.
BRIEF = ("granite-moe", "gemma4", "mistral", "glm", "qwen3.5-moe")
# What has been released never changes.
PINNED_MIXTURE = {
    "bf16": "da3a98eb53f30fd864e91f2700359764e5ad68d84c25f89ba3932ef0e491f3dc",
    "q8": "ba8009ff477587681f893be0466caeb578f38752bc0aca58e278096214dc7a43",
}
PINNED_FAMILIES = {
    "granite": "25604081b8ca0256458fe15b3e59326f",
    "smollm3": "8f9e6e27a6236619e41a9375353f1417",
    "granite-moe": "5f2df5139e7e0344084c1cc303bc04db",
    "qwen3-moe": "f3e308a1d7ca211bccbfbecf03bbb76a",
    "gemma3": "59e924c3618a767ec51621efc92bf4b7",
    "gemma4": "24f840cb07d6b6d1b4cff52a91cd3e4e",
    "gemma4-moe": "57c562448538746e3ef4ae595160e091",
    "mistral": "7427f38944745391f02e26fd623779d2",
    "glm": "16d293c547557b88db9cddee59b52b71",
    "qwen3.5": "1e34223f8bcf82d70f5abbe781b45639",
    "qwen3.5-moe": "b7931a3c784398189d717a30f11fe149",
}


def request(model, tenant="a"):
    return Recorded(model, domain_of(tenant), TOKENS[:PROMPT], REPLY, seed=1, top_p=0.95)


def scheduler_for(model, sequences=1, **limits):
    return new_scheduler(model, sequences * most_pages(model.spec.layout, PROMPT + REPLY), **limits)


def case(name, weights, *, brief):
    return pytest.param(
        (name, weights), id=f"{name}-{weights}", marks=[pytest.mark.long] * (not brief)
    )


@pytest.fixture(
    scope="module",
    params=[
        *(case(name, "bf16", brief=name in BRIEF) for name in [*FAMILIES, MIXTURE]),
        *(case(name, "q4", brief=name in ("gemma4-moe", "qwen3.5-moe")) for name in FAMILIES),
        *(case(name, "w8a8-reduced", brief=False) for name in FAMILIES),
    ],
)
def family(request, tmp_path_factory):
    name, weights = request.param
    if name in FAMILIES:
        folder = write_tiny_model(tmp_path_factory.mktemp("family"), **FAMILIES[name])
    else:
        folder = folder_of(name)
    model = load(folder, threads=1, weights=weights)
    alone = cache(lambda: alone_in(model))
    return SimpleNamespace(folder=folder, weights=weights, model=model, alone=alone)


def alone_in(model):
    return solo(model, request(model))


def test_decoding_equals_prefill(family):
    tokens, digests = family.alone()
    logits = all_logits(family.model, tokens[:-1])
    assert list(map(digest_of, logits[PROMPT - 1 :])) == digests


@pytest.mark.parametrize("in_8_bits", [False, True])
def test_on_every_kernel_set_and_any_number_of_threads(family, in_8_bits):
    weights = {"bf16": "q8", "q4": "w8a8"}.get(family.weights) if in_8_bits else family.weights
    if not weights:
        pytest.skip("this mode is in 8 bits already")
    digests = {
        digest_of(all_logits(load(family.folder, kernels, threads, weights), TOKENS[:270], 100))
        for kernels, threads in [*((name, 1) for name in KERNEL_SETS), (None, 3)]
    }
    assert len(digests) == 1


def test_at_any_chunking(family, long):
    chunks = (*range(1, 9), 16, 17, 39, 41, 257) if long else (1, 7, 41, 257)
    digests = {digest_of(all_logits(family.model, TOKENS, chunk)) for chunk in chunks}
    assert digests == {digest_of(all_logits(family.model, TOKENS))}


def test_in_any_batch(family, long):
    model = family.model
    for seed in range(3 if long else 1):
        others = [
            Recorded(model, domain_of(f"t{n}"), random_tokens(n, seed), 20)
            for n in random_tokens(6, seed, 60)
        ]
        sequence = request(model)
        steps = run(scheduler_for(model, 7), *others[: seed + 1], sequence, *others[seed + 1 :])
        assert max(map(len, steps)) == len(others) + 1
        assert sequence.outcome == family.alone()


def test_cold_or_cached(family):
    scheduler = scheduler_for(family.model, 2)
    run(scheduler, request(family.model))
    run(scheduler, repeat := request(family.model))
    assert (repeat.cached_tokens, repeat.outcome) == (240, family.alone())


def test_the_next_turn_hits_the_last_reply(family):
    scheduler = scheduler_for(family.model, 2)
    run(scheduler, first := request(family.model))
    run(scheduler, second := Recorded(family.model, first.domain, [*first.tokens, 5, 6], 3))
    assert (second.cached_tokens, second.outcome) == (272, solo(family.model, second))


@pytest.mark.parametrize("pages_survive", [True, False])
def test_after_preemption(family, pages_survive):
    scheduler = scheduler_for(family.model)
    scheduler.batch.add(sequence := request(family.model))
    while len(sequence.tokens) < PROMPT + 10:
        scheduler.step()
    scheduler.batch._preempt("a")
    if not pages_survive:
        scheduler.pool.purge("a")
    _, lease = scheduler.batch.admit("a")
    assert lease.written == (256 if pages_survive else 0)
    drain(scheduler)
    assert sequence.outcome == family.alone()


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_gives_its_pinned_digest(tmp_path, name):
    # Unlike NumPy's newer generators, this one will never change.
    folder = write_tiny_model(tmp_path, random=np.random.RandomState(0), **FAMILIES[name])
    assert digest_of(all_logits(load(folder), TOKENS))[:32] == PINNED_FAMILIES[name]


@pytest.mark.long
@pytest.mark.parametrize("weights", PINNED_MIXTURE)
def test_the_real_mixture_gives_its_pinned_digest(weights):
    logits = all_logits(load(folder_of(MIXTURE), weights=weights), TOKENS[:40])
    assert digest_of(logits) == PINNED_MIXTURE[weights]
