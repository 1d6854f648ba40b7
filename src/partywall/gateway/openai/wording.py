"""Words a runtime's events as OpenAI's completion objects, whole or in chunks."""

import secrets
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, ClassVar

from partywall.errors import RequestError
from partywall.runtimes.protocol import Candidate, Delta, TokenLogprobs, Usage, join_by_choice

Json = dict[str, Any]

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: RequestError) -> Json:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def receipt_of(usage: Usage) -> Json:
    return {"receipt": usage.receipt} if usage.receipt else {}


def _token_text(spelling: bytes) -> str:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class Wording:
    """For one request."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, name: str, model: str, *, logprobs: bool) -> None:
        self.id = name
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        self._logprobs = logprobs

    @classmethod
    def new_id(cls) -> str:
        # Random, since a counter would tell one tenant about another's traffic.
        return cls.id_prefix + secrets.token_hex(16)

    def whole(self, deltas: list[Delta], usage: Usage) -> Json:
        choices = list(map(self._whole_choice, join_by_choice(deltas).values()))
        return {
            **self._head,
            "object": self.whole_object,
            "choices": choices,
            "usage": _usage(usage),
            **receipt_of(usage),
        }

    def chunks(self, delta: Delta) -> Iterator[Json]:
        for choice in self._chunk_choices(delta):
            yield {**self._head, "object": self.chunk_object, "choices": [choice]}

    def usage_chunk(self, usage: Usage) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": [], "usage": _usage(usage)}

    def _whole_choice(self, delta: Delta) -> Json:
        raise NotImplementedError

    def _chunk_choices(self, delta: Delta) -> Iterator[Json]:
        raise NotImplementedError


def _said(delta: Delta) -> Json:
    return {"content": delta.text} | (
        {"reasoning_content": delta.reasoning} if delta.reasoning else {}
    )


class ChatWording(Wording):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, name: str, model: str, *, logprobs: bool) -> None:
        super().__init__(name, model, logprobs=logprobs)
        self._begun: set[int] = set()

    def _whole_choice(self, delta: Delta) -> Json:
        return {
            "index": delta.index,
            "message": {"role": "assistant", **_said(delta), "refusal": None},
            "logprobs": self._logprobs_of(delta),
            "finish_reason": delta.finish,
        }

    def _chunk_choices(self, delta: Delta) -> Iterator[Json]:
        plain = {"index": delta.index, "delta": {}, "logprobs": None, "finish_reason": None}
        if delta.index not in self._begun:
            self._begun.add(delta.index)
            yield {**plain, "delta": {"role": "assistant", "content": ""}}
        if delta.text or delta.reasoning or delta.logprobs:
            yield {**plain, "delta": _said(delta), "logprobs": self._logprobs_of(delta)}
        if delta.finish:
            yield {**plain, "finish_reason": delta.finish}

    def _logprobs_of(self, delta: Delta) -> Json | None:
        def entry(token: TokenLogprobs | Candidate) -> Json:
            text = _token_text(token.spelling)
            return {"token": text, "logprob": token.logprob, "bytes": list(token.spelling)}

        content = [{**entry(t), "top_logprobs": list(map(entry, t.top))} for t in delta.logprobs]
        return {"content": content, "refusal": None} if self._logprobs else None


class TextWording(Wording):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, name: str, model: str, *, logprobs: bool) -> None:
        super().__init__(name, model, logprobs=logprobs)
        self._characters: Counter[int] = Counter()

    def _whole_choice(self, delta: Delta) -> Json:
        return {
            "index": delta.index,
            "text": delta.text,
            "logprobs": self._logprobs_of(delta) if self._logprobs else None,
            "finish_reason": delta.finish,
        }

    def _chunk_choices(self, delta: Delta) -> Iterator[Json]:
        if delta.text or delta.logprobs or delta.finish:
            yield self._whole_choice(delta)

    def _logprobs_of(self, delta: Delta) -> Json:
        offsets = []
        for token in delta.logprobs:
            offsets.append(self._characters[delta.index])
            # Every byte of UTF-8 starts a character, but for those of the form 10xxxxxx.
            self._characters[delta.index] += sum(byte >> 6 != 2 for byte in token.spelling)
        return {
            "tokens": [_token_text(token.spelling) for token in delta.logprobs],
            "token_logprobs": [token.logprob for token in delta.logprobs],
            "top_logprobs": list(map(_alternatives, delta.logprobs)),
            "text_offset": offsets,
        }


def _alternatives(token: TokenLogprobs) -> dict[str, float] | None:
    """The most likely tokens, and the one that was chosen."""
    if token.logprob is None:
        return None
    candidates = [*token.top, Candidate(token.spelling, token.logprob)]
    return {_token_text(spelling): logprob for spelling, logprob in candidates}
