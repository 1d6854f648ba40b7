"""The refusals of SGLang 1.0.1, vLLM 0.32 and llama.cpp, as the files that are named word them."""

import json

import pytest

from partywall.engine.sampling_params import SamplingParams
from partywall.errors import EngineRefusalError
from partywall.isolation.domain import passing_domain
from partywall.runtimes.job import Chat, Generation, Job
from partywall.runtimes.output_format import ANY_OBJECT, OutputFormat
from partywall.runtimes.upstream.engine_client import EngineError
from partywall.runtimes.upstream.engine_limits import explain, is_busy, is_the_requests_fault
from partywall.runtimes.upstream.forwarding import ChoiceRequest
from partywall.runtimes.upstream.reply_parser import ReplyParser
from tests.support.clients import user

SECRET = "The code is 7391."
TOO_LONG = ("messages", "context_length_exceeded")
BAD_SCHEMA = ("response_format", "invalid_schema", "could not compile")
BAD_EFFORT = ("reasoning_effort", "invalid_value", "Try another")
BAD_MESSAGES = ("messages", "invalid_value")
UNSUPPORTED = "unsupported_parameter"
OVERSHOOT = (
    "Requested token count exceeds the model's maximum context length. This model's maximum "
    "context length is 2048 tokens on this server. You requested a total of 2054 tokens: 54 "
    "tokens from the input messages and 2000 tokens for the completion."
)
FIVE_STOPS = (
    "2 validation errors:\n  {'type': 'string_type', 'loc': 'body.stop', 'msg': 'Input should be a "
    "valid string', 'input': '<list of 5 items>'}\n  {'type': 'too_long', 'loc': 'body.stop', "
    "'msg': 'List should have at most 4 items after validation, not 5', "
)
REFUSALS = {
    "SGLang managers/tokenizer_manager.py": [(OVERSHOOT, *TOO_LONG, "has 54 and")],
    "SGLang managers/utils.py": [
        (
            "Input length (2050 tokens) exceeds the maximum allowed length (2042 tokens).",
            *TOO_LONG,
            "is 2042 tokens, but the prompt has 2050",
        )
    ],
    "SGLang managers/scheduler.py": [
        ("Request prompt exceeds the KV memory budget: input_len=9.", *TOO_LONG, "exceed"),
        ("min_p is not supported with EAGLE speculative decoding;", "min_p", UNSUPPORTED, "min_p"),
    ],
    "SGLang speculative/uno_validation.py": [
        (f"UNO speculative decoding does not support {what}.", param, UNSUPPORTED, param)
        for what, param in [
            ("grammar decoding", "response_format"),
            ("returned logprobs", "logprobs"),
            ("sampling penalties", "frequency_penalty"),
            ("logit_bias", "logit_bias"),
        ]
    ],
    "SGLang sampling/sampling_params.py": [
        ("at most 32 stop strings are allowed, got 33", "stop", "invalid_value", "at most 32"),
        ("logit_bias must has keys in [0, 9], got 10.", "logit_bias", "invalid_value", "outside"),
    ],
    "SGLang constrained/grammar_manager.py": [
        ("Failed to compile json grammar: ", *BAD_SCHEMA),
        ("Grammar preprocessing timed out: req.grammar_key=", *BAD_SCHEMA),
        (
            "Grammar-based generation (json_schema, regex, ebnf, structural_tag) is not supported",
            "response_format",
            UNSUPPORTED,
            "cannot be held",
        ),
    ],
    "SGLang entrypoints/openai/serving_chat.py": [
        (
            "max_completion_tokens is too large: 9000.This model supports at most 8192 completion",
            *TOO_LONG,
            "8192",
        ),
        ("Tool 0 function has invalid 'parameters' schema: ", *BAD_SCHEMA),
        ("Unsupported reasoning_effort 'max' for Qwen4;", *BAD_EFFORT),
        ("Harmony does not support reasoning effort none", *BAD_EFFORT),
    ],
    "vLLM renderers/params.py": [
        ("This model's maximum context length is 2048 tokens. However, ", *TOO_LONG, "is 2048"),
        ("max_tokens=9000 cannot be greater than max_model_len=2048. ", *TOO_LONG, "is 2048"),
    ],
    "vLLM v1/engine/input_processor.py": [
        (
            "The decoder prompt (length 2048) plus the number of requested output tokens (at "
            "least 1) is longer than the maximum model length of 2048.",
            *TOO_LONG,
            "has 2048",
        )
    ],
    "vLLM sampling_params.py": [
        (
            "Requested sample logprobs of 20, which is greater than max allowed: 5",
            "top_logprobs",
            "invalid_value",
            "at most 5",
        ),
        (
            "The min_p and logit_bias sampling parameters are not yet supported with speculative",
            "min_p",
            UNSUPPORTED,
            "min_p",
        ),
    ],
    "vLLM entrypoints/serve/exception_handling/handlers/validation.py": [
        (FIVE_STOPS, "stop", "invalid_value", "at most 4"),
        (
            "1 validation error:\n  {'type': 'literal_error', 'loc': 'body.reasoning_effort', ",
            *BAD_EFFORT,
        ),
    ],
    "vLLM v1/structured_output/": [
        ("The provided JSON schema contains features not supported by xgrammar.", *BAD_SCHEMA),
        ("Grammar error: ", *BAD_SCHEMA),
    ],
    "vLLM renderers/online_renderer.py": [
        ('"auto" tool choice requires --enable-auto-tool-choice', "tools", UNSUPPORTED, "parser"),
        ('tool_choice="required" requires --tool-call-parser', "tools", UNSUPPORTED, "parser"),
        ("Harmony does not support reasoning_effort='none'", *BAD_EFFORT),
    ],
    "llama.cpp tools/server/server-common.cpp": [
        ('reasoning_effort "max" is not supported by the chat template', *BAD_EFFORT)
    ],
    "the templates of Gemma 2, Qwen3.5 and Kimi K3": [
        ("Conversation roles must alternate user/assistant/", *BAD_MESSAGES, "alternate"),
        ("System message must be at the beginning.", *BAD_MESSAGES, "only the first"),
        ("System role not supported", *BAD_MESSAGES, "roles"),
        ("Unsupported thinking_effort=medium; supported values are", *BAD_EFFORT),
    ],
}
CASES = [case for cases in REFUSALS.values() for case in cases]


def job(max_tokens=2000, **sampling):
    chat = Chat(user("Hi"), OutputFormat(schema=ANY_OBJECT))
    sampling = {"min_p": 0.1, "logit_bias": {1: 1}, "frequency_penalty": 1, **sampling}
    generation = Generation([chat], 1, SamplingParams(max_tokens=max_tokens, **sampling))
    return Job("id", passing_domain("a"), "m", "primary", generation)


def refusal(message, status=400, *, flat=False):
    body = {"message": message, "code": status}
    return EngineError("refused", status, json.dumps(body if flat else {"error": body})[:4096])


@pytest.mark.parametrize(("message", "param", "code", "words"), CASES, ids=range(len(CASES)))
def test_a_limit_is_named_and_nothing_is_quoted(message, param, code, words):
    for flat in (False, True):
        error = explain(refusal(f"{message} {SECRET * 300}", flat=flat), job())
        assert (type(error), error.status) == (EngineRefusalError, 400)
        assert (error.param, error.code) == (param, code)
        assert (words in str(error), "7391" in str(error)) == (True, False)


def test_words_that_it_quotes_are_never_taken_for_its_own():
    for message, *_ in CASES:
        for start in ("Unexpected input: ", "1 validation error:\n  {'input': '", f"{SECRET}\n"):
            error = explain(refusal(start + message), job())
            assert (str(error), error.code) == (
                "The engine refused this request.",
                "engine_refused",
            )


@pytest.mark.parametrize(
    "said", ["", "<html>", "[]", '{"error": 1}', '{"message": {}}', "[" * 4096]
)
def test_any_other_body_is_a_plain_refusal(said):
    assert explain(EngineError("refused", 400, said), job()).code == "engine_refused"


def test_an_agent_is_not_told_to_compact_when_the_limit_was_our_own():
    error = explain(refusal(OVERSHOOT), job(max_tokens=None))
    assert (error.param, error.code, "1994" in str(error)) == ("max_tokens", "engine_refused", True)


def test_of_two_fields_the_one_that_was_set_is_named():
    message = "The min_p and logit_bias sampling parameters are not yet supported with"
    assert explain(refusal(message), job(min_p=0)).param == "logit_bias"


@pytest.mark.parametrize("message", ["The request queue is full.", "The engine is currently busy"])
def test_a_full_queue_asks_for_patience(message):
    busy = refusal(message, 503)
    error = explain(busy, job())
    assert (error.status, error.code, error.retry_after) == (429, "queue_full", 1)
    assert (is_busy(busy), is_the_requests_fault(busy)) == (True, False)


def test_a_failure_is_neither_a_full_queue_nor_the_requests_fault():
    for status in (500, 503):
        failure = refusal("CUDA error", status)
        assert (is_busy(failure), is_the_requests_fault(failure)) == (False, False)


@pytest.mark.parametrize(
    "message",
    [
        "JSON schema conversion failed:\nUnrecognized schema",
        "JSON schema error at #/properties/a: unrecognized type colour",
    ],
)
def test_a_bad_schema_is_the_requests_fault_though_llamacpp_answers_500(message):
    failure = refusal(message, 500)
    assert is_the_requests_fault(failure)
    assert explain(failure, job()).code == "invalid_schema"


def test_a_refusal_inside_a_stream_is_read_too():
    parser = ReplyParser(ChoiceRequest("a", SamplingParams(), 1, stream=True))
    with pytest.raises(EngineError) as raised:
        parser.feed(json.dumps({"error": {"message": OVERSHOOT + SECRET, "code": 400}}))
    assert explain(raised.value, job()).code == "context_length_exceeded"
    assert SECRET not in repr(raised.value)
