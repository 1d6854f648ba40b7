"""ChatOptions has what a chat takes beside its messages and sampling, on several routes."""

from pydantic import Field

from partywall.errors import RequestError
from partywall.gateway.apis.structured_outputs import StructuredFields
from partywall.gateway.apis.thinking import Effort, ThinkingFields
from partywall.gateway.apis.tools import AnyToolChoice, Tools, with_tools
from partywall.json_values import Json
from partywall.runtimes.job import Chat


class ChatOptions(StructuredFields, ThinkingFields):
    tools: Tools = Field(default_factory=list)
    tool_choice: AnyToolChoice | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    refused = {
        "functions": "use `tools`",
        "function_call": "use `tool_choice`",
        "documents": "put their text in a message",
        "add_special_tokens": "the chat template writes them; to write your own, send text",
    }

    def chat(self, messages: list[Json]) -> Chat:
        """Raises RequestError if the fields do not go together."""
        if self.add_generation_prompt == self.continue_final_message:
            message = "`add_generation_prompt` must be the opposite of `continue_final_message`."
            raise RequestError(message, param="add_generation_prompt")
        wanted = with_tools(
            self.reply_format(), self.tools, self.tool_choice, self.parallel_tool_calls
        )
        effort = self.effort(self.reasoning_effort)
        chat = Chat(messages, wanted, effort, self.template_options(effort))
        return chat.continued("continue_final_message") if self.continue_final_message else chat
