"""Checks a request's JSON against an API's fields, or says exactly what is wrong with it."""

from typing import TypeVar

import pydantic_core
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from partywall.errors import RequestError

_LONGEST_PARAM = 100

Parsed = TypeVar("Parsed", bound=BaseModel)


def decode_json(data: bytes) -> object:
    try:
        return pydantic_core.from_json(data, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        reason = str(error).replace("recursion limit exceeded", "it is nested more than 200 deep")
        raise RequestError(f"The body is not valid JSON: {reason}.", code="invalid_json") from None


def parse_body(value: object, model: type[Parsed]) -> Parsed:
    if not isinstance(value, dict):
        raise RequestError("The body must be a JSON object.", code="invalid_json")
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise _explain(error.errors(include_url=False, include_input=False)[0]) from None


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
