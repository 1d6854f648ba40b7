"""What agents send, as the real llama-server reads it under real models' templates."""

import asyncio
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from harness.models import folder_of
from harness.partywall import gateway, upstream
from partywall.engine.sampling_params import SamplingParams
from partywall.errors import RequestError
from partywall.gateway.apis.openai.completion_bodies import ChatBody
from partywall.gateway.apis.validation import parse_body
from partywall.isolation.domain import passing_domain
from partywall.runtimes.chat.prompts import PromptEncoder
from partywall.runtimes.events import Usage
from partywall.runtimes.job import Chat, Job
from partywall.runtimes.tenant_executor import TenantExecutor
from partywall.runtimes.upstream.chat_fields import chat_fields
from partywall.runtimes.upstream.developer_role import takes_developer_role
from partywall.runtimes.upstream.engine_client import EngineClient, EngineError
from partywall.runtimes.upstream.engine_limits import explain, is_the_requests_fault
from partywall.runtimes.upstream.engines.engine_adapter import EngineAdapter
from partywall.runtimes.upstream.engines.llamacpp import LlamaCpp
from partywall.runtimes.upstream.forwarding import ChoiceRequest, body_of
from partywall.runtimes.upstream.token_counter import TokenCounter
from tests.support.clients import call, user
from tests.support.forms import AS_PLACE, GET_TIME, ONE_CALL, TOOLS, TWO_CITIES
from tests.support.inside import served_in_process
from tests.support.marks import briefly
from tests.support.scripted import GLM, QWEN3, template_file
from tests.support.stand_in import CONTEXT, completions_in, stand_in
from tests.support.tiny import write_tiny_model

CHAT = "/v1/chat/completions"
DOMAIN = passing_domain("a")
QWEN35 = "Qwen3.5-4B"
RULE = {"role": "developer", "content": "Be brief, and answer in the language of the question."}
THOUGHT = "I need the time in both of those cities."
MID_LOOP = [TWO_CITIES[0], TWO_CITIES[1] | {"reasoning": THOUGHT}, *TWO_CITIES[2:4]]
KEEPING = {"chat_template_kwargs": {"clear_thinking": False}}
REQUESTS = {
    "plain": {"messages": TWO_CITIES[:4], "tools": TOOLS},
    "reasoning": {"messages": MID_LOOP, "tools": TOOLS},
    "required": {"messages": TWO_CITIES[:4], "tools": TOOLS, "tool_choice": "required"},
    "strict": {"messages": TWO_CITIES[:4], "tools": [GET_TIME | {"strict": True}]},
    "undescribed": {"messages": user("Hi"), "tools": [{"name": "f"}]},
    "kept": {"messages": [*MID_LOOP, *TWO_CITIES[4:]], **KEEPING},
    "no effort": {"messages": user("Hi"), "reasoning_effort": "none"},
    "developer": {"messages": [RULE, *user("Hi")]},
    "schema": {"messages": user("Hi"), "response_format": AS_PLACE},
}


class Marking(LlamaCpp):
    """Marks schemas, as is done for SGLang and vLLM."""

    grammar_mark = EngineAdapter.grammar_mark


def generation_of(fields):
    return parse_body({"model": "m", **fields}, ChatBody).generation()


def tokenizer_with(template, folder):
    for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
        shutil.copy(folder_of() / name, folder)
    if template:
        shutil.copy(template_file(template), folder / "chat_template.jinja")
    return folder


@pytest.fixture
def under(tiny_llamacpp):
    """Runs `use(engine)` against the server, started with that template."""

    def run(template, use):
        async def connected(server):
            client = EngineClient(server.origin, server.keys[0], keep_alive=False)
            try:
                await use(SimpleNamespace(adapter=Marking(client), model=server.model))
            finally:
                await client.close()

        with tiny_llamacpp("--chat-template-file", template_file(template)) as server:
            asyncio.run(connected(server))

    return run


async def tokens_read(engine, request, domain=DOMAIN):
    body = body_of(request, engine.model, engine.adapter, domain)
    return (await engine.adapter.client.json(CHAT, body))["usage"]["prompt_tokens"]


def one_token_after(chat):
    return ChoiceRequest(chat, SamplingParams(temperature=0), 1, stream=False)


@pytest.mark.parametrize("template", briefly(GLM, QWEN3))
def test_both_counters_count_what_it_reads(under, template, tmp_path):
    executor = TenantExecutor(share=1)
    remote = TokenCounter(None, executor)
    local = TokenCounter(str(tokenizer_with(template, tmp_path)), executor)
    sizes = {}

    async def use(engine):
        for name, fields in REQUESTS.items():
            chat = replace(generation_of(fields).prompts[0], keeps_developer=True)
            read = sizes[name] = await tokens_read(engine, one_token_after(chat))
            assert await remote.count(engine, chat, 2048, "a", DOMAIN) == read, name
            # llama.cpp alone does not show its template `"strict": true`.
            spare = len(', "strict": true') if name == "strict" else 0
            assert read <= await local.count(engine, chat, 2048, "a", DOMAIN) <= read + spare, name
            assert await remote.count(engine, chat, 2048) >= read, name

    under(template, use)
    assert min(sizes[name] for name in ("reasoning", "required", "strict")) > sizes["plain"] + 8


def test_with_no_max_tokens_a_required_call_fills_the_context_and_no_more(tmp_path):
    folder = write_tiny_model(tmp_path / "model", template=template_file(QWEN3).read_text())
    with (
        served_in_process(folder, tmp_path, context=CONTEXT) as tiny,
        stand_in(tiny) as engine,
        gateway({"m": upstream("sglang", engine, tokenizer=folder)}, key=tiny.keys[0]) as server,
    ):
        request = {"messages": MID_LOOP, "reasoning_effort": "none", **ONE_CALL}
        reply = call(server, CHAT, request)
        assert reply.status_code == 200, reply.text
        sent = completions_in(engine)[-1].body
    assert "$comment" in sent["tools"][0]["function"]["parameters"]
    assert reply.json()["usage"]["prompt_tokens"] + sent["max_tokens"] == CONTEXT


def test_with_no_domain_a_count_is_enough_for_any(tmp_path):
    counter = TokenCounter(str(tokenizer_with(GLM, tmp_path)), TenantExecutor(share=1))
    engine = SimpleNamespace(adapter=Marking(None))
    (chat,) = generation_of(REQUESTS["required"]).prompts

    async def counts():
        domains = [None, *map(passing_domain, map(str, range(200)))]
        return [await counter.count(engine, chat, 2048, "a", domain) for domain in domains]

    for_any, *exact = asyncio.run(counts())
    assert min(exact) < max(exact) <= for_any


@pytest.mark.parametrize("name", ["no effort", "schema", "kept"])
def test_what_a_template_may_enlarge_is_never_estimated(name):
    counter = TokenCounter(None, None)
    assert counter.estimate(Chat(user("Hi")), 20, 2000)
    assert counter.estimate(generation_of(REQUESTS[name]).prompts[0], 20, 2000) is None


def test_long_reasoning_is_never_estimated():
    chat = Chat([{"role": "assistant", "content": "a", "reasoning_content": "b" * 2000}])
    assert TokenCounter(None, None).estimate(chat, 20, 2000) is None


@pytest.mark.long
def test_every_effort_reaches_its_template(under):
    async def use(engine):
        for effort in ("minimal", "low", "medium", "high", "xhigh", "max"):
            fields = chat_fields(Chat(user("Hi"), effort=effort))
            shown = await engine.adapter.client.json("/apply-template", fields)
            assert f"Reasoning: {effort}\n" in shown["prompt"]

    under("openai-gpt-oss-120b", use)


def probing(count):
    """Stands for the probes' transport, given what counts a request's tokens."""

    async def complete(_, request):
        return SimpleNamespace(usage=Usage(await count(request)))

    return SimpleNamespace(complete=complete)


def as_sglang_passes(messages):
    """entrypoints/openai/serving_chat.py, `_apply_jinja_template`"""
    return messages


def as_vllm_passes(messages):
    """renderers/hf.py, `_consolidate_system_messages`, for a template that lacks the role"""
    if not any(message["role"] == "developer" for message in messages):
        return messages
    rules = [message for message in messages if message["role"] in ("system", "developer")]
    merged = "\n\n".join(filter(None, (rule["content"] for rule in rules)))
    return [{"role": "system", "content": merged}, *(m for m in messages if m not in rules)]


@pytest.mark.parametrize(
    ("template", "passes", "expected"),
    [
        (GLM, as_sglang_passes, False),  # it drops the message
        (QWEN3, as_sglang_passes, False),
        (QWEN35, as_sglang_passes, False),  # it refuses
        (None, as_sglang_passes, False),  # SmolLM2's adds a system message of its own
        ("openai-gpt-oss-120b", as_sglang_passes, True),
        ("google-gemma-4-31B-it", as_sglang_passes, True),
        (GLM, as_vllm_passes, False),
        (QWEN35, as_vllm_passes, True),  # as `system`, a later one would be refused
    ],
)
def test_the_role_developer_is_sent_only_where_it_is_read(tmp_path, template, passes, expected):
    encoder = PromptEncoder(tokenizer_with(template, tmp_path))

    async def count(request):
        try:
            text = encoder.template.render(passes(chat_fields(request.prompt)["messages"]))
        except RequestError:
            raise EngineError("refused", 400) from None
        return len(encoder.tokenizer.encode(text, add_special_tokens=False))

    assert asyncio.run(takes_developer_role(probing(count))) == expected


def test_until_then_it_is_sent_as_system():
    assert chat_fields(Chat([RULE]))["messages"] == [RULE | {"role": "system"}]
    assert chat_fields(Chat([RULE], keeps_developer=True))["messages"] == [RULE]


@pytest.mark.long
def test_llamacpp_reads_the_role_developer_for_a_template_that_does_not(under):
    async def use(engine):
        assert await takes_developer_role(probing(lambda request: tokens_read(engine, request)))

    under(GLM, use)


def test_its_own_refusals_are_explained(under):
    odd = {"type": "object", "properties": {"a": {"type": "colour"}}}
    said = {"role": "assistant", "content": "a"}
    refusals = [
        ({"messages": user("a " * 3000)}, "messages", "context length is 2048"),
        ({"messages": [*user("a"), RULE, *user("b")]}, "messages", "only the first"),
        ({"messages": [RULE]}, "messages", "the user's"),
        ({"messages": [*user("a"), said, said]}, "messages", "cannot go on"),
        ({"tools": [{"name": "f", "parameters": odd}]}, "tools", "could not compile"),
        ({"response_format": {"type": "json_schema", "schema": odd}}, "response_format", "compile"),
        ({"tools": TOOLS, "logprobs": True}, "logprobs", "in a stream"),
    ]

    async def use(engine):
        for fields, param, words in refusals:
            generation = generation_of({"messages": user("Hi"), **fields})
            request = ChoiceRequest(generation.prompts[0], generation.sampling, 1, stream=True)
            body = body_of(request, engine.model, engine.adapter, DOMAIN)
            with pytest.raises(EngineError) as raised:
                await engine.adapter.client.text(CHAT, body)
            error = explain(raised.value, Job("id", DOMAIN, "m", "primary", generation))
            assert is_the_requests_fault(raised.value), words
            assert (error.param, words in str(error)) == (param, True), str(error)

    under(QWEN35, use)
