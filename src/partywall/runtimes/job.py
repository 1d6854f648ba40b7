"""A job is one request, in no API's words. It never changes: what came of it is its Outcome.

Its generation is what the caller chose, as an API parsed it. The gateway adds the rest, so no API
can choose a tenant or a domain.
"""

import enum
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from typing import Any, NamedTuple

from partywall.engine.sampling_params import SamplingParams
from partywall.errors import RequestError
from partywall.isolation.domain import Domain
from partywall.json_values import Json
from partywall.money import FREE, Amount, Price
from partywall.runtimes.events import Usage
from partywall.runtimes.output_format import FREE_TEXT, OutputFormat
from partywall.runtimes.pooling_params import PoolingParams
from partywall.values import immutable

TemplateOptions = Mapping[str, int | str]


@immutable
class Chat:
    """A message has `role` and `content`.

    It may also have `name`, `tool_calls`, `tool_call_id` or `reasoning_content`.
    """

    messages: Sequence[Mapping[str, Any]] = field(repr=False)
    output_format: OutputFormat = FREE_TEXT
    effort: str | None = None  # of reasoning
    template_options: TemplateOptions = field(default_factory=dict)
    # Set by a runtime that knows the template to read that role. Many drop it without a word.
    keeps_developer: bool = False
    is_continued: bool = False  # the reply goes on from the last message, which is the assistant's

    def continued(self, param: str) -> "Chat":
        """Raises RequestError, naming the field that asked for it."""
        *earlier, last = self.messages
        wanted = self.output_format
        if last["role"] != "assistant" or "tool_calls" in last or not earlier:
            message = f"`{param}` needs messages that end with the assistant's text, after others."
            raise RequestError(message, param=param)
        if not last["content"]:
            return replace(self, messages=earlier)
        if wanted.schema or wanted.pattern or wanted.must_call:
            message = "A reply that has been begun cannot be held to a schema, or made to call."
            raise RequestError(message, param=param)
        return replace(self, is_continued=True)

    @property
    def has_developer(self) -> bool:
        return any(message["role"] == "developer" for message in self.messages)

    def template_messages(self) -> list[Json]:
        """Copies, with the reasoning under both of the names that templates read."""
        messages = [dict(message) for message in self.messages]
        for message in messages:
            if message["role"] == "developer" and not self.keeps_developer:
                message["role"] = "system"
            if "reasoning_content" in message:
                message["reasoning"] = message["reasoning_content"]
        return messages


Prompt = Chat | str | list[int]


def param_of(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"


def output_format_of(prompt: Prompt) -> OutputFormat:
    return prompt.output_format if isinstance(prompt, Chat) else FREE_TEXT


@immutable
class Generation:
    """All that may shape a reply, beside the model. Choice `c` of prompt `p` is `p * n + c`."""

    prompts: Sequence[Prompt] = field(repr=False)
    n: int  # choices for each prompt
    sampling: SamplingParams
    stream: bool = False
    text_format: OutputFormat = FREE_TEXT  # for prompts that are not chats
    pooling: PoolingParams | None = None  # for an encoder, which samples nothing
    only_counts: bool = False  # its prompt's tokens. That costs nothing
    # For a caller who gave none. It is short enough for JavaScript to keep.
    drawn_seed: int = field(default_factory=lambda: secrets.randbits(53), compare=False, repr=False)
    # A chat template may print it.
    today: date = field(default_factory=lambda: datetime.now(UTC).date(), compare=False)

    @property
    def seed(self) -> int:
        return self.drawn_seed if self.sampling.seed is None else self.sampling.seed

    @property
    def output_format(self) -> OutputFormat:
        """A chat is its request's only prompt."""
        return output_format_of(self.prompts[0]) or self.text_format

    @property
    def choice_count(self) -> int:
        return len(self.prompts) * self.n


class CheckTime(enum.Enum):
    NEVER = enum.auto()
    AFTER_SENDING = enum.auto()
    BEFORE_SENDING = enum.auto()  # replay = "hold"


class ProbeRoute(NamedTuple):
    """Marks a job as the sentinel's, and aims it at one replica, even a quarantined one."""

    role: str
    replica: str | None
    verify_all: bool


@dataclass(frozen=True, slots=True)
class Job:
    id: str
    domain: Domain
    model: str
    role: str  # which of the model's deployments runs it
    generation: Generation
    affinity: str = field(default="", repr=False)  # within a domain, equal ones share a replica
    probe: ProbeRoute | None = None
    check: CheckTime = CheckTime.NEVER  # an upstream runtime traces a reply that will be checked
    key_id: str = ""
    price: Price = FREE  # as it was when the request came

    @property
    def tenant(self) -> str:
        return self.domain.tenant

    def cost_of(self, usage: Usage) -> Amount:
        return self.price.cost(
            usage.prompt_tokens, usage.cached_tokens or 0, usage.completion_tokens
        )

    @property
    def is_live(self) -> bool:
        """Whether its reply goes out as it is made."""
        return self.generation.stream and self.check is not CheckTime.BEFORE_SENDING
