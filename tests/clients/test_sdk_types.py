"""All that the SDKs can send is served, passed over or refused, and each by a decision.

When a new version of an SDK fails here, put what is named in one of its body's tables.
"""

from pkgutil import resolve_name
from typing import Literal, Required

import pytest
from typing_extensions import TypedDict

from partywall.gateway.apis.anthropic.message_body import CountBody, MessageBody
from partywall.gateway.apis.openai.completion_bodies import ChatBody, TextBody
from partywall.gateway.apis.openai.embeddings import EmbeddingsBody
from partywall.gateway.apis.openai.response_body import ResponseBody
from tests.support.sdk_types import undecided_in

CREATE = "completion_create_params:CompletionCreateParams"
BODIES = {
    f"openai.types.chat.{CREATE}Streaming": ChatBody,
    f"openai.types.{CREATE}Streaming": TextBody,
    "openai.types.responses.response_create_params:ResponseCreateParamsStreaming": ResponseBody,
    "openai.types:EmbeddingCreateParams": EmbeddingsBody,
    "anthropic.types.message_create_params:MessageCreateParamsStreaming": MessageBody,
    "anthropic.types.beta.message_create_params:MessageCreateParamsStreaming": MessageBody,
    "anthropic.types:MessageCountTokensParams": CountBody,
    "anthropic.types.beta:MessageCountTokensParams": CountBody,
}
SENT_AS_HEADERS = {"betas", "user_profile_id", "workspace_id"}
# A JSON schema, and another server's summary of its thoughts.
FREE_IN_FORM = (".input_schema(object)", ".summary[](summary_text)")


@pytest.mark.parametrize("name", BODIES)
def test_every_field_and_value_has_been_decided_on(name):
    needed = {"model": "a", "input": "a"} if BODIES[name] is ResponseBody else {}
    found = undecided_in(resolve_name(name), BODIES[name], **needed)
    excused = SENT_AS_HEADERS | {place for place in found if place.endswith(FREE_IN_FORM)}
    assert [f"{place}: {found[place]}" for place in found if place not in excused] == []


class Hologram(TypedDict):
    type: Required[Literal["hologram"]]


class Text(TypedDict, total=False):
    type: Required[Literal["text"]]
    text: Required[str]
    colour: str
    cache_control: Hologram  # passed over, with all that is in it


class Message(TypedDict):
    role: Required[Literal["user", "oracle"]]
    content: Required[str | list[Text | Hologram]]


class Request(TypedDict, total=False):
    model: Required[str]
    messages: Required[list[Message]]
    tools: list[Hologram]
    telepathy: bool
    top_q: float
    user: Literal["anonymous"]
    logit_bias: dict[str, int]
    reasoning_effort: Literal["low", "heroic"] | None
    audio: Hologram  # refused, with the way out


def test_what_a_later_sdk_adds_would_be_named():
    found = undecided_in(Request, ChatBody)
    assert found.keys() == {
        "telepathy",
        "top_q",
        "user=anonymous",
        "reasoning_effort=heroic",
        "tools[](hologram)",
        "messages[](user).role=oracle",
        "messages[](user).content[](hologram)",
        "messages[](user).content[](text).colour",
    }
    assert found["telepathy"] == "nothing declares telepathy"
