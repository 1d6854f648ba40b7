"""The OpenAI Agents SDK and Pydantic AI, each through a loop of parallel calls with thoughts.

They take seconds to import, so the tests do that.
"""

import asyncio

import httpx2
import openai
import pytest

from tests.support.clients import PLAIN_HTTP
from tests.support.marks import briefly
from tests.support.scripted import THOUGHT, using_tools

ASK = "Time in Oslo and Lima?"
ANSWER = "It is noon in Oslo and noon in Lima."


def get_time(city: str) -> str:
    """The time in a city."""
    return f"noon in {city}"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    with using_tools(tmp_path_factory.mktemp("qwen")) as server:
        yield server


def settings_for(server):
    return {
        "api_key": server.keys[0],
        "max_retries": 0,
        "http_client": httpx2.AsyncClient(**PLAIN_HTTP),
    }


@pytest.mark.parametrize("stream", briefly(True, False))
@pytest.mark.parametrize("api", ["Responses", "ChatCompletions"])
def test_the_agents_sdk(qwen, api, stream):
    import agents

    agents.set_tracing_disabled(True)  # it would send each run to OpenAI

    async def run():
        async with openai.AsyncOpenAI(base_url=qwen.base_url, **settings_for(qwen)) as client:
            model = getattr(agents, f"OpenAI{api}Model")(qwen.model, client)
            tools = [agents.function_tool(get_time)]
            agent = agents.Agent("clock", instructions="Be brief.", model=model, tools=tools)
            if not stream:
                return await agents.Runner.run(agent, ASK)
            result = agents.Runner.run_streamed(agent, ASK)
            raw = [one.data async for one in result.stream_events() if hasattr(one, "data")]
            pieces = [one.delta for one in raw if one.type == "response.output_text.delta"]
            assert "".join(pieces) == ANSWER
            return result

    result = asyncio.run(run())
    assert result.final_output == ANSWER
    assert result.context_wrapper.usage.requests == 2
    assert "Be brief." in qwen.prompts[-1]
    if api == "Responses":  # in a chat, it sends thoughts back only to models that it knows
        assert THOUGHT in qwen.prompts[-1]


def pydantic_model(server, api):
    if api == "anthropic":
        from anthropic import AsyncAnthropic
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        client = AsyncAnthropic(base_url=server.origin, **settings_for(server))
        return AnthropicModel(server.model, provider=AnthropicProvider(anthropic_client=client))
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    client = openai.AsyncOpenAI(base_url=server.base_url, **settings_for(server))
    kind = {"chat": OpenAIChatModel, "responses": OpenAIResponsesModel}[api]
    return kind(server.model, provider=OpenAIProvider(openai_client=client))


@pytest.mark.parametrize("stream", briefly(True, False))
@pytest.mark.parametrize("api", ["chat", "responses", "anthropic"])
def test_pydantic_ai(qwen, api, stream):
    from pydantic_ai import Agent

    model = pydantic_model(qwen, api)
    # Only Anthropic's API needs to be asked for thoughts.
    settings = {"anthropic_thinking": {"type": "adaptive"}}
    agent = Agent(model, instructions="Be brief.", tools=[get_time], model_settings=settings)

    async def run():
        async with model.client:
            if not stream:
                return (result := await agent.run(ASK)).output, result.usage
            async with agent.run_stream(ASK) as result:
                return await result.get_output(), result.usage

    output, usage = asyncio.run(run())
    assert (output, usage.requests, usage.tool_calls) == (ANSWER, 2, 2)
    assert "Be brief." in qwen.prompts[-1]
    assert qwen.prompts[-1].count(THOUGHT) == 1
    assert 0 < usage.cache_read_tokens < usage.input_tokens
