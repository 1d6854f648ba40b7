"""Fills a Reply from JSON. An endpoint may send anything, so no shape is taken for granted."""

import json
from collections.abc import Iterator
from typing import Any

from partywall.audit.calls import Reply
from partywall.json_values import at, count, items

# OpenAI's names, then Anthropic's as routers pass them on, then DeepSeek's and Moonshot's.
_CACHE_READS: list[tuple[str, ...]] = [
    ("prompt_tokens_details", "cached_tokens"),
    ("cache_read_input_tokens",),
    ("prompt_cache_hit_tokens",),
    ("cached_tokens",),
]
_CACHE_WRITES: list[tuple[str, ...]] = [
    ("prompt_tokens_details", "cache_write_tokens"),
    ("cache_creation_input_tokens",),
]


def parse(data: bytes | str) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def absorb(reply: Reply, document: Any, completion: Any = None) -> bool:
    """Add a completion, or one chunk of a stream. Returns whether it held any text.

    A document of another API comes with its translation, and is still searched as it was sent.
    """
    before = len(reply.text)
    reply.strings += _strings_in(document)
    completion = document if completion is None else completion
    if isinstance(identifier := at(completion, "id"), str) and identifier not in reply.ids:
        reply.ids.append(identifier)
    if reply.status == 200 and at(completion, "error"):
        reply.failure = "an error in place of the reply"
    for choice in items(at(completion, "choices")):
        reply.choices += 1
        message = at(choice, "message") or at(choice, "delta")
        answer = _text_of(at(choice, "text"), at(message, "content"), at(message, "refusal"))
        reply.text += _text_of(at(message, "reasoning_content"), at(message, "reasoning")) + answer
        reply.has_answer |= bool(answer.strip())
        reply.is_complete |= at(choice, "finish_reason") not in (None, "", "length")
        reply.candidates += _candidates(at(choice, "logprobs"))
    if usage := at(completion, "usage"):
        _absorb_usage(reply, usage)
    return len(reply.text) > before


def _text_of(*parts: Any) -> str:
    pieces = (text for part in parts for text in (part, *(at(one, "text") for one in items(part))))
    return "".join(piece for piece in pieces if isinstance(piece, str))


def _absorb_usage(reply: Reply, usage: Any) -> None:
    def counts(places: list[tuple[str, ...]]) -> list[int]:
        return [n for place in places if (n := count(at(usage, *place))) is not None]

    reply.prompt_tokens = count(at(usage, "prompt_tokens")) or None
    reply.completion_tokens = count(at(usage, "completion_tokens"))
    reply.cached_tokens = max(counts(_CACHE_READS), default=None)
    reply.bills_cache_writes |= bool(counts(_CACHE_WRITES))


def _candidates(logprobs: Any) -> Iterator[dict[str, float]]:
    chat = [
        [(at(one, "token"), at(one, "logprob")) for one in (*items(at(e, "top_logprobs")), e)]
        for e in items(at(logprobs, "content"))
    ]
    text = [list(top.items()) for top in items(at(logprobs, "top_logprobs")) if type(top) is dict]
    for pairs in (*chat, *text):
        usable = {
            token: float(value)
            for token, value in pairs
            if isinstance(token, str) and isinstance(value, int | float) and abs(value) < 1e9
        }
        if usable:
            yield usable


def _strings_in(document: Any) -> Iterator[str]:
    pending = [document]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, list):
            pending += reversed(value)
        elif isinstance(value, dict):
            yield from value
            pending += reversed(value.values())
