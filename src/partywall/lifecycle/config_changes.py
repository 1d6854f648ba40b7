"""Compares two configs: what a reload would change, and whether it may. It does no I/O.

A change names the keys that differ and never their values, since some are secrets. A price is
the exception: its history is part of every bill.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pydantic import BaseModel

from partywall.config import Config, EmbeddedConfig, ModelConfig, UpstreamConfig, roles_of
from partywall.errors import SetupError
from partywall.lifecycle.descriptions import engine_of
from partywall.lifecycle.served_model import ServedModel
from partywall.lifecycle.transitions import State
from partywall.money import Price
from partywall.runtimes.protocol import ReplicaStatus

# Any other setting is fixed when a gateway starts.
_RELOADABLE = {"models", "known_bad", "webhook", "sentinel", "retention_days"}
_RELOADABLE |= {"budget_alert", "access_log"}
_REPLICA_KEYS = ("urls", "prefill_urls", "draining")

ModelRole = tuple[str, str]
Tables = dict[ModelRole, ModelConfig]


class Change(NamedTuple):
    model: str | None  # None: a setting of the whole gateway
    change: str


def tables_in(config: Config) -> Tables:
    """Each deployment's own, so that a change to a fallback or a price is none to a runtime."""
    return {
        (name, role): own_table(table)
        for name, model in config.models.items()
        for role, table in roles_of(model).items()
    }


def own_table(config: ModelConfig) -> ModelConfig:
    return config.model_copy(update={"fallback": None, "price": None})


def keys_that_differ(old: BaseModel, new: BaseModel) -> list[str]:
    if type(old) is not type(new):
        return ["runtime"]
    before = old.model_dump()
    return [key for key, value in new.model_dump().items() if value != before[key]]


def drains_too_soon(replicas: Sequence[ReplicaStatus], config: UpstreamConfig) -> bool:
    """Whether it would drain all that serve before those that are to follow have been admitted."""
    states = {engine_of(replica.url): replica.state for replica in replicas}
    in_use = {engine_of(one.url) for one in replicas if one.state == "serving" and not one.draining}
    for urls in (config.urls, config.prefill_urls):
        left = {states.get(url, "starting") for url in urls if url not in config.draining}
        if in_use.intersection(urls) and "starting" in left and "serving" not in left:
            return True
    return False


def until_replaced(old: ModelConfig, new: ModelConfig) -> ModelConfig:
    """For a runtime whose successor cannot yet serve. It drains what it can do without."""
    if not (isinstance(old, UpstreamConfig) and isinstance(new, UpstreamConfig)):
        return old
    draining = list(old.draining)
    for urls in (old.urls, old.prefill_urls):
        if set(urls) - set(new.draining) - set(old.draining):
            draining += [url for url in urls if url in new.draining and url not in draining]
    return old.model_copy(update={"draining": draining})


def changed_settings(old: Config, new: Config) -> list[Change]:
    """Raises SetupError for one that cannot change."""
    keys = [key for key in keys_that_differ(old, new) if key != "models"]
    if fixed := [key for key in keys if key not in _RELOADABLE]:
        raise SetupError(
            f"{' and '.join(fixed)} cannot change while a gateway runs; undo that, or restart it"
        )
    before = old.prices()
    repriced = [
        Change(name, f"changed the price of {name} from {_shown(before[name])} to {_shown(price)}")
        for name, price in new.prices().items()
        if before.get(name, price) != price
    ]
    return [Change(None, f"changed {key}") for key in keys] + repriced


def _shown(price: Price) -> str:
    return " / ".join(price)


def changed_models(old: Tables, new: Tables, built: set[ModelRole]) -> Iterator[Change]:
    """`built` has those that get a new runtime."""
    for name, role in new | old:
        before = old.get((name, role))
        after = new.get((name, role))
        what = name if role == "primary" else f"the {role} of {name}"
        if before is None or after is None:
            changes = [f"{'added' if after else 'removed'} {what}"]
        elif (name, role) in built:
            why = ", ".join(keys_that_differ(before, after))
            changes = [f"gave {what} a new runtime, {f'for its {why}' if why else 'after a halt'}"]
        else:
            changes = list(_changes_in_place(what, before, after))
        yield from (Change(name, change) for change in changes)


def _changes_in_place(what: str, old: ModelConfig, new: ModelConfig) -> Iterator[str]:
    if keys := [key for key in keys_that_differ(old, new) if key not in _REPLICA_KEYS]:
        yield f"changed the {', '.join(keys)} of {what}"
    if isinstance(old, UpstreamConfig) and isinstance(new, UpstreamConfig):
        for before, after in ((old.urls, new.urls), (old.prefill_urls, new.prefill_urls)):
            yield from (f"added {url} to {what}" for url in after if url not in before)
            yield from (f"removed {url} from {what}" for url in before if url not in after)
        for url in new.urls + new.prefill_urls:
            if (url in new.draining) != (url in old.draining):
                yield f"{'began' if url in new.draining else 'stopped'} draining {url} of {what}"


class QuarantinedEngines:
    """A quarantine is of a model's role. This keeps a reload from moving an engine out of it."""

    def __init__(self, models: Mapping[str, ServedModel], tables: Tables) -> None:
        self._models = models
        # What each role has, or last had. In a quarantine, that is all it has had since it began.
        self._engines: dict[ModelRole, set[str]] = {}
        self.note(tables)

    def note(self, tables: Tables) -> None:
        for place, table in tables.items():
            earlier = self._engines.get(place, set()) if self._is_quarantined(place) else set()
            self._engines[place] = earlier | _engines_of(place, table)

    def require_none_moved(self, old: Tables, new: Tables) -> None:
        for place, table in new.items():
            if self._is_quarantined(place) or self._is_a_copy(place, table, old, new):
                continue
            for engine in _engines_of(place, table) - _engines_of(place, old.get(place)):
                if holder := self._who_holds(engine, place):
                    raise SetupError(
                        f"{engine} is {holder}, so it cannot become the {place[1]} of {place[0]}; "
                        "restore it first"
                    )

    def _is_a_copy(self, place: ModelRole, table: ModelConfig, old: Tables, new: Tables) -> bool:
        """A second embedded runtime, of weights that stay where they are, is another engine."""
        weights = _engines_of(place, table)
        return isinstance(table, EmbeddedConfig) and any(
            _engines_of(other, old[other]) == weights == _engines_of(other, new.get(other))
            for other in old
        )

    def _who_holds(self, engine: str, place: ModelRole) -> str | None:
        for other, engines in self._engines.items():
            if engine in engines and self._is_quarantined(other):
                return f"quarantined as the {other[1]} of {other[0]}"
        for model in self._models.values():
            if model.name != place[0] and engine in map(engine_of, model.settings.untested):
                return f"held back from {model.name} until it passes a retest"
        return None

    def _is_quarantined(self, place: ModelRole) -> bool:
        model = self._models.get(place[0])
        return model is not None and model.state_of(place[1]) is not State.ACTIVE


def _engines_of(place: ModelRole, table: ModelConfig | None) -> set[str]:
    if isinstance(table, EmbeddedConfig):
        return {table.source or place[0]}
    return {*table.urls, *table.prefill_urls} if table else set()
