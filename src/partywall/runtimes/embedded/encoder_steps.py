"""The steps on either side of an encoder's network: a job's inputs, and its deltas and receipt.

Serving, replay and `verify` all use these, so they cannot read a request differently.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from blake3 import blake3

from partywall.engine.pooling.encoder_model import normalized, relevance
from partywall.engine.pooling.encoder_tokenizer import EncoderInput
from partywall.errors import RequestError
from partywall.runtimes.embedded.encoder_loading import LoadedEncoder
from partywall.runtimes.events import Delta
from partywall.runtimes.job import Generation
from partywall.runtimes.pooling_limits import (
    Frame,
    Lengths,
    Row,
    check_result_size,
    check_token_total,
    cut,
    fitted_ids,
    kept_of,
    packed,
    require_own_ids,
    without_megabytes,
)
from partywall.runtimes.pooling_params import PoolingParams


def encoder_inputs(loaded: LoadedEncoder, generation: Generation) -> list[EncoderInput]:
    """Raises RequestError."""
    params = generation.pooling
    assert params is not None
    check_result_size(len(generation.prompts), loaded.spec.dimensions, params)
    layout = _InputLayout(loaded, params)
    inputs = []
    total = 0
    for index, prompt in enumerate(generation.prompts):
        assert isinstance(prompt, str | list)
        inputs.append(layout.fill(prompt, index))
        total += len(inputs[-1].tokens)
        check_token_total(total, params)
    return inputs


def count_input_tokens(inputs: Iterable[EncoderInput]) -> int:
    return sum(len(one.tokens) for one in inputs)


def encoder_deltas(
    loaded: LoadedEncoder, params: PoolingParams, rows: Sequence[Row]
) -> list[Delta]:
    """Raises RequestError."""
    deltas = []
    for index, row in enumerate(rows):
        if not np.isfinite(row).all():
            message = f"The model's arithmetic overflowed on `{params.param}[{index}]`."
            raise RequestError(message, param=params.param, code="logits_not_finite")
        if params.task == "rank":
            row = np.array([relevance(row[0])], np.float32)
        elif params.dimensions and params.dimensions < len(row):
            row = row[: params.dimensions]
            row = normalized(row) if loaded.spec.normalizes else row
        deltas.append(Delta(index, finish="stop", pooled=packed(row)))
    return deltas


def digest_of(deltas: Iterable[Delta]) -> str:
    return blake3(b"".join(delta.pooled for delta in deltas)).hexdigest()


class _InputLayout:
    """Where a job's query and each text lie among the tokens. One special token ends an input."""

    def __init__(self, loaded: LoadedEncoder, params: PoolingParams) -> None:
        self._loaded = loaded
        self._params = params
        encode = loaded.tokenizer.encode
        # With the model's default prompt, if it has one.
        empty = encode("").tokens
        self._frame = Frame(empty[:1], empty[-1:])
        self._query = params.query and self._bounded(params.query, "query")
        self._overhead = len(empty if self._query is None else encode("", "").tokens)
        self._without_a_text = len(self._encode("").tokens)
        start = len(empty) - 1
        self._query_span = range(start, start + self._without_a_text - self._overhead)

    def fill(self, prompt: str | list[int], index: int) -> EncoderInput:
        params = self._params
        context = self._loaded.context
        if isinstance(prompt, list):
            require_own_ids(prompt, self._frame, self._loaded.spec.vocabulary, params.param)
            tokens = fitted_ids(prompt, self._frame, context, params, index)
            return EncoderInput(tokens, [0] * len(tokens))
        whole = self._encode(self._bounded(prompt, params.param))
        text_span = range(self._without_a_text - 1, len(whole.tokens) - 1)
        lengths = Lengths(len(self._query_span), len(text_span))
        kept = kept_of(lengths, self._overhead, context, params, index)
        spans = [(self._query_span, kept.query), (text_span, kept.text)]
        from_the_start = params.truncation.keeps_the_end
        return EncoderInput(*(cut(one, spans, keeps_the_end=from_the_start) for one in whole))

    def _encode(self, text: str) -> EncoderInput:
        encode = self._loaded.tokenizer.encode
        return encode(text) if self._query is None else encode(self._query, text)

    def _bounded(self, text: str, param: str) -> str:
        return without_megabytes(text, self._loaded.context, self._params, param)
