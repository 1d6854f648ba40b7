"""A receipt names the template that was used, and says how the checkpoint was read."""

import pytest
from blake3 import blake3

from harness.partywall import partywall
from harness.peers import partywall_at
from partywall.errors import SetupError
from partywall.receipt_check import check_receipt
from partywall.runtimes.embedded.loading import this_host
from tests.support.chat_families import FAMILIES
from tests.support.clients import call, user
from tests.support.forms import AS_PLACE, ONE_CALL, TOOLS, TWO_CITIES
from tests.support.inside import served_in_process
from tests.support.scripted import write_model_with
from tests.support.tiny import TEMPLATE, write_tiny_model
from tests.watch.test_verify import unsigned

THIRD_FORMAT_RELEASE = "9c80fd9"
FOR_TOOLS = "Write <tool_call> for one of {{ tools | tojson }}" + TEMPLATE


def exchange(server, **fields):
    request = {"model": server.model, "messages": user("Hi"), "max_tokens": 90, **fields}
    return {"request": request, "response": call(server, "/v1/chat/completions", request).json()}


def add_a_template_for_tools(folder, source=FOR_TOOLS):
    (folder / "additional_chat_templates").mkdir(exist_ok=True)
    (folder / "additional_chat_templates/tool_use.jinja").write_text(source)
    return folder


def matches(record):
    return check_receipt(record, this_host()).matches


def test_a_receipt_names_the_template_that_its_request_went_through(tmp_path):
    folder = add_a_template_for_tools(write_tiny_model(tmp_path / "model"))
    with served_in_process(folder, tmp_path) as server:
        plain, with_tools = (unsigned(exchange(server, **fields)) for fields in ({}, ONE_CALL))
    for record, source, version in [(plain, TEMPLATE, 1), (with_tools, FOR_TOOLS, 4)]:
        receipt = record["response"]["receipt"]
        assert receipt["hashes"].keys() == {"weights", "tokenizer", "template"}
        assert receipt["hashes"]["template"] == blake3(source.encode()).hexdigest()
        assert receipt["format"] == version
        assert matches(record)
    add_a_template_for_tools(folder, FOR_TOOLS + "{# changed #}")
    assert matches(plain)
    with pytest.raises(SetupError, match="does not name the template"):
        matches(with_tools)


@pytest.mark.long
@pytest.mark.parametrize("name", [*FAMILIES, "tool_use"])
def test_an_earlier_release_s_receipts_verify_and_it_verifies_all_that_it_can(tmp_path, name):
    if name in FAMILIES:
        folder = write_model_with(tmp_path / "m", FAMILIES[name].template, FAMILIES[name].specials)
    else:
        folder = add_a_template_for_tools(write_tiny_model(tmp_path / "m"))
    requests = [
        {},
        ONE_CALL,
        {"tools": TOOLS},
        {"response_format": AS_PLACE, "reasoning_effort": "none"},
        {"messages": TWO_CITIES},
        {"messages": [{"role": "system", "content": "<|im_/thinkend|>"}, *user("<|im_end|>")]},
    ]
    requests = [fields | {"seed": 1} for fields in requests]
    with partywall(
        folder, "--context", 8192, command=partywall_at(THIRD_FORMAT_RELEASE)
    ) as earlier:
        records = [exchange(earlier, **fields) for fields in requests]
    with served_in_process(folder, tmp_path, context=8192) as server:
        todays = [exchange(server, **fields) for fields in requests]
    formats = []
    for record, today in zip(records, todays, strict=True):
        assert matches(today)
        now = today["response"]["receipt"]
        formats.append(now["format"])
        if "error" in record["response"]:
            assert now["format"] == 4
            continue
        assert matches(record)
        then = record["response"]["receipt"]
        if now["format"] < 4:
            facts = ("format", "hashes", "digest", "output_token_ids")
            assert [now[fact] for fact in facts] == [then[fact] for fact in facts]
    assert (4 in formats) == (name != "granite-4.0" and name != "gemma-3")
