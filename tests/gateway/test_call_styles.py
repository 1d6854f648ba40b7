"""Each family's calls and thoughts: in a prompt, under a grammar, and as they are read."""

import json
import re
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import jsonschema
import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partywall.engine.detokenizer import Detokenizer, spelling_markers
from partywall.engine.special_tokens import SpecialTokenEscaper
from partywall.errors import RequestError
from partywall.gateway.apis.messages import plain_call
from partywall.runtimes.chat.loosening import loosened
from partywall.runtimes.chat.prompts import PromptEncoder
from partywall.runtimes.chat.reply_reader import ReplyReader
from partywall.runtimes.embedded.compiling import compile_grammar
from partywall.runtimes.embedded.provenance import RECEIPT_FORMAT
from partywall.runtimes.events import Delta, join_deltas
from partywall.runtimes.job import Chat
from partywall.runtimes.output_format import OutputFormat, Schema, Tool
from tests.support.chat_families import FAMILIES
from tests.support.clients import call, sdk, user
from tests.support.forms import ARGUMENTS, PLACE, TOOLS
from tests.support.marks import briefly, briefly_only
from tests.support.scripted import BOTH_CITIES, saying, write_model_with

NOT_JSON = ["gemma-4", "qwen3.5", "glm-4.7"]
THINKERS = [name for name, family in FAMILIES.items() if family.thought]
GET_TIME = Tool("get_time", "The time.", Schema(PLACE))
# The name of one begins the other's.
AUTO = OutputFormat((Tool("get", "Anything.", Schema({"properties": {}})), GET_TIME))
REQUIRED = replace(AUTO, must_call=True)
END = 2
# Without these, a random walk would never leave a string.
ORDINARY = ["\n</parameter>", "</arg_value>", "null", "True"]


class Model:
    """All of the embedded runtime that is between a chat and its tokens."""

    def __init__(self, folder):
        self.encoder = PromptEncoder(folder)
        self.tokenizer = self.encoder.tokenizer
        self._escaper = SpecialTokenEscaper(self.tokenizer.special_texts)

    def prompt(self, messages, wanted=AUTO, effort="high"):
        return self.encoder.encode(Chat(messages, wanted, effort), 2**20)

    def spelt(self, tokens):
        """With special tokens in «»."""
        spell = self.tokenizer.spelling_of
        pieces = (self.tokenizer.bytes_of(t) or "«%s»".encode() % spell(t) for t in tokens)
        return b"".join(pieces).decode()

    def as_text(self, text):
        """So that `tokens` makes no special token of it."""
        return self._escaper.hide(text)

    def tokens(self, text):
        return self.tokenizer.encode_marked(text, self._escaper.restore)

    def reply(self, wanted, effort="none"):
        return Reply(self, wanted, self.prompt(user("Hi"), wanted, effort))


class Reply:
    def __init__(self, model, wanted, prompt):
        self._model = model
        self._prompt = prompt
        loaded = SimpleNamespace(encoder=model.encoder, receipt_format=RECEIPT_FORMAT)
        self.grammar, self.looseness = compile_grammar(
            loaded, wanted, prompt.style, prompt.thinking, None
        )
        self._wanted = loosened(wanted, self.looseness)

    def longest_start(self, tokens):
        """Of those after which it may end."""
        grammar = self.grammar.copy()
        nothing = numpy.zeros(self._model.encoder.vocabulary, numpy.float32)
        longest = None
        for length, token in enumerate([*tokens, END]):
            logits = grammar.applied_to(nothing)
            longest = tokens[:length] if logits[END] == 0 else longest
            if token == END or logits[token] < 0:
                break
            grammar.take(token)
        return longest

    def allows(self, text):
        return self.longest_start(tokens := self._model.tokens(text)) == tokens

    def read(self, tokens):
        """The same, whether it comes whole or a byte at a time."""
        style = self._prompt.style
        numbers = style.markers.numbers_of(style.markers.tokens)
        spell = spelling_markers(self._model.tokenizer.bytes_of, numbers)
        text = Detokenizer([], has_markers=True).push(b"".join(map(spell, tokens)), last=True)
        results = []
        for size in (1, 7, len(text) + 1):
            reader = ReplyReader(style, self._prompt.thinking, self._wanted)
            starts = range(0, len(text) + 1, size)
            parts = [reader.push(text[at : at + size], last=at == starts[-1]) for at in starts]
            deltas = [Delta(0, p.text, reasoning=p.reasoning, calls=p.calls) for p in parts]
            results.append((join_deltas([*deltas, Delta(0)]), reader.calls))
        assert results[0] == results[1] == results[2]
        return results[0]

    def parts(self, text):
        tokens = self._model.tokens(text) if isinstance(text, str) else text
        assert self.grammar is None or self.longest_start(tokens) == tokens
        said, whole = self.read(tokens)
        assert whole == len(said.calls)
        return said.reasoning, said.text, [(c.name, json.loads(c.arguments)) for c in said.calls]

    def at_random(self, random):
        grammar = self.grammar.copy()
        size = self._model.encoder.vocabulary
        liked = numpy.zeros(size, numpy.float32)
        liked[259:] = 3
        liked[self._model.tokens('"]},\n<:1bc')] = 3
        tokens = []
        while len(tokens) < 3000:
            token = int(grammar.applied_to(liked + random.gumbel(size=size)).argmax())
            if token == END:
                return tokens
            grammar.take(token)
            tokens.append(token)
        return None


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @cache
    def load(name):
        family = FAMILIES[name]
        folder = tmp_path_factory.mktemp("family")
        return Model(write_model_with(folder, family.template, family.specials, ORDINARY))

    return load


def only(schema, strict=False):
    return OutputFormat((Tool("f", "Does.", Schema(schema, strict)),), True, parallel=False)


def having(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def assistant(calls, content="", **others):
    made = [plain_call(f"call_{n}", name, json.dumps(one)) for n, (name, one) in enumerate(calls)]
    return {"role": "assistant", "content": content, "tool_calls": made, **others}


def result(number, content):
    return {"role": "tool", "tool_call_id": f"call_{number}", "content": content}


def as_the_template_writes(model, reply, arguments):
    """None if the grammar refuses that."""
    history = [*user("§"), assistant([("f", arguments)]), result(0, "Done.")]
    prompt = model.prompt(history, OutputFormat())
    tag = model.tokens(prompt.style.calls.tags[0])
    tokens = prompt.tokens
    start = next(at for at in range(len(tokens)) if tokens[at : at + len(tag)] == tag)
    return reply.longest_start(tokens[start:])


@pytest.mark.parametrize("name", briefly(*FAMILIES, count=7))
def test_calls_are_held_and_read_under_each_choice_of_tools(model_of, name):
    model = model_of(name)
    calls = FAMILIES[name].calls
    either = replace(AUTO, schema=Schema(PLACE))
    auto, required, both = map(model.reply, (AUTO, REQUIRED, either))
    for reply in (auto, required, both):
        assert reply.parts(calls) == ("", "", BOTH_CITIES)
        for right, wrong in [("Lima", "Rome"), ("get_time", "get_date"), ("city", "town")]:
            assert not reply.allows(calls.replace(right, wrong))
    assert auto.parts(f"Wait.{calls}") == ("", "Wait.", BOTH_CITIES)
    assert auto.parts("No <need> [to].") == ("", "No <need> [to].", [])
    assert both.parts(ARGUMENTS[0]) == ("", ARGUMENTS[0], [])
    assert not (required.allows("No."))
    assert not (required.allows(ARGUMENTS[0]))
    assert not (both.allows("No."))
    assert not model.reply(replace(REQUIRED, parallel=False)).allows(calls)
    assert not model.reply(replace(REQUIRED, tools=AUTO.tools[:1])).allows(calls)


@pytest.mark.parametrize("name", THINKERS)
def test_anything_may_follow_a_thought(model_of, name):
    model = model_of(name)
    _, _, calls, thought = FAMILIES[name]
    for wanted in (AUTO, REQUIRED):
        assert model.reply(wanted, "high").parts(thought + calls) == ("Hm.", "", BOTH_CITIES)
    for wanted in (OutputFormat(), AUTO, OutputFormat(schema=Schema(PLACE))):
        parts = model.reply(wanted, "high").parts(thought + ARGUMENTS[0])
        assert parts == ("Hm.", ARGUMENTS[0], [])
    unclosed = thought.partition("Hm.")[0] + "Hm.\n"
    assert model.reply(AUTO, "high").parts(unclosed + calls) == ("Hm.", "", BOTH_CITIES)


def test_granite_thinks_only_when_asked_and_its_answer_has_no_tags(model_of):
    model = model_of("granite-3.3")
    text = "<think>Hm.</think><response>A </response> ends it.</response>"
    assert model.reply(OutputFormat(), "high").parts(text) == ("Hm.", "A </response> ends it.", [])
    assert model.reply(OutputFormat(), None).parts(text) == ("", text, [])
    for effort in ("high", "none", None):
        prompt = model.spelt(model.prompt(user("Hi"), OutputFormat(), effort).tokens)
        assert ("<think>" in prompt) == (effort == "high")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("granite-3.3", '<tool_call> [{"name": "get", "arguments": {}}]'),
        ("mistral-nemo", '[TOOL_CALLS] [{"name": "get", "arguments": {}, "id": "a1b2c3d4e"}]'),
        ("mistral-small-3.2", "[TOOL_CALLS]get[CALL_ID]a1b2c3d4e[ARGS]{}"),
        ("glm-4.7", "<tool_call>get</tool_call>"),
        ("qwen3.5", "<tool_call>\n<function=get>\n</function>\n</tool_call>"),
        ("gemma-4", "<|tool_call>call:get{}<tool_call|>"),
    ],
)
def test_other_spellings_and_no_arguments(model_of, name, text):
    assert model_of(name).reply(AUTO).parts(text) == ("", "", [("get", {})])


@pytest.mark.parametrize("name", ["gemma-4", "ministral-3", "granite-3.3"])
def test_a_special_token_s_text_in_a_reply_is_only_text(model_of, name):
    model = model_of(name)
    calls = FAMILIES[name].calls
    assert model.reply(AUTO).parts(model.as_text(calls)) == ("", calls, [])


@pytest.mark.parametrize("name", NOT_JSON)
def test_a_call_that_is_cut_short_is_not_whole_and_shows_no_marker(model_of, name):
    model = model_of(name)
    reply = model.reply(REQUIRED)
    tokens = model.tokens(FAMILIES[name].calls)
    for length in range(len(tokens)):
        said, whole = reply.read(tokens[:length])
        assert whole < 2
        (said.text + "".join(one.arguments for one in said.calls)).encode()
    said, _ = reply.read(tokens[: tokens.index(model.tokens("O")[0]) + 2])
    assert said.calls[0].arguments == '{"city": "Os'


PIECES = ['"', "\\", "\n", " ", "é🌍", "12", "true", "null", "{", "]", ",", ":", "<", '<|"|>']
PIECES += ["<tool_call>", "</tool_call>", "<tool_call|>", "</function>", "<arg_key>", "[ARGS]"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)
SCALARS = TEXTS | st.integers(-99, 99) | st.sampled_from([0.5, True, False])
NESTED = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("a b"), inner)
)
TYPED = {
    "text": ({"type": "string"}, TEXTS),
    "count": ({"type": "integer"}, st.integers(-99, 99)),
    "flag": ({"type": "boolean"}, st.booleans()),
    "list": ({"type": "array"}, st.lists(NESTED, max_size=2)),
    "map": ({"type": "object"}, st.dictionaries(st.sampled_from("ab"), NESTED)),
}


@pytest.mark.parametrize("name", [*NOT_JSON, "mistral-nemo", "mistral-small-3.2"])
def test_a_call_that_the_template_writes_is_read_back(model_of, name, long):
    model = model_of(name)
    properties = {key: schema for key, (schema, _) in TYPED.items()}
    reply = model.reply(only({"type": "object", "properties": properties}))

    @settings(max_examples=200 if long else 12)
    @given(st.fixed_dictionaries({}, optional={key: one for key, (_, one) in TYPED.items()}))
    def check(arguments):
        (read,) = reply.parts(as_the_template_writes(model, reply, arguments))[2]
        assert json.dumps(read, sort_keys=True) == json.dumps(("f", arguments), sort_keys=True)

    check()


STRING = {"type": "string"}
LOW = {"type": "integer", "maximum": 5}
TREE = {"type": "object", "properties": {"next": {"$ref": "#/properties/a"}, "n": LOW}}
# With values that each takes, and values that it does not.
SCHEMAS = [
    (STRING, ["", "12", "null", "[1]", "a\n\nb\n"], []),
    ({"anyOf": [STRING, {"type": "null"}]}, ["12", "nullable", "true"], []),
    ({"anyOf": [STRING, LOW]}, [5, -1, "6", "5.5", "1e999", "5 a"], []),
    ({"type": ["string", "array"], "items": LOW}, [[1, 2], "a"], [[6]]),
    ({"enum": ["auto", "", 3, True]}, ["auto", "", 3, True], ["aut", 4, False]),
    ({"const": "a\nb"}, ["a\nb"], ["a"]),
    ({}, [1, 0.5, "a", "[a", [1, "a"], {"a": [True]}, True], []),
    (STRING | {"minLength": 2, "maxLength": 3}, ["é🌍", "abc"], ["a", "abcd"]),
    (STRING | {"minLength": 1, "maxLength": 10_000}, ["a" * 40], [""]),
    (STRING | {"pattern": "^[a-c]+/\\d$"}, ["ab/1"], ["ab/1x", "xab/1"]),
    (STRING | {"pattern": "b+c"}, ["abcd", "bc"], ["b"]),
    (STRING | {"pattern": "^a$|^b"}, ["a", "b"], ["c", "ab"]),
    (STRING | {"format": "date"}, ["2024-02-29"], ["2024-02-30", "today"]),
    (STRING | {"format": "date-time"}, ["2024-12-31T23:59:00.5+01:00"], ["2024-12-31"]),
    (STRING | {"format": "duration"}, ["P1Y2MT3H", "PT5M", "P2W"], ["P", "P1H"]),
    (STRING | {"format": "email"}, ["a.b+c@d-e.org"], ["a@", "a..b@c"]),
    (STRING | {"format": "ipv4"}, ["127.0.0.1"], ["256.0.0.1"]),
    (STRING | {"format": "ipv6"}, ["::1", "1::", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2"]),
    (STRING | {"format": "uri"}, ["a+b://c/d%20?e=f#g"], ["a b", "/a"]),
    (STRING | {"format": "uuid"}, ["12345678-abcd-abcd-abcd-123456789012"], ["1234"]),
    ({"type": "number", "exclusiveMinimum": 0}, [0.5, 3], [0, "a"]),
    ({"type": "array", "items": LOW, "minItems": 1, "maxItems": 2}, [[1], [1, 2]], [[], [1] * 3]),
    ({"type": "array", "prefixItems": [STRING, LOW], "items": False}, [["a, b: }", 1]], [[1]]),
    (having(**{"a:b": LOW, "c": STRING}) | {"additionalProperties": False}, [], [{"c": "d"}]),
    ({"type": "object", "additionalProperties": LOW}, [{}, {"a": 1, "b": 2}], [{"a": 6}]),
    (TREE | {"additionalProperties": False}, [{"next": {"next": {"n": 1}}}], [{"next": {"n": 6}}]),
    ({"allOf": [STRING, {"maxLength": 2}]}, [], ["abc"]),
]


@pytest.mark.parametrize("strict", briefly(False, True))
@pytest.mark.parametrize("name", briefly(*NOT_JSON, count=2))
def test_values_are_held_to_their_schema_and_typed_by_it(model_of, name, strict, long):
    model = model_of(name)
    random = numpy.random.default_rng(0)
    for part, taken, refused in SCHEMAS:
        reply = model.reply(only(schema := having(a=part), strict))
        assert reply.looseness == 0, part
        # Its template cannot write a list of several kinds as the grammar must have it.
        for value in [] if name == "gemma-4" and "prefixItems" in part else taken:
            tokens = as_the_template_writes(model, reply, {"a": value})
            assert tokens, (part, value)
            assert repr(reply.parts(tokens)[2]) == repr([("f", {"a": value})])
        for value in refused:
            assert not as_the_template_writes(model, reply, {"a": value}), (part, value)
        walks = list(filter(None, (reply.at_random(random) for _ in range(30 if long else 1))))
        assert walks or not long, part
        for tokens in walks:
            ((_, arguments),) = reply.parts(tokens)[2]
            jsonschema.validate(arguments, schema)


@pytest.mark.parametrize("name", ["qwen3.5", "glm-4.7"])
def test_what_only_bare_values_must_tell_apart(model_of, name):
    model = model_of(name)
    either = {"type": ["string", "null"], "minLength": 5}
    reply = model.reply(only(having(a=either, b={"type": "array"})))
    arguments = {"a": None, "b": ["</arg_value>", "\n</parameter>"]}
    assert reply.parts(as_the_template_writes(model, reply, arguments))[2] == [("f", arguments)]


@pytest.mark.parametrize("name", NOT_JSON)
def test_members_are_required_listed_and_under_strict_in_order(model_of, name, long):
    model = model_of(name)
    schema = {"type": "object", "properties": dict.fromkeys("cba", LOW), "required": ["b"]}

    def takes(keys, strict=False, **more):
        reply = model.reply(only(schema | more, strict))
        return bool(as_the_template_writes(model, reply, dict.fromkeys(keys, 1)))

    assert takes("abc")
    assert takes("b")
    assert takes("b", strict=True)
    assert not (takes("ac"))
    assert not (takes("bd"))
    assert not (takes("ab", strict=True))
    assert not (takes("a", strict=True))
    assert takes("bd", additionalProperties=True)
    assert takes("bd", True, additionalProperties=LOW)
    assert takes("abc", True, properties=dict.fromkeys("abc", LOW))
    many = {f"k{number:03}": LOW for number in range(300 if long else 70)}
    assert takes(["k003", "k069"], properties=many, required=["k069"])


@pytest.mark.parametrize("name", NOT_JSON)
def test_a_schema_that_cannot_be_spelt_is_loosened_or_refused(model_of, name):
    model = model_of(name)
    for part in (STRING | {"pattern": "(?!a)"}, {"type": "colour"}, STRING | {"maxLength": "a"}):
        assert model.reply(only(having(a=part))).looseness
        with pytest.raises(RequestError, match="cannot be enforced"):
            model.reply(only(having(a=part), strict=True))
    with pytest.raises(RequestError, match="uniqueItems"):
        model.reply(only(having(a={"type": "array", "uniqueItems": True}), strict=True))
    with pytest.raises(RequestError, match="object"):
        model.reply(only(STRING))


@pytest.mark.parametrize("name", NOT_JSON)
def test_odd_parameters_still_give_a_call(model_of, name):
    model = model_of(name)
    ever_more = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 8} for n in range(12)}
    schemas = [
        {"description": "With no type."},
        {"properties": []},
        {"anyOf": [having(a=LOW), having(b=STRING)]},
        {"$ref": "#/$defs/a", "$defs": {"a": having(a=LOW)}},
        having(a={"$ref": "#/$defs/0"}) | {"$defs": ever_more | {"12": LOW}},
    ]
    for schema in schemas:
        reply = model.reply(only(schema))
        tokens = as_the_template_writes(model, reply, {"a": 1})
        arguments = {"a": 1} if tokens else {}
        tokens = tokens or as_the_template_writes(model, reply, {})
        assert reply.parts(tokens)[2] == [("f", arguments)]


LOOP = [
    {"role": "system", "content": "Be brief."},
    *user("Time?"),
    assistant(BOTH_CITIES, reasoning_content="Hm."),
    result(0, "12:00"),
    result(1, "06:00"),
]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_tool_loop_is_shown_as_the_model_wrote_it(model_of, name):
    model = model_of(name)
    family = FAMILIES[name]
    prompt = model.spelt(model.prompt(LOOP).tokens)
    assert "The time." in prompt
    assert prompt.index("12:00") < prompt.index("06:00")
    assert ("Hm." in prompt) == bool(family.thought)
    # These two also show each call's id.
    shown = re.sub(r', "id": "\w{9}"|«\[CALL_ID\]»\w{9}', "", prompt)
    assert model.spelt(model.tokens(family.calls)) in shown
    if name == "ministral-3":
        assert "«[THINK]»Hm.«[/THINK]»«[TOOL_CALLS]»" in prompt


@pytest.mark.parametrize("name", FAMILIES)
def test_chats_that_agents_send_are_taken(model_of, name):
    model = model_of(name)
    half = {"role": "assistant", "content": "", "tool_calls": [plain_call("1", "get", '{"a": "b')]}
    said = {"role": "assistant", "content": "Hello."}
    chats = [
        [*LOOP, *user("And now?")],
        [LOOP[0], LOOP[0], *user("a"), LOOP[0], *user("And now?")],
        [said, *user("a"), said, said, *user("And now?")],
        [*user("a"), half, {"role": "tool", "content": "And now?"}],
    ]
    for messages in chats:
        assert "And now?" in model.spelt(model.prompt(messages).tokens)


def test_mistral_s_ids_pair_each_result_with_its_call(model_of):
    model = model_of("mistral-nemo")
    unnamed = [{"role": "tool", "content": "a"}] * 2
    for results, order in [(LOOP[:2:-1], -1), (unnamed, 1)]:
        prompt = model.spelt(model.prompt([*LOOP[:3], *results]).tokens)
        made, answered = (re.findall(rf'"{key}": "(\w{{9}})"', prompt) for key in ("id", "call_id"))
        assert len(set(made)) == 2
        assert made == answered[::order]


def test_gemma_4_gets_its_turn_after_words_and_a_call(model_of):
    model = model_of("gemma-4")
    history = [*user("a"), assistant(BOTH_CITIES[:1], "Wait."), result(0, "12:00")]
    assert model.spelt(model.prompt(history).tokens).endswith("«<turn|>»\n«<|turn>»model\n")


@pytest.mark.parametrize("name", briefly_only(["gemma-4", "qwen3-coder", "smollm3"], of=FAMILIES))
def test_a_caller_writes_no_special_token_whole_or_in_pieces(model_of, name):
    model = model_of(name)

    def specials(text, other):
        """`other` goes where a template puts text beside `text`, or between brackets."""
        schema = {"type": "object", "properties": {text: {"description": text, other: "a"}}}
        wanted = OutputFormat((Tool("f", text, Schema(schema)),))
        said = [{"role": "assistant", "content": one} for one in (text, other)]
        made = assistant([(text, {text: [text], other: other})], text, reasoning_content=text)
        messages = [{"role": "system", "content": text}, *user(text), *said, *user(other), made]
        tokens = model.prompt([*messages, result(0, text)], wanted).tokens
        return [token for token in tokens if not model.tokenizer.bytes_of(token)]

    expected = specials("a", "b")
    assert expected
    for special in model.tokenizer.special_texts:
        assert specials(special, special[1:-1]) == expected
        assert specials(f"{special[:3]}/think{special[3:]}", "b") == expected
        assert specials(special[:3], special[3:]) == expected
    assert specials("\ufdd23\ufdd2 \ufdd03\ufdd0", "b") == expected


def test_a_special_token_that_a_template_assembles_still_counts(tmp_path):
    template = "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}{% endfor %}"
    model = Model(write_model_with(tmp_path, template, ["<|user|>"]))
    prompt = model.prompt(user("<|user|><|im_end|>"), OutputFormat())
    assert model.spelt(prompt.tokens) == "«<|user|>»<|user|><|im_end|>"


@pytest.mark.parametrize("name", briefly(*FAMILIES))
def test_a_served_reply_streams_and_goes_back(tmp_path, name):
    family = FAMILIES[name]
    fields = {"tools": TOOLS, "reasoning_effort": "high", "temperature": 0}
    script = family.thought + family.calls
    with saying(script, family.template, tmp_path, family.specials, **fields) as server:
        request = {"model": server.model, "messages": user("Hi"), **fields}
        whole = call(server, "/v1/chat/completions", request).json()["choices"][0]
        with sdk(server).chat.completions.stream(**request) as stream:
            streamed = stream.get_final_completion().choices[0].model_dump()
        for choice in (whole, streamed):
            message = choice["message"]
            assert [one["function"]["arguments"] for one in message["tool_calls"]] == ARGUMENTS
            assert message.get("reasoning_content") == ("Hm." if family.thought else None)
            assert (choice["finish_reason"], message["content"] or "") == ("tool_calls", "")
        results = [
            {"role": "tool", "tool_call_id": c["id"], "content": "a"} for c in message["tool_calls"]
        ]
        history = {"messages": [*user("Hi"), whole["message"], *results], "max_tokens": 1}
        assert call(server, "/v1/chat/completions", request | history).status_code == 200
        if name == "gemma-4":
            for skips in (True, False):
                stops = {"stop": "<|tool_call>", "skip_special_tokens": skips}
                stopped = call(server, "/v1/chat/completions", request | stops).json()["choices"][0]
                assert (stopped["finish_reason"], stopped["message"]["content"]) == ("stop", "")
