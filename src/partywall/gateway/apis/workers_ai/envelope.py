"""Workers AI's envelope, and its codes for errors."""

from partywall.errors import OVER_BUDGET, RequestError
from partywall.gateway.apis.openai.shapes import error_body
from partywall.json_values import Json

# By our code, or else by our status: their status and code.
_ERRORS: dict[object, tuple[int, int]] = {
    "model_not_found": (400, 5007),
    "invalid_json": (400, 3003),
    "missing_parameter": (400, 3003),
    "no_lora": (405, 5005),
    "rate_limit_exceeded": (429, 3036),
    OVER_BUDGET: (429, 3036),
    400: (400, 5004),
    401: (401, 10000),
    403: (403, 10000),
    404: (400, 7000),
    405: (405, 7000),
    408: (408, 3007),
    413: (413, 3006),
}
_NO_CAPACITY = 3040


def enveloped(result: object) -> Json:
    return {"result": result, "success": True, "errors": [], "messages": []}


def failure_envelope(error: RequestError) -> tuple[int, Json]:
    """With the HTTP status to send it under."""
    status, code = _ERRORS.get(error.code) or _ERRORS.get(
        error.status, (error.status, _NO_CAPACITY)
    )
    errors = [{"code": code, "message": str(error)}]
    return status, {"result": None, "success": False, "errors": errors, "messages": []}


def failure_in_a_stream(error: RequestError) -> Json:
    """Workers AI gives it no shape, so it has both that clients know."""
    return failure_envelope(error)[1] | error_body(error)
