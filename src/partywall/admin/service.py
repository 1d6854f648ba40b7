"""AdminService holds every operation on tenants, keys, money, models, incidents and the ledger.

It works only through the store, so it does the same from a command as inside a gateway, and every
gateway obeys within a second. A change and its ledger entry are one transaction. Every method
blocks, and raises SetupError with a line for the operator.
"""

import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from datetime import date
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from partywall.admin import billing, notices, records
from partywall.admin.evidence import evidence_of
from partywall.admin.exposure import describe_incident, exposure_report
from partywall.admin.incident_report import with_drafts
from partywall.admin.restore import SECONDS_TO_RESTORE, Restore, gateways_serving
from partywall.config import Config
from partywall.errors import ConflictError, InvalidFieldError, NotFoundError, SetupError
from partywall.evidence_file import signed_lines
from partywall.json_values import Json
from partywall.lifecycle.descriptions import FleetLoad, engine_of, replicas_of, serving_instead
from partywall.store.changes import Actor
from partywall.store.erasure import Erased, erase
from partywall.store.identities import Names
from partywall.store.key_store import id_or_hash_of
from partywall.store.ledger_check import AlteredError, UnknownKeyError, check_ledger
from partywall.store.ledger_search import LedgerFilter, newest_entries
from partywall.store.model_store import OPERATOR, Incident
from partywall.store.retries import Attempt
from partywall.store.store import Store, open_store
from partywall.times import Month, when

__all__ = ["Actor", "AdminService", "Attempt", "LedgerFilter", "id_or_hash_of", "open_admin"]

Settings = Mapping[str, Any]  # named as the fields of Tenant, or of Key

_TENANTS_IN_A_READ = 200
_ENTRIES_IN_A_READ = 200
_TENANT_IN_AN_ENTRY = re.compile(r'"tenant":"(ten:\w+)"')


@contextmanager
def open_admin(
    folder: Path, config: Config, actor: Actor | None = None, *, create: bool = False
) -> Iterator["AdminService"]:
    with open_store(folder, config.database, create=create) as store:
        yield AdminService(store, config).acting_as(actor or Actor())


class OwnGateway(NamedTuple):
    """What only the gateway that this runs in can do."""

    reload: Callable[[str], Json] | None  # is told who asks
    status: Callable[[], Json]


class AdminService:
    def __init__(self, store: Store, config: Config, gateway: OwnGateway | None = None) -> None:
        self._store = store
        self._config = config
        self._gateway = gateway

    def use(self, config: Config) -> None:
        """After a reload."""
        self._config = config

    def acting_as(self, actor: Actor) -> "AdminService":
        other = copy(self)
        other._store = self._store.acting_as(actor)
        return other

    def once(
        self, attempt: Attempt, work: Callable[["AdminService"], Json], *, is_quick: bool
    ) -> Json:
        """If the same attempt has been answered before, gives that answer and does nothing."""

        def with_digits(digits: str) -> Json:
            return work(self.acting_as(Actor(self._store.log.actor.name, digits)))

        return self._store.retries.once(attempt, with_digits, is_quick=is_quick)

    def whereabouts(self) -> tuple[str, str | None, str]:
        """For another process to do the same: the folder, the database and the actor."""
        return str(self._store.folder), self._config.database, self._store.log.actor.name

    # Tenants.

    def tenants(self, search: str = "", after: str = "") -> Iterator[records.TenantRecord]:
        """In the order of their names. They are read as they are needed."""
        names = [name for name in self._store.tenants.search(search) if name > after]
        for start in range(0, len(names), _TENANTS_IN_A_READ):
            some = names[start : start + _TENANTS_IN_A_READ]
            tenants, keys = self._store.tenants.with_their_keys(some)
            active = Counter(key.tenant for key in keys if not (key.revoked or key.has_expired))
            spent = self._store.usage.spent(Month.current(), [one.id for one in tenants])
            for one in tenants:
                yield records.tenant_record(one, active[one.name], spent[one.id])

    def tenant(self, name: str) -> records.TenantRecord:
        tenant = self._store.tenants.named(name)
        keys = sum(key["state"] == "active" for key in self.keys(name))
        spent = self._store.usage.spent(Month.current(), [tenant.id])
        return records.tenant_record(tenant, keys, spent[tenant.id])

    def add_tenant(self, name: str, settings: Settings) -> records.NewTenantRecord:
        new = self._store.tenants.add(name, **settings)
        return {**self.tenant(name), "key": new.secret, "key_id": new.key.id}

    def add_first_tenant(self, name: str) -> str | None:
        """Only in a store in which nothing has ever been set. Returns its key."""
        new = self._store.tenants.add_if_first(name)
        return new.secret if new else None

    def change_tenant(self, name: str, settings: Settings) -> records.TenantRecord:
        self._store.tenants.change(name, **_some(settings, "tenant"))
        return self.tenant(name)

    def purge_tenant(self, name: str) -> None:
        self._store.tenants.purge(name)

    def remove_tenant(self, name: str) -> None:
        self._store.tenants.remove(name)

    def erase_tenant(self, name_or_id: str) -> Erased:
        return erase(self._store.log, name_or_id)

    # Money.

    def usage(
        self,
        tenant: str | None,
        model: str | None,
        first: date | None,
        last: date | None,
        *,
        by_key: bool = False,
    ) -> Iterator[records.UsageRecord]:
        return billing.usage_rows(self._store, tenant, model, first, last, by_key=by_key)

    def daily_usage(
        self, tenant: str | None, first: date | None, last: date | None
    ) -> list[records.DayRecord]:
        return billing.daily_rows(self._store, tenant, first, last)

    def statement(self, month: Month, tenant: str | None, by: billing.Grouping) -> Json:
        return billing.statement(self._store, month, tenant, by)

    # Keys and credentials.

    def keys(self, tenant: str | None = None) -> list[records.KeyRecord]:
        return list(map(records.key_record, self._store.keys.of(tenant)))

    def add_key(
        self, tenant: str, digest: bytes | None, settings: Settings
    ) -> records.NewKeyRecord:
        return records.new_key_record(self._store.keys.add(tenant, digest, **settings))

    def change_key(self, identity: str, settings: Settings) -> records.KeyRecord:
        return records.key_record(self._store.keys.change(identity, **_some(settings, "key")))

    def rotate_key(
        self, identity: str, overlap: int, settings: Settings
    ) -> records.RotatedKeyRecord:
        new, old = self._store.keys.rotate(identity, overlap, **settings)
        return {**records.new_key_record(new), "replaces": records.key_record(old)}

    def revoke_key(self, id_or_key: str) -> records.KeyRecord:
        return records.key_record(self._store.keys.revoke(id_or_key))

    def credentials(self) -> list[records.CredentialRecord]:
        return list(map(records.credential_record, self._store.credentials.all()))

    def add_credential(self, name: str, role: str) -> records.CredentialRecord:
        credential, key = self._store.credentials.add(name, role)
        return {**records.credential_record(credential), "key": key}

    def revoke_credential(self, identity: str) -> records.CredentialRecord:
        return records.credential_record(self._store.credentials.revoke(identity))

    def sign_out(self, session: str, expires: int) -> None:
        self._store.credentials.sign_out(session, expires)

    # Models.

    def models(self) -> dict[str, Json]:
        """What the running gateways say, and then whatever else the config lists."""
        models: dict[str, Json] = {}
        by_gateway = self._store.fleet.reports()
        load = FleetLoad(chain(*by_gateway.values()))
        views = [(gateway, view) for gateway, reports in by_gateway.items() for view in reports]
        # One that a gateway has removed has no roles there, and says the least.
        for gateway, view in sorted(views, key=lambda one: not one[1]["roles"]):
            merged = models.setdefault(view["name"], load.added_to(view) | {"gateways": {}})
            merged["gateways"][gateway] = view["state"]
        for name, model in self._config.models.items():
            if name not in models:
                quarantined = self._store.models.settings(name).quarantined
                state = "quarantined" if quarantined else "stopped"
                models[name] = {"name": name, "runtime": model.runtime, "state": state}
                models[name] |= {"context": None, "cause": None, "roles": {}, "gateways": {}}
                models[name]["protection"] = "exact" if model.runtime == "embedded" else None
                models[name]["task"] = model.task
                models[name]["price"] = self._config.prices()[name]._asdict()
        return models

    def gateways(self) -> dict[str, list[Json]]:
        """What each running gateway says of its models."""
        return self._store.fleet.reports()

    def drain_replica(self, name: str, url: str, *, draining: bool) -> Json:
        """With all the ranks of its engine. It does not undo the config's `draining`."""
        self.model(name)
        engine = engine_of(url.strip()).rstrip("/")
        views = gateways_serving(self._store, name).values()
        replicas = [one for view in views for one in replicas_of(view)]
        its_own = [one for one in replicas if engine_of(one["url"]) == engine]
        if engine not in self._store.models.settings(name).draining:
            if not its_own:
                known = ", ".join(sorted({engine_of(one["url"]) for one in replicas})) or "none"
                raise InvalidFieldError("replica", f"the running replicas of {name} are: {known}")
            if not draining and not any(one.get("draining") for one in its_own):
                raise ConflictError(f"{engine} is not draining")
            if not draining:
                raise ConflictError(f"the config drains {engine}; change it there, and reload")
        self._store.models.drain(name, engine, draining=draining)
        return {"name": name, "replica": engine, "draining": draining}

    def switch_model(self, name: str, to: str | None) -> Json:
        """`to` is a role or a runtime's name. Without it, the role that is not in use."""
        views = gateways_serving(self._store, name)
        if not views:
            raise NotFoundError(
                f"no running server has a model {name!r}; see `partywall model list`"
            )
        role = _wanted_role(next(iter(views.values())), to)
        for gateway, view in views.items():
            status = view["roles"].get(role, {"state": "not configured", "cause": None})
            if status["state"] != "serving":
                cause = f": {status['cause']}" if status["cause"] else ""
                raise ConflictError(
                    f"on {gateway}, the {role} of {name} is {status['state']}{cause}"
                )
        self._store.models.prefer(name, role)
        return {"name": name, "role": role, "runtime": status["runtime"]}

    def quarantine_model(self, name: str) -> str:
        """Stops the deployment that is serving it, and returns its role. The other takes over."""
        model = self.model(name)
        role: str = model.get("role") or self._store.models.settings(name).preferred
        self._store.models.quarantine(name, role)
        return role

    def restore_model(self, name: str, seconds: float = SECONDS_TO_RESTORE) -> Json:
        """Lifts a quarantine, if every running gateway retests the model and finds nothing."""
        self.model(name)
        return Restore(self._store, name, seconds).wait()

    def reload(self) -> Json:
        """Of the gateway that this runs in."""
        if self._gateway is None or self._gateway.reload is None:
            raise ConflictError("this gateway has no config file to read again")
        result = self._gateway.reload(self._store.log.actor.name)
        if result["cause"]:
            raise ConflictError(f"the config is refused, and the old one stays: {result['cause']}")
        return result

    def status(self) -> Json:
        """Likewise. It answers while the store is away."""
        if self._gateway is None:
            raise ConflictError("only a running gateway has a status")
        return self._gateway.status()

    def model(self, name: str) -> Json:
        if (model := self.models().get(name)) is None:
            raise NotFoundError(f"there is no model {name!r}; see `partywall model list`")
        return model

    # Incidents.

    def incidents(self) -> list[Json]:
        return list(map(describe_incident, self._store.models.incidents()))

    def incident(self, incident_id: str) -> Json:
        return describe_incident(self._store.models.incident(incident_id))

    def open_incident(self, name: str, summary: str, since: float | None) -> Json:
        """Of the runtime that was quarantined by hand, or else of the one that is serving."""
        if since is not None and since >= time.time():
            raise InvalidFieldError("since", "it must be in the past")
        model = self.model(name)
        settings = self._store.models.settings(name)
        by_hand = [role for role, incident in settings.quarantined.items() if incident is None]
        role = by_hand[0] if by_hand else model.get("role") or settings.preferred
        status = model["roles"].get(role, model)
        details = {"role": role, "runtime": status["runtime"], "replica": None, "gateway": None}
        details |= {"detector": OPERATOR, "summary": summary}
        if since is None:  # the report goes back to when these builds first served
            details |= {"since": time.time(), "builds": status.get("builds") or None}
        else:
            details |= {"since": since, "builds": []}
        details |= serving_instead(model, role)
        self._store.models.open_incident(incident := Incident.new(name, details))
        return describe_incident(incident)

    def set_window(self, incident_id: str, since: float, until: float | None, reason: str) -> Json:
        if since > self._store.models.incident(incident_id).opened:
            raise InvalidFieldError("since", "it must be before the incident was opened")
        if until is not None and not since < until <= time.time():
            raise InvalidFieldError("until", "it must be after `since`, and in the past")
        window = {"since": since, "until": until, "reason": reason}
        return describe_incident(self._store.models.set_window(incident_id, window))

    @contextmanager
    def incident_report(
        self, incident_id: str, since: float | None = None, message: str = ""
    ) -> Iterator[Json]:
        """Its long parts are made as they are read, which must be within this."""
        incident = self._store.models.incident(incident_id)
        with exposure_report(self._store, incident, since) as report:
            yield with_drafts(report, message)

    @contextmanager
    def exposure(self, incident_id: str) -> Iterator[Json]:
        """The report, without its drafts."""
        with exposure_report(self._store, self._store.models.incident(incident_id)) as report:
            yield report

    def publish_notices(self, incident_id: str, message: str, only: list[str] | None) -> Json:
        incident = self._store.models.incident(incident_id)
        with exposure_report(self._store, incident) as report:
            return notices.publish(self._store, incident, report, message, only)

    def notices_about(self, incident_id: str) -> list[records.NoticeRecord]:
        published = self._store.notices.about(self._store.models.incident(incident_id).id)
        names = self._store.tenants.names()
        return [records.notice_record(one, names.of(one.tenant_id)) for one in published]

    # The ledger.

    def evidence(self, name_or_id: str, month: Month) -> Iterator[str]:
        store = self._store
        tenant = store.tenants.named(name_or_id, or_by_id=True)
        if month > Month.current():
            raise InvalidFieldError("month", f"{month} has not begun")
        if store.receipt_key.public not in store.fleet.signing_keys():
            store.fleet.publish_key(store.receipt_key.public)
        return signed_lines(evidence_of(store, tenant, month), store.receipt_key)

    def ledger_rows(self, after: int = 0) -> Iterator[Json]:
        """Beside an entry that has a tenant's id goes its name, which is not part of the entry."""
        names = self._store.tenants.names()
        return (_with_its_tenant(row, names) for row in self._store.ledger.rows(after=after))

    def search_ledger(self, wanted: LedgerFilter, before: int) -> Iterator[Json]:
        """The same, newest first."""
        names = self._store.tenants.names()
        while True:
            rows = newest_entries(self._store.ledger, wanted, before, _ENTRIES_IN_A_READ)
            yield from (_with_its_tenant(row, names) for row in rows)
            if len(rows) < _ENTRIES_IN_A_READ:
                return
            before = rows[-1].number

    def changes(self, after: int = 0) -> Iterator[Json]:
        return (one | {"time": when(one["time"])} for one in self._store.log.changes(after))

    def ledger_head(self) -> Json:
        number, digest = self._store.ledger.head()
        return {"head": f"{number}:{digest}", "public_key": self._store.ledger.public_key}

    def verify_ledger(self, other_keys: Collection[str], head: tuple[int, str] | None) -> Json:
        ledger = self._store.ledger
        trusted = [*other_keys, *([ledger.public_key] if ledger.has_a_key else [])]
        try:
            entries = check_ledger(ledger, trusted, head)
        except AlteredError as error:
            # With a shared database, that is more likely another gateway than a forger.
            may_be_ours = self._config.database or not trusted
            if isinstance(error, UnknownKeyError) and may_be_ours:
                raise ConflictError(f"the ledger cannot be checked: {error}") from None
            return {"intact": False, "cause": str(error)}
        return {"intact": True, "entries": entries}


def _with_its_tenant(row: Any, names: Names) -> Json:
    found = _TENANT_IN_AN_ENTRY.search(row.details)
    return dict(row._mapping) | ({"tenant": names.of(found[1])} if found else {})


def _some(settings: Settings, noun: str) -> Settings:
    if not settings:
        raise SetupError(f"there is nothing to set; `partywall {noun} set --help` lists settings")
    return settings


def _wanted_role(view: Json, to: str | None) -> str:
    roles: dict[str, Json] = view["roles"]
    if len(roles) == 1:
        raise ConflictError(
            f"{view['name']} has no other runtime; give it a fallback in the config"
        )
    matching = [role for role, status in roles.items() if to in (None, role, status["runtime"])]
    if not matching:
        choices = " or ".join(f"{role} ({status['runtime']})" for role, status in roles.items())
        raise SetupError(f"--to must be {choices}")
    return min(matching, key=lambda role: role == view["role"])
