"""Each parser that is ours, on generated input: briefly, or for ten minutes each under --long."""

import asyncio
import copy
import json
import math
import tempfile
import time
import tomllib
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from harness.partywall import as_toml
from partywall.audit import reply_fields
from partywall.audit.calls import Reply
from partywall.audit.reply_fields import absorb
from partywall.config import read_config
from partywall.engine.detokenizer import Detokenizer
from partywall.engine.sampling_params import SamplingParams
from partywall.errors import RequestError, SetupError
from partywall.gateway.apis.api_adapter import endpoint_for
from partywall.gateway.apis.validation import decode_json, ignored_in, parse_body
from partywall.runtimes.chat.call_styles import BARE, NAME, TAGGED
from partywall.runtimes.chat.grammar import lark_for
from partywall.runtimes.chat.loosening import LOOSEST, loosened
from partywall.runtimes.chat.prompts import PromptEncoder
from partywall.runtimes.chat.reply_reader import ReplyReader
from partywall.runtimes.chat.reply_style import ReplyStyle
from partywall.runtimes.chat.thought_styles import Thinking
from partywall.runtimes.events import Delta, Usage, join_deltas
from partywall.runtimes.job import Chat, output_format_of
from partywall.runtimes.output_format import ANY_OBJECT, OutputFormat, Tool
from partywall.runtimes.upstream.described_tools import calls_in
from partywall.runtimes.upstream.encoders.encoder_replies import EmbeddingsReply, RerankReply
from partywall.runtimes.upstream.engine_client import EngineError
from partywall.runtimes.upstream.forwarding import ChoiceRequest
from partywall.runtimes.upstream.reply_parser import ReplyParser
from partywall.wire import read_events
from tests.support.clients import user
from tests.support.forms import AS_PLACE, FLAT_TOOLS, ONE_CALL, TWO_CITIES
from tests.support.tiny import SPECIALS

MARKERS = ["<think>", "</think>", "\n", "}", *TAGGED.endings, "<", "é", "🌍", "\ufdd0", "1"]
MARKERS += [
    style.starts[0] + style.heads[0].replace(NAME, name)
    for style in (TAGGED, BARE)
    for name in ("f", "fg")
]
TEXTS = st.lists(st.sampled_from(MARKERS + SPECIALS) | st.text(max_size=4), max_size=12).map(
    "".join
)
KEYS = st.sampled_from(["type", "function", "name", "$ref", "required", "properties", "schema"])
PLACES = st.sampled_from(["~nobody-here/a", "\0", "a" * 5000, "http://[", "http://a:99999", "vllm"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXTS | KEYS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(KEYS | st.text(), inner, max_size=3)
    ),
    max_leaves=5,
)
REQUESTS = [
    {"model": "m", "messages": TWO_CITIES, "response_format": AS_PLACE, "stop": ["a"], **ONE_CALL},
    {"model": "m", "prompt": [[1, 2], "a"], "logit_bias": {"3": 1}, "logprobs": 1},
    {
        "model": "m",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "b"},
        ],
        "tools": FLAT_TOOLS,
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "get_time"}]},
        "text": {"format": {"type": "json_object"}},
    },
    {"prompt": "a", "raw": False, "tools": FLAT_TOOLS},
]
SPAN = {"type": "object", "properties": {"end": {"$ref": "#/$defs/a"}, "start": {"type": "array"}}}
SPAN |= {"required": ["start"], "$defs": {"a": {"type": "object", "properties": {"b": {}}}}}
BLOCKS = [{"type": "thinking", "thinking": "a"}, {"type": "tool_use", "id": "1", "name": "f"}]
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "b"}]}
BEGUN = [*user([{"type": "text", "text": "a"}]), {"role": "assistant", "content": "b"}]
# Each with the `api` of its receipts.
NAMED_REQUESTS = [
    *(("", request) for request in REQUESTS),
    ("", {"model": "m", "input": "a", "tools": [{"type": "namespace", "name": "n", "tools": []}]}),
    ("", {"model": "m", "messages": user("a"), "structured_outputs": {"grammar": 'root ::= "a"'}}),
    ("run_chat", {"messages": BEGUN, "continue_final_message": True, "guided_json": None}),
    (
        "messages",
        {
            "model": "m",
            "max_tokens": 1,
            "system": [{"type": "document", "source": {"type": "text", "data": "a"}}],
            "messages": [*user("a"), {"role": "assistant", "content": BLOCKS}, *user([RESULT])],
            "tools": [{"name": "f", "input_schema": SPAN}],
            "tool_choice": {"type": "any"},
        },
    ),
]
CALL = {"index": 0, "function": {"name": "f", "arguments": "{}"}}
TOKEN = {"token": "a", "logprob": -1.0, "bytes": [97]}
CHOICE = {"delta": {"content": "é", "tool_calls": [CALL]}, "logprobs": {"content": [TOKEN]}}
CHUNKS = [
    {"choices": [CHOICE]},
    {"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": 1, "completion_tokens": 1}},
]
FOR_ENCODERS = {
    "embeddings": {"model": "m", "input": [[1, 2], [3]], "dimensions": 1, "truncate": "END"},
    "rerank": {"model": "m", "query": "a", "documents": ["b", {"text": "c"}], "top_n": 1},
    "run_embed": {"text": ["a", "b"], "pooling": "cls", "truncate_inputs": True},
    "run_rank": {"query": "a", "contexts": [{"text": "b"}], "max_tokens_per_doc": 4},
}
READ = {"prompt_tokens": 3}
VECTORS = [{"index": 1, "embedding": "AACAPw=="}, {"index": 0, "embedding": [0.5]}]
SCORES = [{"index": n, "score": 1.0, "relevance_score": 1.0, "meta_info": READ} for n in (0, 1)]
FROM_ENCODERS = [
    (EmbeddingsReply, {"data": VECTORS, "usage": READ}),
    (RerankReply, {"results": SCORES, "usage": READ}),
    (RerankReply, SCORES),
]

CONFIG = tomllib.loads((Path(__file__).parent / "release/115c44e/partywall.toml").read_text())


def mutated(data, document, values=VALUES):
    """With a few of its parts replaced or removed."""
    root = [copy.deepcopy(document)]
    for _ in range(data.draw(st.integers(0, 3))):
        places = []
        pending = [root[0]]
        while pending:
            part = pending.pop()
            keys = part if isinstance(part, dict) else range(len(part))
            places += [(part, key) for key in keys]
            pending += [part[key] for key in keys if isinstance(part[key], dict | list)]
        if places:
            part, key = places[data.draw(st.integers(0, len(places) - 1))]
            part[key] = data.draw(values)
            if data.draw(st.integers(0, 4)) == 4:
                del part[key]
    return root[0]


def cut_anywhere(data, whole):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(whole)), max_size=8)))
    return [whole[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]


def requests(data, encoder):
    """A body is refused by name, or else it can be encoded and its grammar written."""
    api, request = data.draw(st.sampled_from(NAMED_REQUESTS))
    text = json.dumps(mutated(data, request))
    kind = endpoint_for(request, {"api": api}).body
    with suppress(RequestError):
        body = parse_body(decode_json(text.encode()).usable, kind)
        assert ignored_in(body).isascii()
        for prompt in body.generation().prompts:
            assert all(type(token) is int for token in encoder.encode(prompt, 4096).tokens)
            for looseness in range(LOOSEST + 1) if output_format_of(prompt) else ():
                form = loosened(prompt.output_format, looseness)
                assert "start:" in lark_for(form, ReplyStyle(), Thinking.MAYBE, any_order=True)


def replies(data, encoder):
    """A stream's pieces join to the unstreamed answer, for any stop strings and any Unicode."""
    whole = data.draw(TEXTS).encode() + data.draw(st.binary(max_size=2))
    stops = data.draw(st.lists(TEXTS.filter(bool), max_size=2))
    thinking = data.draw(st.sampled_from(Thinking))
    style = ReplyStyle(data.draw(st.sampled_from([TAGGED, BARE])))
    wanted = OutputFormat(tuple(Tool(name, None, ANY_OBJECT) for name in ("f", "fg")))

    def read(pieces):
        stream = Detokenizer(stops)
        reader = ReplyReader(style, thinking, wanted)
        deltas = []
        for number, piece in enumerate(pieces, 1):
            if not stream.stopped:
                text = stream.push(piece, last=(last := number == len(pieces)))
                one = reader.push(text, last=last or stream.stopped)
                deltas.append(Delta(0, one.text, [], None, one.reasoning, calls=one.calls))
        return join_deltas(deltas), reader.calls

    assert read(cut_anywhere(data, whole)) == read([whole])


def special_tokens(data, encoder):
    """Only the template's count, and the text is otherwise whole."""
    tokens = encoder.encode(Chat(user(text := data.draw(TEXTS))), 4096).tokens
    assert [token for token in tokens if token < len(SPECIALS)] == [1, 2, 1]
    assert (
        b"".join(map(encoder.tokenizer.bytes_of, tokens)).decode() == f"user\n{text}\nassistant\n"
    )


def engines_replies(data, encoder):
    """However they are cut, they give the same events, or the same error."""
    whole = "".join(f"data: {json.dumps(one)}\r\n\r\n" for one in mutated(data, CHUNKS)).encode()

    async def read(pieces):
        async def arriving():
            for piece in pieces:
                yield piece

        response = SimpleNamespace(content=SimpleNamespace(iter_any=arriving))
        parser = ReplyParser(
            ChoiceRequest(Chat(user("a")), SamplingParams(top_logprobs=1), 1, True)
        )
        try:
            return [
                parser.feed(one.data) async for one in read_events(response, 2**20)
            ], parser.finish()
        except EngineError as error:
            return str(error)

    form = OutputFormat((Tool("f", None, ANY_OBJECT),), must_call=data.draw(st.booleans()))
    made = mutated(data, [{"name": "f", "arguments": {}}])
    for text in (data.draw(TEXTS), json.dumps(made), "<tool_call>".join(map(json.dumps, made))):
        assert {call.name for call in calls_in(text, form)} <= {"f"}
    assert asyncio.run(read(cut_anywhere(data, whole))) == asyncio.run(read([whole]))


def saved_responses(data, encoder):
    """A stream claims what its whole response does, and no damage to either is a crash."""
    request = data.draw(st.sampled_from(REQUESTS[::2] + REQUESTS[3:]))
    endpoint = endpoint_for(request, {})
    claims_in = endpoint.renderer.claims_in
    usage = Usage(1, 2, receipt={"digest": ""})
    body = parse_body(request, endpoint.body)
    texts = cut_anywhere(data, data.draw(TEXTS))
    deltas = [*(Delta(0, text, [], None) for text in texts), Delta(0, "", [], "stop")]
    one, other = (endpoint.renderer("", body, body.generation()) for _ in range(2))
    stream = [*(chunk for delta in deltas for chunk in one.chunks(delta)), *one.last_chunks(usage)]
    whole = [other.whole([join_deltas(deltas)], usage)]
    assert claims_in(stream).said == claims_in(whole).said
    claims_in(mutated(data, data.draw(st.sampled_from([stream, whole]))) or [None])


def encoders_requests(data, encoder):
    """A body is refused by name, or its results render. No damage to a saved one is a crash."""
    api, request = data.draw(st.sampled_from(list(FOR_ENCODERS.items())))
    endpoint = endpoint_for(request, {"api": api})
    with suppress(RequestError):
        body = parse_body(mutated(data, request), endpoint.body)
        generation = body.generation()
        assert generation.prompts
        assert all(type(prompt) in (str, list) for prompt in generation.prompts)
        deltas = [Delta(index, pooled=b"1234") for index in range(generation.choice_count)]
        renderer = endpoint.renderer("", body, generation)
        whole = renderer.whole(deltas, Usage(1))
        assert renderer.claims_in([whole]).said
        renderer.claims_in([renderer.as_sent(mutated(data, whole))])


def encoders_replies(data, encoder):
    """An engine's reply is refused, or else it has a finite row for each input."""
    kind, document = data.draw(st.sampled_from(FROM_ENCODERS))
    with suppress(EngineError, ValidationError):
        rows, tokens = kind.model_validate_json(json.dumps(mutated(data, document))).batch(2)
        assert len(rows) == 2
        assert tokens > 0
        assert all(math.isfinite(number) for row in rows for number in row)


def configs(data, encoder):
    """A file is read, or else refused in one line."""
    document = mutated(data, CONFIG, data.draw(st.sampled_from([VALUES, PLACES])))
    lines = [f"{json.dumps(key)} = {as_toml(value)}" for key, value in document.items()]
    text = "\n".join(lines).encode()
    if data.draw(st.booleans()):
        text = data.draw(st.binary(max_size=3)).join(cut_anywhere(data, text)[:2])
    with tempfile.NamedTemporaryFile(suffix=".toml") as file:
        Path(file.name).write_bytes(text)
        refusal = ""
        try:
            read_config(Path(file.name))
        except SetupError as error:
            refusal = str(error)
    assert "\n" not in refusal


def providers_replies(data, encoder):
    """Whatever an endpoint sends, the audit searches all its text and gets usable numbers."""
    reply = Reply(200)
    for document in mutated(data, [*CHUNKS, {"choices": [{"logprobs": {"top_logprobs": [{}]}}]}]):
        absorb(reply, reply_fields.parse(json.dumps([document, "canary"])))
        absorb(reply, reply_fields.parse(json.dumps(document)))
    assert "canary" in reply.strings or not reply.strings
    counts = [reply.prompt_tokens, reply.completion_tokens, reply.cached_tokens]
    assert all(n is None or (type(n) is int and 0 <= n < 2**53) for n in counts)
    assert all(math.isfinite(value) for one in reply.candidates for value in one.values())


@pytest.mark.parametrize(
    "check",
    [
        requests,
        replies,
        special_tokens,
        engines_replies,
        saved_responses,
        encoders_requests,
        encoders_replies,
        configs,
        providers_replies,
    ],
)
def test_fuzzing_finds_nothing(check, tiny_folder, long):
    encoder = PromptEncoder(tiny_folder)
    end = time.process_time() + 600 * long
    rounds = 0

    @settings(max_examples=2000 if long else 75)
    @given(st.data())
    def fuzz(data):
        check(data, encoder)

    while not rounds or time.process_time() < end:
        fuzz()
        rounds += 1
    print(check.__name__, rounds, "rounds")
