"""EncoderModel owns an encoder's packed weights, its threads and its scratch memory.

The scratch is all zeros between calls, and the native side reads none of it before writing it.
"""

import itertools
import mmap
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from partywall.engine import _native
from partywall.engine.arithmetic import newest_version
from partywall.engine.packing import choose_packings, weight_bytes
from partywall.engine.pooling.encoder_layers import EncoderBlock
from partywall.engine.pooling.encoder_spec import EncoderSpec
from partywall.engine.pooling.encoder_tokenizer import EncoderInput
from partywall.engine.weight_loader import load_weights
from partywall.weights_modes import WeightsMode

# Tokens in one pass through the network, unless one input has more. It affects only speed.
_PASS_TOKENS = 512


def encoder_bytes(spec: EncoderSpec, weights: WeightsMode) -> int:
    """The weights, and the scratch of the largest pass, less the little that each thread adds."""
    hidden = spec.network.hidden_size
    widest = max(3 * hidden, *(block.up_proj.outputs for block in spec.network.blocks))
    floats_per_token = 2 * hidden + widest + widest // 2
    return weight_bytes(spec.network, weights) + 4 * floats_per_token * _most_rows(spec)


def encoder_arithmetic(spec: EncoderSpec, weights: WeightsMode) -> int:
    """The newest version among those that shape this model's results."""
    after = ("tanh", "sigmoid") if spec.task == "rank" else ("pooling", "normalize")
    return newest_version([*EncoderBlock.operations, *after], weights)


def normalized(vector: NDArray[np.float32]) -> NDArray[np.float32]:
    """A copy with a Euclidean length of 1."""
    copy = np.array(vector, np.float32)
    _native.normalize(copy)
    return copy


def relevance(logit: float) -> float:
    """A cross-encoder's logit as a score between 0 and 1."""
    return _native.relevance(float(logit))


class EncoderModel:
    """Runs an encoder on the CPU. Calls from several threads take turns."""

    def __init__(
        self,
        folder: Path,
        spec: EncoderSpec,
        kernels: _native.Kernels,
        threads: int,
        weights: WeightsMode,
    ) -> None:
        self._spec = spec
        self._encoder = _native.Encoder(
            spec.network, kernels, choose_packings(spec.network, weights)
        )
        load_weights(folder, spec.network, self._encoder, threads)
        self._thread_count = threads
        self._threads = _native.ThreadPool(threads)
        self._scratch = _aligned_zeros(self._encoder.scratch_size(_most_rows(spec), threads))
        self._turn = threading.Lock()

    def run(
        self, inputs: Sequence[EncoderInput], *, pooling: Literal["cls", "mean"] | None = None
    ) -> NDArray[np.float32]:
        """[input][dimensions]: vectors, or a cross-encoder's logits, which ignore `pooling`.

        Raises ValueError for an input that the model cannot take. If an input's keys or values
        pass the range of f16, its row is not finite, and the others are unaffected.
        """
        for tokens, types in inputs:
            if len(tokens) > self._spec.context:
                raise ValueError("an input is longer than the context")
            if len(tokens) != len(types):
                raise ValueError("tokens and types differ in number")
        results = np.zeros((len(inputs), self._spec.dimensions), np.float32)
        with self._turn:
            for part in _passes(inputs):
                self._run_pass(inputs[part], pooling or self._spec.pooling, results[part])
        if self._spec.normalizes:
            for vector in results:
                _native.normalize(vector)
        return results

    def _run_pass(
        self, inputs: Sequence[EncoderInput], pooling: str, results: NDArray[np.float32]
    ) -> None:
        lengths = [len(one.tokens) for one in inputs]
        tokens = list(itertools.chain.from_iterable(one.tokens for one in inputs))
        types = list(itertools.chain.from_iterable(one.types for one in inputs))
        scratch = self._scratch[: self._encoder.scratch_size(len(tokens), self._thread_count)]
        try:
            self._encoder.run(self._threads, lengths, tokens, types, pooling, scratch, results)
        except TypeError:  # its message would quote every token
            raise ValueError("a token id or type is not a 32-bit integer") from None
        finally:
            scratch.fill(0)


def _most_rows(spec: EncoderSpec) -> int:
    return max(spec.context, _PASS_TOKENS)


def _passes(inputs: Sequence[EncoderInput]) -> Iterator[slice]:
    first = 0
    rows = 0
    for index, one in enumerate(inputs):
        if rows and rows + len(one.tokens) > _PASS_TOKENS:
            yield slice(first, index)
            first = index
            rows = 0
        rows += len(one.tokens)
    if inputs:
        yield slice(first, len(inputs))


def _aligned_zeros(size: int) -> NDArray[np.float32]:
    """A mapping starts at a cache line, so no vector straddles two. NumPy's own arrays may not."""
    return np.frombuffer(mmap.mmap(-1, 4 * size, flags=mmap.MAP_PRIVATE), np.float32)
