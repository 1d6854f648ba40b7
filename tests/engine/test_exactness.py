"""A request's logits are the same bits however they are computed. Real weights, unless stated."""

import pytest

from harness.models import folder_of
from partywall.engine import _native, arithmetic
from tests.support.engine import (
    Recorded,
    all_logits,
    digest_of,
    domain_of,
    drain,
    load,
    load_real,
    new_scheduler,
    random_tokens,
    run,
    solo,
)
from tests.support.marks import briefly, briefly_only
from tests.support.tiny import AWKWARD, QWEN2, QWEN3, write_tiny_model

KERNEL_SETS = [kernels.name for kernels in _native.supported_kernels()]
# Long enough to cross a span of attention. A formula, since `random` may change between Pythons.
TOKENS = [(position**2 * 7919 + 13) % 49152 for position in range(270)]
# By the arithmetic's version. What has been released never changes.
PINNED_LOGITS = {1: "3604ef51194fe91bfaa66a429f3bf251a8d7f6f41b9a60d2e91c193d9017f423"}
PINNED_Q8_LOGITS = {1: "5f7b7f2278976e4feaf722f61953bb58868071fbbe25d2f06f240aeb7279c9e6"}
PINNED_SAMPLE = {1: [97, 29, 27, 27, 29, 27, 27, 45, 33460, 64, 25874, 694]}


def request(model, tenant="a"):
    return Recorded(model, domain_of(tenant), TOKENS[:250], 12, seed=1, top_p=0.95)


@pytest.fixture(scope="module")
def alone(real_model):
    return solo(real_model, request(real_model))


# The first is portable, which is slow on real weights. Every run checks it at awkward sizes.
@pytest.mark.parametrize("kernels", briefly_only(KERNEL_SETS[1:] or KERNEL_SETS, of=KERNEL_SETS))
def test_every_kernel_set_gives_the_pinned_digest(kernels):
    logits = all_logits(load_real(kernels), TOKENS)
    assert digest_of(logits) == PINNED_LOGITS[1]


def test_q8_gives_its_pinned_digest_and_stays_near_bf16(real_model):
    logits = all_logits(load_real(weights="q8"), TOKENS[:40])
    assert digest_of(logits) == PINNED_Q8_LOGITS[1]
    assert abs(logits - all_logits(real_model, TOKENS[:40])).mean() < 0.3


def test_a_seed_gives_the_pinned_tokens(alone):
    assert alone[0][250:] == PINNED_SAMPLE[1]


def test_decoding_equals_prefill(real_model, alone):
    tokens, digests = alone
    assert list(map(digest_of, all_logits(real_model, tokens[:-1])[249:])) == digests


@pytest.mark.parametrize("threads", briefly(3, 1, 8))
def test_on_any_number_of_threads(alone, threads):
    model = load(folder_of(), threads=threads)
    assert solo(model, request(model)) == alone


@pytest.mark.parametrize("step_tokens", briefly(101, 7, 16, count=2))
def test_at_any_chunking(real_model, alone, step_tokens):
    run(new_scheduler(real_model, 17, step_tokens=step_tokens), sequence := request(real_model))
    assert sequence.outcome == alone


@pytest.mark.parametrize("seed", briefly(0, 1, 2))
def test_in_any_batch(real_model, alone, seed):
    others = [
        Recorded(real_model, domain_of(f"t{n}"), random_tokens(n, seed, 49152), 20)
        for n in random_tokens(4 + 3 * seed, seed, 60)
    ]
    sequence = request(real_model)
    steps = run(new_scheduler(real_model, 100), *others[:seed], sequence, *others[seed:])
    assert max(map(len, steps)) == len(others) + 1
    assert sequence.outcome == alone


def test_cold_or_cached(real_model, alone):
    scheduler = new_scheduler(real_model, 40)
    run(scheduler, request(real_model))
    run(scheduler, repeat := request(real_model))
    assert (repeat.cached_tokens, repeat.outcome) == (240, alone)


def test_after_preemption(real_model, alone):
    scheduler = new_scheduler(real_model, 17)
    sequence = request(real_model)
    scheduler.batch.add(sequence, Recorded(real_model, domain_of("b"), TOKENS[:2], 60))
    for _ in range(10):
        scheduler.step()
    assert (len(sequence.tokens), scheduler.batch.running_of("a")) == (257, {})
    drain(scheduler)
    assert sequence.outcome == alone


@pytest.mark.parametrize("kernels", KERNEL_SETS)
@pytest.mark.parametrize(
    ("config", "weights"),
    [(AWKWARD, "bf16"), (AWKWARD, "q8"), (QWEN2, "bf16"), (QWEN3, "bf16")],
    ids=["llama", "q8", "qwen2", "qwen3"],
)
def test_awkward_sizes_at_every_chunking(tmp_path, kernels, config, weights, long):
    folder = write_tiny_model(tmp_path, **config)
    tokens = random_tokens(530, 0)
    model = load(folder, kernels, weights=weights)
    reference = load(folder, "portable", 1, weights)
    chunks = (*range(1, 9), 49, 257) if long else (1, 2, 5, 7, 49, 257)
    digests = {digest_of(all_logits(model, tokens, chunk)) for chunk in chunks}
    assert digests == {digest_of(all_logits(reference, tokens))}


def test_a_receipts_version_follows_only_what_its_model_uses(tiny_model, monkeypatch):
    def versions():
        return [arithmetic.arithmetic_version(tiny_model.spec, mode) for mode in ("bf16", "q8")]

    monkeypatch.setitem(arithmetic.OPERATION_VERSIONS, "another kind of layer", 2)
    monkeypatch.setitem(arithmetic.WEIGHTS_MODE_VERSIONS, "another mode", 3)
    assert versions() == [1, 1]
    monkeypatch.setitem(arithmetic.WEIGHTS_MODE_VERSIONS, "q8", 4)
    assert versions() == [1, 4]
    monkeypatch.setitem(arithmetic.OPERATION_VERSIONS, "attention", 5)
    assert versions() == [5, 5]
