"""ProbeTally owns what each probe has found on each deployment since this gateway started.

It is for display. The ledger has every result.
"""

import time
from typing import get_args
from weakref import WeakKeyDictionary

from partywall.audit.results import ProbeResult, ProbeVerdict
from partywall.json_values import Json
from partywall.lifecycle.deployment import Deployment
from partywall.times import timestamp


class ProbeTally:
    def __init__(self) -> None:
        # Weak, since a retired deployment's memory must be freed.
        self._probes: WeakKeyDictionary[Deployment, dict[str, Json]] = WeakKeyDictionary()

    def note(self, deployment: Deployment, result: ProbeResult) -> None:
        first = {"probe": result.name, **dict.fromkeys(get_args(ProbeVerdict), 0)}
        tally = self._probes.setdefault(deployment, {}).setdefault(result.name, first)
        tally[result.verdict] += 1
        tally["latest"] = timestamp(time.time())

    def of(self, deployment: Deployment) -> list[Json]:
        return [dict(one) for _, one in sorted(self._probes.get(deployment, {}).items())]
