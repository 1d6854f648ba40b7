"""Reads a request's body into a model, or says exactly what is wrong with it."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

import pydantic_core
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from starlette.requests import Request

from partywall.errors import RequestError

MOST_BODY_BYTES = 8 * 2**20
_SLOWEST_BYTES_A_SECOND = 8192
_LONGEST_PARAM = 100

Body = TypeVar("Body", bound=BaseModel)


def decode_body(data: bytes, model: type[Body]) -> Body:
    try:
        value = pydantic_core.from_json(data, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        reason = str(error).replace("recursion limit exceeded", "it is nested more than 200 deep")
        raise RequestError(f"The body is not valid JSON: {reason}.", code="invalid_json") from None
    return parse_body(value, model)


def parse_body(value: object, model: type[Body]) -> Body:
    if not isinstance(value, dict):
        raise RequestError("The body must be a JSON object.", code="invalid_json")
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise _explain(error.errors(include_url=False, include_input=False)[0]) from None


async def read_bytes(request: Request, patience: float, hold: Callable[[int], None]) -> bytes:
    """`hold` is told of each piece, and may refuse it."""
    too_large = RequestError(
        f"The body is larger than {MOST_BODY_BYTES >> 20} MB.", status=413, code="body_too_large"
    )
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    if request.headers.get("content-encoding", "identity") != "identity":
        raise RequestError("A compressed body is not supported; leave out Content-Encoding.")
    body, now = bytearray(), asyncio.get_running_loop().time
    try:
        async with asyncio.timeout_at(deadline := now() + patience) as timeout:
            async for chunk in request.stream():
                hold(len(chunk))
                body += chunk
                if len(body) > MOST_BODY_BYTES:
                    raise too_large
                deadline = min(now() + patience, deadline + len(chunk) / _SLOWEST_BYTES_A_SECOND)
                timeout.reschedule(deadline)
    except TimeoutError:
        raise RequestError(
            "The body came too slowly.", status=408, code="request_timeout"
        ) from None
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
