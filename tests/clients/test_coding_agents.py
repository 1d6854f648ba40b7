"""Codex CLI and Claude Code, each through a turn with a call and its result.

A brief run has only small requests in the shapes that they send.
"""

import json
import os
import subprocess
from types import SimpleNamespace

import pytest

from harness.installing import installed
from partywall.gateway.gateway_app import GatewayApp
from tests.support.admin_port import ok
from tests.support.clients import call, events_in
from tests.support.forms import FLAT_TOOLS, PLACE
from tests.support.inside import served_in_process
from tests.support.scripted import BOTH_CITIES, THOUGHT, template_file, using_tools
from tests.support.tiny import write_tiny_model

CONTEXT = 2**18  # a token is a byte here
ASK = "What is the time?"
MARKED = {"cache_control": {"type": "ephemeral"}}

CODEX_IGNORED = {"client_metadata", "include[].reasoning.encrypted_content", "tools[].web_search"}
CODEX_IGNORED |= {"input[].id", "input[].status"}
# Beside the provider, these turn off all that would call another server, or outlive the turn.
CODEX_CONFIG = """
model = "{model}"
model_provider = "partywall"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[features]
apps = false
plugins = false
remote_plugin = false
daemon_auto_start = false
daemon_updates = false
unbounded_connection_retries = false

[model_providers.partywall]
name = "Partywall"
base_url = "{base_url}"
env_key = "PARTYWALL_KEY"
"""

CLAUDE_IGNORED = {"context_management", "tools[].defer_loading", "system[].cache_control"}
CLAUDE_IGNORED |= {"system[].x-anthropic-billing-header", "messages[].content[].cache_control"}
CLAUDE_CALLS_NOBODY_ELSE = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_AUTOUPDATER": "1",
    "DISABLE_ERROR_REPORTING": "1",
    "DISABLE_TELEMETRY": "1",
}


@pytest.fixture
def seen(monkeypatch):
    """The response to each request that a server in this process gets."""
    responses = []
    serve = GatewayApp.__call__

    async def recording(app, scope, receive, send):
        async def sent(message):
            if "status" in message:
                headers = {name.decode(): value.decode() for name, value in message["headers"]}
                responses.append(SimpleNamespace(status_code=message["status"], headers=headers))
            await send(message)

        await serve(app, scope, receive, sent)

    monkeypatch.setattr(GatewayApp, "__call__", recording)
    return responses


def ignored_in(responses):
    """By a turn's two requests, neither of which may have been refused."""
    assert [response.status_code for response in responses] == [200, 200]
    return {name for one in responses for name in one.headers["partywall-ignored"].split(", ")}


def run_agent(line, folder, **settings):
    """With none of this machine's settings or credentials."""
    for name in ("home", "project"):
        (folder / name).mkdir(exist_ok=True)
    env = {"PATH": os.environ["PATH"], "HOME": str(folder / "home"), **settings}
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 900}
    result = subprocess.run(line, cwd=folder / "project", env=env, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.long
def test_codex(tmp_path, seen):
    codex = installed("codex") / "node_modules/.bin/codex"
    # It is in a namespace. A command would need a sandbox, which not every machine allows.
    calls = [("goals__get_goal", {})]
    with using_tools(tmp_path, calls, CONTEXT) as server:
        (settings := tmp_path / "home/.codex").mkdir(parents=True)
        (settings / "config.toml").write_text(CODEX_CONFIG.format_map(vars(server)))
        line = [codex, "exec", "--strict-config", "--skip-git-repo-check", ASK]
        said = run_agent(line, tmp_path, PARTYWALL_KEY=server.keys[0])
    assert json.loads(said.strip().removeprefix("It is ").removesuffix("."))["goal"] is None
    assert THOUGHT in server.prompts[-1]
    assert ignored_in(seen) == CODEX_IGNORED


@pytest.mark.long
def test_claude_code(tmp_path, seen):
    claude = installed("claude-code") / "node_modules/.bin/claude"
    (note := tmp_path / "project/note.txt").parent.mkdir()
    note.write_text("half past nine")
    calls = [("Read", {"file_path": str(note)}), ("ToolSearch", {"query": "select:NotebookEdit"})]
    with using_tools(tmp_path, calls, CONTEXT) as server:
        settings = {"ANTHROPIC_BASE_URL": server.origin, "ANTHROPIC_API_KEY": server.keys[0]}
        line = [claude, "--model", server.model, "--output-format", "json", "--print", ASK]
        result = json.loads(run_agent(line, tmp_path, **settings, **CLAUDE_CALLS_NOBODY_ELSE))
    assert "half past nine" in result["result"]
    assert ['"name": "NotebookEdit"' in prompt for prompt in server.prompts] == [False, True]
    assert THOUGHT in server.prompts[-1]
    assert result["usage"]["cache_read_input_tokens"] > 0
    assert ignored_in(seen) == CLAUDE_IGNORED


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    with using_tools(tmp_path_factory.mktemp("qwen"), BOTH_CITIES[:1]) as server:
        yield server


def pieces_of(response, kind):
    deltas = (event.get("delta") for event in events_in(response.text) if kind in event["type"])
    return [delta for delta in deltas if delta]


def test_requests_as_codex_makes_them(qwen):
    def message(role, *texts):
        parts = [{"type": "input_text", "text": text} for text in texts]
        return {"type": "message", "id": f"msg_{role}", "role": role, "content": parts}

    history = [message("developer", "Code."), message("developer", "Read only.", "Ask first.")]
    history += [message("user", "<cwd>/</cwd>"), message("user", ASK)]
    tools = [*FLAT_TOOLS, {"type": "web_search", "external_web_access": False}]
    tools += [{"type": "namespace", "name": "goals", "description": "Goals.", "tools": FLAT_TOOLS}]
    fields = {"stream": True, "tools": tools, "tool_choice": "auto", "parallel_tool_calls": True}
    fields |= {"reasoning": {"summary": "auto"}, "store": False, "prompt_cache_key": "thread 1"}
    fields |= {"include": ["reasoning.encrypted_content"], "client_metadata": {"turn_id": "1"}}

    first = call(qwen, "/v1/responses", fields | {"input": history})
    thought, made = events_in(first.text)[-1]["response"]["output"]
    result = {"type": "function_call_output", "id": "fco_1", "call_id": made["call_id"]}
    history += [thought | {"encrypted_content": None}, made, result | {"output": "noon"}]
    second = call(qwen, "/v1/responses", fields | {"input": history})
    assert "".join(pieces_of(second, "output_text.delta")) == "It is noon."
    assert THOUGHT in qwen.prompts[-1]
    assert ignored_in([first, second]) == CODEX_IGNORED


def test_requests_as_claude_code_makes_them(qwen):
    def text(words, **marks):
        return {"type": "text", "text": words, **marks}

    def send(version, *history):
        billing = text(f"x-anthropic-billing-header: cc_version={version}; cc_entrypoint=sdk-cli;")
        body = fields | {"system": [billing, text("Code.", **MARKED)], "messages": history}
        return call(qwen, "/v1/messages?beta=true", body, None, headers={"x-api-key": qwen.keys[0]})

    tools = [{"name": "get_time", "input_schema": PLACE}]
    tools += [{"name": "later", "input_schema": PLACE, "defer_loading": True}]
    fields = {"stream": True, "tools": tools, "max_tokens": 32000}
    fields |= {"thinking": {"type": "adaptive", "display": "omitted"}}
    fields |= {"output_config": {"effort": "high"}, "metadata": {"user_id": '{"device_id": "1"}'}}
    fields |= {
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    }
    asked = {"role": "user", "content": [text("<system-reminder/>"), text(ASK)]}

    first = send("1.a", asked, {"role": "system", "content": [text("On Linux.", **MARKED)]})
    signed, *_ = pieces_of(first, "content_block_delta")
    thought = {"type": "thinking", "thinking": "", "signature": signed["signature"]}
    made = {"type": "tool_use", "id": "toolu_1", "name": "get_time", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "noon", **MARKED}
    turn = [
        {"role": "assistant", "content": [thought, made]},
        {"role": "user", "content": [result]},
    ]
    second = send("1.b", asked, {"role": "system", "content": "On Linux."}, *turn)
    said = (piece.get("text", "") for piece in pieces_of(second, "content_block_delta"))
    assert "".join(said) == "It is noon."
    # Neither the billing line nor an omitted thought may spoil the cache.
    assert qwen.prompts[-1].startswith(f"{qwen.prompts[-2]}<think>\n{THOUGHT}")
    assert ignored_in([first, second]) == CLAUDE_IGNORED


def test_their_system_messages_suit_a_template_that_takes_only_one(tmp_path):
    weights = write_tiny_model(tmp_path / "model", template=template_file("Qwen3.5-4B").read_text())

    def size(*said):
        messages = [{"role": role, "content": text} for role, text in said]
        body = {"input": messages, "max_output_tokens": 1}
        return ok(call(server, "/v1/responses", body))["usage"]["input_tokens"]

    with served_in_process(weights, tmp_path) as server:
        given = size(("developer", "A"), ("developer", "B"), ("user", "C"), ("system", "D"))
        assert given == size(("system", "A\n\nB"), ("user", "C"), ("user", "D"))
