"""Chat completions through the real SDK, on real weights."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.clients import call, fresh_text, sdk, user

CHAT = "/v1/chat/completions"
FRANCE = user("What is the capital of France?")
COUNT = user("Continue this list: one, two, three, four, five,")


@pytest.fixture
def chat(server):
    def chat(messages=FRANCE, key=0, **fields):
        fields = {"temperature": 0, "max_tokens": 24, **fields}
        return sdk(server, key).chat.completions.create(
            model=server.model, messages=messages, **fields
        )

    return chat


def text_of(reply):
    return reply.choices[0].message.content


def joined(chunks, index=0):
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    (finish,) = [choice.finish_reason for choice in choices if choice.finish_reason]
    return "".join(choice.delta.content or "" for choice in choices), finish


def test_it_answers(server, chat):
    reply = chat()
    assert "Paris" in text_of(reply)
    assert (reply.model, reply.choices[0].finish_reason) == (server.model, "stop")
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens
    assert reply._request_id == reply.id
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())


def test_the_sdks_stream_helper_gives_the_same_answer(server, chat):
    with sdk(server).chat.completions.stream(
        model=server.model, messages=FRANCE, temperature=0
    ) as stream:
        assert text_of(stream.get_final_completion()) == text_of(chat())


def test_a_stream_ends_with_usage_and_done(server):
    body = {"messages": user("Hi"), "max_tokens": 3, "stream": True}
    reply = call(server, CHAT, {**body, "stream_options": {"include_usage": True}})
    *events, last, done = [event.removeprefix("data: ") for event in reply.text.split("\n\n")[:-1]]
    assert reply.headers["content-type"] == "text/event-stream"
    assert (json.loads(last)["choices"], done) == ([], "[DONE]")
    assert 1 <= json.loads(last)["usage"]["completion_tokens"] <= 3
    assert len({json.loads(event)["id"] for event in [*events, last]}) == 1


def test_no_part_of_a_stop_string_is_sent(chat):
    whole = text_of(chat())
    stop = whole[whole.index("capital") + 3 : whole.index("France") + 2]
    reply = chat(stop=[stop, "never"])
    assert (text_of(reply), reply.choices[0].finish_reason) == (whole.partition(stop)[0], "stop")
    assert joined(chat(stop=stop, stream=True)) == (text_of(reply), "stop")


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
def test_either_limit_holds(chat, limit):
    reply = chat(**{"max_tokens": None, limit: 4})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (4, "length")


def test_ignore_eos(chat):
    assert chat(extra_body={"ignore_eos": True}).usage.completion_tokens == 24


def test_several_choices(chat):
    fields = {"n": 3, "temperature": 1.5, "seed": 5, "max_tokens": 8}
    choices = chat(**fields).choices
    chunks = list(chat(**fields, stream=True))
    assert [choice.index for choice in choices] == [0, 1, 2]
    assert len({choice.message.content for choice in choices}) == 3
    for choice in choices:
        assert joined(chunks, choice.index) == (choice.message.content, choice.finish_reason)


def test_a_seed_repeats_and_no_seed_does_not(chat):
    seeded = {text_of(chat(temperature=2, seed=7, key=key)) for key in (0, 0, 1)}
    unseeded = {text_of(chat(temperature=2)) for _ in range(3)}
    assert (len(seeded), len(unseeded)) == (1, 3)


def test_logprobs_spell_the_reply(chat):
    choice = chat(logprobs=True, top_logprobs=3).choices[0]
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    for entry in entries:
        first, second, third = entry.top_logprobs
        assert (entry.token, entry.logprob) == (first.token, first.logprob)
        assert 0 >= first.logprob >= second.logprob >= third.logprob


def test_logprobs_do_not_move_under_load(chat):
    def logprobs(key):
        return chat(COUNT, key, logprobs=True, top_logprobs=5).choices[0].logprobs

    quiet = logprobs(0)
    with ThreadPoolExecutor(12) as pool:
        noise = [pool.submit(chat, user(fresh_text(9 * n)), n % 2) for n in range(1, 7)]
        assert list(pool.map(logprobs, [0, 1] * 3)) == [quiet] * 6
        assert all(reply.result().choices for reply in noise)


def test_logit_bias(chat):
    assert set(text_of(chat(logit_bias={"17": 100}))) == {"!"}


def test_content_arrays_equal_strings_in_every_role(chat):
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello."), ("user", "A fruit?")]
    plain = [{"role": role, "content": text} for role, text in turns]
    parts = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
    parts[0]["role"] = "developer"
    assert chat(parts, logprobs=True).choices == chat(plain, logprobs=True).choices


def test_a_reply_can_be_sent_back_as_it_came(chat):
    for earlier in (chat().choices[0].message.model_dump(), {"role": "assistant", "content": None}):
        assert chat([*FRANCE, earlier, *user("And of Italy?")]).choices[0].finish_reason


def test_models(server):
    models = sdk(server).models
    assert [model.id for model in models.list()] == [server.model]
    assert models.retrieve(server.model).max_model_len == 2048
    with pytest.raises(openai.NotFoundError, match="no model 'other'"):
        models.retrieve("other")


@pytest.mark.parametrize("path", ["/health", "/ready"])
def test_health_needs_no_key(server, path):
    assert call(server, path, key=None).status_code == 200
