"""The guard's report, as JSON and as Prometheus metrics. Under /v1, the engine's key applies."""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from partywall_guard import __version__
from partywall_guard.tally import Tally
from partywall_guard.worker_guard import uncovered_worker

Report = dict[str, Any]
# Gives each scheduler's Tally.report, or None for one that has no guard.
AskSchedulers = Callable[[], Awaitable[list[Report | None]]]

_NO_GUARD = "a scheduler has no guard; the engine's log says why"


def summarise(answers: list[Report | None]) -> Report:
    """Answers come in any order. The summary has one scheduler for each rank, in their order."""
    schedulers = [one for one in answers if one]
    silent = sorted(set(range(len(answers))) - {one["rank"] for one in schedulers})
    for rank in silent[: len(answers) - len(schedulers)]:
        schedulers.append(Tally().report(rank, [uncovered_worker(_NO_GUARD)]))
    schedulers.sort(key=lambda one: one["rank"])
    reasons = [worker["uncovered"] for one in schedulers for worker in one["workers"]]
    return {
        "version": __version__,
        "uncovered": sorted(set(reasons or [_NO_GUARD]) - {None}),
        "shared": sorted({store for one in schedulers for store in one["shared"]}),
        "schedulers": schedulers,
    }


def as_metrics(report: Report) -> Iterator[str]:
    yield f"partywall_guard_covered {int(not report['uncovered'])}"
    yield f"partywall_guard_shared_stores {len(report['shared'])}"
    for scheduler in report["schedulers"]:
        where = f'scheduler="{scheduler["rank"]}"'
        for kind, count in scheduler["violations"].items():
            yield f'partywall_guard_violations_total{{{where},kind="{kind}"}} {count}'
        for rank, worker in enumerate(scheduler["workers"]):
            for name, count in worker["counters"].items():
                yield f'partywall_guard_{name}_total{{{where},worker="{rank}"}} {count}'


def add_routes(app: Any, ask: AskSchedulers) -> None:
    from starlette.responses import JSONResponse, PlainTextResponse, Response

    async def report(_: object) -> Response:
        return JSONResponse(summarise(await ask()))

    async def metrics(_: object) -> Response:
        lines = sorted(as_metrics(summarise(await ask())))
        return PlainTextResponse("".join(f"{line}\n" for line in lines))

    app.add_route("/v1/guard", report)
    app.add_route("/v1/guard/metrics", metrics)
