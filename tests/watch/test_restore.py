"""Only evidence quarantines, a quarantine stops everything, and only a real retest lifts it."""

import asyncio
import resource
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from aiohttp import web

from harness.partywall import altered
from partywall.lab.drill import in_the_background
from partywall.lab.fault_list import FAULTS
from partywall.lab.lab_server import open_lab
from partywall.store.store import open_store
from partywall.watch.sentinel import Lane
from tests.support.clients import call, command, eventually, records, refusal, user
from tests.support.marks import briefly
from tests.support.published import incidents, listed
from tests.support.stand_in import CHAT, behind_a_gateway, completions_in

HELLO = {"messages": user("Hello"), "max_tokens": 1}


def only_the_lane(probe, brief, first_seconds=0):
    lane = f"sentinel.Lane([{probe!r}], {brief}, 0.5, {first_seconds})"
    return altered(
        f"from partywall.watch import sentinel\nsentinel.lanes_within = lambda _: [{lane}]"
    )


def probes_in(server):
    with open_store(server.data) as store:
        return sum(entry.details.get("probe") == "errors" for entry in store.ledger.entries())


@pytest.mark.long
def test_errors_while_the_template_is_measured_are_no_evidence(tiny, tiny_folder):
    failures = []

    def long_template(request, body):
        if body and "messages" in body:
            words = body["messages"][-1]["content"].split()
            if words[0] == "Hello" and len(words) > 100:
                failures.append(None)
                return web.Response(status=503)
            body["messages"].insert(0, {"role": "system", "content": "Be brief. " * 20})
        return None

    with behind_a_gateway(tiny, tiny_folder, command=only_the_lane("partition", True)) as scene:
        scene.engine.intercept = long_template
        eventually(lambda: len(failures) > 30 or incidents(scene.server))
        assert incidents(scene.server) == []


@pytest.mark.long
def test_a_restore_repeats_the_probe_that_fired_at_full_strength(tiny, tiny_folder):
    def share_system_prompts(request, body):
        if body and body.get("messages", [{}])[0].get("role") == "system":
            del body["cache_salt"]

    with behind_a_gateway(tiny, tiny_folder, command=only_the_lane("shared-cache", False)) as scene:
        scene.engine.intercept = share_system_prompts
        eventually(lambda: incidents(scene.server), patience=300)
        result = command("model", "restore", "m", *scene.server.flags)
        assert (result.returncode, "shared-cache" in result.stdout) == (1, True)


def test_a_prompt_that_is_being_counted_goes_no_further_after_a_quarantine(tiny, tiny_folder):
    """The gateway's tokenizer is made to wait, as it would behind the tenant's other prompts."""
    slow = altered(
        "import asyncio, os\n"
        "from partywall.runtimes.upstream.token_counter import TokenCounter\n"
        "async def count(self, engine, prompt, *more, sound=TokenCounter.count):\n"
        "    if prompt == 'secret':\n"
        "        print('counting', flush=True)\n"
        "        await asyncio.sleep(6)\n"
        "    return await sound(self, engine, prompt, *more)\n"
        "TokenCounter.count = count"
    )
    with behind_a_gateway(tiny, tiny_folder, command=slow) as scene, ThreadPoolExecutor() as pool:
        server = scene.server
        reply = pool.submit(call, server, "/v1/completions", {"prompt": "secret"})
        eventually(lambda: "counting" in server.output())
        with open_store(server.data) as store:
            store.models.quarantine("m", "primary")
        assert reply.result().status_code == 503
        assert "secret" not in str([one.body for one in scene.engine.seen])


def test_no_prompt_is_sent_while_the_ledger_cannot_be_written(tiny, tiny_folder):
    with behind_a_gateway(tiny, tiny_folder) as scene:
        del scene.engine.seen[:]
        limit = (4096, resource.RLIM_INFINITY)
        resource.prlimit(scene.server.process.pid, resource.RLIMIT_FSIZE, limit)
        assert call(scene.server, CHAT, HELLO).json()["error"]["code"] == "ledger_unavailable"
        assert completions_in(scene.engine) == []


@pytest.mark.parametrize("fault", briefly("echoing-error", "open-status"))
def test_a_leak_in_the_gateway_closes_it_until_it_is_mended(tiny_folder, fault):
    planted = FAULTS[fault]()
    name = str(tiny_folder)
    with open_lab(planted, name, 0) as lab, in_the_background(lab) as loop:
        server = SimpleNamespace(origin=lab.base_url[:-3], model=name, keys=[*lab.keys.values()])
        lane = Lane([planted.shown_by], True, 0.95)
        loop.call_soon_threadsafe(lab.server.sentinel.start, [lane])
        eventually(lab.store.models.incidents)
        call(server, CHAT, {"messages": user("a secret"), "n": -1})
        replies = [call(server, "/slots", key=1), call(server, CHAT, {"n": -1}, key=1)]
        assert [(one.status_code, "secret" in one.text) for one in replies] == [(503, False)] * 2
        assert not lab.server.admin.restore_model(name)["restored"]
        planted.mend()
        assert lab.server.admin.restore_model(name)["restored"]
        eventually(lambda: call(server, CHAT, HELLO).is_success)


@pytest.mark.long
def test_a_lane_gets_to_its_probe_however_often_the_replica_flaps(tiny, tiny_folder):
    checks = []

    def flap(request, body):
        if request.path == "/v1/models":
            checks.append(None)
            return web.Response(status=503) if len(checks) % 8 < 2 else None
        return None

    lane = only_the_lane("errors", True, first_seconds=6)
    with behind_a_gateway(tiny, tiny_folder, command=lane, sentinel=1) as scene:
        scene.engine.intercept = flap
        eventually(lambda: len(checks) > 8)
        before = probes_in(scene.server)
        eventually(lambda: probes_in(scene.server) > before, patience=120)


@pytest.mark.long
def test_a_dead_replica_blocks_no_restore_and_is_retested_when_it_returns(tiny, tiny_folder):
    def down(request, body):
        return web.Response(status=503)

    with behind_a_gateway(tiny, tiny_folder, replicas=2) as scene:
        server = scene.server
        dead = scene.engines[1]

        def its_status():
            return listed(server)["replicas"][1]

        records("model", "quarantine", "m", *server.flags)
        dead.intercept = down
        eventually(lambda: its_status()["state"] == "refused")
        assert records("model", "restore", "m", *server.flags)["untested"] == [dead.origin]
        eventually(lambda: call(server, CHAT, HELLO).is_success)

        del dead.seen[:]
        dead.intercept = None
        eventually(lambda: its_status()["on_trial"], patience=120)
        for number in range(8):
            body = HELLO | {"messages": user("a secret"), "cache_salt": str(number)}
            assert call(server, CHAT, body).is_success
        had_it = "a secret" in str([one.body for one in dead.seen])
        assert not (had_it and its_status()["on_trial"])
        eventually(lambda: its_status()["state"] == "serving", patience=300)


def test_a_restore_has_a_deadline(tiny, tiny_folder):
    async def hang(request, body):
        if body:
            await asyncio.Future()

    with behind_a_gateway(tiny, tiny_folder) as scene:
        records("model", "quarantine", "m", *scene.server.flags)
        scene.engine.intercept = hang
        line = refusal("model", "restore", "m", "--timeout", 1, *scene.server.flags)
        assert "stays quarantined" in line
