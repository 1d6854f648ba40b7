"""An encoder's results are the same bits however they are computed."""

import math

import numpy as np
import pytest

from harness.models import MINILM, RERANKER, folder_of
from partywall.engine import _native, arithmetic
from partywall.engine.pooling.encoder_model import encoder_arithmetic, normalized, relevance
from partywall.engine.pooling.encoder_spec import read_encoder_spec
from partywall.engine.pooling.encoder_tokenizer import EncoderInput
from tests.support.engine import digest_of
from tests.support.tiny_encoder import (
    AWKWARD,
    ROBERTA,
    load_encoder,
    random_inputs,
    write_tiny_encoder,
)

KERNEL_SETS = [kernels.name for kernels in _native.supported_kernels()]
# By the arithmetic's version. What has been released never changes.
PINNED = {
    (MINILM, "bf16"): {2: "fe365fe275adb7b744aabb7187e81d58aa40f8592c5d4b6fa6010ec40d9de304"},
    (MINILM, "q8"): {2: "76bc42b9d7d5792410caba0bcd93773f660a36da25959c35c6db2c6a00d31202"},
    (RERANKER, "bf16"): {2: "ad5209fa5fb57c81b5fdd7d1a30a4c5a2754ced5576d26357b08792f0c366432"},
}
PINNED_SPANS = {2: "93e67a635f7ef13b0f613e39413735299e90f450d078b7ce3970c05d3f3d193c"}
PINNED_RELEVANCE = {2: ["0x1.b47261fc5902fp-17", "0x1.2f71ff2077eefp-1", "0x1.ffe5561f90733p-1"]}


def formula_input(length):
    """A formula, since `random` may change between Pythons."""
    tokens = [(position**2 * 7919 + length) % 30522 for position in range(length)]
    return EncoderInput(tokens, [int(position > length // 3) for position in range(length)])


def real_digest(model, weights, kernels=None):
    encoder = load_encoder(folder_of(model), kernels, weights=weights)
    inputs = [formula_input(length) for length in (1, 7, 35)]
    return digest_of(np.stack([encoder.run(inputs), encoder.run(inputs, pooling="cls")]))


@pytest.mark.parametrize("kernels", KERNEL_SETS)
def test_every_kernel_set_gives_the_pinned_vectors(kernels):
    assert real_digest(MINILM, "bf16", kernels) == PINNED[MINILM, "bf16"][2]


@pytest.mark.parametrize(("model", "weights"), [(MINILM, "q8"), (RERANKER, "bf16")])
def test_q8_and_the_reranker_give_their_pinned_digests(model, weights):
    assert real_digest(model, weights) == PINNED[model, weights][2]


def test_an_input_of_two_spans_gives_its_pinned_digest():
    assert digest_of(load_encoder(folder_of(RERANKER)).run([formula_input(270)])) == PINNED_SPANS[2]


@pytest.mark.parametrize(
    ("config", "weights", "lengths"),
    [
        (AWKWARD, "bf16", [1, 2, 15, 16, 17, 49]),
        (AWKWARD | {"task": "rank"}, "q8", [33, 1, 7]),
        ({"max_position_embeddings": 600}, "bf16", [257, 3, 255, 600, 512, 1, 513]),
        (ROBERTA | {"pooling": "cls"}, "bf16", [5, 300, 48, 512]),
    ],
    ids=["awkward", "awkward-rank", "long", "roberta"],
)
def test_alone_or_in_any_batch_on_any_threads_and_kernels(tmp_path, config, weights, lengths):
    folder = write_tiny_encoder(tmp_path, **config)
    inputs = random_inputs(lengths, types=config.get("type_vocab_size", 2))
    reference = load_encoder(folder, "portable", 1, weights)
    alone = np.concatenate([reference.run([one]) for one in inputs])
    assert np.isfinite(alone).all()
    for kernels, threads in [*((name, 2) for name in KERNEL_SETS), (None, 1), (None, 5)]:
        encoder = load_encoder(folder, kernels, threads, weights)
        assert encoder.run(inputs).tobytes() == alone.tobytes()
        assert encoder.run(inputs[::-1])[::-1].tobytes() == alone.tobytes()


def test_relevance_is_the_sigmoid_and_keeps_its_bits():
    for logit in np.linspace(-40, 40, 161):
        assert relevance(logit) == pytest.approx(1 / (1 + math.exp(-logit)), rel=1e-13, abs=0)
    assert [relevance(logit) for logit in (-math.inf, -1e30, 0, 1e30)] == [0, 0, 0.5, 1]
    assert math.isnan(relevance(math.nan))
    assert [relevance(logit).hex() for logit in (-11.25, 0.375, 8.5)] == PINNED_RELEVANCE[2]


def test_normalized_gives_a_copy_of_length_one():
    vector = np.array([3, 9, -4, 9], np.float32)
    assert normalized(vector[::2]).tobytes() == np.array([0.6, -0.8], np.float32).tobytes()
    assert normalized(vector[:1]).tolist() == [1]
    assert vector.tolist() == [3, 9, -4, 9]
    assert normalized(np.zeros(3, np.float32)).tolist() == [0, 0, 0]


def test_the_version_follows_only_what_the_model_uses(tmp_path, monkeypatch):
    folders = [write_tiny_encoder(tmp_path / task, task) for task in ("embed", "rank")]

    def versions():
        return [encoder_arithmetic(read_encoder_spec(folder), "bf16") for folder in folders]

    monkeypatch.setitem(arithmetic.OPERATION_VERSIONS, "rope", 9)
    assert versions() == [2, 2]
    monkeypatch.setitem(arithmetic.OPERATION_VERSIONS, "tanh", 3)
    assert versions() == [2, 3]
    monkeypatch.setitem(arithmetic.OPERATION_VERSIONS, "gelu", 4)
    assert versions() == [4, 4]
