"""Anthropic's SDK, with nothing changed but its base URL and key."""

import itertools
import json
import re
from typing import Literal

import httpx2
import pytest
from pydantic import BaseModel

from partywall.api import verify
from tests.clients.conftest import CONTEXT
from tests.support.admin_port import ok, run, with_clients
from tests.support.clients import PLAIN_HTTP, call, eventually, fresh_text, user
from tests.support.forms import PLACE
from tests.support.marks import briefly
from tests.support.receipts import public_key
from tests.support.scripted import BOTH_CITIES, THOUGHT, using_tools

MESSAGES = "/v1/messages"
TOOLS = [{"name": "get_time", "description": "The time in a city.", "input_schema": PLACE}]
ASK = user("Time in Oslo and Lima?")
ENABLED = {"type": "enabled", "budget_tokens": 1024}
MARKED = {"cache_control": {"type": "ephemeral"}}
TOO_LONG = user(" apple" * CONTEXT)


class Place(BaseModel):
    city: Literal["Oslo", "Lima"]


def claude(server, key=0):
    import anthropic  # it takes seconds, which every run would pay as it collects

    secret = server.keys[key] if isinstance(key, int) else key
    return anthropic.Anthropic(
        base_url=server.origin,
        api_key=secret,
        max_retries=0,
        http_client=httpx2.Client(**PLAIN_HTTP),
    )


def request_for(server, **fields):
    return {"model": server.model, "messages": ASK, "max_tokens": 200, **fields}


def create(server, key=0, **fields):
    return claude(server, key).messages.create(**request_for(server, **fields))


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def gist(message):
    blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
    ending = (message.stop_reason, message.stop_sequence)
    return blocks, ending, prompt_tokens(message), message.usage.output_tokens


def both_ways(server, **fields):
    """The whole message, once its stream has been found to build the same one."""
    whole = create(server, **fields)
    type(whole).model_validate(whole.to_dict())
    with claude(server).messages.stream(**request_for(server, **fields)) as stream:
        kinds = " ".join(event.type for event in stream if event.type.endswith(("start", "stop")))
        assert gist(stream.get_final_message()) == gist(whole)
    blocks = "content_block_start content_block_stop " * len(whole.content)
    assert kinds == f"message_start {blocks}message_stop"
    return whole


def biased(token, *words):
    """Towards the first of the words that may be said."""
    return {"extra_body": {"logit_bias": {token(w): 100 - 30 * n for n, w in enumerate(words)}}}


def answered(message, *results):
    uses = [block for block in message.content if block.type == "tool_use"]
    blocks = [
        {"type": "tool_result", "tool_use_id": use.id, **result}
        for use, result in zip(uses, results, strict=True)
    ]
    return [*ASK, {"role": "assistant", "content": message.content}, *user(blocks)]


def calls_in(message):
    return [(block.name, block.input) for block in message.content if block.type == "tool_use"]


def as_a_chat(server, messages, **fields):
    unthinking = {"messages": messages, "max_tokens": 5, "enable_thinking": False}
    return ok(call(server, "/v1/chat/completions", unthinking | fields))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    with using_tools(tmp_path_factory.mktemp("qwen")) as server, with_clients(server):
        yield server


def test_a_message_is_the_chat_that_it_amounts_to(each):
    chat = as_a_chat(each, [{"role": "system", "content": "Be brief.\nBe kind."}, *ASK])
    parts = [{"type": "text", "text": "Be brief."}, {"type": "text", "text": "Be kind.", **MARKED}]
    for system in ("Be brief.\nBe kind.", parts):
        message = both_ways(each, system=system, max_tokens=5)
        assert message.content[0].text == chat["choices"][0]["message"]["content"]
        assert prompt_tokens(message) == chat["usage"]["prompt_tokens"]
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 5)
    assert message._request_id == message.id


def test_a_turn_ends_by_itself_or_at_a_stop_sequence(each, token):
    ended = both_ways(each, **biased(token, "<|im_end|>"))
    assert (ended.stop_reason, ended.stop_sequence, ended.content) == ("end_turn", None, [])
    stopped = both_ways(each, stop_sequences=["pear", "ple a"], **biased(token, " apple"))
    assert stopped.content[0].text.strip() == "ap"
    # Older builds of llama.cpp have no way to say that it was a stop string, or which.
    if each.runtime != "llamacpp" or stopped.stop_reason != "end_turn":
        assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "ple a")


def test_a_prefill_is_continued(each):
    begun = [*user("Count."), {"role": "assistant", "content": "One, two, three,"}]
    chat = as_a_chat(each, begun, continue_final_message=True)
    message = both_ways(each, messages=begun, max_tokens=5)
    assert message.content[0].text == chat["choices"][0]["message"]["content"]
    assert prompt_tokens(message) == chat["usage"]["prompt_tokens"]


def test_max_tokens_may_pass_the_context(each, token):
    nearly_full = user(" apple" * (CONTEXT - 30))
    message = both_ways(each, messages=nearly_full, max_tokens=8000, **biased(token, " pear"))
    assert message.stop_reason == "model_context_window_exceeded"
    # Engines keep a few places for themselves.
    assert CONTEXT - 8 <= prompt_tokens(message) + message.usage.output_tokens <= CONTEXT


def test_a_reply_is_held_to_a_schema(each):
    wanted = {"format": {"type": "json_schema", "schema": PLACE}}
    place = Place.model_validate_json(both_ways(each, output_config=wanted).content[0].text)
    messages = claude(each).messages
    assert isinstance(messages.parse(**request_for(each), output_format=Place).parsed_output, Place)
    with messages.stream(**request_for(each), output_format=Place) as stream:
        assert stream.get_final_message().parsed_output == place


@pytest.mark.parametrize(
    "choice",
    briefly(
        {"type": "tool", "name": "get_time"}, {"type": "any", "disable_parallel_tool_use": True}
    ),
    ids=["tool", "any"],
)
def test_a_call_can_be_required_and_its_result_sent_back(each, choice):
    message = both_ways(each, tools=TOOLS, tool_choice=choice)
    (made,) = calls_in(message)
    assert (made in BOTH_CITIES, message.stop_reason) == (True, "tool_use")
    sizes = [
        prompt_tokens(create(each, tools=TOOLS, max_tokens=1, messages=answered(message, result)))
        for result in ({"content": "a"}, {"content": "a" + " apple" * 7})
    ]
    assert prompt_tokens(message) < sizes[0] == sizes[1] - 7


def test_a_tenant_reads_only_its_own_cache(each):
    system = [{"type": "text", "text": fresh_text(300), **MARKED}]
    first, again, other = (create(each, key, system=system, max_tokens=1) for key in (0, 0, 1))
    assert prompt_tokens(first) == prompt_tokens(again) == prompt_tokens(other)
    assert again.usage.cache_read_input_tokens >= 256
    # The template's first words may be left from other tests.
    assert first.usage.cache_read_input_tokens < 16 > other.usage.cache_read_input_tokens


def test_counting_is_exact_and_free_and_recorded(each):
    def used():
        rows = ok(call(each, "/v1/account/usage", key=1))["data"]
        return sum(row["prompt_tokens"] + row["completion_tokens"] for row in rows)

    def count(**fields):
        return claude(each, 1).messages.count_tokens(model=each.model, **fields)

    cases = [{"messages": ASK, "system": "Be brief."}, {"messages": ASK, "tools": TOOLS}]
    cases += [{"messages": ASK, "thinking": {"type": "adaptive"}}]
    cases += [{"messages": [*ASK, {"role": "assistant", "content": "It is"}]}]
    before = used()
    counts = [count(**fields) for fields in cases]
    assert count(messages=TOO_LONG).input_tokens > CONTEXT
    assert used() == before
    real = [prompt_tokens(create(each, 1, max_tokens=1, **fields)) for fields in cases]
    assert [one.input_tokens for one in counts] == real
    assert used() == before + sum(real) + len(real)
    ledger = run("ledger", "export", *each.flags).stdout
    assert [one._request_id in ledger for one in counts] == [True] * len(cases)


@pytest.mark.parametrize("form", briefly("events", "whole", "text"))
def test_an_exchange_verifies_unless_it_was_changed(each, form):
    request = request_for(each, tools=TOOLS, tool_choice={"type": "tool", "name": "get_time"})
    request |= {} if form == "whole" else {"stream": True}
    if form == "text":
        response = call(each, MESSAGES, request).text
    elif form == "events":
        response = [event.to_dict() for event in create(each, **request)]
    else:
        response = create(each, **request).to_dict()
    key = public_key(each)
    assert verify(request, response, key=key)["match"]
    assert not verify(request | {"system": "Lie."}, response, key=key)["match"]
    changed = json.loads(json.dumps(response).replace("get_time", "get_rich"))
    assert not verify(request, changed, key=key)["match"]


def test_the_command_verifies_what_the_sdk_gave(each, tmp_path):
    def status(request, response):
        file = tmp_path / "exchange.json"
        file.write_text(json.dumps({"request": request, "response": response}))
        return run("verify", file, "--key", key).exit_code

    key = public_key(each)
    request = request_for(each, max_tokens=5, system="Be brief.")
    message = create(each, **request)
    saved = message.model_dump() if each.runtime == "embedded" else message.to_dict()
    assert status(request, saved) == 0
    saved["content"][0]["text"] += " And a stranger's secret."
    assert status(request, saved) == 1


def test_a_count_is_signed(qwen):
    request = {"model": qwen.model, "messages": ASK}
    counted = claude(qwen).messages.count_tokens(**request).to_dict()
    assert counted["input_tokens"] == prompt_tokens(create(qwen, max_tokens=1))
    assert verify(request, counted, key=public_key(qwen))["match"]
    assert not verify(request, counted | {"input_tokens": 1}, key=public_key(qwen))["match"]


def test_a_loop_of_parallel_calls(qwen):
    message = both_ways(qwen, tools=TOOLS)
    assert (calls_in(message), message.stop_reason) == (BOTH_CITIES, "tool_use")
    assert len({block.id for block in message.content}) == 2
    failed = {"content": [{"type": "text", "text": "no clock"}], "is_error": True}
    history = answered(message, {"content": "12:00"}, failed)
    last = both_ways(qwen, tools=TOOLS, messages=history)
    assert (last.content[0].text, last.stop_reason) == (
        "It is 12:00 and Error: no clock.",
        "end_turn",
    )


def test_the_choice_of_tools(qwen):
    def calls(**choice):
        return calls_in(create(qwen, tools=TOOLS, tool_choice=choice))

    assert calls(type="auto") == calls(type="any") == BOTH_CITIES
    assert calls(type="auto", disable_parallel_tool_use=True) == BOTH_CITIES[:1]
    assert calls(type="none") == []


@pytest.mark.parametrize("stream", briefly(True, False))
def test_the_sdk_s_own_loop_falls_back_from_its_thread(qwen, stream):
    from anthropic import beta_tool

    @beta_tool
    def get_time(city: str) -> str:
        """The time in a city."""
        return f"noon in {city}"

    request = request_for(qwen, tools=[get_time], stream=stream)
    runner = claude(qwen).beta.messages.tool_runner(**request)
    assert runner.until_done().content[0].text == "It is noon in Oslo and noon in Lima."


def shown(server, messages, **fields):
    create(server, messages=messages, max_tokens=1, **fields)
    return server.prompts[-1]


def reminder(content, **fields):
    return {"role": "system", "content": content, **fields}


def test_a_history_can_add_and_withdraw_tools(qwen):
    def offered(*blocks):
        return re.findall(
            r'"name": "(get_\w+)"', shown(qwen, [*ASK, reminder(blocks)], tools=TOOLS)
        )

    def change(kind, name):
        return {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}}

    defined = {"type": "tool_definition", "definition": TOOLS[0] | {"name": "get_date"}}
    added = {"type": "tool_addition", "tool": defined}
    assert offered(added) == offered(added, added) == ["get_time", "get_date"]
    assert offered(added, change("removal", "get_time")) == ["get_date"]
    assert offered(change("removal", "get_time"), change("addition", "get_time")) == ["get_time"]
    assert offered({"type": "compaction", "tool_changes": [added]}) == ["get_time", "get_date"]


def test_what_else_a_history_may_hold(qwen):
    reminded = [*ASK, reminder("Hurry.", clear_at="next_user_message")]
    assert "Hurry." in shown(qwen, reminded)
    reply = {"role": "assistant", "content": "Noon."}
    plain = shown(qwen, [*ASK, reply, *ASK])
    summary = [{"type": "compaction", "content": "Noon.", "encrypted_content": "a"}]
    summary += [{"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}}]
    effort = {"role": "system", "output_config": {"effort": "low"}}
    assert shown(qwen, [*reminded, reply | {"content": summary}, *ASK, effort]) == plain
    source = {"type": "text", "media_type": "text/plain", "data": "Noon."}
    assert "Memo\nNoon." in shown(
        qwen, user([{"type": "document", "title": "Memo", "source": source}])
    )


def test_a_call_that_is_cut_short_is_the_same_both_ways(qwen):
    cut = len('<tool_call>\n{"name": "get_time", "arguments": {"city": "Oslo"')
    message = both_ways(qwen, tools=TOOLS, max_tokens=cut)
    assert (calls_in(message), message.stop_reason) == (BOTH_CITIES[:1], "max_tokens")


@pytest.mark.parametrize("thinking", [{}, {"thinking": {"type": "disabled"}}], ids=["unset", "off"])
def test_a_model_does_not_think_unasked(qwen, thinking):
    assert gist(both_ways(qwen, **thinking))[0] == [{"type": "text", "text": "It is late."}]


@pytest.mark.parametrize(
    ("thinking", "given"),
    briefly(
        (ENABLED | {"display": "omitted"}, ""),
        ({"type": "adaptive"}, THOUGHT),
        (ENABLED, THOUGHT),
        count=2,
    ),
    ids=["omitted", "adaptive", "enabled"],
)
def test_a_thought_goes_back_to_the_model_even_if_it_was_omitted(qwen, thinking, given):
    fields = {"tools": TOOLS, "thinking": thinking, "max_tokens": 2000}
    message = both_ways(qwen, **fields)
    assert (message.content[0].thinking, calls_in(message)) == (given, BOTH_CITIES)
    assert (
        len(THOUGHT) <= message.usage.output_tokens_details.thinking_tokens < 2 * len(THOUGHT) + 8
    )
    create(qwen, messages=answered(message, {"content": "1"}, {"content": "2"}), **fields)
    assert f"<think>\n{THOUGHT}\n</think>" in qwen.prompts[-1]


def test_an_end_user_can_have_a_cache_of_its_own(qwen):
    key = qwen.new_tenant("shop", cache="user")["key"]

    def cached(user_id):
        fields = {"system": "Be brief. " * 20, "max_tokens": 1, "metadata": {"user_id": user_id}}
        return create(qwen, key, **fields).usage.cache_read_input_tokens

    assert [bool(cached(one)) for one in ("ann", "ann", "bob")] == [False, True, False]


def test_a_key_may_go_in_x_api_key_as_older_versions_send_it(qwen):
    from anthropic import omit

    headers = {"Authorization": omit, "X-Api-Key": qwen.keys[0]}
    assert create(qwen, "unused", extra_headers=headers).content[0].text == "It is late."
    assert failure(qwen, extra_headers=headers | {"X-Api-Key": "pw_wrong"}).status_code == 401


def test_the_models_are_listed(qwen):
    models = claude(qwen).models
    (listed,) = models.list()
    assert listed == models.retrieve(qwen.model)
    assert (listed.id, listed.max_input_tokens) == (qwen.model, 8192)
    type(listed).model_validate(listed.to_dict())


def failure(server, key=0, **fields):
    from anthropic import APIStatusError

    with pytest.raises(APIStatusError) as caught:
        create(server, key, **fields)
    assert caught.value.body["type"] == "error"
    return caught.value


def kinds_of(error):
    return f"{type(error).__name__} {error.body['error']['type']}"


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
BAD = "BadRequestError invalid_request_error"


@pytest.mark.parametrize(
    ("fields", "kinds", "words"),
    [
        ({"key": "pw_wrong"}, "AuthenticationError authentication_error", "key"),
        ({"model": "other"}, "NotFoundError not_found_error", "no model 'other'"),
        ({"model": "other", "stream": True}, "NotFoundError not_found_error", "no model"),
        ({"messages": user("a" * 2**23)}, "ContentTooLargeError request_too_large", "body"),
        ({"messages": user("a" * 9000)}, BAD, "prompt is too long"),
        ({"messages": []}, BAD, "`messages`"),
        ({"messages": user([IMAGE])}, BAD, "`messages[0].content[0]`"),
        ({"messages": [{"role": "system"}]}, BAD, "nothing for the model"),
        ({"max_tokens": -1}, BAD, "`max_tokens`"),
        ({"container": "container_1"}, BAD, "offer a tool"),
        ({"tool_choice": {"type": "tool", "name": "other"}}, BAD, "'other'"),
        ({"extra_body": {"thread": {"type": "continue"}}}, BAD, "send the whole history"),
    ],
    ids=range(12),
)
def test_an_error_is_the_sdk_s_own(qwen, fields, kinds, words):
    error = failure(qwen, **fields)
    assert kinds_of(error) == kinds
    assert words in error.body["error"]["message"]
    assert error.request_id.startswith("msg_")


def test_so_is_a_tenant_s_limit(qwen):
    key = qwen.new_tenant("slow", requests_per_minute=1)["key"]
    create(qwen, key, max_tokens=1)
    limited = failure(qwen, key)
    assert kinds_of(limited) == "RateLimitError rate_limit_error"
    assert int(limited.response.headers["retry-after"]) > 0
    spent = qwen.new_tenant("poor", monthly_budget="0")["key"]
    assert kinds_of(failure(qwen, spent)) == "RateLimitError billing_error"
    ok(qwen.admin.patch("/tenants/slow", json={"suspended": True}))
    eventually(lambda: kinds_of(failure(qwen, key)) == "PermissionDeniedError permission_error")


def test_and_so_is_a_failure_before_a_reply_or_within_one(qwen, monkeypatch):
    from anthropic import APIStatusError

    step = qwen.backend.run
    steps = itertools.count()

    def failing(*arguments):
        if next(steps) in (0, 6):
            raise MemoryError
        return step(*arguments)

    monkeypatch.setattr(qwen.backend, "run", failing)
    assert kinds_of(failure(qwen)) == "ServiceUnavailableError api_error"
    with claude(qwen).messages.stream(**request_for(qwen)) as stream:
        with pytest.raises(APIStatusError, match="Send it again") as caught:
            stream.until_done()
        assert "It is late.".startswith(stream.current_message_snapshot.content[0].text)
    assert (caught.value.status_code, caught.value.body["error"]["type"]) == (200, "api_error")
