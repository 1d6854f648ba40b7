"""ModelStore owns each model's stored settings, which every gateway obeys, and its incidents.

Each change is one transaction with its ledger entry. A quarantine also raises the model's epoch.
"""

import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import sqlalchemy as sa

from partywall.errors import ConflictError, NotFoundError
from partywall.store import schema
from partywall.store.changes import ChangeLog, from_and_to
from partywall.store.ledger import Entry

# The probes whose leaks are by way of the gateway, whatever the model.
GATEWAY_PROBES = ("duplicate-ids", "errors", "status-routes", "stored")
# The probe that imitates a request which differed from its re-scoring.
SAME_SHAPE = "same-shape"
# The detector of an incident that was opened by hand.
OPERATOR = "operator"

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
    # Replicas that were down during a restore, each with the incidents that it must be tested for.
    untested: dict[str, list[str]] = field(default_factory=dict)
    draining: list[str] = field(default_factory=list)  # engines' URLs, beside the config's


@dataclass(frozen=True)
class Incident:
    id: str
    model: str
    opened: float
    closed: float | None
    details: dict[str, Any]

    @classmethod
    def new(cls, model: str, details: dict[str, Any]) -> "Incident":
        day = time.strftime("%Y%m%d", time.gmtime())
        return cls(f"{day}-{secrets.token_hex(3)}", model, time.time(), None, details)

    @property
    def is_in_the_gateway(self) -> bool:
        return self.details["detector"] in GATEWAY_PROBES

    @property
    def containment(self) -> str:
        """What was stopped when it opened, and what went on serving."""
        if self.is_in_the_gateway:
            return f"Every gateway refuses all requests until {self.model} is restored."
        stopped = f"The {self.details['role']} runtime of {self.model} ({self.details['runtime']})"
        if other := self.details.get("serving_instead"):
            return f"{stopped} is quarantined; its {other['role']} ({other['runtime']}) serves."
        return f"{stopped} is quarantined."


class _AlreadyOpenedError(Exception):
    pass


class ModelStore:
    def __init__(self, log: ChangeLog) -> None:
        self._database = log.database
        self._log = log

    def prefer(self, model: str, role: str) -> None:
        with self._changing(model, "admin", action="model switch", role=role) as (settings, _):
            settings.preferred = role

    def quarantine(self, model: str, role: str) -> None:
        with self._changing(model, "admin", action="model quarantine", role=role) as (settings, _):
            settings.quarantined.setdefault(role, None)
            settings.epoch += 1

    def drain(self, model: str, engine: str, *, draining: bool) -> None:
        action = "model drain" if draining else "model undrain"
        with self._changing(model, "admin", action=action, replica=engine) as (settings, _):
            others = [url for url in settings.draining if url != engine]
            settings.draining = others + [engine] * draining

    def open_incident(self, incident: Incident) -> None:
        """After an error it can be tried again, and still opens only once."""
        facts = {"incident": incident.id, **incident.details}
        with (
            suppress(_AlreadyOpenedError),
            self._changing(incident.model, "incident", **facts) as (settings, connection),
        ):
            if _select_incidents(connection, _incidents.c.id == incident.id):
                raise _AlreadyOpenedError
            connection.execute(_incidents.insert().values(**asdict(incident)))
            settings.quarantined[incident.details["role"]] = incident.id
            settings.epoch += 1

    def set_window(self, name: str, window: dict[str, Any]) -> Incident:
        """It has `since`, `until` and `reason`."""
        window = window | {"by": self._log.actor.name}
        with self._database.changing() as connection:
            incident = _incident_named(connection, name)
            changed = replace(incident, details=incident.details | {"window": window})
            update = sa.update(_incidents).where(_incidents.c.id == name)
            connection.execute(update.values(details=changed.details))
            changes = from_and_to({"window": incident.details.get("window")}, {"window": window})
            facts = {"model": incident.model, "incident": name, "changes": changes}
            self._log.record(connection, action="incident window", **facts)
        return changed

    def ask_for_retest(self, model: str) -> str:
        with self._changing(model, "admin", action="model restore") as (settings, _):
            settings.retest = secrets.token_hex(8)
        return settings.retest

    def restore(self, model: str, tested: ModelSettings, untested: Sequence[str]) -> None:
        """The `untested` replicas get no tenant's request until `clear_replica`."""
        with self._changing(model, "restored", untested=untested) as (settings, connection):
            if settings.epoch != tested.epoch:
                raise ConflictError(f"{model} was quarantined again while it was being probed")
            settings.quarantined = {}
            settings.retest = None
            still_open = (_incidents.c.model == model) & _incidents.c.closed.is_(None)
            closed = [incident.id for incident in _select_incidents(connection, still_open)]
            for replica in untested:
                settings.untested[replica] = [*settings.untested.get(replica, []), *closed]
            connection.execute(sa.update(_incidents).where(still_open).values(closed=time.time()))

    def clear_replica(self, model: str, replica: str, tested: ModelSettings) -> None:
        with self._changing(model, "replica_restored", replica=replica) as (settings, _):
            if settings.epoch == tested.epoch:
                settings.untested.pop(replica, None)

    def settings(self, model: str) -> ModelSettings:
        with self._database.reading() as connection:
            return _settings(connection, model)

    def incidents(self) -> list[Incident]:
        with self._database.reading() as connection:
            return _select_incidents(connection, sa.true())

    def incident(self, name: str) -> Incident:
        with self._database.reading() as connection:
            return _incident_named(connection, name)

    @contextmanager
    def _changing(
        self, model: str, record: str, /, **details: Any
    ) -> Iterator[tuple[ModelSettings, sa.Connection]]:
        with self._database.changing() as connection:
            settings = _settings(connection, model)
            before = _as_recorded(settings)
            yield settings, connection
            _save(connection, settings)
            if changes := from_and_to(before, _as_recorded(settings)):
                details["changes"] = changes
            self._log.record(connection, record, model=model, **details)


def _as_recorded(settings: ModelSettings) -> dict[str, Any]:
    return {"preferred": settings.preferred, "quarantined": sorted(settings.quarantined)}


def quarantine_again(
    connection: sa.Connection, seen: ModelSettings, open_incidents: Sequence[Incident]
) -> list[Entry]:
    """For a store that has lost one. Returns what to record."""
    settings = _settings(connection, seen.name)
    if settings.epoch >= seen.epoch:  # another gateway was first
        return []
    settings.epoch = seen.epoch
    settings.quarantined |= seen.quarantined
    settings.untested |= seen.untested
    _save(connection, settings)
    entries = [Entry("quarantined_again", {"model": seen.name, "roles": list(seen.quarantined)})]
    for incident in open_incidents:
        is_stored = _select_incidents(connection, _incidents.c.id == incident.id)
        if incident.model == seen.name and not is_stored:
            connection.execute(_incidents.insert().values(**asdict(incident)))
            facts = {"model": seen.name, "incident": incident.id, **incident.details}
            entries.append(Entry("incident", facts))
    return entries


def open_incidents_in(connection: sa.Connection) -> list[Incident]:
    return _select_incidents(connection, _incidents.c.closed.is_(None))


def _incident_named(connection: sa.Connection, name: str) -> Incident:
    named = _incidents.c.id == name if name.isprintable() else sa.false()
    for incident in _select_incidents(connection, named):
        return incident
    raise NotFoundError(f"there is no incident {name!r}; `partywall incident list` shows them")


def _select_incidents(connection: sa.Connection, match: sa.ColumnElement[bool]) -> list[Incident]:
    rows = connection.execute(sa.select(_incidents).where(match).order_by(_incidents.c.opened))
    return [Incident(**row._mapping) for row in rows]


def _save(connection: sa.Connection, settings: ModelSettings) -> None:
    connection.execute(sa.delete(_models).where(_models.c.name == settings.name))
    connection.execute(_models.insert().values(**asdict(settings)))


def _settings(connection: sa.Connection, model: str) -> ModelSettings:
    row = connection.execute(sa.select(_models).where(_models.c.name == model)).first()
    return ModelSettings(**row._mapping) if row else ModelSettings(model)
