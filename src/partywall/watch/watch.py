"""Watch owns the response to a leak: quarantine, incident, alert, and a check of the rest."""

import asyncio
import time
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from partywall.audit.findings import ProbeResult
from partywall.errors import SetupError, describe_without_content
from partywall.gateway.directory import Directory
from partywall.gateway.recorder import Recorder
from partywall.runtimes.served import ServedModel
from partywall.store.models import ModelSettings
from partywall.store.store import Store
from partywall.watch.alerts import Alerts
from partywall.watch.prober import PARTITION, Prober, Target
from partywall.watch.replay import Outcome, Replayed
from partywall.watch.sentinel import QUICK, Lane, Sentinel, targets_of

# With every response replayed, these reach each way in which a request can begin and end.
_FOR_THE_ENGINE = ("residue", "crosstalk", "length")


class Watch:
    def __init__(
        self, store: Store, models: Mapping[str, ServedModel], recorder: Recorder, alerts: Alerts
    ) -> None:
        self._store, self._models, self._recorder, self._alerts = store, models, recorder, alerts
        self._started = time.time()
        self._tasks: set[asyncio.Task[None]] = set()
        self._retests: dict[str, str | None] = {}
        # What has gone wrong in a quarantined role since it was last retested.
        self._relapses: dict[tuple[str, str], str] = {}
        for model in models.values():
            for role, runtime in model.runtimes.items():
                if isinstance(runtime, Replayed):
                    target = Target(model, role, None)
                    runtime.on_outcome = partial(self._on_replay, target)
                    runtime.engine.on_violation = partial(self._alarm, target, "violation")

    def start(self, directory: Directory, base_url: str) -> None:
        self._prober = Prober(directory, base_url)
        self.sentinel = Sentinel(self._models, self._prober, self._alerts, self._on_result)

    def patrol(self, lanes: Sequence[Lane], only: Target | None = None) -> None:
        self._spawn(self.sentinel.keep_watch(lanes, only))

    async def stop(self) -> None:
        for task in (tasks := list(self._tasks)):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def apply(self, model: ServedModel, settings: ModelSettings) -> None:
        model.preferred, model.epoch = settings.preferred, settings.epoch
        model.set_quarantined(settings.quarantined)
        # A request from before this server started has nobody waiting for it.
        if self._retests.setdefault(model.name, settings.retest) != settings.retest:
            self._retests[model.name] = settings.retest
            if settings.retest:
                self._spawn(self._retest(model, settings))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                cause = describe_without_content(error)
                self._alerts.send("sentinel.stopped", f"Part of the watch has stopped: {cause}.")

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(ended)

    def _on_replay(self, target: Target, request: str, outcome: Outcome) -> None:
        if request:
            self._recorder.note("replay", id=request, outcome=outcome)
        if outcome == "differed":
            self._alarm(target, "replay", "A response differed from its replay.", request=request)

    def _on_result(self, target: Target, result: ProbeResult, **cause: str) -> None:
        where = {"model": target.model.name, "role": target.role, "replica": target.replica}
        self._recorder.note("probe", **where, probe=result.name, verdict=result.verdict, **cause)
        if result.verdict == "leak":
            self._alarm(
                target, result.name, result.summary, evidence=list(map(asdict, result.evidence))
            )

    def _alarm(self, target: Target, detector: str, summary: str, **evidence: Any) -> None:
        model, role = target.model, target.role
        if model.is_contained(role):
            self._relapses[model.name, role] = f"{detector}: {summary}"
            return
        model.trip(role)
        status = model.runtimes[role].status()
        details = {"role": role, "runtime": status.runtime, "replica": target.replica}
        details |= {"gateway": self._recorder.gateway, "detector": detector, "summary": summary}
        starts = [r.started for r in status.replicas if r.url == target.replica] or [self._started]
        self._spawn(self._contain(target, time.time(), {**details, **evidence, "since": starts[0]}))

    async def _contain(self, target: Target, opened: float, details: dict[str, Any]) -> None:
        name, incident = target.model.name, None
        text = f"{name} is quarantined. {details['summary']}"
        while incident is None:
            try:
                incident = await asyncio.to_thread(
                    self._store.models.open_incident, name, opened, details
                )
            except SetupError as error:
                if text:
                    self._alerts.send(
                        "incident.unsaved", f"{text} Not yet saved: {error}", model=name
                    )
                text = ""
                await asyncio.sleep(1)
        text = f"{name} is quarantined, in incident {incident.id}. {details['summary']}"
        self._alerts.send("incident.opened", text, model=name, incident=incident.id)

        probes = _suspects(details["detector"])

        async def in_turn(targets: list[Target]) -> None:
            for other in targets:
                await self._probe(other, probes, incident=incident.id)

        # Embedded engines share this machine's cores.
        others = self.sentinel.targets()
        embedded = in_turn([other for other in others if other.replica is None])
        await asyncio.gather(embedded, *(in_turn([other]) for other in others if other.replica))
        self._recorder.note("others_checked", incident=incident.id)

    async def _probe(self, target: Target, names: Sequence[str], **cause: str) -> list[ProbeResult]:
        results = []
        async with aclosing(self._prober.run(target, names, brief=True, replay_all=True)) as run:
            async for result in run:
                if isinstance(runtime := target.model.runtimes[target.role], Replayed):
                    await runtime.catch_up()
                self._on_result(target, result, **cause)
                results.append(result)
                relapsed = (target.model.name, target.role) in self._relapses
                if relapsed or result.verdict == "leak":
                    break
        return results

    async def _retest(self, model: ServedModel, settings: ModelSettings) -> None:
        problem = None
        for role, name in settings.quarantined.items():
            detector = None
            with suppress(SetupError):
                incident = await asyncio.to_thread(self._store.models.incident, name or "")
                detector = incident.details["detector"]
            if role in model.runtimes:
                problem = problem or await self._problem_with(model, role, detector)
        model.retest = {"token": settings.retest, "problem": problem}

    async def _problem_with(
        self, model: ServedModel, role: str, detector: str | None
    ) -> str | None:
        self._relapses.pop((model.name, role), None)
        status, targets = model.runtimes[role].status(), list(targets_of(model, role))
        if len(targets) < max(1, len(status.replicas)):
            cure = "bring every replica back" if status.replicas else "restart the server"
            return f"its {role} cannot be probed; {cure}"
        for target in targets:
            results = await self._probe(
                target, [*dict.fromkeys([*_suspects(detector), *QUICK[2:]])]
            )
            if relapse := self._relapses.get((model.name, role)):
                return relapse
            for result in results:
                if result.verdict == "inconclusive":
                    return f"{result.name}: {result.summary}"
            if not any(result.control_passed for result in results):
                return "no probe's control passed"
        return None


def _suspects(detector: str | None) -> list[str]:
    """The probe that fired, first. If replay fired, probes whose responses are all replayed."""
    if detector in (None, "replay", "violation"):
        return [*_FOR_THE_ENGINE, PARTITION]
    return [*dict.fromkeys([str(detector), PARTITION])]
