"""PoolingRenderer is the base of an encoder's response, which is never a stream."""

from collections.abc import Iterable
from typing import Any

from partywall.errors import RequestError
from partywall.gateway.apis.claims import ResponseClaims
from partywall.gateway.apis.renderer import ResponseRenderer, SomeBody
from partywall.json_values import Json, at
from partywall.runtimes.events import Delta, Usage
from partywall.runtimes.pooling_limits import unpacked

_RESULTS = ("data", "results", "response")


def vector_of(delta: Delta) -> list[float]:
    vector: list[float] = unpacked(delta.pooled).tolist()
    return vector


def best_first(choices: list[Delta], most: int) -> list[tuple[int, float]]:
    """Each index with its score. Equal ones keep their order, and a `most` of 0 keeps all."""
    scores = [(delta.index, vector_of(delta)[0]) for delta in choices]
    return sorted(scores, key=lambda entry: -entry[1])[: most or None]


def input_usage(usage: Usage) -> Json:
    return {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.total_tokens}


class PoolingRenderer(ResponseRenderer[SomeBody]):
    def chunks(self, delta: Delta) -> Iterable[Json]:
        return ()

    def last_chunks(self, usage: Usage) -> Iterable[Json]:
        return ()

    def error_chunk(self, error: RequestError) -> Json:
        raise error

    @staticmethod
    def claims_in(parts: list[Any]) -> ResponseClaims:
        claims = ResponseClaims()
        for part in parts:
            result = at(part, "result") or part  # in Workers AI's envelope
            claims.add_fields(result, but=_RESULTS)
            for name in _RESULTS:
                claims.add(name, at(result, name))
        return claims
