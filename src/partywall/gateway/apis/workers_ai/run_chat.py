"""ai/run for Workers AI's newer models, which take and give chat completions."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import model_validator

from partywall.errors import RequestError
from partywall.gateway.apis.api_adapter import ModelCard
from partywall.gateway.apis.claims import ResponseClaims
from partywall.gateway.apis.openai.completion_bodies import ChatBody
from partywall.gateway.apis.openai.completion_renderers import ChatRenderer
from partywall.gateway.apis.openai.shapes import usage_of
from partywall.gateway.apis.renderer import receipt_of
from partywall.gateway.apis.workers_ai.ai_run import RunFields, RunRenderer, response_of
from partywall.gateway.apis.workers_ai.envelope import enveloped, failure_in_a_stream
from partywall.json_values import Json, at
from partywall.runtimes.events import Delta, Usage
from partywall.runtimes.job import Generation

# How their names begin there.
_CHAT_SHAPED = (
    "@cf/zai-org/",
    "@cf/moonshotai/",
    "@cf/deepseek-ai/deepseek-v4",
    "@cf/google/gemma-4",
    "@cf/nvidia/nemotron-3",
    "@cf/qwen/qwen3.8",
)


def is_chat_shaped(model: ModelCard) -> bool:
    usual = "chat" if model.name.startswith(_CHAT_SHAPED) else "text"
    return model.task == "generate" and (model.run_shape or usual) == "chat"


class RunChatBody(ChatBody, RunFields):
    model: str = ""  # the path names it

    refused = {"raw": "use /v1/completions under the same account"}

    @model_validator(mode="before")
    @classmethod
    def _prompt_as_a_message(cls, value: Any) -> Any:
        if isinstance(prompt := at(value, "prompt"), str) and value.get("messages") is None:
            return value | {"prompt": None, "messages": [{"role": "user", "content": prompt}]}
        return value

    def model_name(self, path_params: Mapping[str, str]) -> str:
        return path_params["model"]

    def generation(self) -> Generation:
        self.check_beside(self.messages)
        return super().generation()


class RunChatRenderer(ChatRenderer):
    as_sent = staticmethod(RunRenderer.as_sent)

    def whole(self, choices: list[Delta], usage: Usage) -> Json:
        # With `response`, a program that reads the older shape still has its reply.
        result = super().whole(choices, usage)
        result["response"] = response_of(choices[0], self.generation)
        return enveloped(result) | receipt_of(usage)

    def last_chunks(self, usage: Usage) -> Iterable[Json]:
        """As in the older shape, the last event has the usage, whatever was asked."""
        last = {**self._chunk_head, "choices": [], "response": "", "usage": usage_of(usage)}
        return [*self._held, last | receipt_of(usage)]

    def error_chunk(self, error: RequestError) -> Json:
        return failure_in_a_stream(error)

    @staticmethod
    def claims_in(parts: list[Any]) -> ResponseClaims:
        claims = ChatRenderer.claims_in([at(part, "result") or part for part in parts])
        # Whole, since a field that was added to it would otherwise pass for a proxy's.
        said = at(at(parts[0], "result") or parts[0], "response")
        claims.add("response", isinstance(said, dict | list) and repr(said))
        claims.add("failed", at(parts[0], "errors") or at(parts[0], "success") is False)
        return claims
