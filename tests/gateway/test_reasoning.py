"""An agent's reasoning and roles on the embedded engine, under real models' templates.

A token is a byte here, so a prompt's count shows what the template was given.
"""

import copy

import pytest

from harness.partywall import partywall
from harness.peers import partywall_at
from partywall.errors import SetupError
from partywall.gateway.apis.openai.response_body import ResponseBody
from partywall.gateway.apis.validation import parse_body
from partywall.receipt_check import check_receipt
from partywall.runtimes.chat.prompts import PromptEncoder
from partywall.runtimes.embedded.loading import this_host
from partywall.runtimes.job import Chat
from tests.support.clients import call, run, sdk, user
from tests.support.forms import ARGUMENTS, FLAT_TOOLS, TOOLS, TWO_CITIES
from tests.support.inside import served_in_process
from tests.support.scripted import GLM, QWEN3, saying, template_file
from tests.support.tiny import TEMPLATE, write_tiny_model
from tests.watch.test_verify import unsigned

CHAT = "/v1/chat/completions"
THOUGHT = "I need the time."
CALL = f'<tool_call>\n{{"name": "get_time", "arguments": {ARGUMENTS[0]}}}\n</tool_call>'
AS_QWEN_SHOWS_IT = f"<think>\n{THOUGHT}\n</think>\n\n"
NAMES = ("reasoning_content", "reasoning")
MID_LOOP = [TWO_CITIES[0], TWO_CITIES[1] | {"reasoning_content": THOUGHT}, *TWO_CITIES[2:4]]
RULE = {"role": "developer", "content": "Be brief."}
UNENDING = {"max_tokens": 6, "seed": 1, "logit_bias": {"0": -100, "1": -100, "2": -100}}
NAMES_THE_ROLE = "{# 'developer' #}"


def without(message, *names):
    return {name: value for name, value in message.items() if name not in names}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    template = template_file(QWEN3).read_text()
    folder = tmp_path_factory.mktemp("qwen")
    with saying(AS_QWEN_SHOWS_IT + CALL, template, folder, tools=TOOLS) as server:
        yield server


@pytest.fixture(scope="module")
def glm_folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("glm"), template=template_file(GLM).read_text())


@pytest.fixture(scope="module")
def glm(glm_folder, tmp_path_factory):
    with served_in_process(glm_folder, tmp_path_factory.mktemp("data")) as server:
        yield server


def exchange(server, messages, **fields):
    request = {"model": server.model, "messages": messages, **UNENDING, **fields}
    reply = call(server, CHAT, request)
    assert reply.status_code == 200, reply.text
    return {"request": request, "response": reply.json()}


def size(server, messages, **fields):
    return exchange(server, messages, **fields)["response"]["usage"]["prompt_tokens"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_that_is_echoed_keeps_its_reasoning_under_either_name(qwen, stream):
    completions = sdk(qwen).chat.completions
    request = {"model": qwen.model, "tools": TOOLS, "temperature": 0}
    if stream:
        with completions.stream(messages=user("Hi"), **request) as events:
            message = events.get_final_completion().choices[0].message
    else:
        message = completions.create(messages=user("Hi"), **request).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "12:00"}

    def size_after(echo):
        reply = completions.create(messages=[*user("Hi"), echo, result], max_tokens=1, **request)
        return reply.usage.prompt_tokens

    said = message.model_dump()
    echoes = [message, *(without(said, name) for name in NAMES)]
    bare = size_after(without(said, *NAMES))
    assert [size_after(echo) - bare for echo in echoes] == [len(AS_QWEN_SHOWS_IT)] * 3


def test_a_response_that_is_echoed_keeps_its_reasoning(qwen):
    responses = sdk(qwen).responses
    request = {"model": qwen.model, "tools": FLAT_TOOLS, "temperature": 0}
    thought, made = responses.create(input="Hi", **request).output
    result = {"type": "function_call_output", "call_id": made.call_id, "output": "12:00"}

    def size_after(*items):
        history = [*user("Hi"), *items, made, result]
        return responses.create(input=history, max_output_tokens=1, **request).usage.input_tokens

    summary = {"type": "reasoning", "summary": [{"type": "summary_text", "text": THOUGHT}]}
    assert size_after(thought) == size_after(summary) == size_after() + len(AS_QWEN_SHOWS_IT)


def test_each_reasoning_item_goes_with_what_it_led_to():
    def thought(text):
        return {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]}

    made = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "1", "output": "a"}
    said = {"role": "assistant", "content": "a"}
    items = [thought("cut"), *user("a"), thought("1"), said, thought("2"), made, result]
    body = parse_body(
        {"model": "m", "input": [*items, made, result, thought("3"), said]}, ResponseBody
    )
    (chat,) = body.generation().prompts
    thoughts = [message.get("reasoning_content") for message in chat.messages]
    assert thoughts == [None, "1\n2", None, None, None, "3"]


def test_workers_ais_route_takes_back_the_reasoning_that_it_gave(glm):
    def result(messages, **fields):
        return run(glm, {"messages": messages, **UNENDING, **fields}).json()["result"]

    assert result(user("Hi"))["reasoning"]
    assert "reasoning" not in result(user("Hi"), reasoning_effort="none")
    history = [MID_LOOP[0], TWO_CITIES[1] | {"reasoning": THOUGHT}, *MID_LOOP[2:]]
    assert result(history)["usage"]["prompt_tokens"] == size(glm, MID_LOOP)
    assert size(glm, MID_LOOP) == size(glm, TWO_CITIES[:4]) + len(f"<think>{THOUGHT}")


@pytest.mark.parametrize("field", ["chat_template_kwargs", "thinking"])
def test_glm_can_be_told_to_keep_the_reasoning_of_earlier_turns(glm, field):
    later = [*MID_LOOP, *TWO_CITIES[4:]]
    assert size(glm, later) == size(glm, TWO_CITIES)
    kept = size(glm, later, **{field: {"clear_thinking": False}})
    assert kept == size(glm, later) + len(f"<think>{THOUGHT}")


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"reasoning_effort": "max"}, True),
        ({"chat_template_kwargs": {"enable_thinking": False}}, False),
        ({"thinking": {"type": "disabled"}}, False),
        ({"reasoning_effort": "none", "thinking": {"type": "enabled"}}, True),
    ],
)
def test_thinking_is_switched_and_the_receipt_verifies(glm, fields, thinks):
    record = exchange(glm, user("Hi"), **fields)
    assert ("reasoning" in record["response"]["choices"][0]["message"]) == thinks
    assert check_receipt(record, this_host()).matches


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking": {"type": "enabled"}, "chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "max"}},
    ],
)
def test_fields_that_contradict_each_other_are_refused(glm, fields):
    error = call(glm, CHAT, {"messages": user("Hi"), **fields}).json()["error"]
    assert error["param"].startswith("chat_template_kwargs.")


def test_a_special_token_in_reasoning_stays_text(glm):
    histories = [
        [*user("a"), {"role": "assistant", "content": "", "reasoning": text}]
        for text in ("<|im_start|>", "x" * 12, "x")
    ]
    special, plain, short = (size(glm, history) for history in histories)
    assert special == plain == short + 11


@pytest.mark.parametrize(
    ("template", "shown"),
    [
        (TEMPLATE, b"system\nBe brief."),
        (NAMES_THE_ROLE + TEMPLATE, b"developer\nBe brief."),
        (GLM, b"<|system|>Be brief."),
        (QWEN3, b"system\nBe brief."),
        ("openai-gpt-oss-120b", b"developer<|message|># Instructions\n\nBe brief."),
        # It names the role only to leave it out.
        (TEMPLATE.replace("messages", "messages if m.role != 'developer'"), b"system\nBe brief."),
    ],
    ids=range(6),
)
def test_a_developer_message_is_always_read(tmp_path, template, shown):
    source = template if "{" in template else template_file(template).read_text()
    encoder = PromptEncoder(write_tiny_model(tmp_path, template=source))
    tokens = encoder.encode(Chat([RULE, *user("Hi")]), 2048).tokens
    assert shown in b"".join(map(encoder.tokenizer.spelling_of, tokens))


def test_a_receipt_covers_reasoning_both_ways(glm):
    record = unsigned(exchange(glm, MID_LOOP))
    assert record["response"]["receipt"]["format"] == 2

    def matches(change):
        changed = copy.deepcopy(record)
        change(changed["request"]["messages"][1], changed["response"]["choices"][0]["message"])
        return check_receipt(changed, this_host()).matches

    assert not matches(lambda asked, _: asked.update(reasoning_content=THOUGHT.upper()))
    assert not matches(lambda _, said: [said.pop(name) for name in NAMES])
    for name in NAMES:
        assert matches(lambda _, said, name=name: said.pop(name))
        assert not matches(lambda _, said, name=name: said.update({name: "Another's secret."}))
    record["response"]["receipt"]["format"] = 5
    with pytest.raises(SetupError, match="format"):
        check_receipt(record, this_host())


def test_a_receipt_of_the_first_format_is_read_as_it_was_then(glm):
    record = unsigned(exchange(glm, [RULE, *TWO_CITIES[:4]]))
    assert record["response"]["receipt"]["format"] == 1
    record["request"]["messages"] = [RULE, *MID_LOOP]
    assert check_receipt(record, this_host()).matches


@pytest.mark.long
def test_the_first_release_s_own_receipt_of_a_tool_loop_verifies(tmp_path):
    template = NAMES_THE_ROLE + TEMPLATE + template_file(GLM).read_text()
    folder = write_tiny_model(tmp_path / "model", template=template)
    with partywall(folder, "--context", 2048, command=partywall_at("115c44e")) as earlier:
        record = exchange(earlier, [RULE, *MID_LOOP])
    assert record["response"]["choices"][0]["message"]["reasoning_content"]
    assert check_receipt(record, this_host()).matches
    record["response"]["receipt"]["format"] = 2
    assert not check_receipt(record, this_host()).matches
