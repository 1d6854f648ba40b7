"""No input to an encoder can reach another's result. test_encoder_mutants.py plants each fault."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

from partywall.engine import _native
from partywall.engine.packing import weight_bytes
from partywall.engine.pooling.encoder_model import encoder_bytes
from partywall.engine.pooling.encoder_spec import read_encoder_spec
from partywall.engine.pooling.encoder_tokenizer import EncoderInput, EncoderTokenizer
from tests.support.tiny_encoder import (
    AWKWARD,
    NAMES,
    ROBERTA,
    load_encoder,
    random_inputs,
    write_tiny_encoder,
)

LENGTHS = [5, 21, 1, 16]


@pytest.fixture(scope="module", params=["embed", "rank"])
def encoder(request, tmp_path_factory):
    folder = write_tiny_encoder(tmp_path_factory.mktemp("encoder"), request.param, **AWKWARD)
    return load_encoder(folder)


@pytest.fixture(scope="module")
def roberta(tmp_path_factory):
    return load_encoder(write_tiny_encoder(tmp_path_factory.mktemp("roberta"), **ROBERTA))


def test_neighbours_cannot_change_a_result(encoder):
    (own,) = random_inputs([9])
    alone = encoder.run([own])[0]
    for seed in (1, 2):
        others = random_inputs(LENGTHS, seed)
        assert encoder.run([*others[:2], own, *others[2:]])[2].tobytes() == alone.tobytes()


@pytest.mark.parametrize("leftover", [np.nan, 1000])
def test_what_is_left_in_scratch_is_never_read(encoder, leftover):
    inputs = random_inputs(LENGTHS)
    clean = encoder.run(inputs)
    # As f16s too, these bits are NaNs.
    poison = np.uint32(0x7FFF7FFF).view(np.float32) if np.isnan(leftover) else leftover
    encoder._scratch[:] = poison
    try:
        assert encoder.run(inputs).tobytes() == clean.tobytes()
    finally:
        encoder._scratch[:] = 0


def test_scratch_is_zero_after_a_call(encoder):
    encoder.run(random_inputs([40, 500, 3]))
    assert not encoder._scratch.view(np.uint32).any()


def test_an_input_that_overflows_spoils_only_its_own_result(tmp_path):
    folder = write_tiny_encoder(tmp_path)
    tensors = load_file(path := folder / "model.safetensors")
    # Only token 7 has a first feature far from the mean, and keys magnify that past f16.
    for name in ("word", "position", "token_type"):
        table = tensors[f"embeddings.{name}_embeddings.weight"]
        table[:, 0] = table[:, 1:].mean(axis=1)
    tensors["embeddings.word_embeddings.weight"][7, 0] = 10
    tensors["encoder.layer.0.attention.self.key.weight"][:, 0] = 30_000
    save_file(tensors, path)
    encoder = load_encoder(folder, threads=1)
    honest = EncoderInput([8, 9, 10], [0] * 3)
    results = encoder.run([honest, EncoderInput([8, 7] * 10, [0] * 20), honest])
    assert np.isfinite(results).all(axis=1).tolist() == [True, False, True]
    assert results[0].tobytes() == results[2].tobytes() == encoder.run([honest]).tobytes()


def test_calls_from_several_threads_take_turns(encoder):
    batches = [random_inputs(LENGTHS, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        together = [results.tobytes() for results in pool.map(encoder.run, batches)]
    assert together == [encoder.run(batch).tobytes() for batch in batches]


BAD_BATCHES = {
    "id-too-high": ([1], [len(NAMES)], [0], "outside the vocabulary"),
    "id-negative": ([1], [-1], [0], "outside the vocabulary"),
    "type-too-high": ([1], [5], [1], "not one of the model's"),
    "type-negative": ([1], [5], [-1], "not one of the model's"),
    "too-few-types": ([2], [5, 5], [0], "differ in number"),
    "too-long": ([513], [5] * 513, [0] * 513, "longer than the context"),
    "empty": ([1, 0], [5], [0], "is empty"),
    "length-negative": ([2, -1], [5] * 2, [0] * 2, "is empty"),
    "lengths-too-long": ([1, 2], [5] * 2, [0] * 2, "do not add up"),
    "lengths-too-short": ([1], [5] * 2, [0] * 2, "do not add up"),
}


@pytest.mark.parametrize("fault", BAD_BATCHES)
def test_the_native_side_checks_bounds_before_it_writes(roberta, fault):
    lengths, tokens, types, words = BAD_BATCHES[fault]
    scratch = np.zeros(roberta._encoder.scratch_size(600, 1), np.float32)
    out = np.zeros((len(lengths), 32), np.float32)
    with pytest.raises(ValueError, match=words):
        roberta._encoder.run(_native.ThreadPool(1), lengths, tokens, types, "mean", scratch, out)
    assert not scratch.any()


@pytest.mark.parametrize(("scratch_lacks", "out_lacks"), [(1, 0), (0, 1)], ids=["scratch", "out"])
def test_the_native_side_checks_its_buffers(roberta, scratch_lacks, out_lacks):
    scratch = np.zeros(roberta._encoder.scratch_size(1, 1), np.float32)[scratch_lacks:]
    out = np.zeros((1, 32 - out_lacks), np.float32)
    with pytest.raises(ValueError, match="wrong size"):
        roberta._encoder.run(_native.ThreadPool(1), [1], [5], [0], "mean", scratch, out)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        # Their totals agree, so packing them would give one input the other's type.
        ([([5, 5], [0]), ([5], [0, 0])], "differ in number"),
        ([([2**31], [0])], "not a 32-bit integer"),
        ([([5] * 513, [0] * 513)], "longer than the context"),
        ([([], [])], "is empty"),
    ],
    ids=["uneven", "huge", "long", "empty"],
)
def test_a_bad_input_is_refused_by_its_cause(roberta, inputs, words):
    with pytest.raises(ValueError, match=words):
        roberta.run([EncoderInput(*one) for one in inputs])


def test_no_inputs_give_no_rows(roberta):
    assert roberta.run([]).shape == (0, 32)


def test_the_memory_estimate_is_near_the_scratch_that_is_taken(tmp_path):
    spec = read_encoder_spec(write_tiny_encoder(tmp_path, **AWKWARD))
    estimate = encoder_bytes(spec, "bf16") - weight_bytes(spec.network, "bf16")
    assert estimate == pytest.approx(load_encoder(tmp_path)._scratch.nbytes, rel=0.2)


@pytest.mark.parametrize("kind", ["Unigram", "BPE"])
def test_the_tokenizers_cache_of_words_is_off(tmp_path, monkeypatch, kind):
    """WordPiece has none. A hit shows only in time, so the test watches for the call."""
    spec = read_encoder_spec(write_tiny_encoder(tmp_path))
    tokenizer = tokenizers.Tokenizer.from_file(path := str(tmp_path / "tokenizer.json"))
    model = getattr(tokenizers.models, kind)
    tokenizer.model = model([("a", 0.0)], 0) if kind == "Unigram" else model({"a": 0}, [])
    tokenizer.save(path)
    sizes = []
    monkeypatch.setattr(model, "_resize_cache", lambda _, size: sizes.append(size))
    EncoderTokenizer(tmp_path, spec)
    assert sizes == [0]
