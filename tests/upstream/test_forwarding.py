"""What reaches an engine, and what comes back from one."""

import asyncio
import json
import re
import threading
from functools import partial
from typing import get_args

import openai
import pytest
from aiohttp import web

from tests.support.clients import (
    cached_tokens,
    call,
    events_in,
    eventually,
    fresh_text,
    records,
    run,
    sdk,
    user,
)
from tests.support.forms import (
    ARGUMENTS,
    AS_PLACE,
    CITY,
    ONE_CALL,
    PLACE,
    TOOLS,
    TWO_CITIES,
    chained,
)
from tests.support.stand_in import CHAT, CONTEXT, completions_in, stand_in

TEXT = "/v1/completions"
MARK = "tenant-chose-this"
# Each gives its sender some power over an engine, or over its other users.
FIELDS = """extra_key rid session_params session_id bootstrap_host bootstrap_port bootstrap_room
routed_dp_rank data_parallel_rank disagg_prefill_dp_rank priority lora_path custom_logit_processor
custom_params mm_hashes input_ids input_embeds chat_template chat_template_kwargs
return_hidden_states return_logprob custom_labels watermark mm_processor_kwargs
kv_transfer_params ec_transfer_params vllm_xargs prompt_embeds media_io_kwargs request_id
use_beam_search prompt_logprobs structured_outputs id_slot cache_prompt n_cache_reuse n_cmpl lora
n_predict verbose response_fields return_progress"""
HEADERS = """x-override-rid x-data-parallel-rank x-smg-routing-key x-sglext-return x-request-id
x-session-id x-vllm-priority x-conversation-id cookie user-agent x-forwarded-for"""
MEDIA = [{"type": kind, kind: {"url": f"file:///{MARK}"}} for kind in ("image_url", "audio_url")]


@pytest.fixture(scope="module")
def running(tiny, in_front_of):
    with stand_in(tiny) as engine, in_front_of(engine) as server:
        yield engine, server


@pytest.fixture
def engine(running):
    engine = running[0]
    engine.intercept = None
    engine.rewrite = None
    engine.seen.clear()
    return engine


@pytest.fixture
def server(running):
    eventually(lambda: call(running[1], "/ready").status_code == 200)
    return running[1]


def chat(server, **fields):
    return call(server, CHAT, {"messages": user("Hi"), "max_tokens": 4, **fields})


def test_no_dangerous_field_reaches_it(server, engine):
    replies = [chat(server, **{field: MARK}) for field in FIELDS.split()]
    replies += [call(server, TEXT, {"prompt": "a", field: MARK}) for field in FIELDS.split()]
    replies += [chat(server, messages=[{"role": "user", "content": "a", "uuid": MARK}])]
    served = [reply for reply in replies if reply.status_code != 400]
    assert all(reply.headers["partywall-ignored"] for reply in served)
    assert {chat(server, messages=user([part])).status_code for part in MEDIA} == {400}
    assert chat(server, model=f"{server.model}:{MARK}").status_code == 404
    assert len(completions_in(engine)) == len(served)
    assert MARK not in str([(sent.body, sent.headers) for sent in engine.seen])


def test_nothing_else_of_the_tenants_reaches_it(server, engine, tiny):
    part = {"type": "text", "text": "Hi", "uuid": MARK, "content_hash": MARK}
    body = {"messages": user([part]), "max_tokens": 1, "n": 2, "metadata": {MARK: MARK}}
    body |= dict.fromkeys(["cache_salt", "user", "prompt_cache_key", "safety_identifier"], MARK)
    assert call(server, CHAT, body, headers=dict.fromkeys(HEADERS.split(), MARK)).status_code == 200
    first, second = completions_in(engine)
    for sent in (first, second):
        assert MARK not in str(sent.body) + str(sent.headers)
        assert (sent.body["model"], "n" in sent.body) == (tiny.model, False)
        assert sent.headers["authorization"] == f"Bearer {tiny.keys[0]}"
        assert re.fullmatch("[0-9a-f]{64}", sent.body["cache_salt"])
    assert first.body["rid"] != second.body["rid"]


def test_tenants_hit_only_their_own_cache_until_it_is_purged(server, engine):
    messages = user(fresh_text(30))
    assert [cached_tokens(server, messages, key) > 0 for key in (0, 1, 0)] == [False, False, True]
    records("tenant", "purge", "a", *server.flags)
    eventually(lambda: cached_tokens(server, messages, 0) == 0)
    assert cached_tokens(server, messages, 1) > 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_is_rebuilt(server, engine, stream):
    def embellish(document):
        document.update(id=MARK, model=MARK, timings=MARK, system_fingerprint=MARK, sglext=MARK)
        for part in (*document.get("choices", []), document.get("usage") or {}):
            part["hidden_states"] = MARK

    engine.rewrite = embellish
    reply = chat(server, stream=stream, logprobs=True, top_logprobs=2)
    assert (reply.status_code, MARK in reply.text, "top_logprobs" in reply.text) == (
        200,
        False,
        True,
    )


@pytest.mark.parametrize(("status", "ours"), [(400, 400), (401, 503), (500, 503), (200, 503)])
def test_its_error_text_stays_out_of_replies_and_logs(server, engine, status, ours):
    error = {"error": {"message": MARK, "code": MARK}}
    engine.intercept = lambda _, body: body and web.json_response(error, status=status)
    reply = chat(server)
    assert reply.status_code == ours
    assert MARK not in reply.text + server.output()


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "a" * CONTEXT, "max_tokens": 1},
        {"prompt": [5] * (CONTEXT - 1), "max_tokens": 2},
        {"prompt": [259]},
        {"prompt": ["fine", [-1]]},
        {"prompt": "a", "logit_bias": {"259": 1}},
        {"prompt": ""},
        {"prompt": "a", "echo": True},
    ],
)
def test_what_it_cannot_take_is_never_sent(server, engine, body):
    assert call(server, TEXT, body).status_code == 400
    assert completions_in(engine) == []


def test_a_reply_to_a_prompt_that_was_cut_is_withheld(server, engine):
    engine.intercept = lambda _, body: body and body.update(messages=user("Hi"))
    assert chat(server, messages=user(fresh_text(50))).status_code == 503
    reply = chat(server, messages=user(fresh_text(50)), stream=True)
    assert "error" in json.loads(reply.text.rpartition("data: ")[2])
    assert not re.search('"finish_reason":"|DONE', reply.text)


@pytest.mark.parametrize(
    "ending", [b"", b"data: [DONE]\n\n", b'data: {"object":"error"}\n\n', b"data: {\n\n", None]
)
def test_a_broken_stream_ends_in_an_error_and_is_not_retried(server, engine, ending):
    async def breaks(request, body):
        if body is None or body["max_tokens"] != 77:
            return None
        await (stream := web.StreamResponse(headers={"content-type": "text/event-stream"})).prepare(
            request
        )
        await stream.write(b'data: {"choices":[{"delta":{"content":"Half"}}]}\n\n')
        if ending is None:
            await asyncio.to_thread(half_was_read.wait, 60)
            request.transport.abort()
        else:
            await stream.write(ending)
        return stream

    half_was_read = threading.Event()
    engine.intercept = breaks
    chunks = sdk(server).chat.completions.create(
        model=server.model, messages=user("Hi"), stream=True, max_tokens=77
    )
    assert [next(chunks).choices[0].delta.content for _ in range(2)] == ["", "Half"]
    half_was_read.set()
    with pytest.raises(openai.APIError, match="engine failed"):
        next(chunks)
    assert [sent.body["max_tokens"] for sent in completions_in(engine)].count(77) == 1


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"n": 3}])
def test_a_disconnect_cancels_upstream(server, engine, fields):
    cancelled = []

    async def never_answers(request, body):
        try:
            await asyncio.sleep(600 if body else 0)
        except asyncio.CancelledError:
            cancelled.append(body)
            raise

    engine.intercept = never_answers
    with pytest.raises(openai.APITimeoutError):
        sdk(server).completions.create(model=server.model, prompt="a", timeout=1, **fields)
    eventually(lambda: len(cancelled) == fields.get("n", 1))


def test_a_tenant_sees_only_its_allowed_models(server, engine):
    key = records("tenant", "add", "narrow", "--models", "another", *server.flags)["key"]
    assert call(server, "/v1/models", key=key).json()["data"] == []
    hidden, missing = (call(server, TEXT, {"prompt": "a", **m}, key) for m in ({}, {"model": "x"}))
    assert hidden.text.replace(server.model, "x") == missing.text
    records("tenant", "set", "narrow", "--models", f"another,{server.model}", *server.flags)
    eventually(lambda: call(server, TEXT, {"prompt": "a"}, key).status_code == 200)


@pytest.mark.parametrize("stream", [False, True])
def test_calls_come_back_under_our_own_ids(server, engine, stream):
    def rename(document):
        for choice in document.get("choices", []):
            for made in choice.get("delta", choice.get("message")).get("tool_calls", []):
                made.update(id=MARK, index=7 if stream else None)

    engine.rewrite = rename
    reply = chat(server, messages=TWO_CITIES, max_tokens=200, stream=stream, **ONE_CALL)
    assert (MARK in reply.text, '"finish_reason":"tool_calls"' in reply.text) == (False, True)
    choices = [one["choices"][0] for one in (events_in(reply.text) if stream else [reply.json()])]
    calls = [
        c for one in choices for c in one.get("delta", one.get("message")).get("tool_calls", [])
    ]
    assert "".join(made["function"]["arguments"] for made in calls) in ARGUMENTS
    assert {made.get("index", 0) for made in calls} == {0}
    assert completions_in(engine)[0].body["messages"][2] == TWO_CITIES[2]


def test_two_domains_never_send_it_the_same_grammar(server, engine):
    for key in (0, 0, 1):
        for fields in ({"response_format": AS_PLACE}, ONE_CALL):
            call(server, CHAT, {"messages": user("Hi"), "max_tokens": 1, **fields}, key)
    sent = [str(c.body.get("tools") or c.body["response_format"]) for c in completions_in(engine)]
    assert (sent[:2], len(set(sent))) == (sent[2:4], 4)


@pytest.mark.parametrize(("kind", "field"), [("regex", "regex"), ("grammar", "ebnf")])
def test_two_domains_never_send_it_the_same_pattern(server, engine, kind, field):
    constraint = {kind: {"regex": "^a$", "grammar": 'root ::= "a"'}[kind]}
    for key in (0, 0, 1):
        for path, fields in ((CHAT, {"messages": user("Hi")}), (TEXT, {"prompt": "Hi"})):
            assert call(server, path, fields | {"structured_outputs": constraint}, key).is_success
    sent = [one.body[field] for one in completions_in(engine)]
    assert (len(set(sent[:4])), len(set(sent[4:])), len(set(sent))) == (1, 1, 2)


def test_a_schema_that_could_kill_it_is_never_sent(server, engine):
    reply = chat(server, tools=[{"name": "f", "parameters": chained(25_000)}])
    assert (reply.json()["error"]["code"], completions_in(engine)) == ("invalid_schema", [])


def test_the_other_apis_are_translated(server, engine):
    response = call(server, "/v1/responses", {"input": "Hi", "text": {"format": AS_PLACE}}).json()
    assert response["output"][0]["content"][0]["text"] in ARGUMENTS
    assert run(server, {"prompt": "Hi", "repetition_penalty": 1.5}).json()["success"]
    assert {sent.path for sent in completions_in(engine)} == {CHAT}
    assert completions_in(engine)[1].body["repetition_penalty"] == 1.5


def test_the_system_messages_that_open_a_chat_reach_it_as_one(server, engine):
    rules = [{"role": "system", "content": "A"}, {"role": "system", "content": "B"}]
    assert chat(server, messages=[*rules, *user("C")]).is_success
    sent = completions_in(engine)[-1].body["messages"]
    assert sent == [{"role": "system", "content": "A\n\nB"}, *user("C")]


def test_an_agents_fields_reach_it(server, engine):
    history = [*user("Hi"), {"role": "assistant", "content": "Hello", "reasoning": "Hm."}]
    options = {"enable_thinking": True, "clear_thinking": False}
    for effort in get_args(get_args(openai.types.ReasoningEffort)[0]):
        reply = chat(
            server, messages=history, reasoning_effort=effort, chat_template_kwargs=options
        )
        sent = completions_in(engine)[-1].body
        assert (reply.status_code, sent["reasoning_effort"]) == (200, effort)
        repeated = {} if effort == "none" else {"reasoning_effort": effort}
        assert sent["chat_template_kwargs"] == options | repeated
        assert sent["messages"][1] == history[1] | {"reasoning_content": "Hm."}
    assert len(completions_in(engine)) == 7


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning"])
def test_its_reasoning_goes_back_to_it_whichever_name_it_used(server, engine, name):
    def thinking(chunk):
        for choice in chunk.get("choices", []):
            if choice["delta"].get("role"):
                choice["delta"][name] = "Hm."

    engine.rewrite = thinking
    create = partial(sdk(server).chat.completions.create, model=server.model, **ONE_CALL)
    message = create(messages=user("Hi"), max_tokens=200).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "12:00"}
    create(messages=[*user("Hi"), message, result], max_tokens=1)
    sent = completions_in(engine)[-1].body["messages"][1]
    assert (sent["reasoning_content"], sent["reasoning"]) == ("Hm.", "Hm.")


@pytest.mark.parametrize("name", ["chat_template", "messages", "tools", "add_generation_prompt"])
def test_a_template_is_given_only_its_thinking_options(server, engine, name):
    error = chat(server, chat_template_kwargs={name: MARK}).json()["error"]
    assert (error["param"], completions_in(engine)) == (f"chat_template_kwargs.{name}", [])


def test_the_role_developer_reaches_it(server, engine):
    messages = [{"role": "developer", "content": "Be brief."}, *user("Hi")]
    assert chat(server, messages=messages).status_code == 200
    assert completions_in(engine)[0].body["messages"] == messages


def test_its_limit_is_explained_and_not_charged(server, engine):
    def rows():
        return records("usage", "refused", *server.flags)

    key = records("tenant", "add", "refused", *server.flags)["key"]
    said = {"message": f"at most 1 stop strings are allowed, got 2: {MARK}", "code": 400}
    engine.intercept = lambda _, body: body and web.json_response(said, status=400)
    body = {"messages": user("Hi"), "max_tokens": 1, "stop": ["a", "b"]}
    eventually(lambda: call(server, "/v1/models", key=key).status_code == 200)
    error = call(server, CHAT, body, key).json()["error"]
    assert error["message"] == "This model takes at most 1 `stop` sequences."
    engine.intercept = None
    answered = call(server, CHAT, body, key).json()["usage"]
    eventually(lambda: sum(row["completion_tokens"] for row in rows()))
    assert sum(row["prompt_tokens"] for row in rows()) == answered["prompt_tokens"]


def test_an_engine_that_takes_no_tools_is_told_of_them_in_words(tiny, in_front_of):
    def calls(**fields):
        message = chat(server, max_tokens=200, **fields).json()["choices"][0]["message"]
        return message["content"], [
            c["function"]["arguments"] for c in message.get("tool_calls", [])
        ]

    def saying(text):
        def rewrite(chunk):
            for choice in chunk.get("choices", []):
                choice["delta"]["content"] = text if choice["finish_reason"] else ""

        return rewrite

    with stand_in(tiny, tool_call_parser=None) as engine, in_front_of(engine) as server:
        place = {"$defs": {"city": CITY}, **PLACE, "properties": {"city": {"$ref": "#/$defs/city"}}}
        named = ONE_CALL | {"tools": [{"name": "get_time", "parameters": place}]}
        assert calls(messages=TWO_CITIES, **named) in [(None, [one]) for one in ARGUMENTS]
        sent = completions_in(engine)[-1].body
        assert ("tools" in sent, "get_time" in sent["messages"][0]["content"]) == (False, True)

        written = f'<tool_call>{{"name": "get_time", "arguments": {ARGUMENTS[0]}}}</tool_call>'
        engine.rewrite = saying(f"Wait.{written}\n{written}")
        assert calls(tools=TOOLS) == ("Wait.", ARGUMENTS[:1] * 2)
        engine.rewrite = saying(broken := written.replace("get_time", "other"))
        assert calls(tools=TOOLS) == (broken, [])
