"""Each mistake gets an OpenAI-shaped error that names its cause."""

import pytest

from harness.partywall import partywall
from tests.support.clients import call, user

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.fixture(scope="module")
def server(tiny_folder):
    with partywall(tiny_folder, "--context", 64) as running:
        yield running
        assert "Traceback" not in running.output()
        assert call(running, TEXT, {"prompt": "still here"}).status_code == 200


def error_of(reply, status=400):
    assert reply.status_code == status, reply.text
    error = reply.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"prompt": [5] * 64, "max_tokens": 1}, "prompt", "maximum context length is 64"),
        ({"prompt": "a" * 1_000_000}, "prompt", "maximum context length is 64"),
        ({"prompt": "a", "max_tokens": 10**30}, "prompt", "maximum context length is 64"),
        ({"prompt": [1, 259]}, "prompt", "259 in `prompt` is outside the vocabulary"),
        ({"prompt": [-1]}, "prompt", "outside the vocabulary"),
        ({"prompt": [2**70]}, "prompt", "outside the vocabulary"),
        ({"prompt": ["fine", [999]]}, "prompt", "outside the vocabulary"),
        ({"prompt": ""}, "prompt", "empty"),
        ({"prompt": []}, "prompt", "empty"),
        ({"prompt": [1.5]}, "prompt", "list of token ids"),
        ({"prompt": [True]}, "prompt", "list of token ids"),
        ({"prompt": ["a"] * 129}, "prompt", "128 choices"),
        ({}, "prompt", "required"),
        ({"prompt": "a", "logit_bias": {"259": 1}}, "logit_bias", "outside the vocabulary"),
        ({"prompt": "a", "logit_bias": {"x": 1}}, "logit_bias.x", "token id"),
        ({"prompt": "a", "best_of": 3}, "best_of", "only when"),
        ({"prompt": "a", "suffix": "b"}, "suffix", "not supported"),
    ],
)
def test_text(server, fields, param, words, stream):
    error = error_of(call(server, TEXT, {**fields, "stream": stream}))
    assert error["param"] == param
    assert words in error["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "hello"}, "messages"),
        ({"messages": ["hello"]}, "messages[0]"),
        ({"messages": user("a" * 64)}, "messages"),
        ({"messages": user(None)}, "messages[0].content"),
        ({"messages": user([IMAGE])}, "messages[0].content[0]"),
        ({"messages": [{"role": "king", "content": "a"}]}, "messages[0].role"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "max_tokens"),
        ({"n": 0}, "n"),
        ({"seed": 2**64}, "seed"),
        ({"stop": [1]}, "stop[0]"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"cache_salt": ""}, "cache_salt"),
        ({"temprature": 1}, "temprature"),
        ({"maxTokens": 1}, "maxTokens"),
        ({"cache_slat": "a"}, "cache_slat"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"max_tokens": 2, "max_new_tokens": 3}, "max_new_tokens"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        ({"min_tokens": 64}, "messages"),
        ({"stop_token_ids": [259]}, "stop_token_ids"),
        ({"allowed_token_ids": [-1]}, "allowed_token_ids"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "(?=a"}}, "structured_outputs"),
        ({"structured_outputs": {"grammar": "root ::= missing"}}, "structured_outputs"),
        ({"structured_outputs": {"grammar": "start: <[5]> ("}}, "structured_outputs"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
        ({f"field_{number}": 1 for number in range(300)}, None),
    ],
)
def test_chat(server, fields, param):
    assert error_of(call(server, CHAT, {"messages": user("a"), **fields}))["param"] == param


def test_a_prompt_that_just_fits(server):
    reply = call(server, TEXT, {"prompt": [5] * 63, "max_tokens": 1})
    assert reply.json()["usage"]["total_tokens"] == 64


@pytest.mark.parametrize(
    "content",
    [b"", b"{", b"[]", b"\xff\xfe", b'{"top_p": NaN}', b'{"\\ud800": NaN}', b"[" * 100_000],
    ids=lambda content: str(content[:20]),
)
def test_malformed_json(server, content):
    assert error_of(call(server, TEXT, content=content))["code"] == "invalid_json"


@pytest.mark.parametrize("chunked", [False, True])
def test_too_large_a_body(server, chunked):
    pieces = [b" " * 2**20] * 9
    reply = call(server, TEXT, content=iter(pieces) if chunked else b"".join(pieces))
    assert "8 MB" in error_of(reply, 413)["message"]


@pytest.mark.parametrize("key", [None, "pw_wrong"])
@pytest.mark.parametrize(("path", "body"), [(CHAT, {}), (TEXT, {}), ("/v1/models", None)])
def test_a_missing_or_wrong_key(server, path, body, key):
    reply = call(server, path, body, key)
    assert error_of(reply, 401)["code"] == "invalid_api_key"
    assert "pw_wrong" not in reply.text


def test_an_unknown_model_route_or_method(server):
    reply = call(server, TEXT, {"model": "other", "prompt": "a"})
    assert error_of(reply, 404)["code"] == "model_not_found"
    assert "GET /metrics" in error_of(call(server, "/metrics"), 404)["message"]
    assert f"GET {CHAT}" in error_of(call(server, CHAT), 405)["message"]
