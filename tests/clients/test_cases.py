"""Ordinary requests that other servers have got wrong, on every runtime.

The weights may be random, so a test steers them with `logit_bias` where it needs certain words.
"""

import json
import re
import socket

import jsonschema
import pytest

from partywall.api import verify
from tests.support.clients import call, events_in, sdk, user
from tests.support.forms import FLAT_TOOLS, GET_TIME, PLACE, TOOLS

BRIEF_RUNTIMES = ["embedded", "llamacpp"]
CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
RESPONSES = "/v1/responses"
HI = {"messages": user("Hi"), "max_tokens": 3}
# A brief run verifies the receipts of only these, since each takes a load of the model.
_RECORDED = {"chat_template_kwargs", "stop", "store", "client_metadata", "top_k"}


def served(server, path, body, **options):
    reply = call(server, path, body, **options)
    assert reply.status_code == 200, reply.text
    is_chosen = server.verifies_all or not _RECORDED.isdisjoint(body)
    if server.runtime == "embedded" and is_chosen and not body.get("stream"):
        assert verify({"model": server.model, **body}, reply.json())["match"]
    return reply


def chat(server, **fields):
    return served(server, CHAT, HI | fields).json()


def choice(server, **fields):
    return chat(server, **fields)["choices"][0]


def said(server, **fields):
    return choice(server, **fields)["message"]["content"]


def prompt_tokens(server, **fields):
    return chat(server, max_tokens=1, **fields)["usage"]["prompt_tokens"]


def ignored(reply):
    return set(reply.headers.get("partywall-ignored", "").split(", ")) - {""}


def lacks(server, runtimes, param, **fields):
    """Whether this is one of the runtimes that must refuse the field, by its name."""
    if server.runtime in runtimes.split():
        error = call(server, CHAT, HI | fields).json()["error"]
        assert (error["code"], error["param"]) == ("unsupported_parameter", param)
    return server.runtime in runtimes.split()


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("piece", [7, 10_000])
def test_an_offer_of_http2_is_passed_over(each, chunked, piece):
    body = json.dumps({"model": each.model, **HI}).encode()
    framing = "Transfer-Encoding: chunked" if chunked else f"Content-Length: {len(body)}"
    body = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body) if chunked else body

    def request(connection):
        lines = [f"POST {CHAT} HTTP/1.1", "Host: a", f"Authorization: Bearer {each.keys[0]}"]
        lines += [f"Connection: {connection}", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAA", framing]
        return "\r\n".join([*lines, "", ""]).encode() + body

    data = request("Upgrade, HTTP2-Settings") + request("Upgrade, close")
    with socket.create_connection(("127.0.0.1", each.port)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start in range(0, len(data), piece):
            connection.sendall(data[start : start + piece])
        answers = connection.makefile("rb").read()
    assert re.findall(rb"HTTP/1.1 (\d+)", answers) == [b"200"] * 2
    assert answers.count(b'"chat.completion"') == 2


def test_what_else_http_clients_do(each):
    for path in (f"{CHAT}/", "/v1//chat/completions", f"{CHAT}?api-version=1"):
        served(each, path, HI)
    for header in ("api-key", "x-api-key"):
        served(each, CHAT, HI, key=None, headers={header: each.keys[0]})


def test_a_browser_s_preflight_is_answered_and_errors_allow_its_origin(each):
    origin = {"origin": "https://app.example"}
    asks = {"access-control-request-method": "POST"}
    asks["access-control-request-headers"] = "authorization,x-stainless-os"
    preflight = call(each, CHAT, key=None, method="OPTIONS", headers=origin | asks)
    assert preflight.status_code == 200
    assert preflight.headers["access-control-allow-headers"] == "authorization,x-stainless-os"
    replies = [call(each, CHAT, HI, key, headers=origin) for key in (0, None)]
    replies += [call(each, CHAT, HI | {"stream": True}, headers=origin), preflight]
    assert {reply.headers["access-control-allow-origin"] for reply in replies} == {"*"}


GENERATED = {
    "look-ahead": {"type": "string", "pattern": "^(?!-)[a-z-]+$", "maxLength": 4},
    "int64": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    "double": {"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7e308},
    "draft 4": {"type": "number", "minimum": 0, "exclusiveMinimum": True, "required": True},
    "no such type": {"type": "colour"},
    "impossible": {"type": "integer", "minimum": 2, "maximum": 1},
    "dangling": {"$ref": "#/definitions/gone"},
    "elsewhere": {"$ref": "https://example.com/colour.json"},
    "php": {"type": "object", "properties": []},
}


@pytest.mark.parametrize("kind", GENERATED)
def test_a_schema_that_is_not_strict_is_loosened_and_never_refused(each, kind):
    schema = {"type": "object", "properties": {"a": GENERATED[kind]}, "required": ["a"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    as_it = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    assert said(each, response_format=as_it, max_tokens=12).lstrip().startswith("{")
    chat(each, tools=tools)
    chat(each, tools=tools, tool_choice="required", max_tokens=12)


def test_what_can_be_enforced_of_a_loosened_schema_still_is(each):
    odd = {"type": "string", "pattern": "^(?!-)a(?<!b)$", "enum": ["a", "b"]}
    schema = PLACE | {"properties": PLACE["properties"] | {"odd": odd}, "required": ["city", "odd"]}
    as_it = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    reply = served(each, CHAT, HI | {"response_format": as_it, "max_tokens": 200, "top_k": 1})
    made = json.loads(reply.json()["choices"][0]["message"]["content"])
    jsonschema.validate(made["city"], PLACE["properties"]["city"])
    assert made["odd"] in ("a", "b")
    if each.runtime == "embedded":  # another engine may follow it whole, or loosen it unasked
        assert ignored(reply) == {"response_format"}
        assert reply.json()["receipt"]["looseness"] == 1
        as_it["json_schema"]["strict"] = True
        assert call(each, CHAT, HI | {"response_format": as_it}).status_code == 400


PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "start: A"}}
CLOCKS = {"type": "namespace", "name": "clocks", "description": "", "tools": FLAT_TOOLS}
AGENT = {"input": "Hi", "tools": [*FLAT_TOOLS, {"type": "web_search"}, PATCH, CLOCKS]}


def test_a_coding_agent_gets_the_tools_that_can_work(each, token):
    fields = AGENT | {"client_metadata": {"a": "b"}, "max_output_tokens": 150}
    within = {"type": "function", "name": "get_time", "namespace": "clocks"}
    reply = served(each, RESPONSES, fields | {"tool_choice": within})
    assert ignored(reply) == {"client_metadata", "tools[].web_search", "tools[].format"}
    (made,) = reply.json()["output"]
    assert (made["type"], made["namespace"], made["name"]) == (
        "function_call",
        "clocks",
        "get_time",
    )
    assert json.loads(made["arguments"])["city"] in ("Oslo", "Lima")

    fields |= {"tool_choice": {"type": "custom", "name": "patch"}, "logit_bias": {token('"'): 100}}
    (custom,) = served(each, RESPONSES, fields).json()["output"]
    assert (
        custom["type"],
        custom["name"],
    ) == ("custom_tool_call", "patch")
    assert "input" not in custom["input"]
    events = events_in(served(each, RESPONSES, fields | {"stream": True}).text)
    assert events[-2]["item"] | {"id": 0, "call_id": 0} == custom | {"id": 0, "call_id": 0}

    results = [
        {"type": f"{one['type']}_output", "call_id": one["call_id"], "output": "done"}
        for one in (made, custom)
    ]
    searched = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
    history = [*user("Hi"), searched, made, custom, *results]
    again = served(each, RESPONSES, AGENT | {"input": history, "max_output_tokens": 1})
    assert again.json()["usage"]["input_tokens"] > reply.json()["usage"]["input_tokens"] + 40
    assert "input[].web_search_call" in ignored(again)


def test_a_history_comes_back_as_it_was_kept(each):
    plain = {"role": "assistant", "content": "Yes."}
    extras = {"reasoning_details": [{"type": "x"}], "provider_specific_fields": {"a": 1}}
    extras |= {"annotations": [{"type": "url_citation"}], "audio": {"id": "1"}, "id": "m"}
    blanks = {"refusal": None, "tool_calls": [], "function_call": None, "reasoning": "Hm."}
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "output_text", "text": "Yes."}]
    kept = [plain | extras | blanks, plain | {"content": parts}]
    kept += [{"role": "assistant", "content": None, "refusal": "Yes."}]
    counts = {prompt_tokens(each, messages=[*user("a"), one, *user("b")]) for one in [plain, *kept]}
    assert len(counts) == 1
    reply = served(each, CHAT, HI | {"messages": [*user("a"), kept[0], *user("b")]})
    assert ignored(reply) == {f"messages[].{name}" for name in extras}


@pytest.mark.parametrize("arguments", ["", '{"ci', {"city": "Oslo"}])
def test_so_do_its_calls(each, arguments):
    function = {"name": "made up: a name", "arguments": arguments}
    calls = [{"id": "c" * 2000, "function": function, "extra_content": {"google": {}}}]
    result = {"role": "tool", "tool_call_id": "c" * 2000, "content": None}
    older = [{"role": "assistant", "function_call": function}, {"role": "function", "content": "1"}]
    history = [*user("a"), {"role": "assistant", "tool_calls": calls}, result, *older]
    assert (
        prompt_tokens(each, messages=history, tools=TOOLS) > prompt_tokens(each, tools=TOOLS) + 40
    )


@pytest.mark.parametrize(
    ("path", "fields", "param", "way_out"),
    [
        (
            RESPONSES,
            {"input": [{"type": "item_reference", "id": "a"}]},
            "input[0]",
            "whole history",
        ),
        (RESPONSES, {"input": [{"id": "msg_1"}]}, "input[0]", "nothing is stored"),
        (RESPONSES, {"input": "a", "previous_response_id": "a"}, "previous_response_id", "whole"),
        (CHAT, HI | {"functions": [GET_TIME]}, "functions", "use `tools`"),
        (CHAT, HI | {"use_beam_search": True}, "use_beam_search", "use `n`"),
        (CHAT, HI | {"top-p": 0.5}, "top-p", "did you mean `top_p`?"),
    ],
    ids=range(6),
)
def test_a_refusal_gives_the_way_out(each, path, fields, param, way_out):
    error = call(each, path, fields).json()["error"]
    assert (error["param"], way_out in error["message"]) == (param, True), error


def test_a_template_s_switch_reaches_it(each):
    ways = [{"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}]
    ways += [{"reasoning": {"enabled": False}}]
    (count,) = {prompt_tokens(each, **fields) for fields in ways}
    assert count == prompt_tokens(each, chat_template_kwargs={"enable_thinking": True}) + 5


def test_a_last_message_is_continued(each):
    begun = [*user("Count."), {"role": "assistant", "content": "One, two, three,"}]
    whole = "<|im_start|>user\nCount.<|im_end|>\n<|im_start|>assistant\nOne, two, three,"
    text = served(each, TEXT, {"prompt": whole, "max_tokens": 6, "temperature": 0}).json()
    fields = {"messages": begun, "continue_final_message": True, "max_tokens": 6}
    fields["chat_template_kwargs"] = {"enable_thinking": True}
    for more in ({}, {"add_generation_prompt": False}):
        reply = chat(each, **fields, **more)
        assert reply["choices"][0]["message"]["content"] == text["choices"][0]["text"] != ""
        assert reply["usage"]["prompt_tokens"] == text["usage"]["prompt_tokens"]


def test_hints_change_nothing_and_are_named(each):
    hints = {"verbosity": "low", "prediction": {"type": "content", "content": "a"}, "store": True}
    hints |= {
        "service_tier": "fast",
        "metadata": {"a": 1},
        "stream_options": {"include_usage": True},
    }
    reply = served(each, CHAT, HI | hints | {"our id\r\n\N{SNOWMAN}": 1})
    assert ignored(reply) == {*hints, "our%20id%0D%0A%E2%98%83"}
    assert reply.json()["choices"][0]["message"]["content"] == said(each)
    assert reply.json()["store"] is False
    assert ignored(served(each, CHAT, HI | {"reasoning_effort": "max", "store": False})) == set()
    kept = served(each, RESPONSES, {"input": "Hi", "max_output_tokens": 1, "store": True})
    assert (kept.json()["store"], ignored(kept)) == (False, {"store"})
    many = served(each, CHAT, HI | {f"{number}{'x' * 500}": 1 for number in range(200)})
    assert len(many.headers["partywall-ignored"]) < 1600
    assert "..." in ignored(many)


def test_arguments_may_come_in_any_order(each, token):
    line = {"enum": [4, 8]}
    schema = {"type": "object", "properties": {"end": line, "start": line}, "required": ["start"]}
    tools = [{"type": "function", "function": {"name": "read", "parameters": schema}}]
    # It would rather begin with `start`, and rather go on than stop.
    bias = {token("start"): 100, token(","): 60, token(' "'): 50, token('{"'): 50, token('"'): 40}
    fields = {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "read"}}}
    reply = choice(
        each, messages=user("Read from 4 to 8"), logit_bias=bias, max_tokens=200, **fields
    )
    (made,) = reply["message"]["tool_calls"]
    assert list(json.loads(made["function"]["arguments"])) == ["start", "end"]


def test_odd_stop_strings(each, token):
    apples = {"logit_bias": {token(" apple"): 100}}
    for blank in ("", [], [""], [None]):
        assert said(each, stop=blank, **apples).split() == ["apple"] * 3
    assert said(each, stop=["", "ple a", "ple a"], **apples).strip() == "ap"
    special = {"logit_bias": {token("<|im_start|>"): 100}, "max_tokens": 3}
    routes = {TEXT: {"prompt": "a"}} | ({} if each.runtime == "llamacpp" else {CHAT: HI})
    for path, fields in routes.items():
        for stop, expected in (([], ("length", 3)), (["<|im_start|>"], ("stop", 1))):
            reply = served(each, path, fields | special | {"stop": stop}).json()
            count = reply["usage"]["completion_tokens"]
            assert (reply["choices"][0]["finish_reason"], count) == expected


def test_odd_biases(each, token):
    apple, pear = token(" apple"), token(" pear")
    for bias in ({apple: 1000}, [[int(apple), 100.0]], {f"0{apple}": 100, pear: False}):
        assert said(each, logit_bias=bias).split() == ["apple"] * 3
    assert said(each, logit_bias=[]) == said(each, logit_bias={}) == said(each)


def test_odd_text_and_numbers(each):
    assert prompt_tokens(each, messages=user("a\ud83d"), top_k=1) == prompt_tokens(
        each, messages=user("a\ufffd")
    )
    for text in ("", " ", [], ["a"], "a\0b\x1b[0m\r\n\u2028\ufeff\ufdd0\ufdd1\U0010ffff{{ x }}"):
        chat(each, messages=user(text))
    assert len(chat(each, n=2.0, max_tokens=1.0, seed=1.0, top_k=1.0, user=7)["choices"]) == 2


def test_the_model_s_own_defaults_fill_what_is_left_out(each):
    def replies(**fields):
        return {said(each, temperature=2, max_tokens=12, **fields) for _ in range(3)}

    assert len(replies()) == 1
    assert len(replies(top_k=0)) == 3
    if each.runtime == "embedded":
        assert chat(each)["receipt"]["defaults"] == {"top_k": 1}
        assert "defaults" not in chat(each, top_k=5)["receipt"]


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"choice": ["yes", 'a "no"', "\N{SNOWMAN}"]}, 'yes|a "no"|\N{SNOWMAN}'),
        ({"regex": r"^\d{2}/[a-c]$"}, r"\d\d/[a-c]"),
        ({"grammar": 'root ::= digit "+" digit\ndigit ::= [0-3]'}, r"[0-3]\+[0-3]"),
        ({"json": json.dumps(PLACE)}, r'\s*\{\s*"city"\s*:\s*"(Oslo|Lima)"\s*\}\s*'),
    ],
    ids=["choice", "regex", "grammar", "json"],
)
def test_structured_outputs(each, token, constraint, pattern):
    # An engine's JSON may have any amount of space, so it is steered away from that.
    steered = {"max_tokens": 100, "logit_bias": {token(mark): 100 for mark in '{":}'}}
    fields = {"structured_outputs": constraint, **steered}
    if "regex" in constraint and lacks(each, "llamacpp", "structured_outputs", **fields):
        return
    older = {f"guided_{kind}": value for kind, value in constraint.items()}
    text = served(each, TEXT, {"prompt": "a", **steered, **older}).json()
    for made in (said(each, **fields), text["choices"][0]["text"]):
        assert re.fullmatch(pattern, made), made


def test_min_tokens_and_stop_token_ids(each, token):
    ends = {"logit_bias": {token("<|im_end|>"): 100}, "max_tokens": 8}
    assert chat(each, **ends)["usage"]["completion_tokens"] == 1
    if not lacks(each, "llamacpp", "min_tokens", min_tokens=2):
        assert chat(each, min_tokens=4, **ends)["usage"]["completion_tokens"] == 5
    apples = {"logit_bias": {token(" apple"): 100}, "stop_token_ids": [int(token(" apple"))]}
    if not lacks(each, "llamacpp", "stop_token_ids", **apples):
        stopped = choice(each, **apples)
        assert (stopped["finish_reason"], stopped["message"]["content"]) == ("stop", "")


def test_their_kin(each, token):
    apples = {"logit_bias": {token(" apple"): 100, token(" pear"): 70}}
    kept = {"stop": "ple", "include_stop_str_in_output": True}
    if not lacks(each, "llamacpp", "include_stop_str_in_output", **kept):
        assert said(each, **apples, **kept).strip() == "apple"
    shown = {"logit_bias": {token("<|im_start|>"): 100}, "skip_special_tokens": False}
    if not lacks(each, "llamacpp", "skip_special_tokens", **shown):
        assert said(each, **shown).replace(" ", "") == "<|im_start|>" * 3
    only = {"allowed_token_ids": [int(token(" pear"))]}
    if not lacks(each, "llamacpp sglang", "allowed_token_ids", **only):
        assert said(each, **only).split() == ["pear"] * 3
    if not lacks(each, "llamacpp sglang", "bad_words", bad_words=["a"]):
        assert said(each, bad_words=["apple apple"], **apples).split() == ["apple", "pear", "apple"]


def test_a_chunk_s_size_does_not_show_its_token_s_length(each, token):
    def sizes(word, **options):
        fields = {"logit_bias": {token(word): 100}, "stream": True, "stream_options": options}
        stream = sdk(each).chat.completions.with_streaming_response
        with stream.create(model=each.model, messages=user("Hi"), max_tokens=1, **fields) as reply:
            return [len(line) for line in reply.iter_lines() if word.strip() + '"}' in line]

    assert sizes(" ox") == sizes(" responsibility") != []
    bare = {"include_obfuscation": False}
    assert sizes(" ox", **bare) < sizes(" responsibility", **bare)
