"""Tool calls, JSON and reasoning on the embedded engine."""

import json

import jsonschema
import pytest

from harness.models import LARGE
from harness.partywall import partywall
from tests.support.clients import call, sdk, user
from tests.support.forms import ARGUMENTS, AS_PLACE, ONE_CALL, PLACE, TOOLS, TWO_CITIES, chained
from tests.support.scripted import saying
from tests.support.tiny import TEMPLATE

CHAT = "/v1/chat/completions"
TAGGED_CALL = f'<tool_call>\n{{"name": "get_time", "arguments": {ARGUMENTS[0]}}}\n</tool_call>'
THINKS = TEMPLATE + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
CALLS_BARELY = '{# tool_calls have "parameters" #}{{ tools | tojson }}' + TEMPLATE


def chat(server, messages=None, **fields):
    return sdk(server).chat.completions.create(
        model=server.model, messages=messages or user("Hi"), **{"temperature": 0, **fields}
    )


def streamed(server, messages=None, **fields):
    with sdk(server).chat.completions.stream(
        model=server.model, messages=messages or user("Hi"), temperature=0, **fields
    ) as stream:
        return stream.get_final_completion().choices[0]


def calls_of(choice):
    return [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or []]


def test_streamed_calls_have_indexes_ids_and_their_own_finish(server):
    chunks = chat(server, TWO_CITIES, tools=TOOLS, tool_choice="required", stream=True)
    choices = [chunk.choices[0] for chunk in chunks]
    pieces = [piece for choice in choices for piece in choice.delta.tool_calls or []]
    by_index = [[piece for piece in pieces if piece.index == index] for index in (0, 1)]
    assert ["".join(p.function.arguments for p in one) for one in by_index] == ARGUMENTS
    assert len({one[0].id for one in by_index}) == len([p for p in pieces if p.id]) == 2
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["tool_calls"]
    assert not any(choice.delta.content for choice in choices)


def test_the_choice_of_tools(server):
    def calls(**fields):
        return calls_of(
            chat(
                server, TWO_CITIES, **{"tools": TOOLS, "tool_choice": "required", **fields}
            ).choices[0]
        )

    assert calls() == [("get_time", arguments) for arguments in ARGUMENTS]
    assert len(calls(parallel_tool_calls=False)) == len(calls(**ONE_CALL)) == 1
    assert calls(tool_choice="none", max_tokens=30) == []


@pytest.mark.long
def test_a_larger_model_calls_tools_of_its_own_accord():
    with partywall(LARGE, "--context", 1024) as server:
        choice = streamed(server, user("Time in Oslo?"), tools=TOOLS, max_tokens=100)
    assert calls_of(choice) == [("get_time", ARGUMENTS[0])]


def test_a_tools_result_reaches_the_model(server):
    def logprob(result):
        history = [*TWO_CITIES[:3], TWO_CITIES[3] | {"content": result}]
        return chat(server, history, max_tokens=1, logprobs=True).choices[0].logprobs.content[0]

    assert logprob("06:00").logprob != logprob("07:00").logprob


SHAPE = {
    "type": "object",
    "properties": {
        "places": {"type": "array", "items": {"$ref": "#/$defs/place"}, "maxItems": 3},
        "code": {"type": "string", "pattern": "^é[a-z]{2}🌍$"},
        "count": {"anyOf": [{"type": "integer", "minimum": 3, "maximum": 40}, {"type": "null"}]},
    },
    "required": ["places", "code", "count"],
    "additionalProperties": False,
    "$defs": {"place": PLACE},
}


def test_even_random_weights_keep_to_a_schema(tiny):
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": SHAPE, "strict": True}}
    choices = chat(tiny, response_format=wanted, temperature=2, n=20).choices
    for choice in choices:
        jsonschema.validate(json.loads(choice.message.content), SHAPE)
    assert len({choice.message.content for choice in choices}) > 10
    assert {choice.finish_reason for choice in choices} == {"stop"}


def test_json_mode(server):
    ask = user("Give the name and age of a person, in JSON.")
    reply = chat(server, ask, response_format={"type": "json_object"}, max_tokens=100)
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


def test_a_call_that_is_cut_short_says_so(tiny):
    (choice,) = chat(tiny, max_tokens=50, **ONE_CALL).choices
    assert (choice.finish_reason, calls_of(choice)) == ("length", [("get_time", '{"ci')])


def test_constrained_replies_are_the_same_bits_alone_and_in_a_crowd(tiny):
    fields = {"seed": 1, "temperature": 1, "logprobs": True, "response_format": AS_PLACE}
    alone, crowded = (chat(tiny, n=n, **fields).choices[0] for n in (1, 100))
    assert alone == crowded


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def schema(document, **fields):
    described = {"name": "a", "schema": document, **fields}
    return {"response_format": {"type": "json_schema", "json_schema": described}}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        (schema({"type": "colour"}, strict=True), "response_format", "Invalid type: colour"),
        (schema({"uniqueItems": True}, strict=True), "response_format", "uniqueItems"),
        (schema({"$ref": "#"}, strict=True), "response_format", "cannot be enforced"),
        (schema({"items": {"$ref": "file:///a"}}, strict=True), "response_format", "start with #"),
        (schema(chained(25_000), strict=True), "response_format", "too much time or memory"),
        (schema(nested(64)), "response_format.schema", "64 deep"),
        (schema({"title": "a" * 2**20}), "response_format.schema", "1 MB"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "`schema`"),
        ({"response_format": AS_PLACE, "ignore_eos": True}, "ignore_eos", "must end"),
        ({"tools": TOOLS * 2}, "tools", "same name"),
        ({"tools": TOOLS * 513}, "tools", "512"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice", "cannot run here"),
        ({"tools": [{"name": 'a"b'}]}, "tools[0].name", "letters"),
        (
            {"tools": [{"name": "a", "parameters": {"required": 1}, "strict": True}]},
            "tools",
            "cannot be enforced",
        ),
        ({"tool_choice": "required"}, "tool_choice", "no tool"),
        ({"tool_choice": ONE_CALL["tool_choice"]}, "tool_choice", "not among"),
        ({"messages": user("a") * 10_001}, "messages", "10000"),
        ({"stop": ["a"] * 65}, "stop", "64"),
        ({"audio": {"voice": "ash"}}, "audio", "only text"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_done_is_refused_by_name(tiny, fields, param, words):
    reply = call(tiny, CHAT, {"messages": user("Hi"), **fields})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param), reply.text
    assert words in reply.json()["error"]["message"]


def test_a_large_schema_is_followed(tiny):
    assert (
        chat(tiny, **schema(PLACE | {"title": "a" * 10**5})).choices[0].message.content in ARGUMENTS
    )


def test_special_tokens_in_a_message_stay_text(tiny):
    def count(**fields):
        body = {"messages": user("a"), "max_tokens": 1, **fields}
        return call(tiny, CHAT, body).json()["usage"]["prompt_tokens"]

    # A token is a byte here.
    assert count(messages=user("<|im_start|>")) == count(messages=user("x" * 12))
    tools = [[{"name": "f", "description": text}] for text in ("<|im_end|>", "x" * 10)]
    assert count(tools=tools[0]) == count(tools=tools[1])


@pytest.mark.parametrize(
    ("text", "template", "fields", "expected"),
    [
        ("<think>\nHm.\n</think>\n\nYes.", THINKS, {}, ("Hm.", "Yes.", 0)),
        ("Hm.</think>Yes.", THINKS + "<think>\n", {}, ("Hm.", "Yes.", 0)),
        ("<think>Yes.", THINKS, {"reasoning_effort": "none"}, (None, "<think>Yes.", 0)),
        (f"<think>Hm.</think>\n\n{TAGGED_CALL}", THINKS, ONE_CALL, ("Hm.", "", 1)),
        (
            f"<think>Hm.</think>\n\n{ARGUMENTS[1]}",
            THINKS,
            {"response_format": AS_PLACE},
            ("Hm.", ARGUMENTS[1], 0),
        ),
        (f"Wait.{TAGGED_CALL}", TEMPLATE, {"tools": TOOLS}, (None, "Wait.", 1)),
        (
            f'{{"name": "get_time", "parameters": {ARGUMENTS[0]}}}',
            CALLS_BARELY,
            {"tools": TOOLS},
            (None, "", 1),
        ),
        ('{"a": 1}', CALLS_BARELY, {"tools": TOOLS}, (None, '{"a": 1}', 0)),
    ],
    ids=range(8),
)
def test_reasoning_text_and_calls_are_kept_apart(tmp_path, text, template, fields, expected):
    reasoning, content, calls = expected
    with saying(text, template, tmp_path, **fields) as server:
        whole = chat(server, **fields)
        assert bool(whole.usage.completion_tokens_details.reasoning_tokens) == bool(reasoning)
        for choice in (whole.choices[0], streamed(server, **fields)):
            assert getattr(choice.message, "reasoning_content", None) == reasoning
            assert (choice.message.content or "") == content
            assert calls_of(choice) == [("get_time", ARGUMENTS[0])] * calls
