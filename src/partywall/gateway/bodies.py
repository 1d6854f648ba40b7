"""Reads a request's body into a model, or says exactly what is wrong with it."""

from typing import TypeVar

import pydantic_core
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from starlette.requests import Request

from partywall.errors import RequestError

MOST_BODY_BYTES = 8 * 2**20
_LONGEST_PARAM = 100

Body = TypeVar("Body", bound=BaseModel)


async def read_body(request: Request, model: type[Body]) -> Body:
    try:
        value = pydantic_core.from_json(
            await _bytes_of(request), allow_inf_nan=False, cache_strings=False
        )
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.", code="invalid_json") from None
    return parse_body(value, model)


def parse_body(value: object, model: type[Body]) -> Body:
    if not isinstance(value, dict):
        raise RequestError("The body must be a JSON object.", code="invalid_json")
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise _explain(error.errors(include_url=False, include_input=False)[0]) from None


async def _bytes_of(request: Request) -> bytes:
    too_large = RequestError(
        f"The body is larger than {MOST_BODY_BYTES >> 20} MB.", status=413, code="body_too_large"
    )
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    if request.headers.get("content-encoding", "identity") != "identity":
        raise RequestError("A compressed body is not supported; leave out Content-Encoding.")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MOST_BODY_BYTES:
            raise too_large
    return bytes(body).removeprefix(b"\xef\xbb\xbf")


def _explain(problem: ErrorDetails) -> RequestError:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
    param = "".join(parts).removeprefix(".").removesuffix(".[key]")[:_LONGEST_PARAM]
    match problem["type"]:
        case "missing":
            return RequestError(f"`{param}` is required.", param=param, code="missing_parameter")
        case "extra_forbidden":
            message = f"`{param}` is not supported."
            return RequestError(message, param=param, code="unsupported_parameter")
        case "model_type":
            reason = "Input should be an object"
        case _:
            reason = problem["msg"].removeprefix("Value error, ")
    reason = reason[0].lower() + reason[1:]
    return RequestError(f"Invalid `{param}`: {reason}.", param=param, code="invalid_value")
