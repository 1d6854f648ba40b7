"""The objects that several of OpenAI's responses share, and that other APIs have borrowed."""

from partywall.errors import OVER_BUDGET, RequestError
from partywall.json_values import Json
from partywall.runtimes.events import Candidate, Delta, TokenLogprobs, Usage

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: RequestError) -> Json:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = OVER_BUDGET if error.code == OVER_BUDGET else _ERROR_TYPES.get(error.status, usual)
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


def usage_of(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def token_text(spelling: bytes) -> str:
    try:
        return spelling.decode()
    except UnicodeDecodeError:  # OpenAI's way of showing part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def logprobs_of(delta: Delta) -> list[Json]:
    def entry(token: TokenLogprobs | Candidate) -> Json:
        text = token_text(token.spelling)
        return {"token": text, "logprob": token.logprob, "bytes": list(token.spelling)}

    return [{**entry(t), "top_logprobs": list(map(entry, t.top))} for t in delta.logprobs]
