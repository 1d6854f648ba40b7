"""Weights in 8 and 4 bits, and quantised files: near the model, and the same bits anywhere."""

import numpy as np
import pytest

from harness.gguf import quantised
from harness.models import folder_of
from partywall.engine import _native, cpu_backend
from partywall.engine.gguf.tensor_types import QUANTISED
from tests.support.engine import (
    all_logits,
    digest_of,
    load,
)
from tests.support.families import FAMILIES
from tests.support.gguf_files import converted, described
from tests.support.marks import briefly_only
from tests.support.tiny import AWKWARD, BIASED, set_weight, write_tiny_model

KERNEL_SETS = [kernels.name for kernels in _native.supported_kernels()]
TOKENS = [(position**2 * 7919 + 13) % 256 for position in range(300)]
# What has been released never changes.
PINNED = {
    "w8a8": "cb254697b3209d6cd1ac1e6b0420ed06091fa4fa2ac0b994a14261b7064e93c3",
    "q4": "9cc6d20e8093145784393a7ab763878fd5242b2b6d9c94a3dbd5f8a97a5750d9",
}
PINNED_REAL = {
    "w8a8": "dfe7c9700ae9963c5dbd2430a092217539d1ce3b44d372206bf6783909ca38a6",
    "q4": "e936e4d28ac72c64b20102db22cde81d74f511330be09593853f2117b7263063",
}


def error_of(logits, exact):
    return np.median(np.linalg.norm(logits - exact, axis=1) / np.linalg.norm(exact, axis=1))


def digests_on_every_set(folder, weights, chunks):
    models = [load(folder, kernels, 1, weights) for kernels in KERNEL_SETS]
    return {digest_of(all_logits(model, TOKENS, chunk)) for model in models for chunk in chunks}


@pytest.mark.parametrize("weights", PINNED)
def test_every_kernel_set_and_chunking_gives_the_pinned_digest(tmp_path, weights, long):
    # Unlike NumPy's newer generators, this one will never change.
    folder = write_tiny_model(tmp_path, random=np.random.RandomState(0), **AWKWARD | BIASED)
    chunks = (*range(1, 15), 49, 257) if long else (1, 5, 13, 257)
    assert digests_on_every_set(folder, weights, chunks) == {PINNED[weights]}


@pytest.mark.parametrize("kernels", briefly_only(KERNEL_SETS[-1:], of=KERNEL_SETS))
@pytest.mark.parametrize("weights", PINNED_REAL)
def test_so_do_real_weights(weights, kernels):
    logits = all_logits(load(folder_of(), kernels, weights=weights), TOKENS[:270])
    assert digest_of(logits) == PINNED_REAL[weights]


def test_threads_that_append_neighbouring_tokens_leave_each_others_bytes_alone():
    model = load(folder_of(), threads=2, weights="w8a8")
    # At these sizes, the tokens that share a word fall to different threads.
    assert len({digest_of(all_logits(model, TOKENS[:200], chunk)) for chunk in (13, 15, 200)}) == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_stays_near_its_16_bit_logits(tmp_path, family):
    folder = write_tiny_model(tmp_path, **FAMILIES[family])
    exact = all_logits(load(folder, threads=1), TOKENS)
    q8, w8a8, q4 = (
        error_of(all_logits(load(folder, None, 1, weights), TOKENS), exact)
        for weights in ("q8", "w8a8", "q4")
    )
    # Random weights have no outliers to spread. Four bits fewer are 16 times the error.
    assert 0 < w8a8 < 2.5 * q8
    assert w8a8 < q4 < 16 * q8


@pytest.mark.parametrize("weights", PINNED)
def test_an_overflow_stays_in_the_logits_as_one(tmp_path, weights):
    """Rounding to integers must not turn it into a number."""
    folder = write_tiny_model(tmp_path)
    for name in ("input_layernorm", "self_attn.q_proj", "self_attn.k_proj"):
        set_weight(folder, f"model.layers.1.{name}.weight", 1e11)
    for kernels in KERNEL_SETS:
        assert not np.isfinite(all_logits(load(folder, kernels, 1, weights), TOKENS[:20])).any()


@pytest.mark.parametrize("kind", briefly_only(["Q4_0", "Q4_K_M", "Q5_K"], of=sorted(QUANTISED)))
def test_a_quantised_file_stays_packed_and_loses_nothing_more(tmp_path_factory, monkeypatch, kind):
    folder = described(quantised(converted(tmp_path_factory.getbasetemp())["llama"], kind))
    assert len(digests_on_every_set(folder, "bf16", (1, 7, 300))) == 1
    packed = load(folder, threads=1)
    monkeypatch.setattr(cpu_backend, "quantised_types", lambda *_: {})
    widened = load(folder, threads=1)
    sizes = [model.backend._model.packed().size for model in (packed, widened)]
    assert sizes[0] < 0.62 * sizes[1]
    logits, exact, in_q8 = (
        all_logits(one, TOKENS) for one in (packed, widened, load(folder, weights="q8"))
    )
    assert error_of(logits, exact) < error_of(in_q8, exact) / 5
