"""The real clients, with nothing changed but their base URL."""

import asyncio
import json
from typing import Literal

import cloudflare
import httpx
import openai
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from harness.partywall import gateway
from tests.support.clients import call, events_in, run, sdk, user
from tests.support.forms import ARGUMENTS, FLAT_TOOLS, PLACE

FRANCE = "What is the capital of France?"
NAMES = [f"@cf/acme/tiny-{letter}" for letter in "abc"]


class Place(BaseModel):
    """Say which city."""

    city: Literal["Oslo", "Lima"]
    is_capital: bool


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def test_parse(server):
    ask = {"model": server.model, "messages": user("A city in Peru?")}
    message = sdk(server).chat.completions.parse(**ask, response_format=Place).choices[0].message
    assert isinstance(message.parsed, Place)
    tools = {"tools": [openai.pydantic_function_tool(Place)], "parallel_tool_calls": False}
    called = sdk(server).chat.completions.parse(**ask, **tools, tool_choice="required").choices[0]
    (made,) = called.message.tool_calls
    assert isinstance(made.function.parsed_arguments, Place)
    result = {"role": "tool", "tool_call_id": made.id, "content": "ok"}
    history = [*ask["messages"], message, *user("Again"), called.message, result]
    assert sdk(server).chat.completions.create(**ask | {"messages": history}, max_tokens=1).choices


def test_the_async_client(server):
    async def ask():
        fields = {"model": server.model, "temperature": 0}
        async with openai.AsyncOpenAI(base_url=server.base_url, api_key=server.keys[0]) as client:
            async with client.chat.completions.stream(
                **fields, messages=user(FRANCE), response_format=Place
            ) as stream:
                final = await stream.get_final_completion()
            response = await client.responses.create(**fields, input=FRANCE, max_output_tokens=12)
        return final.choices[0].message.parsed, response.output_text

    parsed, text = asyncio.run(ask())
    assert (type(parsed), "Paris" in text) == (Place, True)


def test_a_response_whole_and_streamed(server):
    fields = {"model": server.model, "input": FRANCE, "instructions": "Be brief.", "temperature": 0}
    fields |= {"max_output_tokens": 7, "top_logprobs": 2}
    whole = sdk(server).responses.create(**fields)
    with sdk(server).responses.stream(**fields) as stream:
        events = list(stream)
    pieces = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(pieces) == whole.output_text == "The capital of France is Paris."
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert events[-1].response.output[0].content == whole.output[0].content
    assert len(whole.output[0].content[0].logprobs) == whole.usage.output_tokens == 7
    openai.types.responses.Response.model_validate(whole.model_dump())


def test_responses_with_a_schema_and_with_a_tool(server):
    responses = sdk(server).responses
    ask = user("Time in Oslo?")
    parsed = responses.parse(model=server.model, input=ask, text_format=Place)
    assert isinstance(parsed.output_parsed, Place)
    named = {"tools": FLAT_TOOLS, "tool_choice": {"type": "function", "name": "get_time"}}
    with responses.stream(model=server.model, input=ask, **named) as stream:
        (made,) = (final := stream.get_final_response()).output
    assert (final.status, made.name, made.arguments in ARGUMENTS) == ("completed", "get_time", True)
    result = {"type": "function_call_output", "call_id": made.call_id, "output": "12:00"}
    history = [*ask, *parsed.output, *ask, made, result]
    again = responses.create(model=server.model, input=history, max_output_tokens=1)
    assert again.usage.input_tokens > parsed.usage.input_tokens + 40


@pytest.mark.parametrize(
    "field", [{"conversation": "conv_1"}, {"previous_response_id": "resp_1"}, {"background": True}]
)
def test_responses_are_stateless(tiny, field):
    reply = call(tiny, "/v1/responses", {"input": "Hi", **field})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, *field)


@pytest.mark.parametrize("responses", [False, True])
def test_langchain(server, responses):
    settings = {"base_url": server.base_url, "api_key": server.keys[0], "temperature": 0}
    model = ChatOpenAI(model=server.model, max_tokens=60, use_responses_api=responses, **settings)
    assert "Paris" in "".join(chunk.text for chunk in model.stream(FRANCE))
    assert isinstance(model.with_structured_output(Place).invoke(FRANCE), Place)
    message = model.bind_tools([Place], tool_choice="Place").invoke(FRANCE)
    (made,) = message.tool_calls
    Place(**made["args"])
    history = [HumanMessage(FRANCE), message, ToolMessage("Paris", tool_call_id=made["id"])]
    assert model.invoke(history).usage_metadata["output_tokens"]


@pytest.fixture(scope="module")
def platform(tiny_folder):
    with gateway({name: {"source": tiny_folder, "cache_mb": 4} for name in NAMES}) as running:
        yield running


def workers_ai(server, key=None):
    return cloudflare.Cloudflare(
        base_url=f"{server.origin}/client/v4",
        api_token=key or server.keys[0],
        max_retries=0,
        http_client=httpx.Client(trust_env=False),
    ).ai


def test_workers_ai_runs_a_prompt_or_messages_whole_or_streamed(server):
    ai = workers_ai(server)
    fields = {"account_id": "a", "temperature": 0, "max_tokens": 7}
    result = ai.run(server.model, prompt=FRANCE, **fields)
    assert result["response"] == "The capital of France is Paris."
    assert result["usage"]["completion_tokens"] == 7
    with ai.with_streaming_response.run(
        server.model,
        messages=user(FRANCE),
        stream=True,
        extra_headers={"x-session-affinity": "chat 1"},
        **fields,
    ) as stream:
        text = "\n".join(stream.iter_lines())
    *pieces, last = events_in(text)
    assert "".join(piece["response"] for piece in pieces) == result["response"]
    assert (last["response"], "usage" in last, text.strip()[-6:]) == ("", True, "[DONE]")
    raw = ai.run(server.model, prompt="The capital of France is", raw=True, **fields)
    assert raw["response"].startswith(" Paris")


def test_workers_ai_with_plain_slashes_tools_and_a_schema(platform):
    flat = [{"name": "get_time", "description": "", "parameters": PLACE}]
    fields = {
        "prompt": "Hi",
        "tools": flat,
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    reply = run(platform, fields).json()
    assert (reply["success"], reply["errors"], reply["messages"]) == (True, [], [])
    assert reply["result"]["tool_calls"][0]["arguments"]["city"] in ("Oslo", "Lima")
    wanted = {"type": "json_schema", "json_schema": PLACE}
    assert run(platform, {"prompt": "Hi", "response_format": wanted}).json()["result"][
        "response"
    ] in map(json.loads, ARGUMENTS)


def test_model_search_ends(platform):
    def names(**query):
        return [
            model["name"] for model in workers_ai(platform).models.list(account_id="a", **query)
        ]

    assert names(per_page=2) == names(task="Text Generation", author="acme") == NAMES
    assert (names(search="TINY-B"), names(task="Translation")) == (NAMES[1:2], [])


@pytest.mark.parametrize(
    ("fields", "status", "code"),
    [
        ({"account_id": "b"}, 403, 10000),
        ({"account_id": "nobody"}, 403, 10000),
        ({"key": "pw_wrong"}, 401, 10000),
        ({"model_name": "@cf/acme/other"}, 400, 5007),
        ({"temperature": 9}, 400, 5004),
        ({"lora": "mine"}, 405, 5005),
        ({"prompt": "a" * 2**23}, 413, 3006),
    ],
    ids=lambda value: str(value)[:30],
)
def test_workers_ai_errors(platform, fields, status, code):
    fields = {"model_name": NAMES[0], "account_id": "a", "prompt": "Hi", **fields}
    with pytest.raises(cloudflare.APIStatusError) as caught:
        workers_ai(platform, fields.pop("key", None)).run(**fields)
    assert (caught.value.status_code, caught.value.errors[0].code) == (status, code)
    assert json.loads(caught.value.response.text)["success"] is False


def test_openais_routes_under_an_account(platform):
    def under(account):
        url = f"{platform.origin}/client/v4/accounts/{account}/ai/v1"
        return sdk(platform).with_options(base_url=url)

    ask = {"model": NAMES[0], "messages": user("Hi"), "max_tokens": 2}
    assert under("a").chat.completions.create(**ask).usage.prompt_tokens
    for request in (lambda: under("b").chat.completions.create(**ask), under("b").models.list):
        with pytest.raises(openai.PermissionDeniedError):
            request()
    assert call(platform, "/client/v4/accounts/b/ai/models/search").status_code == 403
