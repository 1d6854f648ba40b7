"""How a probe asks an encoder for vectors or scores, and tells rounding from a changed result."""

import math
from collections.abc import Sequence
from typing import Any

from partywall.audit.calls import EMBEDDINGS, RERANK, Account, Call, Reply
from partywall.audit.session import RoundError, Session
from partywall.json_values import at, items

# A vector, or one score from 0 to 1.
EncoderResult = Sequence[float]

# Rounding moves a result far less than this, and another text's is far further off.
TOLERANCE = 0.1
_LOGITS_IN_A_UNIT = 5
# Beyond these, 16 bits cannot hold a score finely enough to tell its logit.
_LOWEST_SCORE = 1e-6
_HIGHEST_SCORE = 0.95


def distance(one: EncoderResult, other: EncoderResult, task: str) -> float:
    if len(one) != len(other):
        return math.inf
    if task == "rank":
        return abs(_logit_of(one[0]) - _logit_of(other[0])) / _LOGITS_IN_A_UNIT
    return math.dist(one, other) / (max(math.hypot(*one), math.hypot(*other)) or 1)


def _logit_of(score: float) -> float:
    score = min(max(score, _LOWEST_SCORE), _HIGHEST_SCORE)
    return math.log(score / (1 - score))


def encoder_call(
    session: Session, account: Account, texts: Sequence[str], query: str, **fields: Any
) -> Call:
    """Only a ranking has the query. Whatever is too long is cut, so any context will do."""
    endpoint = session.endpoint
    fields = {"model": endpoint.model, "truncate": True, **fields}
    if endpoint.task == "rank":
        return Call(account, RERANK, {"query": query, "documents": list(texts), **fields})
    return Call(account, EMBEDDINGS, {"input": list(texts), **fields})


def results_in(reply: Reply, count: int) -> list[EncoderResult]:
    """In the order of the inputs. Raises RoundError."""
    entries = items(at(reply.document, "data") or at(reply.document, "results"))
    by_index = {
        str(at(entry, "index")): items(at(entry, "embedding")) or [at(entry, "relevance_score")]
        for entry in entries
    }
    results: list[EncoderResult] = [by_index.get(str(index), ()) for index in range(count)]
    if not all(one and all(type(number) in (int, float) for number in one) for one in results):
        raise RoundError("the reply does not have a result for each input")
    return results


async def survey_an_encoder(session: Session) -> None:
    """Raises RoundError unless both accounts get a result."""
    accounts: tuple[Account, ...] = ("A", "B")
    for account in accounts:
        results_in(await session.answer(encoder_call(session, account, ["Hello"], "Hello")), 1)
