"""AdminService holds every operation on tenants, keys, models, incidents and the ledger.

It works only through the store, so it does the same from a command as inside a gateway, and every
gateway obeys within a second. A change and its ledger entry are one transaction. Every method
blocks, and raises SetupError with a line for the operator.
"""

import time
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import contextmanager
from datetime import date
from itertools import chain, islice
from pathlib import Path
from typing import TypedDict

from partywall.admin.exposure import describe_incident, exposure_report
from partywall.admin.incident_report import with_drafts
from partywall.admin.restore import SECONDS_TO_RESTORE, Restore, gateways_serving
from partywall.config import Config
from partywall.errors import SetupError
from partywall.json_values import Json
from partywall.lifecycle.descriptions import FleetLoad, serving_instead
from partywall.store.ledger_check import AlteredError, UnknownKeyError, check_ledger
from partywall.store.model_store import OPERATOR, Incident
from partywall.store.store import Store, open_store
from partywall.store.tenant_store import CacheMode, Key, NewKey
from partywall.store.usage import COLUMNS

USAGE_COLUMNS = COLUMNS

_LONGEST_SUMMARY = 1000


class TenantSettings(TypedDict, total=False):
    cache_reserve: int
    cache: CacheMode
    contact: str | None
    models: list[str] | None  # None: all
    # None: no limit.
    requests_per_minute: int | None
    tokens_per_minute: int | None
    concurrency: int | None


@contextmanager
def open_admin(folder: Path, config: Config, *, create: bool = False) -> Iterator["AdminService"]:
    with open_store(folder, config.database, create=create) as store:
        yield AdminService(store, config)


class AdminService:
    def __init__(self, store: Store, config: Config) -> None:
        self._store = store
        self._config = config

    def use(self, config: Config) -> None:
        """After a reload."""
        self._config = config

    # Tenants.

    def tenants(self) -> list[Json]:
        snapshot = self._store.tenants.snapshot()
        keys = Counter(tenant.name for tenant in snapshot.tenant_by_digest.values())
        return [
            {
                "tenant": tenant.name,
                "keys": keys[tenant.name],
                "cache_reserve": tenant.cache_reserve,
                "cache": tenant.cache,
                "requests_per_minute": tenant.requests_per_minute,
                "tokens_per_minute": tenant.tokens_per_minute,
                "concurrency": tenant.concurrency,
                "created": _timestamp(tenant.created),
                "contact": tenant.contact,
                "models": tenant.models,
                "tenant_id": tenant.id,
            }
            for tenant in snapshot.tenants.values()
        ]

    def add_tenant(self, name: str, settings: TenantSettings) -> NewKey:
        return self._store.tenants.add(name, **_checked(settings))

    def add_first_tenant(self, name: str) -> NewKey | None:
        """Only in a store that has never had a tenant."""
        return self._store.tenants.add_if_first(name)

    def change_tenant(self, name: str, settings: TenantSettings) -> None:
        if not settings:
            raise SetupError(
                "there is nothing to set; `partywall tenant set --help` lists settings"
            )
        self._store.tenants.change(name, **_checked(settings))

    def purge_tenant(self, name: str) -> None:
        self._store.tenants.purge(name)

    def remove_tenant(self, name: str) -> None:
        self._store.tenants.remove(name)

    def usage(
        self, tenant: str | None, model: str | None, first: date | None, last: date | None
    ) -> Iterator[Json]:
        rows = self._store.usage.rows(tenant, model, first, last)
        head = list(islice(rows, 1))
        if not head and tenant is not None:  # a removed tenant's usage can still be asked for
            self._store.tenants.require(tenant)
        return chain(head, rows)

    # Keys.

    def keys(self, tenant: str | None = None) -> list[Json]:
        return list(map(_describe_key, self._store.tenants.keys(tenant)))

    def add_key(self, tenant: str) -> NewKey:
        return self._store.tenants.add_key(tenant)

    def revoke_key(self, id_or_key: str) -> Json:
        return _describe_key(self._store.tenants.revoke_key(id_or_key))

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
        return models

    def models_beside(self, gateway: str) -> list[Json]:
        """What each of the other running gateways says."""
        reports = self._store.fleet.reports()
        return [view for name, views in reports.items() if name != gateway for view in views]

    def switch_model(self, name: str, to: str | None) -> Json:
        """`to` is a role or a runtime's name. Without it, the role that is not in use."""
        views = gateways_serving(self._store, name)
        if not views:
            raise SetupError(f"no running server has a model {name!r}; see `partywall model list`")
        role = _wanted_role(next(iter(views.values())), to)
        for gateway, view in views.items():
            status = view["roles"].get(role, {"state": "not configured", "cause": None})
            if status["state"] != "serving":
                cause = f": {status['cause']}" if status["cause"] else ""
                raise SetupError(f"on {gateway}, the {role} of {name} is {status['state']}{cause}")
        self._store.models.prefer(name, role)
        return {"name": name, "role": role, "runtime": status["runtime"]}

    def quarantine_model(self, name: str) -> str:
        """Stops the deployment that is serving it, and returns its role. The other takes over."""
        model = self._model_named(name)
        role: str = model.get("role") or self._store.models.settings(name).preferred
        self._store.models.quarantine(name, role)
        return role

    def restore_model(self, name: str, seconds: float = SECONDS_TO_RESTORE) -> Json:
        """Lifts a quarantine, if every running gateway retests the model and finds nothing."""
        return Restore(self._store, name, seconds).wait()

    def _model_named(self, name: str) -> Json:
        if (model := self.models().get(name)) is None:
            raise SetupError(f"there is no model {name!r}; see `partywall model list`")
        return model

    # Incidents.

    def incidents(self) -> list[Json]:
        return list(map(describe_incident, self._store.models.incidents()))

    def incident(self, incident_id: str) -> Json:
        return describe_incident(self._store.models.incident(incident_id))

    def open_incident(self, name: str, summary: str, since: float | None) -> Json:
        """Of the runtime that was quarantined by hand, or else of the one that is serving."""
        if not (summary.strip() and summary.isprintable() and len(summary) <= _LONGEST_SUMMARY):
            raise SetupError(f"a summary must be one line, of up to {_LONGEST_SUMMARY} characters")
        if since is not None and not 0 <= since < time.time():
            raise SetupError("--since must be in the past, and from 1970 on")
        model = self._model_named(name)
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

    @contextmanager
    def incident_report(self, incident_id: str, since: float | None = None) -> Iterator[Json]:
        """Its long parts are made as they are read, which must be within this."""
        incident = self._store.models.incident(incident_id)
        with exposure_report(self._store, incident, since) as report:
            yield with_drafts(report)

    def incident_page(self, incident_id: str) -> AsyncIterator[bytes]:
        from partywall.admin.incident_page import page_of  # late, since it also runs as a program

        self._store.models.incident(incident_id)
        return page_of(self._store.folder, self._config.database, incident_id)

    # The ledger.

    def ledger_rows(self) -> Iterator[Json]:
        return (dict(row._mapping) for row in self._store.ledger.rows())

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
                raise SetupError(f"the ledger cannot be checked: {error}") from None
            return {"intact": False, "cause": str(error)}
        return {"intact": True, "entries": entries}


def _checked(settings: TenantSettings) -> TenantSettings:
    if not (settings.get("contact") or "").isprintable():
        raise SetupError("a contact must be one line of text")
    return settings


def _timestamp(seconds: int | None) -> str | None:
    return None if seconds is None else time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def _describe_key(key: Key) -> Json:
    return {
        "key_id": key.id,
        "tenant": key.tenant,
        "created": _timestamp(key.created),
        "revoked": _timestamp(key.revoked),
    }


def _wanted_role(view: Json, to: str | None) -> str:
    roles: dict[str, Json] = view["roles"]
    if len(roles) == 1:
        raise SetupError(f"{view['name']} has no other runtime; give it a fallback in the config")
    matching = [role for role, status in roles.items() if to in (None, role, status["runtime"])]
    if not matching:
        choices = " or ".join(f"{role} ({status['runtime']})" for role, status in roles.items())
        raise SetupError(f"--to must be {choices}")
    return min(matching, key=lambda role: role == view["role"])
