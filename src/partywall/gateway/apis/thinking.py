"""The fields that say how much a model thinks, and which of its past thoughts it is shown."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from partywall.errors import RequestError
from partywall.gateway.apis.fields import Fields
from partywall.runtimes.job import TemplateOptions

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class TemplateKwargs(Fields):
    """Only these, since others can replace the template, the messages or the tools."""

    model_config = ConfigDict(extra="forbid")

    enable_thinking: bool | None = None  # GLM, Qwen
    thinking: bool | None = None  # DeepSeek, Kimi
    clear_thinking: bool | None = None  # GLM
    preserve_thinking: bool | None = None  # Qwen
    drop_thinking: bool | None = None  # DeepSeek
    truncate_history_thinking: bool | None = None  # Nemotron
    low_effort: bool | None = None  # Nemotron
    force_nonempty_content: bool | None = None  # Nemotron
    thinking_budget: Annotated[int, Field(ge=-1, lt=2**31)] | None = None  # Seed
    reasoning_effort: Effort | None = None


def switched(enabled: bool | None) -> dict[str, bool]:
    """Templates know the switch by either name."""
    return {} if enabled is None else {"enable_thinking": enabled, "thinking": enabled}


class ThinkingSwitch(Fields):
    """As Z.ai's API has it, and Anthropic's."""

    type: Literal["enabled", "disabled", "adaptive", "between_tools"] | None = None
    clear_thinking: bool | None = None

    harmless = frozenset({"budget_tokens", "display"})

    def options(self) -> dict[str, bool]:
        kept = {} if self.clear_thinking is None else {"clear_thinking": self.clear_thinking}
        return switched(None if self.type is None else self.type != "disabled") | kept


class ReasoningOptions(Fields):
    """As the Responses API has it, and OpenRouter."""

    effort: Effort | None = None
    enabled: bool | None = None
    summary: str = "auto"  # the reasoning is given whole

    harmless = frozenset({"generate_summary", "context", "mode", "experimental"})
    harmless |= {"max_tokens", "exclude"}

    def passed_over(self) -> Iterator[str]:
        yield from super().passed_over()
        if self.summary != "auto":
            yield "summary"


class ThinkingFields(Fields):
    """Their methods raise RequestError if the request says one thing in two ways that differ."""

    chat_template_kwargs: TemplateKwargs | None = None
    thinking: ThinkingSwitch | None = None
    reasoning: ReasoningOptions | None = None
    enable_thinking: bool | None = None  # Alibaba's

    def effort(self, stated: Effort | None = None) -> Effort | None:
        nested = self.reasoning.effort if self.reasoning else None
        if stated and nested and stated != nested:
            raise _contradiction("reasoning.effort")
        return stated or nested

    def template_options(self, effort: Effort | None) -> TemplateOptions:
        kwargs = self.chat_template_kwargs
        options = kwargs.model_dump(exclude_none=True) if kwargs else {}
        if effort and options.get("reasoning_effort", effort) != effort:
            raise _contradiction("chat_template_kwargs.reasoning_effort")
        others = [
            self.thinking.options() if self.thinking else {},
            switched(self.reasoning.enabled if self.reasoning else None),
            switched(self.enable_thinking),
        ]
        for name, value in (pair for one in others for pair in one.items()):
            if options.setdefault(name, value) != value:
                raise _contradiction(f"chat_template_kwargs.{name}" if kwargs else name)
        return options


def _contradiction(param: str) -> RequestError:
    message = f"`{param}` contradicts another field; give only one."
    return RequestError(message, param=param, code="invalid_value")
