"""Rebuilds an engine's vectors or scores from named fields. Nothing else of its reply is kept."""

import base64
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, RootModel

from partywall.runtimes.pooling_limits import Row, unpacked
from partywall.runtimes.upstream.engine_client import EngineError


class EncodedBatch(NamedTuple):
    rows: list[Row]  # in the order of the inputs
    tokens: int  # that the engine read


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class _InputCount(_Strict):
    prompt_tokens: PositiveInt = Field(lt=2**31)


class _Vector(_Strict):
    index: int
    embedding: str | list[float]

    def row(self) -> Row:
        if isinstance(self.embedding, list):
            return _as_row(self.embedding)
        try:
            return unpacked(base64.b64decode(self.embedding, validate=True))
        except ValueError:
            raise EngineError("a vector in its reply is malformed") from None


class EmbeddingsReply(_Strict):
    data: list[_Vector]
    usage: _InputCount

    def batch(self, inputs: int) -> EncodedBatch:
        rows = [(one.index, one.row()) for one in self.data]
        return EncodedBatch(_in_order(rows, inputs), self.usage.prompt_tokens)


class _Relevance(_Strict):
    index: int
    relevance_score: float


class _Ranking(_Strict):
    results: list[_Relevance]
    usage: _InputCount


class _SglangScore(_Strict):
    index: int
    score: float
    meta_info: _InputCount


class RerankReply(RootModel[_Ranking | list[_SglangScore]]):
    def batch(self, inputs: int) -> EncodedBatch:
        if isinstance(self.root, list):
            scores = [(one.index, one.score) for one in self.root]
            tokens = sum(one.meta_info.prompt_tokens for one in self.root)
        else:
            scores = [(one.index, one.relevance_score) for one in self.root.results]
            tokens = self.root.usage.prompt_tokens
        rows = [(index, _as_row([score])) for index, score in scores]
        return EncodedBatch(_in_order(rows, inputs), tokens)


def _as_row(numbers: list[float]) -> Row:
    with np.errstate(over="ignore"):  # it is then refused as not finite
        return np.array(numbers, np.float32)


def _in_order(rows: list[tuple[int, Row]], inputs: int) -> list[Row]:
    rows.sort(key=lambda entry: entry[0])
    if [index for index, _ in rows] != list(range(inputs)):
        raise EngineError("its reply does not have one result for each input")
    if not all(len(row) and np.isfinite(row).all() for _, row in rows):
        raise EngineError("a result in its reply is empty, or not finite")
    return [row for _, row in rows]
