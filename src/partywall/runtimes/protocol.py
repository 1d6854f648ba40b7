"""What the gateway asks of a runtime, and what it gets back."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from partywall.engine.options import FinishReason, Options
from partywall.isolation.domain import Domain

State = Literal["starting", "serving", "refused", "quarantined"]


@dataclass(frozen=True, slots=True)
class Chat:
    messages: Sequence[Mapping[str, str]] = field(repr=False)


Prompt = Chat | str | list[int]


def param_of(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"


@dataclass(frozen=True, slots=True)
class Generation:
    """Choice `c` of prompt `p` has the index `p * choices + c`."""

    prompts: Sequence[Prompt] = field(repr=False)
    choices: int
    options: Options
    stream: bool = False


class Candidate(NamedTuple):
    spelling: bytes
    logprob: float


class TokenLogprobs(NamedTuple):
    spelling: bytes
    logprob: float | None  # None for the first token of an echoed prompt
    top: list[Candidate]


@dataclass(frozen=True, slots=True)
class Delta:
    """More of one choice. Its last delta has a finish reason."""

    index: int
    text: str = field(repr=False)
    logprobs: list[TokenLogprobs] = field(repr=False)
    finish: FinishReason | None
    reasoning: str = field(default="", repr=False)


@dataclass(frozen=True, slots=True)
class Usage:
    """The last event of a generation that succeeded."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int | None  # None: the engine does not say


Event = Delta | Usage


@dataclass(frozen=True, slots=True)
class ReplicaStatus:
    url: str
    state: State
    cause: str | None
    warnings: list[str]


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

    def generate(self, domain: Domain, generation: Generation) -> AsyncGenerator[Event, None]:
        """Raises RequestError; for bad input, before the first event. Closing it cancels."""

    async def close(self) -> None: ...
