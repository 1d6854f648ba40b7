"""What the gateway makes of a guard that misbehaves in ways that the real one will not."""

from contextlib import contextmanager

import pytest
from aiohttp import web

from harness.partywall import gateway, upstream
from tests.support.clients import admin, call, command, eventually, metric, records
from tests.support.marks import briefly
from tests.support.published import incidents, listed, once_tested
from tests.support.stand_in import stand_in

TEXT = "/v1/completions"


class Guard:
    """Reports as the real one does, for two workers."""

    def __init__(self, *, stops_drills=True, idle_workers=0, uncovered=(), present=True):
        self.stops_drills = stops_drills
        self.idle_workers = idle_workers
        self.uncovered = list(uncovered)
        self.present = present
        self.steps = 0
        self.drills = 0
        self.violations = 0

    def __call__(self, request, body):
        if request.path == "/v1/guard" and self.present:
            return web.json_response(self.report())
        if not request.path.endswith("completions"):
            return None
        self.steps += 1
        if body.get("prompt") == "violate":
            self.violations += 1
            return web.Response(status=503)
        if body["cache_salt"].startswith("partywall-guard-drill-"):
            self.drills += 1
            return web.Response(status=503) if self.stops_drills else None
        return None

    def report(self):
        steps = [self.steps * (rank >= self.idle_workers) for rank in range(2)]
        names = ("steps", "pages_wiped", "rows_checked")
        scheduler = {
            "violations": {"bounds": self.violations},
            "latest": {"kind": "bounds", "prompt_tokens": 7} if self.violations else None,
            "drills": self.drills,
            "workers": [{"counters": dict.fromkeys(names, count)} for count in steps],
        }
        return {"version": "0.1.0", "uncovered": self.uncovered, "schedulers": [scheduler]}


UNGUARDED = {
    "none": ({"present": False}, "run `pip install ./guard` in its environment"),
    "uncovered": ({"uncovered": ["it does not cover X"]}, "not in place: it does not cover X"),
    "harmless": ({"stops_drills": False}, "let a drill through"),
    "an idle worker": ({"idle_workers": 1}, "did not move on every worker"),
}


@contextmanager
def guarded(tiny, in_front_of):
    with stand_in(tiny, guard := Guard()) as engine, in_front_of(engine) as server:
        assert eventually(lambda: listed(server)["protection"] == "guarded")
        yield guard, server


@pytest.mark.parametrize("case", briefly(*reversed(UNGUARDED), count=2))
def test_an_unproven_guard_gives_a_warning_or_a_refusal(tiny, tiny_folder, case):
    settings, cure = UNGUARDED[case]
    with stand_in(tiny, Guard(**settings)) as engine:
        table = upstream("sglang", engine, tokenizer=tiny_folder)
        models = {"lax": table, "strict": table | {"require_guard": True}}
        with gateway(models, key=tiny.keys[0]) as server:
            lax, strict = once_tested(server)
    assert lax["protection"] == lax["replicas"][0]["protection"] == "partitioned"
    assert cure in str(lax["replicas"][0]["warnings"])
    assert (strict["state"], strict["protection"]) == ("refused", "partitioned")
    assert strict["cause"].startswith("require_guard is set, and")
    assert cure in strict["cause"]


def test_a_model_has_its_weakest_serving_replicas_protection(tiny, in_front_of):
    with stand_in(tiny, Guard()) as one, stand_in(tiny) as other, in_front_of(one, other) as server:
        eventually(lambda: all(r["state"] == "serving" for r in listed(server)["replicas"]))
        model = listed(server)
        assert [r["protection"] for r in model["replicas"]] == ["guarded", "partitioned"]
        assert model["protection"] == "partitioned"
        assert f"{one.origin}: guarded" in command("model", "list", *server.flags).stdout
        assert ">guarded<" in admin(server, f"/model?name={server.model}").text
        other.intercept = lambda *_: web.Response(status=500)
        eventually(lambda: listed(server)["protection"] == "guarded")
        assert metric(server, "partywall_protection", protection="guarded") == 1


def test_the_embedded_engine_is_exact(tiny):
    assert records("model", "list", "--data", tiny.data)[0]["protection"] == "exact"


def test_a_replica_that_comes_back_without_its_guard_is_refused(tiny, in_front_of):
    with guarded(tiny, in_front_of) as (guard, server):
        guard.present = False
        eventually(lambda: "it was guarded before" in str(listed(server)["cause"]))
        assert call(server, TEXT, {"prompt": "a"}).status_code == 503
        guard.__init__()
        eventually(lambda: listed(server)["protection"] == "guarded")
        assert guard.drills


@pytest.mark.parametrize("ours", briefly(True, False))
def test_a_violation_quarantines_whoever_met_it(tiny, in_front_of, ours):
    with guarded(tiny, in_front_of) as (guard, server):
        if ours:
            assert call(server, TEXT, {"prompt": "violate"}).status_code == 503
        else:
            guard.violations += 1
            eventually(lambda: listed(server)["state"] == "quarantined")
        assert "quarantined" in call(server, TEXT, {"prompt": "a"}).text
        (incident,) = eventually(lambda: incidents(server))
        assert (incident["detector"], incident["shape"]["prompt_tokens"]) == ("violation", 7)
        assert incident["replica"] == listed(server)["replicas"][0]["url"]


def test_a_violation_during_admission_is_a_refusal(tiny, in_front_of):
    def violating(request, body):
        guard.violations += request.path == "/v1/chat/completions"
        return guard(request, body)

    guard = Guard()
    with stand_in(tiny, violating) as engine, in_front_of(engine) as server:
        assert "failed its guard's bounds check" in eventually(lambda: listed(server)["cause"])


def test_hold_is_refused_on_an_engine_that_cannot_score(tiny, in_front_of):
    with stand_in(tiny) as engine, in_front_of(engine, replay="hold") as server:
        assert "cannot be re-scored" in eventually(lambda: listed(server)["cause"])
        assert call(server, TEXT, {"prompt": "a"}).status_code == 503
