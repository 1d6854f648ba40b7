"""Rebuilds an engine's reply from the fields that are named here, and drops all others."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from partywall.audit.reading import at, count
from partywall.engine.options import FinishReason
from partywall.runtimes.form import Form
from partywall.runtimes.protocol import (
    Candidate,
    Delta,
    Event,
    TokenLogprobs,
    ToolCall,
    Usage,
    form_of,
)
from partywall.runtimes.upstream.forwarding import Job
from partywall.runtimes.upstream.link import EngineError

_FINISHES: dict[str, FinishReason] = {"stop": "stop", "tool_calls": "stop", "length": "length"}
_IMPOSSIBLE = -9999.0


class _Part(BaseModel):
    model_config = ConfigDict(cache_strings="keys")


class _Token(_Part):
    token: str
    logprob: float | None
    spelling: list[Annotated[int, Field(ge=0, le=255)]] | None = Field(None, alias="bytes")
    top_logprobs: list["_Token"] | None = None

    def candidate(self) -> Candidate:
        spelling = self.token.encode() if self.spelling is None else bytes(self.spelling)
        return Candidate(spelling, _finite(self.logprob))


class _Logprobs(_Part):
    content: list[_Token] | None = None
    # The older form, for text completions.
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None

    def entries(self, most: int) -> list[TokenLogprobs]:
        pairs = [
            (one.candidate(), [other.candidate() for other in one.top_logprobs or []])
            for one in self.content or []
        ]
        columns = (self.tokens or [], self.token_logprobs or [], self.top_logprobs or [])
        for token, logprob, top in zip(*columns, strict=False):
            others = [
                Candidate(text.encode(), _finite(value)) for text, value in (top or {}).items()
            ]
            pairs.append((Candidate(token.encode(), _finite(logprob)), others))
        return [
            TokenLogprobs(*chosen, sorted(others, key=lambda other: -other.logprob)[:most])
            for chosen, others in pairs
        ]


def _finite(logprob: float | None) -> float:
    return min(logprob, 0.0) if logprob is not None and logprob > _IMPOSSIBLE else _IMPOSSIBLE


class _Function(_Part):
    name: str | None = None
    arguments: str | None = None


class _Call(_Part):
    index: int | None = None
    function: _Function = _Function()


class _Calls:
    """Numbers one reply's calls from zero, whatever the engine's own numbers and ids."""

    def __init__(self, form: Form) -> None:
        self.count = 0
        self._most = None if form.parallel else 1
        self._numbers: dict[int | None, int] = {}

    def pieces(self, calls: list[_Call]) -> Iterator[ToolCall]:
        for call in calls:
            name = call.function.name or ""
            if name and (call.index is None or call.index not in self._numbers):
                self._numbers[call.index], self.count = self.count, self.count + 1
            else:
                name = ""
            if (number := self._numbers.get(call.index)) is None:
                raise EngineError("its reply has a call with no name")
            if number < (self._most or self.count) and (name or call.function.arguments):
                yield ToolCall(number, name, call.function.arguments or "")


class _Message(_Part):
    tool_calls: list[_Call] | None = None
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(_Part):
    text: str | None = None
    message: _Message | None = None
    delta: _Message | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Usage(_Part):
    prompt_tokens: NonNegativeInt
    completion_tokens: NonNegativeInt
    prompt_tokens_details: Any = None
    completion_tokens_details: Any = None
    reasoning_tokens: Any = None  # SGLang's place for it


class _Reply(_Part):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    code: Any = None  # SGLang's errors are flat


async def rebuild(documents: AsyncGenerator[bytes, None], job: Job) -> AsyncGenerator[Event, None]:
    """Ends with the finish and the usage. Without both, a reply has failed, however it ended."""
    finish = usage = None
    calls = _Calls(form_of(job.prompt))
    async with aclosing(documents):
        async for document in documents:
            reply = _parse(document)
            usage = reply.usage or usage
            for choice in (reply.choices or [])[:1]:
                finish = choice.finish_reason or finish
                delta = _delta(choice, job, calls)
                if delta.text or delta.reasoning or delta.logprobs or delta.calls:
                    yield delta
    if finish not in _FINISHES or usage is None:
        raise EngineError("its reply ended before it was finished")
    called = calls.count and _FINISHES[finish] == "stop"
    yield Delta(job.index, "", [], "tool_calls" if called else _FINISHES[finish])
    cached = count(at(usage.prompt_tokens_details, "cached_tokens"))
    reasoning = at(usage.completion_tokens_details, "reasoning_tokens") or usage.reasoning_tokens
    yield Usage(usage.prompt_tokens, usage.completion_tokens, cached, None, count(reasoning) or 0)


def _parse(document: bytes) -> _Reply:
    try:
        reply = _Reply.model_validate_json(document)
    except ValidationError:
        raise EngineError("its reply is malformed") from None
    if reply.error or (reply.choices is None and reply.usage is None):
        raise EngineError("its reply is an error", count(at(reply.error, "code") or reply.code))
    return reply


def _delta(choice: _Choice, job: Job, calls: _Calls) -> Delta:
    message, top = choice.message or choice.delta or _Message(), job.options.top_logprobs
    logprobs = choice.logprobs.entries(top) if choice.logprobs and top is not None else []
    reasoning = message.reasoning_content or message.reasoning or ""
    text, pieces = choice.text or message.content or "", calls.pieces(message.tool_calls or [])
    return Delta(job.index, text, logprobs, None, reasoning, calls=list(pieces))
