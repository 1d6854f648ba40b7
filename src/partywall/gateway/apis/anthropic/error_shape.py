"""An error as Anthropic's API words it."""

from partywall.errors import OVER_BUDGET, RequestError
from partywall.json_values import Json

# By our code, or else by our status.
_TYPES: dict[object, str] = {
    OVER_BUDGET: "billing_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "api_error",
}


def anthropic_error(error: RequestError) -> Json:
    kind = _TYPES.get(error.code) or _TYPES.get(error.status, "invalid_request_error")
    # Agents look for these words, and then shorten their history.
    lead = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    said: Json = {"message": f"{lead}{error}", "param": error.param, "code": error.code}
    if error.param == "thread":  # the SDK then sends the whole history
        said["details"] = {"error_code": "thread_not_found"}
    return {"type": "error", "error": {"type": kind, **said}}
