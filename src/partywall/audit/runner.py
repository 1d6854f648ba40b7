"""Audit runs a plan's probes in turn, and owns their report, which is current at every moment."""

import asyncio
import difflib
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version

from partywall.audit.audit_target import AuditTarget, fingerprint
from partywall.audit.baseline import Baseline, compare
from partywall.audit.budget import Budget, StopError
from partywall.audit.http import connect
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

    def __init__(self, plan: Plan, target: AuditTarget, baseline: Baseline | None = None) -> None:
        self.budget = Budget(plan.max_requests, plan.max_tokens)
        self.running: ProbeResult | None = None
        self.report = Report(
            target.shown,
            plan.model,
            datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            [ProbeResult(name, PROBES_BY_NAME[name].question) for name in plan.probes],
            [name for name in PROBES_BY_NAME if name not in plan.probes],
            version=version("partywall"),
            api=target.wire_format.name,
            key_fingerprints={account: fingerprint(key) for account, key in target.keys.items()},
            proxy=target.shown_proxy,
        )
        self._target = target
        self._baseline = baseline
        urls = target.urls.items()
        self._endpoint = Endpoint(
            plan.model,
            plan.context,
            context_was_given=plan.context is not None,
            is_hosted=True,
            key_headers={account: target.wire_format.key_headers(url) for account, url in urls},
            url_advice={account: target.wire_format.url_advice(url) for account, url in urls},
        )

    async def run(
        self, patience: float, on_result: Callable[[ProbeResult], object] = lambda _: None
    ) -> Report:
        """Raises SetupError if the endpoint cannot be audited at all."""
        target = self._target
        async with connect(
            target.urls, target.keys, patience, wire_format=target.wire_format, proxy=target.proxy
        ) as transport:
            return await self._run(Session(transport, self._endpoint, self.budget), on_result)

    async def _run(self, session: Session, on_result: Callable[[ProbeResult], object]) -> Report:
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
            if self._baseline:
                report.baseline = compare(self._baseline, report)
        return report
