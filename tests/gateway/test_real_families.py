"""Tool calls and reasoning on each family's real weights, with every receipt computed again."""

import json

import pytest

from harness.models import GRANITE, MIXTURE, SMOLLM3
from harness.partywall import partywall
from partywall.api import verify
from tests.support.clients import sdk, user
from tests.support.forms import AS_PLACE, TOOLS
from tests.support.scripted import BOTH_CITIES

pytestmark = pytest.mark.long


class Conversation:
    def __init__(self, server):
        self._server = server
        self.exchanges = []

    def ask(self, messages, **fields):
        request = {"model": self._server.model, "messages": messages, "temperature": 0}
        request |= {"max_tokens": 600, **fields}
        completions = sdk(self._server).with_options(timeout=900).chat.completions
        response = json.loads(completions.with_raw_response.create(**request).text)
        self.exchanges.append((request, response))
        return response["choices"][0]["message"]

    def verify(self):
        for request, response in self.exchanges:
            assert verify(request, response)["match"]


def calls_in(message):
    functions = [call["function"] for call in message.get("tool_calls") or []]
    return [(one["name"], json.loads(one["arguments"])) for one in functions]


@pytest.mark.parametrize(
    ("model", "weights"), [(GRANITE, "bf16"), (MIXTURE, "bf16"), (SMOLLM3, "q8")]
)
def test_a_model_calls_tools_and_uses_their_results(model, weights):
    fields = {"tools": TOOLS, "reasoning_effort": "none"}
    with partywall(model, "--context", 2048, "--cache-mb", 400, "--weights", weights) as server:
        chat = Conversation(server)
        one = chat.ask(user("What time is it in Oslo?"), **fields)
        messages = user("Get the time in Oslo, and also get the time in Lima.")
        both = chat.ask(messages, **fields)
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": time}
            for call, time in zip(both.get("tool_calls", []), ("14:25", "08:25"), strict=False)
        ]
        answer = chat.ask([*messages, both, *results], **fields)
    assert calls_in(one) == BOTH_CITIES[:1]
    assert calls_in(both) == BOTH_CITIES
    assert "8:25" in answer["content"]
    chat.verify()


def test_smollm3_thinks_before_an_answer_a_call_and_json():
    with partywall(SMOLLM3, "--context", 2048, "--cache-mb", 400, "--weights", "q8") as server:
        chat = Conversation(server)
        brief = [{"role": "system", "content": "Think very briefly. /think"}]
        said = chat.ask([*brief, *user("What is 2 + 3?")])
        made = chat.ask([*brief, *user("What time is it in Oslo?")], tools=TOOLS)
        held = chat.ask([*brief, *user("Name Peru's capital.")], response_format=AS_PLACE)
    assert "5" in said["content"]
    assert calls_in(made) == BOTH_CITIES[:1]
    assert json.loads(held["content"]) == {"city": "Lima"}
    for message in (said, made, held):
        assert message["reasoning_content"].strip()
        assert "think>" not in message["reasoning_content"] + (message["content"] or "")
    chat.verify()
