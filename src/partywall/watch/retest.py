"""Retester decides whether an engine is mended, and checks other engines for the same fault.

What caught a fault is repeated at full strength: a briefer form may never take the shape that
fired. A leak is reported as a finding, like any other.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import aclosing

from partywall.audit.results import ProbeResult
from partywall.lifecycle.deployment import Place, Target
from partywall.runtimes.events import Shape
from partywall.store.model_store import GATEWAY_PROBES, OPERATOR, SAME_SHAPE, Incident
from partywall.verification.verifier import CheckResult
from partywall.watch.own_probes import PARTITION
from partywall.watch.prober import Prober
from partywall.watch.suspicions import Suspicions

# With every reply verified, these reach each way in which a request can begin and end.
_ENGINE_PROBES = ("residue", "crosstalk", "length")
# These see nothing unless a domain hits its own cache.
_NEED_HITS = (PARTITION, "shared-cache")
_FOUND = "a check of the probes' own requests failed"


class Retester:
    def __init__(
        self,
        prober: Prober,
        suspicions: Suspicions,
        on_result: Callable[..., object],
    ) -> None:
        self._prober = prober
        self._suspicions = suspicions
        self._on_result = on_result
        self._findings: Counter[Place] = Counter()

    def note_a_finding(self, target: Target) -> None:
        self._findings[target.place] += 1

    async def problem_with(self, target: Target, incidents: Sequence[Incident]) -> str | None:
        """None if it has passed."""
        before = self._findings[target.place]
        for incident in incidents:
            if not await self._passes_at_the_shape_of(incident, target):
                return "requests like the one that opened the incident still fail"
        fired = list(dict.fromkeys(filter(None, map(_probe_that_fired, incidents))))
        others = [PARTITION, *GATEWAY_PROBES]
        if not incidents or not all(map(_probe_that_fired, incidents)):
            others = [*_ENGINE_PROBES, *others]
        results = await self._probe(target, fired, in_full=True)
        if self._findings[target.place] == before:
            results += await self._probe(target, [name for name in others if name not in fired])
        if target.is_gone:
            return f"{target.replica or 'it'} went away during its probes; try again"
        for result in results:
            is_blind = (
                result.name in fired and result.name in _NEED_HITS and target.reuses_its_cache
            )
            if result.verdict in ("leak", "inconclusive") or (
                is_blind and not result.control_passed
            ):
                return f"{result.name}: {result.summary}"
        if self._findings[target.place] != before:
            return _FOUND
        return None if any(one.control_passed for one in results) else "no probe's control passed"

    async def check_for(self, incident: Incident, target: Target) -> None:
        """In brief, since this engine is serving. The results go into that incident's report."""
        before = self._findings[target.place]
        await self._passes_at_the_shape_of(incident, target, incident_id=incident.id)
        fired = _probe_that_fired(incident)
        names = dict.fromkeys([*([fired] if fired else _ENGINE_PROBES), PARTITION])
        results = []
        if self._findings[target.place] == before:
            results = await self._probe(target, list(names), incident_id=incident.id)
        if self._findings[target.place] != before and "leak" not in [
            one.verdict for one in results
        ]:
            self._on_result(target, ProbeResult("replay", "", "leak"), incident.id, reported=True)

    async def _passes_at_the_shape_of(
        self, incident: Incident, target: Target, incident_id: str | None = None
    ) -> bool:
        """A fault may strike only at the length at which it was found."""
        if "shape" not in incident.details:
            return True
        shape = Shape(**incident.details["shape"])
        if target.replica and target.deployment.verifier:
            cause = {"incident": incident_id} if incident_id else {}
            return await self._suspicions.probe(target, shape, **cause) is CheckResult.MATCH
        before = self._findings[target.place]
        results = await self._probe(target, [SAME_SHAPE], shape=shape, incident_id=incident_id)
        return self._findings[target.place] == before and all(one.control_passed for one in results)

    async def _probe(
        self,
        target: Target,
        names: Sequence[str],
        *,
        in_full: bool = False,
        shape: Shape | None = None,
        incident_id: str | None = None,
    ) -> list[ProbeResult]:
        """Stops at the first finding, whether a probe's own or from the check of its replies."""
        results: list[ProbeResult] = []
        if not names:
            return results
        before = self._findings[target.place]
        run = self._prober.run_once(target, names, brief=not in_full, shape=shape)
        async with aclosing(run):
            async for result in run:
                self._on_result(target, result, incident_id)
                results.append(result)
                if self._findings[target.place] != before:
                    break
        return results


def _probe_that_fired(incident: Incident) -> str | None:
    detector: str = incident.details["detector"]
    return None if detector in ("replay", "violation", OPERATOR) else detector
