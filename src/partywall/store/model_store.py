"""ModelStore owns each model's stored settings, which every gateway obeys, and its incidents.

Each change is one transaction with its ledger entry. A quarantine also raises the model's epoch.
"""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import sqlalchemy as sa

from partywall.errors import SetupError
from partywall.store import schema
from partywall.store.database import Database
from partywall.store.ledger import Entry, Ledger

_models = schema.models
_incidents = schema.incidents


@dataclass
class ModelSettings:
    name: str
    preferred: str = "primary"
    # By role: the incident, or None if an operator did it.
    quarantined: dict[str, str | None] = field(default_factory=dict)
    epoch: int = 0  # it is part of every domain, so raising it rotates all salts
    retest: str | None = None  # names the latest request to probe the quarantined roles


@dataclass(frozen=True)
class Incident:
    id: str
    model: str
    opened: float
    closed: float | None
    details: dict[str, Any]


class ModelStore:
    def __init__(self, database: Database, ledger: Ledger) -> None:
        self._database = database
        self._ledger = ledger

    def prefer(self, model: str, role: str) -> None:
        with self._changing(model, "admin", action="model switch", role=role) as (settings, _):
            settings.preferred = role

    def quarantine(self, model: str, role: str) -> None:
        with self._changing(model, "admin", action="model quarantine", role=role) as (settings, _):
            settings.quarantined.setdefault(role, None)
            settings.epoch += 1

    def open_incident(self, model: str, opened: float, details: dict[str, Any]) -> Incident:
        name = f"{time.strftime('%Y%m%d', time.gmtime(opened))}-{secrets.token_hex(3)}"
        incident = Incident(name, model, opened, None, details)
        with self._changing(model, "incident", incident=name, **details) as (settings, connection):
            connection.execute(_incidents.insert().values(**asdict(incident)))
            settings.quarantined[details["role"]] = name
            settings.epoch += 1
        return incident

    def ask_for_retest(self, model: str) -> str:
        with self._changing(model, "admin", action="model restore") as (settings, _):
            settings.retest = secrets.token_hex(8)
        return settings.retest

    def restore(self, model: str, tested: ModelSettings) -> None:
        with self._changing(model, "restored") as (settings, connection):
            if settings.epoch != tested.epoch:
                raise SetupError(f"{model} was quarantined again while it was being probed")
            settings.quarantined = {}
            settings.retest = None
            still_open = (_incidents.c.model == model) & _incidents.c.closed.is_(None)
            connection.execute(sa.update(_incidents).where(still_open).values(closed=time.time()))

    def settings(self, model: str) -> ModelSettings:
        with self._database.reading() as connection:
            return _settings(connection, model)

    def incidents(self) -> list[Incident]:
        with self._database.reading() as connection:
            rows = connection.execute(sa.select(_incidents).order_by(_incidents.c.opened))
            return [Incident(**row._mapping) for row in rows]

    def incident(self, name: str) -> Incident:
        for incident in self.incidents():
            if incident.id == name:
                return incident
        raise SetupError(f"there is no incident {name!r}; `partywall incident list` shows them")

    @contextmanager
    def _changing(
        self, model: str, record: str, /, **details: Any
    ) -> Iterator[tuple[ModelSettings, sa.Connection]]:
        with self._database.changing() as connection:
            settings = _settings(connection, model)
            yield settings, connection
            connection.execute(sa.delete(_models).where(_models.c.name == model))
            connection.execute(_models.insert().values(**asdict(settings)))
            self._ledger.append_within(connection, [Entry(record, {"model": model, **details})])


def _settings(connection: sa.Connection, model: str) -> ModelSettings:
    row = connection.execute(sa.select(_models).where(_models.c.name == model)).first()
    return ModelSettings(**row._mapping) if row else ModelSettings(model)
