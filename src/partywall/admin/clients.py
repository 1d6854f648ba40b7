"""How a command runs an operation: on the store itself, or through a gateway's admin API."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol
from urllib.parse import quote

from starlette.routing import compile_path

from partywall.admin.operations import OPERATIONS
from partywall.admin.operations.operation import PREFIX, Document
from partywall.admin.service import AdminService
from partywall.errors import InvalidFieldError, SetupError, first_line
from partywall.json_values import Json, at

NOTE_HEADER = "partywall-note"
_SECONDS_TO_CONNECT = 10


class AdminClient(Protocol):
    """Each method takes an operation's name and its fields, and raises SetupError."""

    def ask(self, name: str, /, **fields: object) -> Json: ...
    def rows(self, name: str, /, **fields: object) -> Iterator[Json]: ...
    def document(self, name: str, /, **fields: object) -> Document: ...


class LocalAdmin:
    def __init__(self, service: AdminService) -> None:
        self._service = service

    def ask(self, name: str, /, **fields: object) -> Json:
        return dict(OPERATIONS[name].run(self._service, fields))

    def rows(self, name: str, /, **fields: object) -> Iterator[Json]:
        yield from OPERATIONS[name].run(self._service, fields).rows

    def document(self, name: str, /, **fields: object) -> Document:
        document: Document = OPERATIONS[name].run(self._service, fields)
        return document


class RemoteAdmin:
    def __init__(self, url: str, key: str) -> None:
        import httpx2  # late, since a command on the gateway's own machine does not need it

        self._url = url.strip().rstrip("/").removesuffix(PREFIX)
        self._failures = (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError)
        # A proxy from the environment would be shown the key.
        self._client = httpx2.Client(
            headers={"authorization": f"Bearer {key}"},
            timeout=httpx2.Timeout(None, connect=_SECONDS_TO_CONNECT),
            transport=httpx2.HTTPTransport(),
        )

    def close(self) -> None:
        self._client.close()

    def ask(self, name: str, /, **fields: object) -> Json:
        with self._response(name, fields) as response:
            if not isinstance(answer := _json_in(response), dict):
                raise self._not_an_admin_port(response)
            return answer

    def rows(self, name: str, /, **fields: object) -> Iterator[Json]:
        cursor = ""
        while cursor is not None:
            page = self.ask(name, **fields, limit=1000, cursor=cursor)
            yield from page["data"]
            cursor = page["next"]

    def document(self, name: str, /, **fields: object) -> Document:
        notes: list[str] = []

        def pieces() -> Iterator[str]:
            with self._response(name, fields) as response:
                notes.extend(map(json.loads, response.headers.get_list(NOTE_HEADER)))
                yield from response.iter_text()

        return Document("", pieces(), notes=notes)

    @contextmanager
    def _response(self, name: str, fields: Json) -> Iterator[Any]:
        operation = OPERATIONS[name]
        _, pattern, in_the_path = compile_path(operation.path)
        rest = {field: value for field, value in fields.items() if field not in in_the_path}
        query = {field: value for field, value in rest.items() if value is not None}
        options: Json = {"content": json.dumps(rest)} if operation.has_a_body else {"params": query}
        try:
            path = pattern.format_map({one: _segment(one, fields[one]) for one in in_the_path})
            with self._client.stream(
                operation.method, self._url + PREFIX + path, **options
            ) as reply:
                if reply.status_code != 200:
                    raise self._error_in(reply)
                yield reply
        except self._failures as error:
            raise SetupError(f"no answer from {self._url}: {first_line(error)}") from error

    def _error_in(self, response: Any) -> SetupError:
        error = at(_json_in(response), "error")
        if not isinstance(message := at(error, "message"), str):
            return self._not_an_admin_port(response)
        if at(error, "type"):  # as in OpenAI's errors
            return SetupError(f"{self._url} is a gateway's API port; give its admin port")
        if at(error, "param"):
            return InvalidFieldError(error["param"], message.partition(": ")[2])
        return SetupError(message)

    def _not_an_admin_port(self, response: Any) -> SetupError:
        status = response.status_code
        return SetupError(f"{self._url} answered {status}; is it a gateway's admin port?")


def _segment(field: str, value: str) -> str:
    """Nothing in it may lead to another route."""
    if value in ("", ".", "..") or ("/" in value and field == "id"):
        raise InvalidFieldError(field, "there is none by that name")
    return quote(value, safe="")


def _json_in(response: Any) -> Any:
    try:
        return json.loads(response.read())
    except (ValueError, RecursionError):
        return None
