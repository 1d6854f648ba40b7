"""Checks a request's JSON against an API's fields, or says exactly what is wrong with it."""

import json
import re
from contextlib import suppress
from itertools import islice
from typing import NamedTuple, TypeVar
from urllib.parse import quote

import pydantic_core
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from partywall.errors import RequestError
from partywall.gateway.apis.fields import REFUSED, Fields

_LONGEST_PARAM = 100
# Proxies allow about 4 KB for all of a response's headers.
_LONGEST_IGNORED = 1500
_MOST_IGNORED = 64
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")

Parsed = TypeVar("Parsed", bound=BaseModel)


class Decoded(NamedTuple):
    sent: object
    usable: object  # with U+FFFD for half of a surrogate pair


def decode_json(data: bytes) -> Decoded:
    try:
        value = _strictly(data)
    except RequestError:
        # JavaScript and Java make such halves whenever they cut a string through an emoji.
        with suppress(ValueError, RecursionError):
            if _SURROGATE.search(data):
                sent = json.loads(data)
                halves = json.dumps(sent, ensure_ascii=False).encode("utf-16", "surrogatepass")
                return Decoded(sent, _strictly(halves.decode("utf-16", "replace")))
        raise
    return Decoded(value, value)


def _strictly(data: bytes | str) -> object:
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


def ignored_in(body: Fields) -> str:
    """For the header. The names are the caller's own text, and so are percent-encoded."""
    if not (names := dict.fromkeys(body.passed_over())):
        return ""
    shown = islice(names, _MOST_IGNORED)
    header = ", ".join(quote(name[:_LONGEST_PARAM], safe="[]$") for name in shown)
    if len(names) <= _MOST_IGNORED and len(header) <= _LONGEST_IGNORED:
        return header
    return f"{header[:_LONGEST_IGNORED].rpartition(', ')[0]}, ..."


def _explain(problem: ErrorDetails) -> RequestError:
    field = problem.get("ctx", {}).get("field")
    place = [part for part in problem["loc"] if part not in ("<text>", "<parts>")]
    place += [field] if field else []
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)
    param = "".join(parts).removeprefix(".").removesuffix(".[key]")[:_LONGEST_PARAM]
    match problem["type"]:
        case "missing":
            return RequestError(f"`{param}` is required.", param=param, code="missing_parameter")
        case "extra_forbidden":
            return _unsupported(param, "leave it out, or use a field that /docs lists there.")
        case kind if kind == REFUSED:
            return _unsupported(param, f"{problem['msg']}.".replace("?.", "?"))
        case "model_type":
            reason = "Input should be an object"
        case _:
            reason = problem["msg"].removeprefix("Value error, ")
    reason = reason[0].lower() + reason[1:]
    what = f"`{param}`" if param else "body"
    return RequestError(f"Invalid {what}: {reason}.", param=param or None, code="invalid_value")


def _unsupported(param: str, way_out: str) -> RequestError:
    message = f"`{param}` is not supported: {way_out}"
    return RequestError(message, param=param, code="unsupported_parameter")
