"""Cloudflare's SDK on ai/run, which answers in the older shape or as a chat completion."""

import json
from itertools import product

import pytest

from partywall.api import verify
from partywall.engine.tokenizer import Tokenizer
from tests.gateway.test_clients import workers_ai
from tests.support.clients import events_in, user
from tests.support.forms import ARGUMENTS, PLACE, TOOLS
from tests.support.inside import served_in_process
from tests.support.marks import briefly_only
from tests.support.scripted import BOTH_CITIES, THOUGHT, using_tools

ASK = user("Time in Oslo and Lima?")
OLDER = "@cf/meta/llama-3.1-8b-instruct"
NEWER = "@cf/zai-org/glm-5.3"
AS_PLACE = {"type": "json_schema", "json_schema": PLACE}


@pytest.fixture(scope="module", params=[OLDER, NEWER], ids=["older", "chat"])
def qwen(request, tmp_path_factory):
    with using_tools(tmp_path_factory.mktemp("qwen"), name=request.param) as server:
        yield server


@pytest.fixture(scope="module", params=[(NEWER, "text"), (OLDER, "chat")], ids=["older", "chat"])
def plain(request, tiny_folder, tmp_path_factory):
    """Each has the shape that its config gives it, against its name."""
    name, shape = request.param
    with served_in_process(
        tiny_folder, tmp_path_factory.mktemp("data"), name, run_shape=shape
    ) as server:
        server.is_a_chat = shape == "chat"
        yield server


def whole(server, **fields):
    return workers_ai(server).run(server.model, account_id="a", **fields)


def streamed(server, **fields):
    ai = workers_ai(server).with_streaming_response
    with ai.run(server.model, account_id="a", **fields | {"stream": True}) as stream:
        return "\n".join(stream.iter_lines())


def said_in(result):
    """The older shape has no message around what it says."""
    (choice,) = result.get("choices") or [{"message": result}]
    return choice.get("message", choice.get("delta"))


def call_in(made):
    if function := made.get("function"):
        return function["name"], json.loads(function["arguments"])
    return made["name"], made["arguments"]


def test_a_model_s_name_gives_its_shape(qwen):
    for fields in ({"messages": ASK}, {"prompt": "Time?"}):
        result = whole(qwen, **fields)
        assert (result["response"], said_in(result)["reasoning"]) == ("It is late.", THOUGHT)
        assert (result.get("object") == "chat.completion") == (qwen.model == NEWER)
    text = streamed(qwen, messages=ASK)
    *pieces, last = events_in(text)
    field = "content" if qwen.model == NEWER else "response"
    assert "".join(said_in(piece).get(field, "") for piece in pieces) == "It is late."
    assert last["usage"]["completion_tokens"] == result["usage"]["completion_tokens"]
    assert text.strip().endswith("[DONE]")


def test_parallel_calls_and_their_results(qwen):
    calls = said_in(whole(qwen, messages=ASK, tools=TOOLS))["tool_calls"]
    assert list(map(call_in, calls)) == BOTH_CITIES
    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": call_in(c)[1]["city"]} for c in calls
    ]
    history = [*ASK, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
    assert whole(qwen, messages=history, tools=TOOLS)["response"] == "It is Oslo and Lima."
    assert [qwen.prompts[-1].count(arguments) for arguments in ARGUMENTS] == [1, 1]


def test_a_result_may_come_back_as_cloudflare_s_guide_has_it(qwen):
    made = said_in(whole(qwen, messages=ASK, tools=TOOLS))["tool_calls"][0]
    history = [*ASK, {"role": "assistant", "content": json.dumps(made)}]
    history += [{"role": "tool", "name": "get_time", "content": "noon"}]
    assert whole(qwen, messages=history, tools=TOOLS)["response"] == "It is noon."


def test_streamed_calls_are_told_apart_by_index_and_id(qwen):
    calls = {}
    for event in events_in(streamed(qwen, messages=ASK, tools=TOOLS)):
        for piece in said_in(event).get("tool_calls", []):
            first = calls.setdefault(piece["index"], piece)
            if first is not piece:
                first["function"]["arguments"] += piece["function"]["arguments"]
    assert {index: call_in(made) for index, made in calls.items()} == dict(enumerate(BOTH_CITIES))
    assert len({made["id"] for made in calls.values()}) == 2


def test_json_mode(plain):
    result = whole(plain, messages=ASK, response_format=AS_PLACE, seed=1)
    assert ("choices" in result) == plain.is_a_chat
    parsed = json.loads(said_in(result)["content"]) if plain.is_a_chat else result["response"]
    assert parsed == result["response"]
    assert parsed in map(json.loads, ARGUMENTS)


def test_a_chunk_s_size_does_not_show_its_text_s(plain, tiny_folder):
    def sizes(letter):
        (token,) = Tokenizer(tiny_folder).encode(letter, add_special_tokens=False)
        text = streamed(plain, messages=ASK, max_tokens=1, extra_body={"logit_bias": {token: 100}})
        return [len(line) for line in text.splitlines() if f":{json.dumps(letter)}" in line]

    # In JSON, the second takes six characters.
    assert sizes("q") == sizes("\x01") != []


KINDS = {
    "text": {"max_tokens": 9},
    "json": {"response_format": AS_PLACE},
    "call": {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
}


@pytest.mark.parametrize(
    ("kind", "stream"),
    briefly_only([("json", False), ("call", True)], of=product(KINDS, [False, True])),
)
def test_what_the_sdk_gives_verifies_unless_it_was_changed(plain, kind, stream):
    request = {"messages": ASK, "max_tokens": 150, "seed": 1, **KINDS[kind]}
    request |= {"stream": True} if stream else {}
    sent = {"messages": ASK, "extra_body": request}  # the SDK lacks some of the fields
    response = events_in(streamed(plain, **sent)) if stream else whole(plain, **sent)
    assert verify(request, response)["match"]
    last = response[-1] if stream else response
    said = last["response"]
    last["response"] = f"{said} And more." if isinstance(said, str) else said | {"more": 1}
    assert not verify(request, response)["match"]
