"""What the grammar of a call allows, and how a reply's calls are read."""

import itertools
import json

import jsonschema
import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.partywall import partywall
from harness.peers import partywall_at
from partywall.api import verify
from partywall.engine.structured_output import GrammarError
from partywall.runtimes.chat.call_styles import BARE
from partywall.runtimes.chat.grammar import lark_for
from partywall.runtimes.chat.loosening import loosened
from partywall.runtimes.chat.prompts import PromptEncoder
from partywall.runtimes.chat.reply_reader import ReplyReader
from partywall.runtimes.chat.reply_style import ReplyStyle
from partywall.runtimes.chat.thought_styles import Thinking
from partywall.runtimes.events import Delta, join_deltas
from partywall.runtimes.output_format import ANY_OBJECT, OutputFormat, Schema, Tool
from tests.support.clients import call, user
from tests.support.forms import ARGUMENTS, TOOLS
from tests.support.scripted import saying, template_file
from tests.support.tiny import write_tiny_model

NUMBER = {"type": "integer"}
SPAN = {"type": "object", "properties": {"end": NUMBER, "start": NUMBER}, "required": ["start"]}
NODE = {"$ref": "#/$defs/Node"}
# As Pydantic and Zod write them.
READ = {
    "type": "object",
    "properties": {
        "spans": {"type": "array", "items": SPAN, "description": "Which lines."},
        "tree": NODE,
        "labels": SPAN | {"additionalProperties": {"type": "string"}},
        'a "path" é': {"$ref": "#/$defs/Path"},
    },
    "required": ['a "path" é'],
    "$defs": {
        "Path": {"enum": ["a", "b"]},
        "Node": {
            "type": "object",
            "properties": {"next": {"anyOf": [NODE, {"type": "null"}]}, "value": NUMBER},
        },
    },
}
PATH = {'a "path" é': "a"}


@pytest.fixture(scope="module")
def allows(tiny_folder):
    encoder = PromptEncoder(tiny_folder)

    def check(schema, arguments):
        wanted = OutputFormat((Tool("f", None, schema),), must_call=True)
        matcher = encoder.grammars.compile(
            lark_for(wanted, ReplyStyle(), Thinking.NEVER, any_order=True)
        )
        text = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        whole = f'<tool_call>\n{{"name": "f", "arguments": {text}}}\n</tool_call><|im_end|>'
        nothing = numpy.zeros(encoder.vocabulary, numpy.float32)
        for token in encoder.tokenizer.encode(whole, add_special_tokens=False):
            if matcher.applied_to(nothing)[token] < 0:
                return False
            matcher.take(token)
        return True

    return check


def test_members_come_in_any_order_at_any_depth(allows):
    span = {"start": 4, "end": 8}
    members = {"spans": [span, {"start": 1}], "tree": {"value": 1, "next": {"next": None}}, **PATH}
    members["labels"] = {"other": "x", **span, "starts": "y"}
    jsonschema.validate(members, READ)
    for order in itertools.permutations(members.items()):
        assert allows(Schema(READ), dict(order))
    assert allows(Schema(READ), PATH | {"tree": {}, "spans": []})
    assert allows(Schema(SPAN, strict=True), {"end": 8, "start": 4})
    assert not allows(Schema(SPAN, strict=True), span)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"tree": {}},
        PATH | {"unlisted": 1},
        PATH | {"spans": [{"end": 8}]},
        PATH | {"tree": {"next": {"value": "1"}}},
        PATH | {"labels": {"start": 1, "end": "8"}},
        {'a "path" é': "c"},
        '{"a \\"path\\" é": "a", "tree": {}, "tree": {}}',
        '{"a \\"path\\" é": "a", }',
    ],
    ids=str,
)
def test_they_are_still_held_to_the_schema(allows, arguments):
    assert not allows(Schema(READ), arguments)


def test_each_step_of_loosening_gives_up_no_more_than_it_says(allows):
    properties = {"pattern": {"type": "integer", "minimum": 5}}
    properties["slug"] = {"type": "string", "pattern": "^(?!-)[a-z-]+$"}
    schema = Schema({"type": "object", "properties": properties, "required": ["pattern"]})
    with pytest.raises(GrammarError):
        allows(schema, {"pattern": 5})
    values = [{"pattern": 5}, {"pattern": 4}, {"pattern": "a"}, {}]
    for looseness in (1, 2, 3):
        looser = loosened(OutputFormat(schema=schema), looseness).schema
        assert [allows(looser, one) for one in values] == [n < looseness for n in range(4)]
    strict = OutputFormat(schema=Schema(schema.document, strict=True))
    assert loosened(strict, 3) == strict


@given(
    st.lists(st.dictionaries(st.text('{}"\\; '), st.text('{}"\\\n')), min_size=1, max_size=3),
    st.sampled_from(["", "; ", "\n", ","]),
    st.integers(1, 40),
)
def test_bare_calls_are_read_however_they_are_cut(calls, between, size):
    text = between.join(json.dumps({"name": "f", "parameters": one}) for one in calls)
    reader = ReplyReader(
        ReplyStyle(BARE), Thinking.NEVER, OutputFormat((Tool("f", None, ANY_OBJECT),))
    )
    starts = range(0, len(text), size)
    parts = [reader.push(text[at : at + size], last=at == starts[-1]) for at in starts]
    whole = join_deltas([Delta(0, part.text, calls=part.calls) for part in parts])
    assert (whole.text, reader.calls) == ("", len(calls))
    assert [json.loads(one.arguments) for one in whole.calls] == calls


def test_llama_3_makes_two_calls_and_takes_them_back(tmp_path):
    template = template_file("meta-llama-Llama-3.1-8B-Instruct").read_text()
    text = "; ".join(f'{{"name": "get_time", "parameters": {one}}}' for one in ARGUMENTS)
    with saying(text, template, tmp_path, tools=TOOLS) as server:

        def message(**fields):
            request = {"messages": user("Hi"), "tools": TOOLS, "temperature": 0, **fields}
            reply = call(server, "/v1/chat/completions", request)
            assert reply.status_code == 200, reply.text
            return reply.json()["choices"][0]["message"]

        both = message()
        assert [one["function"]["arguments"] for one in both["tool_calls"]] == ARGUMENTS
        assert len(message(parallel_tool_calls=False)["tool_calls"]) == 1
        results = [{"role": "tool", "content": "12:00"}] * 2
        message(messages=[*user("Hi"), both, *results], max_tokens=1)


@pytest.mark.long
def test_the_first_release_s_receipts_keep_their_order_stops_and_defaults(tmp_path):
    folder = write_tiny_model(tmp_path / "model")
    (folder / "generation_config.json").write_text('{"top_k": 1, "temperature": 0.1}')
    tools = [{"name": "read", "parameters": SPAN}]
    special = {"stop": "<|im_start|>", "logit_bias": {"1": 100}}
    with partywall(folder, "--context", 2048, command=partywall_at("115c44e")) as earlier:
        for fields in ({}, {"tools": tools, "tool_choice": "required"}, special):
            request = {"model": earlier.model, "messages": user("Hi"), "max_tokens": 80, **fields}
            assert verify(request, call(earlier, "/v1/chat/completions", request).json())["match"]
