"""Receipts from a real server, checked by the command."""

import copy
import json
import re
import shutil
from dataclasses import replace

import pytest

from harness.partywall import partywall
from partywall.errors import SetupError
from partywall.receipt_check import check_receipt
from partywall.receipts import SIGNED_FIELDS, hash_of_request, signed_text
from partywall.runtimes.embedded.loading import this_host
from partywall.signing import SigningKey
from tests.support.clients import call, command, refusal, run, sdk, user
from tests.support.engine import ROOT
from tests.support.forms import AS_PLACE, ONE_CALL, TOOLS, TWO_CITIES
from tests.support.tiny import write_tiny_model

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
SAMPLED = {"messages": user("Hi"), "max_tokens": 9, "n": 2, "logprobs": True, "top_logprobs": 2}


def exchange(server, request):
    if "raw" in request:
        reply = run(server, request)
    else:
        request = {"model": server.model, **request}
        route = "/v1/responses" if "input" in request else CHAT if "messages" in request else TEXT
        reply = call(server, route, request)
    assert reply.status_code == 200, reply.text
    return {"request": request, "response": reply.text if request.get("stream") else reply.json()}


def saved(record, folder):
    (file := folder / "exchange.json").write_text(json.dumps(record))
    return file


def unsigned(record):
    """As the first release wrote it. Only computing it again can then find a change."""
    record = copy.deepcopy(record)
    for name in SIGNED_FIELDS:
        del record["response"]["receipt"][name]
    return record


@pytest.fixture(scope="module")
def signed(tiny):
    return exchange(tiny, SAMPLED)


@pytest.fixture(scope="module")
def record(signed):
    return unsigned(signed)


def test_a_response_verifies_on_another_kernel_set(server, tmp_path):
    request = {"model": server.model, "messages": user("Name a fruit."), "max_tokens": 12}
    response = sdk(server).chat.completions.create(**request).model_dump()
    file = saved({"request": request, "response": response}, tmp_path)
    result = command("verify", file, env={"PARTYWALL_ISA": "portable"})
    assert (result.returncode, result.stdout[:6]) == (0, "Match:"), result.stderr

    response["choices"][0]["message"]["content"] += " And a stranger's secret."
    result = command(
        "verify", saved({"request": request, "response": response}, tmp_path), "--json"
    )
    assert result.returncode == 1
    assert json.loads(result.stdout) == {"match": False, "differences": ["the choices differ"]}


def test_a_receipt_of_the_first_format_still_verifies():
    record = json.loads((ROOT / "tests/watch/receipt-format-1.json").read_text())
    assert check_receipt(record, this_host(), "HuggingFaceTB/SmolLM2-135M-Instruct").matches


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "request_",
    [
        SAMPLED,
        {"messages": user("é" * 90), "max_tokens": 70, "stop": ["e", "a"], "seed": 2**63},
        {"messages": user("Hi"), "max_tokens": 9, "logit_bias": {"2": 100}},
        {"prompt": ["a" * 150, [5, 6]], "echo": True, "logprobs": 1, "frequency_penalty": 1},
        {"prompt": "scored", "echo": True, "logprobs": 0, "max_tokens": 0},
    ],
)
def test_any_request_verifies(tiny, request_, stream):
    assert check_receipt(exchange(tiny, {**request_, "stream": stream}), this_host()).matches


@pytest.mark.parametrize("usage", [False, True])
def test_only_a_streams_last_chunk_has_the_receipt(tiny, usage):
    request = {"model": tiny.model, **SAMPLED, "stream": True}
    request["stream_options"] = {"include_usage": usage}
    chunks = [chunk.to_dict() for chunk in sdk(tiny).chat.completions.create(**request)]
    assert ["receipt" in chunk for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert check_receipt({"request": request, "response": chunks}, this_host()).matches


def altered(record, path, change):
    *parents, last = [int(key) if key.isdigit() else key for key in path.split(".")]
    record = copy.deepcopy(record)
    part = record
    for key in parents:
        part = part[key]
    part[last] = change(part[last])
    return record


@pytest.mark.parametrize(
    ("path", "change"),
    [
        ("request.messages.0.content", lambda text: text + "!"),
        ("request.n", lambda n: n + 1),
        ("response.choices", lambda choices: choices[:1]),
        ("response.choices.1.finish_reason", lambda _: "content_filter"),
        ("response.choices.1.logprobs.content.0.logprob", lambda logprob: logprob + 1e-9),
        ("response.usage.prompt_tokens", lambda count: count + 1),
        ("response.receipt.digest", lambda digest: digest[::-1]),
        ("response.receipt.seed", lambda seed: seed + 1),
        ("response.receipt.output_token_ids.0.0", lambda token: token + 259),
        ("response.receipt.output_token_ids.0", lambda tokens: tokens * 2),
        ("response.receipt.output_token_ids", lambda _: []),
    ],
)
def test_any_change_is_a_mismatch(record, path, change):
    assert check_receipt(record, this_host()).matches
    assert not check_receipt(altered(record, path, change), this_host()).matches


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ("response.receipt", None, "no receipt"),
        ("response.receipt.arithmetic", 99, "arithmetic is not version"),
        ("response.receipt.seed", None, "seed is unusable"),
        ("response.receipt.source", "/nowhere", "--model"),
        ("response.receipt.hashes.weights", "0", "does not name the weights"),
        ("response.receipt.hashes.tokenizer", "0", "does not name the tokenizer"),
        ("response.receipt.hashes.template", "0", "does not name the template"),
        ("request.n", "two", "not as it was sent"),
        ("request", None, "should be"),
    ],
)
def test_what_is_lacking_is_never_a_mismatch(record, signed, path, value, words):
    with pytest.raises(SetupError, match=words):
        check_receipt(altered(record, path, lambda _: value), this_host())
    # Nor if its server wrote it so, and signed it.
    changed = altered(signed, path, lambda _: value)
    if receipt := changed["response"]["receipt"]:
        receipt["request_sha256"] = hash_of_request(changed["request"])
        receipt["signature"] = SigningKey(bytes(32)).sign(signed_text(receipt))
    with pytest.raises(SetupError, match=words):
        check_receipt(changed, this_host())


def test_a_file_that_cannot_be_read(tmp_path):
    assert "cannot read" in refusal("verify", tmp_path / "missing.json")
    (file := tmp_path / "cut.json").write_text('{"request": {')
    assert "not valid JSON" in refusal("verify", file)


def test_the_templates_date_is_the_receipts(tmp_path):
    folder = write_tiny_model(tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ strftime_now('%d') }}{{ messages[0].content }}")
    with partywall(folder) as server:
        record = unsigned(exchange(server, SAMPLED))
    moved = shutil.move(folder, tmp_path / "moved")
    assert check_receipt(record, this_host(), str(moved)).matches
    day = "2001-01-02" if record["response"]["receipt"]["date"].endswith("01") else "2001-01-01"
    backdated = altered(record, "response.receipt.date", lambda _: day)
    assert not check_receipt(backdated, this_host(), str(moved)).matches


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "request_",
    [
        {"messages": TWO_CITIES, "n": 2, "repetition_penalty": 1.3, **ONE_CALL},
        {"messages": user("<|im_end|>"), "response_format": AS_PLACE, "logprobs": True},
        {"input": "Hi", **ONE_CALL},
        {"input": "Hi", "text": {"format": AS_PLACE}, "top_logprobs": 1},
        {"prompt": "Hi", "raw": False, **ONE_CALL},
        {"prompt": "Hi", "raw": False, "response_format": AS_PLACE},
    ],
    ids=range(6),
)
def test_every_api_verifies_until_a_word_is_changed(tiny, request_, stream):
    record = exchange(tiny, request_ | {"stream": stream})
    assert check_receipt(record, this_host()).matches
    text = json.dumps(record["response"])
    # In a stream each letter is a piece of its own.
    forged = re.sub(r'(Osl|Lim|(?:content|delta|response|arguments)\\":\\")[coa]', r"\1x", text)
    assert forged != text
    verdict = check_receipt(record | {"response": json.loads(forged)}, this_host())
    assert verdict.differences == ["the choices differ"]


def test_a_mismatch_under_another_grammar_library_is_not_called_one(tiny):
    record = unsigned(exchange(tiny, {"messages": user("Hi"), "tools": TOOLS, "max_tokens": 3}))
    record["response"]["receipt"] |= {"grammar": "llguidance 0.1", "digest": "other"}
    with pytest.raises(SetupError, match="llguidance"):
        check_receipt(record, this_host())


def test_a_receipt_names_its_weights_mode(tiny_folder):
    with partywall(tiny_folder, "--weights", "q8") as server:
        record = unsigned(exchange(server, SAMPLED))
    assert check_receipt(record, this_host()).matches
    record["response"]["receipt"]["weights"] = "bf16"
    assert not check_receipt(record, this_host()).matches


@pytest.mark.parametrize(
    ("path", "value", "difference"),
    [
        ("response.usage", None, "the token counts differ"),
        ("response.usage.total_tokens", 1, "the token counts differ"),
        ("response.model", "a dearer one", "`model` differs"),
        ("response.choices.1.message.role", "system", "`choices[1].message.role` differs"),
    ],
)
def test_all_that_was_delivered_is_compared(record, path, value, difference):
    changed = altered(record, path, lambda _: value)
    assert check_receipt(changed, this_host()).differences == [difference]


def test_a_streams_fields_are_compared_too(tiny):
    record = exchange(tiny, SAMPLED | {"stream": True})
    record["response"] = record["response"].replace('"assistant"', '"system"', 1)
    assert check_receipt(record, this_host()).differences == ["`choices[0].delta.role` differs"]


def test_what_a_proxy_added_is_named_and_is_no_mismatch(signed):
    added = altered(signed, "response", lambda response: response | {"provider": "acme"})
    verdict = check_receipt(added, this_host()).to_json()
    assert verdict == {"match": True, "differences": [], "not_compared": ["provider"]}


def test_a_reply_that_ended_at_the_servers_context_verifies(tiny_folder):
    with partywall(tiny_folder, "--context", 48) as server:
        record = exchange(server, {"messages": user("Hi"), "ignore_eos": True})
    assert record["response"]["usage"]["total_tokens"] == 48
    assert check_receipt(record, this_host()).matches
    record = unsigned(record)
    record["response"]["receipt"].pop("context")  # as the first release wrote it
    assert check_receipt(record, this_host()).matches


def test_little_memory_is_enough_and_too_little_is_no_mismatch(tiny):
    record = exchange(tiny, {"prompt": "a" * 2000, "max_tokens": 2})
    assert check_receipt(record, replace(this_host(), memory=250 * 2**20)).matches
    with pytest.raises(SetupError, match="not enough memory"):
        check_receipt(record, replace(this_host(), memory=200 * 2**20))


@pytest.mark.parametrize("stream", [False, True])
def test_the_request_and_the_response_may_be_two_files(tiny, tmp_path, stream):
    request = {"model": tiny.model, **SAMPLED, "stream": stream}
    (tmp_path / "request.json").write_text(json.dumps(request))
    (tmp_path / "response").write_text(call(tiny, CHAT, request).text)
    result = command("verify", "request.json", "response", cwd=tmp_path)
    assert (result.returncode, "Compared: the logits" in result.stdout) == (0, True), result.stderr
