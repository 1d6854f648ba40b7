"""An operation is a function of the service and of a checked input, with a method and a path."""

import base64
import json
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar, get_type_hints

from partywall.admin.operations.inputs import Input, Paging, checked
from partywall.admin.service import AdminService
from partywall.errors import InvalidFieldError
from partywall.json_values import Json

Row = TypeVar("Row", covariant=True)
Handler = TypeVar("Handler", bound=Callable[[AdminService, Any], object])

PREFIX = "/admin/v1"
JSON = "application/json"


class Effort(Enum):
    QUICK = auto()
    SLOW = auto()  # it waits for something, so it is no one transaction
    HEAVY = auto()  # it reads the whole ledger, so a gateway runs it in another process


class Document(NamedTuple):
    media_type: str
    pieces: Iterable[str]
    filename: str | None = None
    notes: Sequence[str] = ()  # for a command to point out, known once the first piece is made


@dataclass(frozen=True)
class Listing(Generic[Row]):
    """Rows in the order of their places. A cursor is a place, so no change can shift a page."""

    rows: Iterable[Row]
    place_of: Callable[[Any], list[str]]
    is_sorted: bool = True  # if not, they are put in order only for a page

    @classmethod
    def sorted_by(cls, rows: Iterable[Row], *fields: str) -> "Listing[Row]":
        def place_of(row: Any) -> list[str]:
            return [row[name] for name in fields]

        return cls(sorted(rows, key=place_of), place_of)

    def page(self, paging: Paging) -> Json:
        after = place_in(paging)
        rows = self.rows if self.is_sorted else sorted(self.rows, key=self.place_of)
        data = list(islice((row for row in rows if self.place_of(row) > after), paging.limit + 1))
        if isinstance(self.rows, Generator):
            self.rows.close()  # it may be in a transaction
        if len(data) <= paging.limit:
            return {"data": data, "next": None}
        place = json.dumps(self.place_of(data[-2])).encode()
        return {"data": data[:-1], "next": base64.urlsafe_b64encode(place).decode().rstrip("=")}


def place_in(paging: Paging) -> list[str]:
    try:
        place = json.loads(base64.urlsafe_b64decode(f"{paging.cursor}==")) if paging.cursor else []
    except (ValueError, RecursionError):
        place = None
    if not (isinstance(place, list) and all(isinstance(part, str) for part in place)):
        raise bad_cursor()
    return place


def bad_cursor() -> InvalidFieldError:
    return InvalidFieldError("cursor", "it should be the `next` of an earlier page of this list")


@dataclass(frozen=True)
class Operation:
    method: str
    path: str
    handler: Callable[[AdminService, Any], object]
    effort: Effort

    @property
    def name(self) -> str:
        return self.handler.__name__

    @property
    def takes(self) -> type[Input]:
        """Its fields are those of the path, and then of the query or the body."""
        takes: type[Input] = get_type_hints(self.handler)["given"]
        return takes

    @property
    def has_a_body(self) -> bool:
        return self.method in ("POST", "PATCH")

    def run(self, admin: AdminService, fields: Mapping[str, object]) -> Any:
        """Returns JSON, a Listing or a Document. Raises SetupError."""
        return self.handler(admin, checked(self.takes, fields))

    def answer(self, admin: AdminService, fields: Mapping[str, object]) -> Json | Document:
        """For HTTP, where a Listing comes a page at a time."""
        given = checked(self.takes, fields)
        result: Any = self.handler(admin, given)
        is_paged = isinstance(result, Listing) and isinstance(given, Paging)
        answer: Json | Document = result.page(given) if is_paged else result
        return answer


class Operations(list[Operation]):
    def at(self, route: str, effort: Effort = Effort.QUICK) -> Callable[[Handler], Handler]:
        method, path = route.split()

        def register(handler: Handler) -> Handler:
            self.append(Operation(method, path, handler, effort))
            return handler

        return register
