"""Audit runs a plan's probes in turn, and owns their report, which is current at every moment."""

import asyncio
import difflib
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from yarl import URL

from partywall.audit.budget import Budget, StopError
from partywall.audit.calls import Account, Transport
from partywall.audit.http import parse_base_url
from partywall.audit.probes import PROBES_BY_NAME
from partywall.audit.results import ProbeResult, Report
from partywall.audit.session import Endpoint, Session
from partywall.audit.survey import survey
from partywall.errors import SetupError

DEFAULT_REQUESTS = 2500
_FEWEST_CONTEXT_TOKENS = 256
_MOST_CONTEXT_TOKENS = 2**24
_TOKENS_BESIDE_LENGTH = 1_000_000
# Ten contexts clear a sound server. The rest is for tying an unread prompt's answer to A.
_CONTEXTS_FOR_LENGTH = 50


@dataclass(frozen=True)
class Plan:
    model: str
    probes: Sequence[str]
    context: int | None
    max_requests: int
    max_tokens: int


@dataclass(frozen=True)
class AuditTarget:
    urls: dict[Account, URL] = field(repr=False)
    keys: dict[Account, str] = field(repr=False)

    @property
    def shown(self) -> str:
        # A query may hold a secret.
        return " and ".join(dict.fromkeys(str(url.with_query(None)) for url in self.urls.values()))


def make_target(base_url: str, base_url_b: str | None, keys: Mapping[str, str]) -> AuditTarget:
    """The keys are A's and B's, under the names by which their owner knows them."""
    urls: dict[Account, URL] = {"A": parse_base_url(base_url)}
    urls["B"] = parse_base_url(base_url_b or base_url)
    for name, key in keys.items():
        if not key.strip():
            raise SetupError(f"{name} is not set; the audit needs a key for each of two accounts")
        if not (key.strip().isascii() and key.strip().isprintable()):
            raise SetupError(f"{name} has a character that a key cannot have")
    key_a, key_b = (key.strip() for key in keys.values())
    if key_a == key_b:
        raise SetupError(f"{' and '.join(keys)} are the same key; use two accounts")
    return AuditTarget(urls, {"A": key_a, "B": key_b})


def require_at_least(least: int, **numbers: object) -> None:
    for name, number in numbers.items():
        if not (number is None or (isinstance(number, int | float) and least <= number < math.inf)):
            raise SetupError(f"{name} must be a number, and at least {least}")


def make_plan(
    model: str,
    *,
    probes: Iterable[str] | None = None,
    own_server: bool = False,
    context: int | None = None,
    max_requests: int | None = None,
    max_tokens: int | None = None,
) -> Plan:
    if not (isinstance(model, str) and model.strip()):
        raise SetupError("the model has no name")
    require_at_least(_FEWEST_CONTEXT_TOKENS, context=context)
    if context and context > _MOST_CONTEXT_TOKENS:
        raise SetupError(f"context may be at most {_MOST_CONTEXT_TOKENS}")
    require_at_least(1, max_requests=max_requests, max_tokens=max_tokens)
    if isinstance(probes, str):
        probes = probes.split(",")
    allowed = [
        name for name, probe in PROBES_BY_NAME.items() if own_server or not probe.disturbs_others
    ]
    wanted = allowed if probes is None else [n.strip().lower().replace("_", "-") for n in probes]
    if not wanted:
        raise SetupError("no probe is named, so nothing would be tested")
    for name in wanted:
        if name not in PROBES_BY_NAME:
            close = difflib.get_close_matches(name, PROBES_BY_NAME, n=1)
            hint = (
                f"did you mean {close[0]}?" if close else f"there are {', '.join(PROBES_BY_NAME)}"
            )
            raise SetupError(f"there is no probe {name!r}; {hint}")
        if name not in allowed:
            raise SetupError(f"the probe {name} can disturb other users, so it needs --own-server")
    for_length = _CONTEXTS_FOR_LENGTH * context if context and "length" in wanted else 0
    return Plan(
        model,
        [name for name in PROBES_BY_NAME if name in wanted],
        context,
        max_requests or DEFAULT_REQUESTS,
        max_tokens or _TOKENS_BESIDE_LENGTH + for_length,
    )


class Audit:
    """Its report can be shown while it runs, or after it is cancelled."""

    def __init__(self, plan: Plan, base_url: str) -> None:
        self.budget = Budget(plan.max_requests, plan.max_tokens)
        self.running: ProbeResult | None = None
        self.report = Report(
            base_url,
            plan.model,
            datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            [ProbeResult(name, PROBES_BY_NAME[name].question) for name in plan.probes],
            [name for name in PROBES_BY_NAME if name not in plan.probes],
        )
        self._endpoint = Endpoint(plan.model, plan.context, plan.context is not None)

    async def run(
        self, transport: Transport, on_result: Callable[[ProbeResult], object] = lambda _: None
    ) -> Report:
        """Raises SetupError if the endpoint cannot be audited at all."""
        session = Session(transport, self._endpoint, self.budget)
        report = self.report
        began = time.monotonic()
        try:
            await survey(session)
            for result in report.probes:
                self.running = result
                await PROBES_BY_NAME[result.name](session, result).run()
                on_result(result)
        except StopError as error:
            report.stopped = str(error)
        except asyncio.CancelledError:
            report.stopped = "The audit was interrupted."
            raise
        finally:
            self.running = None
            report.seconds = round(time.monotonic() - began, 3)
            report.requests = self.budget.requests
            report.tokens = self.budget.tokens
            report.context = session.endpoint.context
            report.longest_prompt = session.longest_prompt
        return report
