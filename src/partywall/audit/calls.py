"""What the probes send, what comes back, and the one method that carries it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from partywall.json_values import Json

Account = Literal["A", "B"]

CHAT = "chat/completions"
TEXT = "completions"
MODELS = "models"
EMBEDDINGS = "embeddings"
RERANK = "rerank"

BEARER = "authorization"


@dataclass(frozen=True, slots=True)
class Call:
    account: Account
    path: str  # below the base URL; with a leading slash, below the server's root
    body: Json | None = field(default=None, repr=False)  # None: a GET
    headers: Mapping[str, str] = field(default_factory=dict)
    # Ways of hanging up early, as callers do.
    leave_after_pieces: int | None = None
    leave_after_seconds: float | None = None
    key_header: str = BEARER


@dataclass(slots=True)
class Reply:
    """It may hold a stranger's text, so it stays in memory and nothing prints it."""

    status: int = 0  # 0: none came
    seconds: float = 0.0
    failure: str | None = None  # in our own words
    was_sent: bool = True  # False: the API has no such request
    left_early: bool = False
    retry_after: float | None = None
    text: str = field(default="", repr=False)  # with its reasoning, if that is shown
    has_answer: bool = False  # any text beside reasoning
    is_complete: bool = False  # it is known to have ended before its limit
    # Every string in the headers and the body.
    strings: list[str] = field(default_factory=list, repr=False)
    ids: list[str] = field(default_factory=list, repr=False)
    # For each token, the likeliest candidates and their logprobs.
    candidates: list[dict[str, float]] = field(default_factory=list, repr=False)
    document: Any = field(default=None, repr=False)  # the JSON, unless it was a stream
    choices: int = 0
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    bills_cache_writes: bool = False

    @property
    def ok(self) -> bool:
        return self.status == 200 and self.failure is None

    @property
    def refused(self) -> bool:
        """The server understood, and said no."""
        return 400 <= self.status < 500 and self.status not in (408, 429)

    @property
    def trouble(self) -> str:
        return self.failure or f"HTTP {self.status}"


class Transport(Protocol):
    async def send(self, call: Call) -> Reply:
        """Once, with no retry. A failure is a Reply too."""
