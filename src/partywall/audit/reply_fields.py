"""Fills a Reply from JSON. An endpoint may send anything, so no shape is taken for granted."""

import json
from collections.abc import Iterator
from typing import Any

from partywall.audit.calls import Reply
from partywall.json_values import at, count, items

_TEXT_FIELDS = ("reasoning_content", "reasoning", "content", "refusal")


def parse(data: bytes | str) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def absorb(reply: Reply, document: Any) -> bool:
    """Add a completion, or one chunk of a stream. Returns whether it held any text."""
    before = len(reply.text)
    reply.strings += _strings_in(document)
    if isinstance(identifier := at(document, "id"), str) and identifier not in reply.ids:
        reply.ids.append(identifier)
    if reply.status == 200 and at(document, "error"):
        reply.failure = "an error in place of the reply"
    for choice in items(at(document, "choices")):
        reply.choices += 1
        message = at(choice, "message") or at(choice, "delta")
        for part in (at(choice, "text"), *(at(message, name) for name in _TEXT_FIELDS)):
            pieces = [part, *(at(piece, "text") for piece in items(part))]
            reply.text += "".join(piece for piece in pieces if isinstance(piece, str))
        reply.candidates += _candidates(at(choice, "logprobs"))
    if usage := at(document, "usage"):
        reply.prompt_tokens = count(at(usage, "prompt_tokens")) or None
        reply.completion_tokens = count(at(usage, "completion_tokens"))
        reply.cached_tokens = count(at(usage, "prompt_tokens_details", "cached_tokens"))
        if reply.cached_tokens is None:
            reply.cached_tokens = count(at(usage, "prompt_cache_hit_tokens"))  # DeepSeek's name
    return len(reply.text) > before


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
