"""The fields that say how much a model thinks, and which of its past thoughts it is shown."""

from typing import Literal

from partywall.errors import RequestError
from partywall.gateway.apis.fields import Fields
from partywall.runtimes.job import TemplateOptions

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class TemplateKwargs(Fields):
    """Only these, since others can replace the template, the messages or the tools."""

    enable_thinking: bool | None = None  # GLM, Qwen
    thinking: bool | None = None  # DeepSeek, Kimi
    clear_thinking: bool | None = None  # GLM
    preserve_thinking: bool | None = None  # Qwen
    reasoning_effort: Effort | None = None


class ThinkingSwitch(Fields):
    """As Z.ai's API has it."""

    type: Literal["enabled", "disabled"] | None = None
    clear_thinking: bool | None = None

    def kwargs(self) -> TemplateKwargs:
        enabled = None if self.type is None else self.type == "enabled"
        return TemplateKwargs(
            enable_thinking=enabled, thinking=enabled, clear_thinking=self.clear_thinking
        )


class ThinkingFields(Fields):
    chat_template_kwargs: TemplateKwargs | None = None
    thinking: ThinkingSwitch | None = None

    def template_options(self, effort: Effort | None) -> TemplateOptions:
        """Raises RequestError if the request says one thing in two ways that differ."""
        options = _given_in(self.chat_template_kwargs)
        switched = _given_in(self.thinking.kwargs() if self.thinking else None)
        for name, value in ({"reasoning_effort": effort} | switched).items():
            if value is not None and options.get(name, value) != value:
                param = f"chat_template_kwargs.{name}"
                message = f"`{param}` contradicts another field; give only one."
                raise RequestError(message, param=param, code="invalid_value")
        return options | switched


def _given_in(kwargs: TemplateKwargs | None) -> dict[str, bool | str]:
    return kwargs.model_dump(exclude_none=True) if kwargs else {}
