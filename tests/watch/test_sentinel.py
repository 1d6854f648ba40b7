import asyncio
from types import SimpleNamespace

from partywall.lifecycle.deployment import Deployment
from partywall.lifecycle.served_model import ServedModel
from partywall.runtimes.protocol import RuntimeStatus
from partywall.supervisor import Supervisor
from partywall.watch import sentinel


def test_a_sentinel_whose_probes_hang_raises_an_alert(monkeypatch):
    monkeypatch.setattr(sentinel, "_SECONDS_OF_WORK_BEFORE_AN_ALERT", 0.1)
    runtime = SimpleNamespace(
        health="serving", status=lambda: RuntimeStatus("embedded", "serving", 1)
    )
    models = {"m": ServedModel("m", [Deployment("m", "primary", runtime)])}

    async def hang(*_, **__):
        yield await asyncio.Future()

    async def first_alert():
        kinds = asyncio.Queue()
        alerts = SimpleNamespace(
            send=lambda kind, *_, **__: kinds.put_nowait(kind), watch_has_stopped=print
        )
        tasks = Supervisor()
        watcher = sentinel.Sentinel(
            models, SimpleNamespace(run_in_a_lane=hang), alerts, tasks, print, {}
        )
        watcher.start(sentinel.lanes_within(1))
        kind = await asyncio.wait_for(kinds.get(), 30)
        await tasks.stop()
        return kind

    assert asyncio.run(first_alert()) == "sentinel.stopped"
