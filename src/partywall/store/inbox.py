"""The inbox holds gateways' signed batches, from their commit until the ledger has chained them.

A commit is one INSERT, which takes no lock and touches no other row, so no gateway waits for
another. A batch in doubt is simply posted again, and whoever reads passes over the copies. So every
acknowledged commit has written something, and has waited for the standby.

A writer posts a batch only after the one before. One statement's view of the inbox, by id, thus has
each writer's batches in order, and puts any batch after all that were committed before it began.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import sqlalchemy as sa
from pydantic import BaseModel, Field

from partywall.signing import signer_of
from partywall.store import schema
from partywall.store.database import Database
from partywall.store.key_files import KeyInFile

if TYPE_CHECKING:
    from partywall.store.direct_line import DirectLine

BATCHES_PER_READ = 500

_inbox = schema.inbox
_batches = schema.batches
_compact = json.JSONEncoder(separators=(",", ":")).encode
_Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
_Number = Annotated[int, Field(gt=-(2**53), lt=2**53)]
# A UsageKey; or from before migration 0008, a day, a tenant's name, a model and the tenant's id.
ChargedTo = Annotated[tuple[_Text, ...], Field(min_length=4, max_length=5)]

_VALUES = {c.name: sa.bindparam(c.name, type_=c.type) for c in _inbox.c if not c.primary_key}
_LAST_HELD = sa.func.coalesce(
    sa.select(sa.func.max(_inbox.c.number))
    .where(_inbox.c.writer == _VALUES["writer"])
    .scalar_subquery(),
    0,
)
_LAST_CHAINED = sa.func.coalesce(
    sa.select(_batches.c.number).where(_batches.c.writer == _VALUES["writer"]).scalar_subquery(), 0
)
_AFTER = sa.bindparam("after", type_=sa.BigInteger)
_POST = (
    _inbox.insert()
    .from_select(
        list(_VALUES),
        sa.select(*_VALUES.values()).where((_AFTER <= _LAST_HELD) | (_AFTER <= _LAST_CHAINED)),
    )
    .returning(_inbox.c.id)
)
_IN_ORDER = sa.select(_inbox).order_by(_inbox.c.id)


class BatchBody(BaseModel):
    writer: _Text
    number: _Number
    resumes: bool  # if so, it does not claim that the store has the batch before it
    entries: list[tuple[_Number, _Text, _Text]]  # as the ledger's time_ms, kind and details
    charges: list[tuple[ChargedTo, Counter[str]]]


class Posting(NamedTuple):
    writer: str
    number: int
    after: int  # the writer's batch that the store must already have
    body: str
    signature: str

    @classmethod
    def signed(cls, key: KeyInFile, **fields: Any) -> "Posting":
        """The fields are BatchBody's."""
        body = _compact(fields)
        after = 0 if fields["resumes"] else fields["number"] - 1
        return cls(fields["writer"], fields["number"], after, body, key.sign(_signed_text(body)))


class WaitingBatch(NamedTuple):
    id: int
    batch: BatchBody | None  # None if it has been altered
    signer: str


def post(database: Database, posting: Posting, patience: float) -> bool:
    """Returns False, and writes nothing, if the store has lost the batch before it."""
    with database.one_statement(patience) as connection:
        return connection.execute(_POST, posting._asdict()).first() is not None


async def post_directly(line: "DirectLine", posting: Posting, patience: float) -> bool:
    """Unless it returns True, use `post`."""
    statement, names, constants = _post_for_libpq()
    values = constants | posting._asdict()
    return await line.writes_a_row(statement, [str(values[n]).encode() for n in names], patience)


@cache
def _post_for_libpq() -> tuple[bytes, list[str], dict[str, Any]]:
    dialect = sa.URL.create("postgresql+psycopg").get_dialect()
    compiled = _POST.compile(dialect=dialect(paramstyle="numeric_dollar"))  # type: ignore[call-arg]
    return str(compiled).encode(), compiled.positiontup or [], compiled.params


def last_batch_of(database: Database, writer: str) -> int:
    with database.reading_the_latest() as connection:
        query = sa.select(_LAST_HELD, _LAST_CHAINED)
        return int(max(connection.execute(query, {"writer": writer}).one()))


def newest_id(connection: sa.Connection) -> int:
    return int(connection.scalar(sa.select(sa.func.max(_inbox.c.id))) or 0)


def signers_up_to(connection: sa.Connection, newest: int) -> set[str]:
    """As claimed, and not checked."""
    keys = sa.select(sa.func.substr(_inbox.c.signature, 1, 64)).where(_inbox.c.id <= newest)
    return set(connection.scalars(keys.distinct()))


def waiting(connection: sa.Connection, newest: int | None = None) -> Iterator[WaitingBatch]:
    """Each batch that is not chained yet, once. The connection must be reading one moment."""
    query = _IN_ORDER if newest is None else _IN_ORDER.where(_inbox.c.id <= newest)
    rows = connection.execute(query.execution_options(yield_per=BATCHES_PER_READ))
    return _without_copies(connection, rows, {})


def take(database: Database, connection: sa.Connection) -> tuple[list[WaitingBatch], list[int]]:
    """Removes the oldest, for the holder of the ledger's lock. With the ids, copies included."""
    rows = connection.execute(_IN_ORDER.limit(BATCHES_PER_READ)).all()
    last: dict[str, int] = {}
    arrivals = list(_without_copies(connection, rows, last))
    if ids := [row.id for row in rows]:
        connection.execute(sa.delete(_inbox).where(_inbox.c.id.in_(ids)))
    if last:
        marks = [{"writer": writer, "number": number} for writer, number in last.items()]
        connection.execute(database.replacing(_batches), marks)
    return arrivals, ids


def _without_copies(
    connection: sa.Connection, rows: Iterable[sa.Row[Any]], last: dict[str, int]
) -> Iterator[WaitingBatch]:
    """Leaves each writer's highest number in `last`."""
    for row in rows:
        signer = signer_of(_signed_text(row.body), row.signature)
        if signer is None or (batch := _parsed(row.body)) is None:
            yield WaitingBatch(row.id, None, "")
            continue
        if batch.writer not in last:
            chained = connection.scalar(sa.select(_LAST_CHAINED), {"writer": batch.writer})
            last[batch.writer] = int(chained or 0)
        if batch.number > last[batch.writer]:
            last[batch.writer] = batch.number
            yield WaitingBatch(row.id, batch, signer)


def _parsed(body: str) -> BatchBody | None:
    try:
        return BatchBody.model_validate_json(body)
    except ValueError:
        return None


def _signed_text(body: str) -> bytes:
    return f"partywall batch 1 {body}".encode()
