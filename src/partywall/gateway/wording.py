"""How one API words a runtime's events, whole or as a stream. Each API has a subclass."""

import secrets
import time
from collections.abc import Iterable
from typing import ClassVar, Generic, TypeVar

from pydantic_core import to_json

from partywall.errors import RequestError
from partywall.gateway.fields import Body
from partywall.runtimes.form import Json
from partywall.runtimes.protocol import Candidate, Delta, Generation, TokenLogprobs, Usage

SomeBody = TypeVar("SomeBody", bound=Body)

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def new_id(prefix: str) -> str:
    # Random, since a counter would tell one tenant about another's traffic.
    return prefix + secrets.token_hex(16)


def error_body(error: RequestError) -> Json:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


def usage_of(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def receipt_of(usage: Usage) -> Json:
    return {"receipt": usage.receipt} if usage.receipt else {}


def token_text(spelling: bytes) -> str:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def logprobs_of(delta: Delta) -> list[Json]:
    def entry(token: TokenLogprobs | Candidate) -> Json:
        text = token_text(token.spelling)
        return {"token": text, "logprob": token.logprob, "bytes": list(token.spelling)}

    return [{**entry(t), "top_logprobs": list(map(entry, t.top))} for t in delta.logprobs]


class Wording(Generic[SomeBody]):
    """For one request."""

    body_type: type[SomeBody]
    id_prefix: ClassVar[str]
    end_of_stream: ClassVar[bytes] = b"data: [DONE]\n\n"

    def __init__(self, name: str, body: SomeBody, generation: Generation) -> None:
        self.id, self.body, self.generation = name, body, generation
        self.created = int(time.time())

    def whole(self, deltas: list[Delta], usage: Usage) -> Json:
        raise NotImplementedError

    def chunks(self, delta: Delta) -> Iterable[Json]:
        raise NotImplementedError

    def last_chunks(self, usage: Usage) -> Iterable[Json]:
        """The very last has the receipt."""
        raise NotImplementedError

    def failure(self, error: RequestError) -> Json:
        """Ends a stream that has begun."""
        return error_body(error)

    def framed(self, chunk: Json) -> bytes:
        return b"data: " + to_json(chunk) + b"\n\n"
