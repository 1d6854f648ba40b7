"""A split that has been admitted, and then goes wrong."""

import pytest
from aiohttp import web

from harness.launching import COMMAND
from harness.partywall import altered
from tests.support.clients import call, events_in, eventually
from tests.support.fleet_stand_ins import RankGuards, Sglang
from tests.support.fleets import in_front
from tests.support.marks import briefly
from tests.support.published import incidents

TEXT = "/v1/completions"
# As the engine's router does it.
NO_WAITING = """
from partywall.runtimes.upstream.handoff import Handoff
sound = Handoff._prefilling
async def prefilling(handoff, body):
    yield None
    async for _ in sound(handoff, body):
        pass
Handoff._prefilling = prefilling
"""


def halves(tiny, role, count=1):
    return [Sglang(tiny, f"--disaggregation-mode {role}") for _ in range(count)]


def text_in(reply):
    return "".join(c["text"] for event in events_in(reply.text) for c in event.get("choices", []))


@pytest.mark.parametrize("waits", briefly(True, False))
def test_what_a_decode_worker_says_without_its_rows_is_withheld(tiny, tiny_folder, waits):
    (decode,), (prefill,) = halves(tiny, "decode"), halves(tiny, "prefill")
    command = COMMAND if waits else altered(NO_WAITING)
    with in_front(tiny, tiny_folder, [decode], [prefill], command) as server:
        body = {"prompt": [7] * 900, "max_tokens": 8, "stream": True, "logit_bias": {"70": 100}}
        assert text_in(call(server, TEXT, body))
        salts = [engine.served[-1].body["cache_salt"] for engine in (decode, prefill)]
        assert len(salts[0]) == 64
        assert salts[0] == salts[1]

        # A limit that admission could not see.
        prefill.limit = 500
        prefill.hands_off_what_it_refuses = True
        reply = call(server, TEXT, body)
    assert bool(text_in(reply)) != waits
    assert "error" in reply.text


@pytest.mark.long
def test_a_request_moves_when_either_half_fails_and_waits_for_neither(tiny, tiny_folder):
    decodes, prefills = halves(tiny, "decode", 2), halves(tiny, "prefill", 2)
    with in_front(tiny, tiny_folder, decodes, prefills) as server:
        assert server.states() == ["serving"] * 4
        # Two pairs are enough to test four workers.
        assert [sum("Hello there" in str(one.body) for one in e.served) for e in decodes] == [1, 1]
        for broken in (prefills[0], decodes[0]):
            broken.before = lambda *_: web.Response(status=500)
            for session in range(12):
                body = {"prompt": "a", "max_tokens": 2, "cache_salt": str(session)}
                assert call(server, TEXT, body).status_code == 200
            broken.before = lambda *_: None


@pytest.mark.long
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_each_halfs_guard_is_drilled_and_heard(tiny, tiny_folder, role):
    engines = {name: halves(tiny, name)[0] for name in ("decode", "prefill")}
    for engine in engines.values():
        engine.guard = RankGuards(1)
    decode, prefill = engines.values()
    with in_front(tiny, tiny_folder, [decode], [prefill], require_guard=True) as server:
        assert server.view()["protection"] == "guarded"
        assert all(engine.guard.counts[0]["drills"] for engine in engines.values())
        engines[role].guard.counts[0]["violations"] += 1
        (incident,) = eventually(lambda: incidents(server))
        assert incident["replica"] == engines[role].origin
