"""AdminApi gives each operation its route under /admin/v1. The caller's role has been checked."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from partywall.admin.apart import ProcessesApart
from partywall.admin.operations import OPERATIONS
from partywall.admin.operations.operation import PREFIX, Effort, Operation
from partywall.admin.over_http import query_of, response_for, status_and_code_of
from partywall.admin.service import Actor, AdminService, Attempt
from partywall.console.credentials import Operator
from partywall.errors import InvalidFieldError, RequestError, SetupError
from partywall.json_values import Json

_MOST_BODY_BYTES = 2**20
_SECONDS_FOR_A_BODY = 30
_LONGEST_IDEMPOTENCY_KEY = 255


class AdminApi:
    def __init__(
        self, admin: AdminService, apart: ProcessesApart, obey: Callable[[], Awaitable[object]]
    ) -> None:
        """`obey` has this gateway read the store's settings now."""
        self._admin = admin
        self._apart = apart
        self._obey = obey
        # Their own, so that neither a flood nor a long restore holds up the gateway's work.
        self._threads = {Effort.QUICK: ThreadPoolExecutor(4), Effort.SLOW: ThreadPoolExecutor(32)}

    def routes(self) -> list[Route]:
        return [
            Route(PREFIX + one.path, partial(self._answer, one), methods=[one.method], name=name)
            for name, one in OPERATIONS.items()
        ]

    async def _answer(self, operation: Operation, request: Request) -> Response:
        operator: Operator = request.user
        admin = self._admin.acting_as(Actor(operator.name))
        fields = await _fields_in(request, operation)
        if operation.effort is Effort.HEAVY:  # these change nothing if they are repeated
            return response_for(await self._apart.run(admin, operation, fields))
        attempt = None if operation.method == "GET" else _attempt_in(request, operation, fields)

        def work() -> Response:
            if attempt is None:
                return response_for(operation.answer(admin, fields))
            run = partial(operation.run, fields=fields)
            return response_for(admin.once(attempt, run, is_quick=operation.effort is Effort.QUICK))

        loop = asyncio.get_running_loop()
        response = await loop.run_in_executor(self._threads[operation.effort], work)
        if operation.method != "GET":
            await self._obey()
        return response


def error_response_for(error: SetupError | RequestError) -> Response:
    if isinstance(error, RequestError):
        status = error.status
        code = error.code
    else:
        status, code = status_and_code_of(error)
    param = error.field if isinstance(error, InvalidFieldError) else None
    message = str(error).encode(errors="replace").decode()
    return JSONResponse({"error": {"message": message, "code": code, "param": param}}, status)


async def _fields_in(request: Request, operation: Operation) -> Json:
    body = await body_of(request, _MOST_BODY_BYTES)
    query = query_of(request)
    given, misplaced = (body, query) if operation.has_a_body else (query, body)
    for name in misplaced:
        place = "JSON body" if operation.has_a_body else "query string"
        raise InvalidFieldError(name[:80], f"this route takes its fields in the {place}")
    for name, value in request.path_params.items():
        if given.setdefault(name, value) != value:
            raise InvalidFieldError(name, "it is given by the path, and cannot be changed")
    return given


async def body_of(request: Request, most_bytes: int) -> Json:
    data = bytearray()
    try:
        async with asyncio.timeout(_SECONDS_FOR_A_BODY):
            async for piece in request.stream():
                data += piece
                if len(data) > most_bytes:
                    size = f"{most_bytes >> 20} MB" if most_bytes >> 20 else f"{most_bytes} bytes"
                    raise RequestError(
                        f"the body is over {size}", status=413, code="body_too_large"
                    )
        # As a float, an amount of money might change.
        body = json.loads(data, parse_float=str) if data.strip() else {}
    except TimeoutError:
        raise RequestError("the body came too slowly", status=408, code="request_timeout") from None
    except (ValueError, RecursionError) as error:
        reason = error if isinstance(error, json.JSONDecodeError) else "it cannot be read"
        raise RequestError(f"the body is not valid JSON: {reason}", code="invalid_json") from None
    if not isinstance(body, dict):
        raise RequestError("the body must be a JSON object", code="invalid_json")
    return body


def _attempt_in(request: Request, operation: Operation, fields: Json) -> Attempt | None:
    if (key := request.headers.get("idempotency-key")) is None:
        return None
    if not 0 < len(key) <= _LONGEST_IDEMPOTENCY_KEY:
        raise SetupError(f"an Idempotency-Key must have 1 to {_LONGEST_IDEMPOTENCY_KEY} characters")
    asked = json.dumps([operation.name, fields], sort_keys=True)
    return Attempt(request.user.key, key, asked)
