import asyncio
from types import SimpleNamespace

from partywall.runtimes.protocol import Status
from partywall.runtimes.served import ServedModel
from partywall.watch import sentinel


def test_a_sentinel_whose_probes_hang_raises_an_alert(monkeypatch):
    monkeypatch.setattr(sentinel, "_SECONDS_OF_WORK_BEFORE_AN_ALERT", 0.1)
    runtime = SimpleNamespace(state="serving", status=lambda: Status("embedded", "serving", 1))

    async def hang(*_, **__):
        yield await asyncio.Future()

    async def first_alert():
        alerts = asyncio.Queue()
        watcher = sentinel.Sentinel(
            {"m": ServedModel("m", {"primary": runtime})},
            SimpleNamespace(run=hang),
            SimpleNamespace(send=lambda kind, *_, **__: alerts.put_nowait(kind)),
            print,
        )
        watching = asyncio.create_task(watcher.keep_watch(sentinel.lanes_within(1)))
        kind = await asyncio.wait_for(alerts.get(), 30)
        watching.cancel()
        return kind

    assert asyncio.run(first_alert()) == "sentinel.stopped"
