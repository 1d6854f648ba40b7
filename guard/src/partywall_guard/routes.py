"""The guard's report, as JSON and as Prometheus metrics. Under /v1, the engine's key applies."""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from partywall_guard import __version__

Report = dict[str, Any]
# Gives each scheduler's Tally.report, or None for one that has no guard.
AskSchedulers = Callable[[], Awaitable[list[Report | None]]]


def summarise(schedulers: list[Report | None]) -> Report:
    answered = [one for one in schedulers if one]
    workers = [worker for one in answered for worker in one["workers"]]
    uncovered = {worker["uncovered"] for worker in workers} - {None}
    if len(answered) < len(schedulers) or not workers:
        uncovered.add("a scheduler has no guard; the engine's log says why")
    return {"version": __version__, "uncovered": sorted(uncovered), "schedulers": answered}


def as_metrics(report: Report) -> Iterator[str]:
    yield f"partywall_guard_covered {int(not report['uncovered'])}"
    for number, scheduler in enumerate(report["schedulers"]):
        where = f'scheduler="{number}"'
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
