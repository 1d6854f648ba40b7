"""Containment carries out what a model's transitions call for: wipes, incidents and retests.

It keeps no state of any model. It passes each finding, and each change in the store, to the
ServedModel, and does what that returns.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import asdict
from functools import partial
from typing import assert_never

from partywall.audit.results import ProbeResult
from partywall.errors import SetupError
from partywall.gateway.recorder import Recorder
from partywall.json_values import Json
from partywall.lifecycle.deployment import Deployment, Finding, Target
from partywall.lifecycle.served_model import Effects, ServedModel
from partywall.lifecycle.transitions import Effect, State
from partywall.runtimes.events import Shape
from partywall.store.model_store import ModelSettings, ModelStore
from partywall.supervisor import Supervisor
from partywall.verification.verifier import CheckResult
from partywall.watch.alerts import Alerts
from partywall.watch.prober import PARTITION, Prober
from partywall.watch.sentinel import GATEWAY_PROBES, serving_targets
from partywall.watch.suspicions import Suspicions

# With every reply verified, these reach each way in which a request can begin and end.
_ENGINE_PROBES = ("residue", "crosstalk", "length")


class Containment:
    def __init__(
        self,
        models: Mapping[str, ServedModel],
        store: ModelStore,
        recorder: Recorder,
        prober: Prober,
        suspicions: Suspicions,
        alerts: Alerts,
        tasks: Supervisor,
        gateway: str,
    ) -> None:
        self._models = models
        self._store = store
        self._recorder = recorder
        self._prober = prober
        self._suspicions = suspicions
        self._alerts = alerts
        self._tasks = tasks
        self._gateway = gateway
        self._started = time.time()
        self._retests: dict[Deployment, asyncio.Task[None]] = {}

    def report(self, finding: Finding) -> None:
        """When this returns, the deployment is quarantined on this gateway."""
        model = self._models[finding.target.deployment.model]
        self._carry_out(model.on_finding(finding))

    def report_probe(self, target: Target, result: ProbeResult, **cause: str) -> None:
        deployment = target.deployment
        where = {"model": deployment.model, "role": deployment.role, "replica": target.replica}
        self._recorder.note("probe", **where, probe=result.name, verdict=result.verdict, **cause)
        if result.verdict == "leak":
            evidence = {"evidence": list(map(asdict, result.evidence))}
            self.report(Finding(target, result.name, result.summary, evidence))

    def obey(self, settings: Mapping[str, ModelSettings]) -> None:
        for name, model in self._models.items():
            self._carry_out(model.on_settings(settings.get(name) or ModelSettings(name)))

    def _carry_out(self, effects: Effects) -> None:
        for deployment, effect in effects:
            match effect:
                case Effect.WIPE:
                    deployment.runtime.wipe()
                case Effect.OPEN_INCIDENT:
                    finding = self._models[deployment.model].finding_in(deployment.role)
                    facts = (deployment.model, time.time(), self._details_of(finding))
                    self._start("opening an incident", partial(self._open_incident, *facts))
                case Effect.START_RETEST:
                    if earlier := self._retests.get(deployment):
                        earlier.cancel()
                    retest = partial(self._retest, deployment)
                    self._retests[deployment] = self._start("retest", retest)
                case _:
                    assert_never(effect)

    def _start(self, name: str, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        return self._tasks.start(name, work, self._alerts.watch_has_stopped)

    def _details_of(self, finding: Finding) -> Json:
        deployment, replica = finding.target
        status = deployment.runtime.status()
        starts = (one.started for one in status.replicas if one.url == replica)
        return {
            "role": deployment.role,
            "runtime": status.runtime,
            "replica": replica,
            "gateway": self._gateway,
            "detector": finding.detector,
            "summary": finding.summary,
            **finding.evidence,
            "since": next(starts, self._started),
        }

    async def _open_incident(self, model: str, opened: float, details: Json) -> None:
        """Saving it is what quarantines the deployment on other gateways, so this keeps trying."""
        alerted = False
        while True:
            try:
                incident = await asyncio.to_thread(
                    self._store.open_incident, model, opened, details
                )
                break
            except SetupError as error:
                if not alerted:
                    text = f"{model} is quarantined. {details['summary']} Not yet saved: {error}"
                    self._alerts.send("incident.unsaved", text, model=model)
                alerted = True
                await asyncio.sleep(1)
        text = f"{model} is quarantined, in incident {incident.id}. {details['summary']}"
        self._alerts.send("incident.opened", text, model=model, incident=incident.id)
        check = partial(self._check_the_others, incident.id, details)
        self._start("checking other models", check)

    async def _check_the_others(self, incident: str, details: Json) -> None:
        async def in_turn(targets: list[Target]) -> None:
            for target in targets:
                await self._imitate(target, details, incident=incident)
                await self._probe(target, _suspects(details["detector"]), incident=incident)

        others = serving_targets(self._models.values())
        # Embedded engines share this machine's cores.
        embedded = in_turn([other for other in others if other.replica is None])
        await asyncio.gather(embedded, *(in_turn([other]) for other in others if other.replica))
        self._recorder.note("others_checked", incident=incident)

    async def _retest(self, deployment: Deployment) -> None:
        model = self._models[deployment.model]
        details: Json = {}
        if incident_id := model.settings.quarantined.get(deployment.role):
            with suppress(SetupError):
                incident = await asyncio.to_thread(self._store.incident, incident_id)
                details = incident.details
        model.on_retest_ended(deployment.role, await self._problem_with(deployment, details))

    async def _problem_with(self, deployment: Deployment, details: Json) -> str | None:
        """Returns why the retest was inconclusive, if it was. A leak is reported as a finding."""
        replicas = deployment.runtime.status().replicas
        targets = deployment.serving_targets()
        if len(targets) < max(1, len(replicas)):
            cure = "bring every replica back" if replicas else "restart the server"
            return f"its {deployment.role} cannot be probed; {cure}"
        probes = [*_suspects(details.get("detector")), *GATEWAY_PROBES]
        for target in targets:
            imitated = await self._imitate(target, details)
            if imitated not in (None, CheckResult.MATCH):
                return "requests like the one that opened the incident still fail"
            results = await self._probe(target, list(dict.fromkeys(probes)))
            if self._has_relapsed(deployment):
                break
            for result in results:
                if result.verdict == "inconclusive":
                    return f"{result.name}: {result.summary}"
            if not any(result.control_passed for result in results):
                return "no probe's control passed"
        return None

    async def _imitate(self, target: Target, details: Json, **cause: str) -> CheckResult | None:
        """A fault may strike only at the length at which it was found."""
        if "shape" not in details:
            return None
        return await self._suspicions.probe(target, Shape(**details["shape"]), **cause)

    async def _probe(self, target: Target, names: Sequence[str], **cause: str) -> list[ProbeResult]:
        """Stops at the first finding, whether a probe's own or from the check of its replies."""
        results = []
        model = self._models[target.deployment.model]
        before = model.state_of(target.deployment.role)
        async with aclosing(self._prober.run(target, names, brief=True, verify_all=True)) as run:
            async for result in run:
                self.report_probe(target, result, **cause)
                results.append(result)
                if result.verdict == "leak" or model.state_of(target.deployment.role) is not before:
                    break
        return results

    def _has_relapsed(self, deployment: Deployment) -> bool:
        return self._models[deployment.model].state_of(deployment.role) is State.RELAPSED


def _suspects(detector: str | None) -> list[str]:
    """The probe that fired, first. If no probe did, those that exercise the engine."""
    if detector in (None, "replay", "violation"):
        return [*_ENGINE_PROBES, PARTITION]
    return list(dict.fromkeys([str(detector), PARTITION]))
