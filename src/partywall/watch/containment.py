"""Containment carries out what a model's transitions call for: wipes, incidents and retests.

It keeps no state of any model. It passes each finding, and each change in the store, to the
ServedModel, and does what that returns.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from functools import partial
from typing import assert_never

from partywall.audit.results import ProbeResult
from partywall.errors import SetupError
from partywall.gateway.gate import Gate
from partywall.gateway.pipeline import RequestPipeline
from partywall.json_values import Json
from partywall.lifecycle.deployment import Deployment, Finding, Target
from partywall.lifecycle.descriptions import serving_instead
from partywall.lifecycle.served_model import Effects
from partywall.lifecycle.transitions import Effect, State
from partywall.store.model_store import GATEWAY_PROBES, Incident, ModelSettings, ModelStore
from partywall.store.tenant_store import Snapshot
from partywall.supervisor import Supervisor
from partywall.watch.alerts import Alerts
from partywall.watch.probe_tally import ProbeTally
from partywall.watch.prober import Prober
from partywall.watch.retest import Retester
from partywall.watch.suspicions import Suspicions
from partywall.watch.trials import Trials


class Containment:
    def __init__(
        self,
        pipeline: RequestPipeline,
        store: ModelStore,
        gate: Gate,
        prober: Prober,
        suspicions: Suspicions,
        alerts: Alerts,
        tasks: Supervisor,
        gateway: str,
    ) -> None:
        self.probes = ProbeTally()
        self._models = pipeline.catalog.models
        self._recorder = pipeline.recorder
        self._tenants = pipeline.tenants
        self._store = store
        self._gate = gate
        self._retester = Retester(prober, suspicions, self.report_probe)
        self._alerts = alerts
        self._tasks = tasks
        self._gateway = gateway
        self._open_incidents: list[Incident] = []
        self._retests: dict[tuple[str, str], asyncio.Task[None]] = {}  # by model and role
        self._trials = Trials(store, self._retester, alerts, tasks)

    def report(self, finding: Finding) -> None:
        """When this returns, no tenant's request reaches the fault through this gateway."""
        deployment, replica = finding.target
        model = self._models[deployment.model]
        self._retester.note_a_finding(finding.target)
        in_the_gateway = finding.detector in GATEWAY_PROBES
        is_held_back = replica in model.settings.untested or finding.target.is_on_trial
        is_contained = self._gate.closed_by if in_the_gateway else is_held_back
        if is_contained and model.state_of(deployment.role) is State.ACTIVE:
            return
        self._carry_out(model.on_finding(finding))
        if in_the_gateway and not self._gate.closed_by:  # a retest found it
            self._open_incident(finding)

    def report_probe(
        self,
        target: Target,
        result: ProbeResult,
        incident: str | None = None,
        *,
        reported: bool = False,
    ) -> None:
        """`incident` is the one that it was run for. `reported`: its finding has been, already."""
        deployment = target.deployment
        facts = {"model": deployment.model, "role": deployment.role, "replica": target.replica}
        facts |= {"probe": result.name, "verdict": result.verdict}
        if incident:
            facts["incident"] = incident
            if result.verdict in ("skipped", "inconclusive"):
                facts["reason"] = result.summary
        self._recorder.note("probe", **facts)
        if result.verdict == "leak" and not reported:
            evidence = {"evidence": list(map(asdict, result.evidence))}
            self.report(Finding(target, result.name, result.summary, evidence))
        self.probes.note(deployment, result)

    def obey(self, snapshot: Snapshot) -> None:
        self._open_incidents = list(snapshot.open_incidents)
        self._gate.obey(snapshot.open_incidents)
        for name, model in self._models.items():
            settings = snapshot.models.get(name) or ModelSettings(name)
            for deployment in model.running():
                deployment.runtime.hold_back(settings.untested)
                deployment.runtime.drain(settings.draining)
            self._carry_out(model.on_settings(settings))
            self._trials.follow(model)

    def _carry_out(self, effects: Effects) -> None:
        for deployment, effect in effects:
            match effect:
                case Effect.WIPE:
                    deployment.runtime.wipe()
                case Effect.OPEN_INCIDENT:
                    self._open_incident(self._models[deployment.model].finding_in(deployment.role))
                case Effect.START_RETEST:
                    place = (deployment.model, deployment.role)
                    if earlier := self._retests.get(place):
                        earlier.cancel()
                    self._retests[place] = self._start("retest", partial(self._retest, deployment))
                case _:
                    assert_never(effect)

    def _start(self, name: str, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        return self._tasks.start(name, work, self._alerts.watch_has_stopped)

    # Opening an incident.

    def _open_incident(self, finding: Finding) -> None:
        incident = Incident.new(finding.target.deployment.model, self._details_of(finding))
        if incident.is_in_the_gateway:
            self._gate.close_until_saved(incident)
        self._start("opening an incident", partial(self._save, incident, finding))

    def _details_of(self, finding: Finding) -> Json:
        deployment, replica = finding.target
        model = self._models[deployment.model]
        status = deployment.runtime.status()
        starts = (one.started for one in status.replicas if one.url == replica and one.started)
        details = {
            "role": deployment.role,
            "runtime": status.runtime,
            "replica": replica,
            "gateway": self._gateway,
            "detector": finding.detector,
            "summary": finding.summary,
            **finding.evidence,
            "since": next(starts, deployment.created),
            "builds": list(status.builds) or None,
        }
        if model.deployments and finding.detector not in GATEWAY_PROBES:
            details |= serving_instead(model.describe(), deployment.role)
        return details

    async def _save(self, incident: Incident, finding: Finding) -> None:
        """Saving it is what quarantines the deployment on other gateways, so this keeps trying."""
        model = incident.model
        text = f"{incident.containment} {finding.summary}"
        alerted = False
        while True:
            try:
                await asyncio.to_thread(self._store.open_incident, incident)
                break
            except SetupError as error:
                if not alerted:
                    unsaved = f"{text} Not yet saved: {error}"
                    self._alerts.send("incident.unsaved", unsaved, model=model)
                alerted = True
                await asyncio.sleep(1)
        opened = f"{text} This is incident {incident.id}."
        self._alerts.send("incident.opened", opened, model=model, incident=incident.id)
        self._start("checking other models", partial(self._check_the_others, incident))
        while not await self._tenants.is_current(within=0):  # noqa: ASYNC110
            await asyncio.sleep(1)
        self._gate.on_saved(incident)
        self._carry_out(self._models[model].on_saved(finding))

    async def _check_the_others(self, incident: Incident) -> None:
        async def in_turn(targets: list[Target]) -> None:
            for target in targets:
                await self._retester.check_for(incident, target)

        others = []
        # A fault in the gateway would show on every model, and none of them is serving.
        for model in [] if incident.is_in_the_gateway else self._models.values():
            for role, deployment in model.deployments.items():
                if (model.name, role) == (incident.model, incident.details["role"]):
                    continue
                for target in deployment.targets():
                    if model.state_of(role) is State.ACTIVE and target.is_serving:
                        others.append(target)
                    else:
                        away = ProbeResult("survey", "", summary="It was not serving.")
                        self.report_probe(target, away, incident.id)
        # Embedded engines share this machine's cores.
        embedded = in_turn([other for other in others if other.replica is None])
        await asyncio.gather(embedded, *(in_turn([other]) for other in others if other.replica))
        self._recorder.note("others_checked", incident=incident.id)

    # Closing one.

    async def _retest(self, deployment: Deployment) -> None:
        place = (deployment.model, deployment.role)
        incidents = [
            one for one in self._open_incidents if (one.model, one.details["role"]) == place
        ]
        targets = deployment.targets()
        reachable = [target for target in targets if target.takes_probes]
        problem = None
        if not reachable:
            cure = "bring a replica back" if targets[0].replica else "run `partywall reload`"
            problem = f"its {deployment.role} cannot be probed; {cure}"
        for target in reachable:
            problem = problem or await self._retester.problem_with(target, incidents)
        # With any that has been added, or has shown its ranks, in the meantime.
        untested = [str(one.replica) for one in deployment.targets() if one not in reachable]
        self._models[deployment.model].on_retest_ended(deployment.role, problem, untested)
