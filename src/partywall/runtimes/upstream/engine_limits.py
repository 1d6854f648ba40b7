"""Explains in our own words why an engine refused a request.

What an engine says may quote someone's prompt. So only numbers are taken from it, and only by
patterns that are anchored at the start of its message, ahead of anything that it could quote.
"""

import re
from typing import NamedTuple

from pydantic_core import from_json

from partywall.errors import ENGINE_REFUSED, EngineRefusalError, RequestError
from partywall.json_values import at
from partywall.runtimes.chat.grammar import unenforceable
from partywall.runtimes.job import Job, param_of
from partywall.runtimes.lengths import too_long
from partywall.runtimes.upstream.engine_client import EngineError

_UNSUPPORTED = "unsupported_parameter"
_INVALID = "invalid_value"
# llama.cpp wraps what a template or a schema raises.
_WRAPPED = r"(?:Unable to generate parser for this template\. [\w ]+ failed: )?"
_RAISED = _WRAPPED + r"(?:\s*-+\s+While executing .*?Jinja Exception: )?"


def _any_of(*patterns: str) -> list[re.Pattern[str]]:
    """`<name>` stands for a number."""
    numbered = (re.sub(r"(?<!\?P)<(\w+)>", r"(?P<\1>[0-9]{1,10})\\b", one) for one in patterns)
    return [re.compile(one, re.DOTALL) for one in numbered]


class _Limit(NamedTuple):
    patterns: list[re.Pattern[str]]
    message: str  # with the patterns' numbers in braces
    param: str
    code: str = _INVALID


_BUSY = _any_of(
    # SGLang
    r"The request queue is full",
    r"Request waiting timeout reached",
    # vLLM
    r"The engine is currently busy",
    r"The engine has reached its prefill token backlog limit",
)
_TOO_LONG = _any_of(
    # SGLang
    r"Input length \(<prompt> tokens\) exceeds the maximum allowed length \(<most> tokens",
    r"Requested token count exceeds [\w' ]+\. [A-Za-z' ]+<most> tokens[a-z ]*\. "
    r"[A-Za-z ]+\d+ tokens: <prompt> tokens from the input messages and <reply> tokens",
    r"Requested token count exceeds ",
    r"max_completion_tokens is too large: \d+\. ?This model supports at most <most>",
    r"Request prompt exceeds the KV memory budget",
    # vLLM. It stops tokenising just past the limit, so its count is not the prompt's.
    r"This model's maximum context length is <most> tokens",
    r"max_\w*tokens=\d+ cannot be greater than max_model_len=<most>",
    r"Input length \(<prompt>\) exceeds model's maximum context length \(<most>\)",
    r"The decoder prompt \(length <prompt>\) [\w ()]*longer than the maximum model length "
    r"of <most>",
    # llama.cpp
    r"request \(<prompt> tokens\) exceeds the available context size \(<most> tokens",
    r"the request exceeds the available context size",
)
_BAD_SCHEMA = _any_of(
    # SGLang
    r"Failed to compile \w+ grammar",
    r"Grammar preprocessing timed out",
    r"Tool \d+ function (?:has invalid )?'parameters' schema",
    # vLLM
    r"The (?:provided )?JSON schema (?:contains features not supported|is nested too deeply)",
    r"Failed to transform json schema into a grammar",
    r"Invalid (?:JSON grammar|grammar|structural tag) specification",
    r"Grammar error: ",
    r"No compatible structured output backend",
    # llama.cpp
    _WRAPPED + r"JSON schema (?:conversion failed|error at|is nested|property name)",
    r"Failed to initialize samplers(?:: failed to parse grammar|$)",
)
_NO_GRAMMARS = _any_of(
    r"Grammar-based generation \([\w, ]+\) is not supported",
    r"\w+ speculative decoding does not support grammar",
)
# Each takes more than one field, and does not say which it met.
_NO_SAMPLING = _any_of(
    r"The (?P<fields>[\w, ]+) sampling parameters are not yet supported",
    r"(?P<fields>min_p) is not supported with \w+ speculative decoding",
    r"\w+ speculative decoding [\w ]*does not support (?P<fields>min_p|logit_bias|sampling penal)",
)
_LIMITS = (
    _Limit(
        _any_of(
            r"Requested sample logprobs of \d+, which is greater than max allowed: <most>",
            r"(?:top_)?logprobs must be (?:an integer )?in \[0, <most>\]",
        ),
        "This model gives at most {most} `top_logprobs`.",
        "top_logprobs",
    ),
    _Limit(
        _any_of(r"\w+ speculative decoding does not support returned logprobs"),
        "This model gives no `logprobs`.",
        "logprobs",
        _UNSUPPORTED,
    ),
    _Limit(
        _any_of(r"logprobs is not supported with tools \+ stream"),
        "This model gives no `logprobs` in a stream that has `tools`.",
        "logprobs",
        _UNSUPPORTED,
    ),
    _Limit(
        _any_of(
            r"at most <most> stop strings are allowed",
            # vLLM lists an error for each type that the field could have had.
            r"\d validation errors?:\s+(?:\{'type': 'string_type', 'loc': 'body\.stop', [^\n]*\s+)?"
            r"\{'type': 'too_long', 'loc': 'body\.stop', 'msg': '\w+ should have at most <most>",
        ),
        "This model takes at most {most} `stop` sequences.",
        "stop",
    ),
    _Limit(
        _any_of(
            r"logit_bias must has keys in",
            r"token_id\(s\) \[[\d, ]*\] in logit_bias contain out-of-vocab",
        ),
        "A token id in `logit_bias` is outside this model's vocabulary.",
        "logit_bias",
    ),
    _Limit(
        _any_of(r"Too many logit bias tokens: \d+\. The max size is <most>"),
        "This model takes at most {most} tokens in `logit_bias`.",
        "logit_bias",
    ),
    _Limit(
        _any_of(
            _RAISED + r"(?:Unsupported |Unknown |Unexpected |Harmony does not support |Hunyuan )?"
            r"(?:reasoning|thinking)[_ ]effort\b",
            r"\d validation errors?:\s+\{'type': 'literal_error', "
            r"'loc': (?:'body\.|\('body', ')reasoning_effort",
        ),
        "This model does not have that `reasoning_effort`. Try another, or leave it out.",
        "reasoning_effort",
    ),
    _Limit(
        _any_of(r"Conflicting thinking settings"),
        "For this model, `reasoning_effort` and `enable_thinking` must agree.",
        "reasoning_effort",
    ),
    _Limit(
        _any_of(
            r'"auto" tool choice requires --enable-auto-tool-choice',
            r"tool_choice=[^\n]{1,200} requires --tool-call-parser",
            r"(?:tools|tool_choice) param requires --jinja",
        ),
        "This model cannot call `tools`: its engine has no parser for calls.",
        "tools",
        _UNSUPPORTED,
    ),
    # These are the words of the chat templates, which all three engines pass on.
    _Limit(
        _any_of(_RAISED + r"(?:After the optional system message, c|C)onversation roles must alt"),
        "For this model, the user's and the assistant's messages must alternate.",
        "messages",
    ),
    _Limit(
        _any_of(_RAISED + r"System message must be at the beginning"),
        "For this model, only the first message can be a system or developer message.",
        "messages",
    ),
    _Limit(
        _any_of(
            _RAISED + r"(?:System role not supported|(?:Unexpected|Unknown|Unsupported) message "
            r"role|Invalid role|Only [a-z, ]+ roles are supported)"
        ),
        "This model's chat template has no place for one of these messages' roles.",
        "messages",
    ),
    _Limit(
        _any_of(_RAISED + r"No user query found"),
        "For this model, one of the messages must be the user's.",
        "messages",
    ),
    _Limit(
        _any_of(_RAISED + r"Message has tool role, but there was no previous"),
        "For this model, a tool's message must follow the assistant's call.",
        "messages",
    ),
    _Limit(
        _any_of(_RAISED + r"This model only supports single tool-calls"),
        "For this model, an earlier message can have only one tool call.",
        "messages",
    ),
    _Limit(
        _any_of(_RAISED + r"Tool call IDs should be alphanumeric strings with length 9"),
        "For this model, the id of each tool call must be 9 letters or digits.",
        "messages",
    ),
    _Limit(
        _any_of(
            r"Cannot have 2 or more assistant messages at the end",
            r"Cannot continue an assistant message that contains tool calls",
        ),
        "This model cannot go on from these last messages. End with the user's, or a tool's.",
        "messages",
    ),
    _Limit(
        _any_of(_WRAPPED + r"\s*-+\s+While executing .*?Jinja Exception: "),
        "The model's chat template refused these messages.",
        "messages",
    ),
)


def is_busy(error: EngineError) -> bool:
    """Whether the engine is sound but has no room, so that another replica may take the job."""
    return error.status == 429 or _match(_BUSY, _message_in(error.said)) is not None


def may_be_about_a_schema(error: EngineError) -> bool:
    """A grammar compiler has too many ways to fail for each to be known."""
    said = _message_in(error.said)
    others = (_TOO_LONG, _NO_GRAMMARS, _NO_SAMPLING, *(limit.patterns for limit in _LIMITS))
    is_explained = is_busy(error) or any(_match(one, said) for one in others)
    return _match(_BAD_SCHEMA, said) is not None or (error.is_refusal and not is_explained)


def is_the_requests_fault(error: EngineError) -> bool:
    """Whether every replica would refuse it. llama.cpp gives some such refusals as a 500."""
    said = _message_in(error.said)
    known = (_BAD_SCHEMA, *(limit.patterns for limit in _LIMITS))
    return error.is_refusal or (error.status == 500 and any(_match(one, said) for one in known))


def explain(error: EngineError, job: Job) -> RequestError:
    """Always an EngineRefusalError, which is not charged."""
    if is_busy(error):
        message = "This model has no room for the request at the moment."
        return EngineRefusalError(message, status=429, code="queue_full", retry_after=1)
    said = _message_in(error.said)
    reason = (
        _about_length(said, job)
        or _about_grammars(said, job)
        or _about_sampling(said, job)
        or _about_another_limit(said)
        or RequestError("The engine refused this request.", code=ENGINE_REFUSED)
    )
    return EngineRefusalError(str(reason), param=reason.param, code=reason.code)


def _message_in(said: str) -> str:
    """SGLang's errors are flat, and the others' nested. A long one has been cut short."""
    try:
        body = from_json(said, allow_partial="trailing-strings", cache_strings=False)
    except ValueError:
        return ""
    message = at(body, "error", "message") or at(body, "message")
    return message if isinstance(message, str) else ""


def _match(patterns: list[re.Pattern[str]], said: str) -> re.Match[str] | None:
    return next(filter(None, (pattern.match(said) for pattern in patterns)), None)


def _numbers_in(found: re.Match[str]) -> dict[str, int]:
    return {name: int(digits) for name, digits in found.groupdict().items()}


def _about_length(said: str, job: Job) -> RequestError | None:
    if not (found := _match(_TOO_LONG, said)):
        return None
    param = param_of(job.generation.prompts[0])
    match _numbers_in(found):
        case {"most": most, "prompt": prompt, "reply": reply} if prompt < most:
            if job.generation.sampling.max_tokens is None:
                # The limit was our own, and a shorter prompt would get a longer one.
                message = f"For this prompt, set `max_tokens` to at most {most - prompt}."
                return RequestError(message, param="max_tokens", code=ENGINE_REFUSED)
            count = f"the prompt has {prompt} and the completion may take {reply} more"
            return too_long(most, count, param)
        case {"most": most, "prompt": prompt}:
            return too_long(most, f"the prompt has {prompt}, which leaves none for a reply", param)
        case {"most": most}:
            return too_long(most, "the prompt and its completion need more", param)
    message = "The prompt and its completion exceed this model's maximum context length."
    return RequestError(message, param=param, code="context_length_exceeded")


def _about_grammars(said: str, job: Job) -> RequestError | None:
    if not (wanted := job.generation.output_format):
        return None
    if _match(_BAD_SCHEMA, said):
        return unenforceable(wanted, "this model's engine could not compile it")
    if _match(_NO_GRAMMARS, said):
        param = (
            "tools" if wanted.must_call or not (wanted.schema or wanted.pattern) else wanted.param
        )
        message = f"This model cannot be held to a schema, as `{param}` asks."
        return RequestError(message, param=param, code=_UNSUPPORTED)
    return None


def _about_sampling(said: str, job: Job) -> RequestError | None:
    if not (found := _match(_NO_SAMPLING, said)):
        return None
    sampling = job.generation.sampling
    asked = (
        ("min_p", "min_p", sampling.min_p > 0),
        ("logit_bias", "logit_bias", bool(sampling.logit_bias)),
        ("presence_penalty", "penal", sampling.presence_penalty != 0),
        ("frequency_penalty", "penal", sampling.frequency_penalty != 0),
        ("repetition_penalty", "penal", sampling.repetition_penalty != 1),
        ("seed", "seed", sampling.seed is not None),
        ("temperature", "temperature", sampling.temperature != 1),
    )
    for param, word, is_set in asked:
        if is_set and word in found["fields"]:
            message = f"`{param}` is not supported by this model."
            return RequestError(message, param=param, code=_UNSUPPORTED)
    return None


def _about_another_limit(said: str) -> RequestError | None:
    for patterns, message, param, code in _LIMITS:
        if found := _match(patterns, said):
            return RequestError(message.format(**_numbers_in(found)), param=param, code=code)
    return None
