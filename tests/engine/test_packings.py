"""Weights in 8 and 4 bits, and quantised files: near the model, and the same bits anywhere."""

import functools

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
    load_real,
)
from tests.support.families import FAMILIES
from tests.support.gguf_files import converted, described
from tests.support.marks import briefly_only
from tests.support.tiny import AWKWARD, BIASED, VOCABULARY, set_weight, write_tiny_model

KERNEL_SETS = [kernels.name for kernels in _native.supported_kernels()]
TOKENS = [(position**2 * 7919 + 13) % 256 for position in range(300)]
# What has been released never changes.
PINNED = {
    "w8a8": "cb254697b3209d6cd1ac1e6b0420ed06091fa4fa2ac0b994a14261b7064e93c3",
    "w8a8-reduced": "f960e98ddad7900d9f860ab884110dc3ab93472c27d55e36da3a750e50b87461",
    "q4": "9cc6d20e8093145784393a7ab763878fd5242b2b6d9c94a3dbd5f8a97a5750d9",
}
PINNED_REAL = {
    "w8a8": "dfe7c9700ae9963c5dbd2430a092217539d1ce3b44d372206bf6783909ca38a6",
    "w8a8-reduced": "85f4aa9a32df76043c381e79e28b5d108b74353d03565caa5e1c21750dd61549",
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
    logits = all_logits(load_real(kernels, weights), TOKENS[:270])
    assert digest_of(logits) == PINNED_REAL[weights]


def test_threads_that_append_neighbouring_tokens_leave_each_others_bytes_alone():
    model = load(folder_of(), threads=2, weights="w8a8")
    # At these sizes, the tokens that share a word fall to different threads.
    assert len({digest_of(all_logits(model, TOKENS[:200], chunk)) for chunk in (13, 15, 200)}) == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_stays_near_its_16_bit_logits(tmp_path, family):
    folder = write_tiny_model(tmp_path, **FAMILIES[family])
    exact = all_logits(load(folder, threads=1), TOKENS)
    q8, w8a8, reduced, q4 = (
        error_of(all_logits(load(folder, None, 1, weights), TOKENS), exact)
        for weights in ("q8", "w8a8", "w8a8-reduced", "q4")
    )
    # Random weights have no outliers to spread. Four bits fewer are 16 times the error.
    assert 0 < w8a8 < 2.5 * q8
    assert 0 < reduced < 2.5 * q8
    assert w8a8 < q4 < 16 * q8


def rows_that_strain_16_bits():
    """As they are after the rotation: runs of equal values, of either sign, and then noise."""
    places = np.arange(256)
    runs = [places % period < count for period in (2, 4, 32, 256) for count in (1, 2, 4, 8, 16)]
    runs += [np.roll(run, 1) for run in runs]
    signed = [sign * run for run in runs for sign in (1, -1, (-1) ** places)]
    noise = np.random.default_rng(0).standard_normal((VOCABULARY - len(signed), 256))
    return np.concatenate([signed, noise ** np.resize([1, 3], (len(noise), 1))])


@pytest.mark.parametrize("kernels", KERNEL_SETS)
def test_no_sum_in_a_reduced_range_overflows_when_inputs_line_up_with_weights(tmp_path, kernels):
    """The layer adds nothing and the head is tied, so each row is multiplied by itself."""
    shape = {"num_hidden_layers": 1, "hidden_size": 256, "tie_word_embeddings": True}
    folder = write_tiny_model(tmp_path, np.float32, **shape)
    rows = rows_that_strain_16_bits()
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    hadamard = functools.reduce(np.kron, [[[1, 1], [1, -1]]] * 8)
    set_weight(folder, "model.embed_tokens.weight", rows @ hadamard)
    set_weight(folder, "model.norm.weight", 1)
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        set_weight(folder, f"model.layers.0.{name}.weight", 0)
    logits = all_logits(load(folder, kernels, 1, "w8a8-reduced"), list(range(VOCABULARY)))
    assert np.abs(logits / 256 - rows @ rows.T).max() < 0.02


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
