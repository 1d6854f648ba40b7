"""ReplyParser is the one place where an engine's reply is read, whole or as a stream.

It rebuilds the reply from the fields that are named here, and drops all others. It does no I/O.
"""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from partywall.engine.sampling_params import FinishReason
from partywall.json_values import at, count
from partywall.runtimes.events import Candidate, Delta, TokenLogprobs, ToolCall, Trace, Usage
from partywall.runtimes.job import output_format_of
from partywall.runtimes.output_format import OutputFormat
from partywall.runtimes.upstream.described_tools import DescribedCallReader
from partywall.runtimes.upstream.engine_client import EngineError
from partywall.runtimes.upstream.forwarding import ChoiceRequest
from partywall.runtimes.upstream.trace_reader import TraceReader

_FINISHES: dict[str, FinishReason] = {"stop": "stop", "tool_calls": "stop", "length": "length"}
_IMPOSSIBLE = -9999.0
# Below this, a logprob that was taken from a float32 probability has lost its digits.
_UNDERFLOW = -80.0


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

    def by_spelling(self) -> list[tuple[str, dict[str, float]]]:
        """Each token, with its own logprob and its candidates', but for any that is impossible."""
        tops = [
            (one.token, {each.token: each.logprob for each in (*(one.top_logprobs or []), one)})
            for one in self.content or []
        ]
        columns = (self.tokens or [], self.token_logprobs or [], self.top_logprobs or [])
        for token, logprob, top in zip(*columns, strict=False):
            tops.append((token, {**(top or {}), token: logprob}))
        return [
            (token, {k: _finite(v) for k, v in top.items() if _finite(v) > _UNDERFLOW})
            for token, top in tops
        ]


def _finite(logprob: float | None) -> float:
    return min(logprob, 0.0) if logprob is not None and logprob > _IMPOSSIBLE else _IMPOSSIBLE


class _Function(_Part):
    name: str | None = None
    arguments: str | None = None


class _Call(_Part):
    index: int | None = None
    function: _Function = _Function()


class _CallNumbering:
    """Numbers one reply's calls from zero, whatever the engine's own numbers and ids."""

    def __init__(self, output_format: OutputFormat) -> None:
        self.count = 0
        self._most = None if output_format.parallel else 1
        self._numbers: dict[int | None, int] = {}

    def pieces(self, calls: list[_Call]) -> Iterator[ToolCall]:
        for call in calls:
            name = call.function.name or ""
            if name and (call.index is None or call.index not in self._numbers):
                self._numbers[call.index] = self.count
                self.count += 1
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
    stop_reason: Any = None  # vLLM's
    matched_stop: Any = None  # SGLang's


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
    sglext: Any = None
    verbose: Any = Field(None, alias="__verbose")  # llama.cpp's


class ReplyParser:
    """For one choice. Its methods raise EngineError."""

    def __init__(self, request: ChoiceRequest) -> None:
        self._request = request
        self._calls = _CallNumbering(output_format_of(request.prompt))
        described = request.described_tools
        self._described = DescribedCallReader(described) if described else None
        self._finish_reason = ""
        self._stop = ""
        self._usage: _Usage | None = None
        self._hits: int | None = None  # from SGLang's count for each tier of its cache
        self._tracing = TraceReader(request) if request.traced else None

    def feed(self, document: bytes | str) -> Delta | None:
        """Takes a whole body, or one event of a stream. The finish is kept for `finish`."""
        reply = _parse(document)
        self._usage = reply.usage or self._usage
        if reply.sglext and (tiers := at(reply.sglext, "cached_tokens_details")):
            self._hits = sum(count(at(tiers, tier)) or 0 for tier in ("device", "host", "storage"))
        if self._tracing:
            logprobs = reply.choices[0].logprobs if reply.choices else None
            self._tracing.feed(document, logprobs.by_spelling() if logprobs else [])
        if not reply.choices:
            return None
        choice = reply.choices[0]
        self._finish_reason = choice.finish_reason or self._finish_reason
        for said in (choice.stop_reason, choice.matched_stop, at(reply.verbose, "stopping_word")):
            if said and said in self._request.sampling.stop:
                self._stop = said
        message = choice.message or choice.delta or _Message()
        top = self._request.sampling.top_logprobs
        delta = Delta(
            index=self._request.index,
            text=choice.text or message.content or "",
            logprobs=choice.logprobs.entries(top) if choice.logprobs and top is not None else [],
            reasoning=message.reasoning_content or message.reasoning or "",
            calls=list(self._calls.pieces(message.tool_calls)) if message.tool_calls else [],
            token_count=1,
            looseness=self._request.looseness,
        )
        if not (delta.text or delta.reasoning or delta.logprobs or delta.calls):
            return None
        return self._described.read(delta) if self._described else delta

    def finish(self) -> tuple[Delta, Usage]:
        """Without both a finish reason and the usage, a reply has failed, however it ended."""
        finish = _FINISHES.get(self._finish_reason)
        if finish is None or (usage := self._usage) is None:
            raise EngineError("its reply ended before it was finished")
        called = self._calls.count and finish == "stop"
        last = Delta(
            index=self._request.index,
            finish="tool_calls" if called else finish,
            stop=self._stop,
            looseness=self._request.looseness,
        )
        if self._described:
            last = self._described.read(last)
        reasoning = at(usage.completion_tokens_details, "reasoning_tokens")
        hits = count(at(usage.prompt_tokens_details, "cached_tokens"))
        return last, Usage(
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
            cached_tokens=self._hits if hits is None else hits,
            reasoning_tokens=count(reasoning or usage.reasoning_tokens) or 0,
        )

    def trace(self, usage: Usage) -> Trace | None:
        return self._tracing.finish(usage.cached_tokens or 0) if self._tracing else None


def _parse(document: bytes | str) -> _Reply:
    try:
        reply = _Reply.model_validate_json(document)
    except ValidationError:
        raise EngineError("its reply is malformed") from None
    if reply.error or (reply.choices is None and reply.usage is None):
        # SGLang and vLLM refuse some requests only once their stream has begun.
        status = count(at(reply.error, "code") or reply.code)
        raise EngineError("its reply is an error", status, document)
    return reply
