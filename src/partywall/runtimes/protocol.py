"""What the gateway asks of a runtime, and what it gets back."""

import secrets
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from typing import Any, Literal, NamedTuple, Protocol

from partywall.engine.options import FinishReason, Options
from partywall.isolation.domain import Domain
from partywall.runtimes.form import Form

State = Literal["starting", "serving", "refused", "quarantined"]


@dataclass(frozen=True, slots=True)
class Chat:
    """A message has `role` and `content`, and perhaps `name`, `tool_calls` or `tool_call_id`."""

    messages: Sequence[Mapping[str, Any]] = field(repr=False)
    form: Form = field(default_factory=Form)
    effort: str | None = None  # of reasoning


Prompt = Chat | str | list[int]


def param_of(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"


def form_of(prompt: Prompt) -> Form:
    return prompt.form if isinstance(prompt, Chat) else Form()


class Probing(NamedTuple):
    """Marks a request as the sentinel's, and aims it."""

    role: str
    replica: str | None
    replay_all: bool


@dataclass(slots=True)
class Tally:
    """What a request has cost so far, so that one that is cancelled can be charged."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Generation:
    """Choice `c` of prompt `p` has the index `p * choices + c`."""

    prompts: Sequence[Prompt] = field(repr=False)
    choices: int
    options: Options
    stream: bool = False
    # All else that can shape a response. The seed is short enough for JavaScript to keep.
    drawn_seed: int = field(default_factory=lambda: secrets.randbits(53), compare=False, repr=False)
    today: date = field(default_factory=lambda: datetime.now(UTC).date(), compare=False)
    id: str = field(default="", compare=False)
    probe: Probing | None = field(default=None, compare=False)
    affinity: str = field(default="", compare=False, repr=False)  # equal ones share a replica
    # The runtime keeps these two current.
    tally: Tally = field(default_factory=Tally, compare=False)
    replicas: list[str] = field(default_factory=list, compare=False)

    @property
    def seed(self) -> int:
        return self.drawn_seed if self.options.seed is None else self.options.seed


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


@dataclass(frozen=True, slots=True)
class Delta:
    """More of one choice. Its last delta has a finish reason."""

    index: int
    text: str = field(repr=False)
    logprobs: list[TokenLogprobs] = field(repr=False)
    finish: FinishReason | None
    reasoning: str = field(default="", repr=False)
    # Only from the embedded engine. The digest is of all the choice's logits so far.
    tokens: list[int] = field(default_factory=list, repr=False)
    digest: bytes = field(default=b"", repr=False)
    calls: list[ToolCall] = field(default_factory=list, repr=False)


def join_deltas(deltas: Sequence[Delta]) -> Delta:
    """Of one choice."""
    return Delta(
        deltas[0].index,
        "".join(delta.text for delta in deltas),
        [entry for delta in deltas for entry in delta.logprobs],
        deltas[-1].finish,
        "".join(delta.reasoning for delta in deltas),
        [token for delta in deltas for token in delta.tokens],
        deltas[-1].digest,
        _join_calls(call for delta in deltas for call in delta.calls),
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


@dataclass(frozen=True, slots=True)
class Usage:
    """The last event of a generation that succeeded."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int | None  # None: the engine does not say
    receipt: dict[str, Any] | None = field(default=None, repr=False)
    reasoning_tokens: int = 0


Event = Delta | Usage


@dataclass(frozen=True, slots=True)
class ReplicaStatus:
    url: str
    state: State
    cause: str | None
    warnings: list[str]
    reuses: bool  # its cache
    started: float  # 0: not known


@dataclass(frozen=True, slots=True)
class Status:
    """For the operator, and never for a tenant."""

    runtime: str
    state: State
    context: int
    cause: str | None = None
    replicas: Sequence[ReplicaStatus] = ()


class CachePolicy(Protocol):
    """A tenant's settings. A new secret means that what was cached under the old one must go."""

    @property
    def cache_secret(self) -> bytes: ...
    @property
    def cache_reserve(self) -> int: ...


class Runtime(Protocol):
    @property
    def state(self) -> State: ...

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its completion may have together."""

    def status(self) -> Status: ...

    async def start(self) -> None: ...

    def set_tenants(self, tenants: Mapping[str, CachePolicy]) -> None: ...

    def wipe(self) -> None:
        """Ends what is under way, and erases what is cached, as far as this runtime can."""

    def generate(self, domain: Domain, generation: Generation) -> AsyncGenerator[Event, None]:
        """Raises RequestError; for bad input, before the first event. Closing it cancels."""

    async def close(self) -> None: ...
