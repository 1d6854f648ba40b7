"""What the admin API and the customer's routes share: a query in, and a document out."""

import json
from collections.abc import Iterator
from typing import IO

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from partywall.admin.apart import Spooled
from partywall.admin.clients import NOTE_HEADER
from partywall.admin.operations.operation import JSON, Document
from partywall.errors import (
    ConflictError,
    InvalidFieldError,
    NotFoundError,
    SetupError,
    UnavailableError,
)
from partywall.json_values import Json

_BYTES_PER_READ = 2**16
_STATUSES = {
    InvalidFieldError: (400, "invalid_value"),
    NotFoundError: (404, "not_found"),
    ConflictError: (409, "conflict"),
    UnavailableError: (503, "unavailable"),
}
_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


def query_of(request: Request) -> Json:
    """A field that is given twice is a list."""
    given = {name: request.query_params.getlist(name) for name in request.query_params}
    return {name: values[0] if len(values) == 1 else values for name, values in given.items()}


def status_and_code_of(error: SetupError) -> tuple[int, str]:
    known = (answer for kind, answer in _STATUSES.items() if isinstance(error, kind))
    return next(known, (400, "invalid_request"))


def response_for(answer: Json | Document | Spooled) -> Response:
    """It may take a while, for a long statement."""
    if isinstance(answer, dict):
        answer = Document(JSON, [json.dumps(answer)])
    headers = dict(_HEADERS)
    if answer.filename:
        headers["content-disposition"] = f'attachment; filename="{answer.filename}"'
    if isinstance(answer, Document):
        return Response("".join(answer.pieces), media_type=answer.media_type, headers=headers)
    headers["content-length"] = str(answer.file.seek(0, 2))
    response = StreamingResponse(_read(answer.file), 200, headers, answer.media_type)
    for note in answer.notes:
        response.headers.append(NOTE_HEADER, json.dumps(note))
    return response


def _read(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while data := file.read(_BYTES_PER_READ):
            yield data
