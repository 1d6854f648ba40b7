"""What a runtime says as it runs a job. These immutable events are all that ever comes back.

The order is: SentTo, if the runtime has replicas; PromptCounted; any number of Deltas; and, if the
job succeeds, perhaps Traced, and then Usage. No engine sees the prompt before the first of these.
If a replica fails while nothing has been sent to the caller, it begins again with another SentTo.
"""

from collections.abc import AsyncGenerator, Iterable, Sequence
from dataclasses import field
from typing import Literal, NamedTuple

from partywall.engine.sampling_params import FinishReason, SamplingParams
from partywall.json_values import Json
from partywall.values import immutable

# From the weakest to the strongest. docs/isolation.md says what each promises.
Protection = Literal["partitioned", "guarded", "exact"]


@immutable
class SentTo:
    """From here on, this replica may have seen the prompt."""

    replica: str
    protection: Protection = "partitioned"


@immutable
class PromptCounted:
    """What the prompts cost if the caller now leaves. Upstream, it may be an estimate."""

    tokens: int


class Candidate(NamedTuple):
    spelling: bytes
    logprob: float


class TokenLogprobs(NamedTuple):
    spelling: bytes
    logprob: float | None  # None for the first token of an echoed prompt
    top: list[Candidate]


class ToolCall(NamedTuple):
    """More of one call. Only its first piece has the name."""

    number: int
    name: str
    arguments: str


@immutable
class Delta:
    """More of one choice. Its last delta has a finish reason."""

    index: int
    text: str = field(default="", repr=False)
    logprobs: list[TokenLogprobs] = field(default_factory=list, repr=False)
    finish: FinishReason | None = None
    reasoning: str = field(default="", repr=False)
    calls: list[ToolCall] = field(default_factory=list, repr=False)
    token_count: int = 0  # upstream, each piece of a stream is taken for one token
    stop: str = field(default="", repr=False)  # the stop string that ended it, if that is known
    looseness: int = 0  # how far its schemas had to be loosened
    pooled: bytes = field(default=b"", repr=False)  # an encoder's vector or score, in binary32
    # Only from the embedded engine. The digest is of all the choice's logits so far.
    tokens: list[int] = field(default_factory=list, repr=False)
    digest: bytes = field(default=b"", repr=False)

    @property
    def logprob_count(self) -> int:
        return sum(1 + len(token.top) for token in self.logprobs) if self.logprobs else 0


@immutable
class Usage:
    """The tokens that a job took."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int | None = 0  # None: the engine does not say
    reasoning_tokens: int = 0
    counted_tokens: int = 0  # of a prompt that was only counted
    receipt: Json | None = field(default=None, repr=False)
    seconds_queued: float = field(default=0, compare=False)  # in the embedded engine

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class Trace(NamedTuple):
    """One choice in an upstream engine's own tokens, with its top logprobs by their spelling."""

    prompt: list[int]
    reply: list[int]
    logprobs: list[dict[str, float]]  # SGLang's stream leaves out those of a token with no text
    spellings: list[str]  # of the token that each of those belongs to
    cached_tokens: int
    sampling: SamplingParams
    constrained: bool  # by a grammar, perhaps

    def __repr__(self) -> str:
        return "Trace(...)"


@immutable
class Traced:
    """What a reply's re-scoring needs. A choice has None if the engine left some of that out."""

    replica: str
    traces: Sequence[Trace | None]


class Shape(NamedTuple):
    """All of a request that the sentinel imitates, and none of its content."""

    prompt_tokens: int
    cached_tokens: int = 0
    reply_tokens: int = 0
    choices: int = 1
    stream: bool = False


Event = SentTo | PromptCounted | Delta | Traced | Usage
Events = AsyncGenerator[Event, None]


def join_deltas(deltas: Sequence[Delta]) -> Delta:
    """Of one choice."""
    if len(deltas) == 1 and not deltas[0].calls:
        return deltas[0]
    return Delta(
        index=deltas[0].index,
        text="".join(delta.text for delta in deltas),
        logprobs=[entry for delta in deltas for entry in delta.logprobs],
        finish=deltas[-1].finish,
        reasoning="".join(delta.reasoning for delta in deltas),
        calls=_join_calls(call for delta in deltas for call in delta.calls),
        token_count=sum(delta.token_count for delta in deltas),
        stop=deltas[-1].stop,
        looseness=deltas[-1].looseness,
        pooled=deltas[-1].pooled,
        tokens=[token for delta in deltas for token in delta.tokens],
        digest=deltas[-1].digest,
    )


def _join_calls(pieces: Iterable[ToolCall]) -> list[ToolCall]:
    calls: dict[int, list[ToolCall]] = {}
    for piece in pieces:
        calls.setdefault(piece.number, []).append(piece)
    return [p[0]._replace(arguments="".join(c.arguments for c in p)) for p in calls.values()]


def join_by_choice(deltas: Iterable[Delta]) -> dict[int, Delta]:
    parts: dict[int, list[Delta]] = {}
    for delta in deltas:
        parts.setdefault(delta.index, []).append(delta)
    return {index: join_deltas(parts[index]) for index in sorted(parts)}
