"""Replay on a real engine that has no guard."""

import pytest

from partywall.lab.engine_scenarios import BYSTANDERS_PROMPT, SECRET, play
from tests.support.clients import call, eventually, metric, records, user
from tests.support.proxy import proxy
from tests.support.published import incidents, listed
from tests.support.real_engines import TEXT, caller_of, follow_ups, never_matching, serving

pytestmark = [pytest.mark.engines, pytest.mark.long]

CHAT = "/v1/chat/completions"
ANY_TEXT = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
# Each changes the logprobs that the engine reports, and none may hide a fault.
DISGUISES = [
    {"temperature": 0.01},
    {"temperature": 1.5, "stream": True},
    {"logit_bias": dict.fromkeys(map(str, range(3000, 3100)), 100)},
    {"repetition_penalty": 1.2, "frequency_penalty": 1},
    {
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "text", "schema": ANY_TEXT},
        }
    },
]
THE_INCIDENT = "unwritten-rows"


def replays(server, outcome):
    return metric(server, "partywall_replays_total", outcome=outcome)


def is_a_scoring(request):
    return request.path == "/generate" or "prompt_logprobs" in (request.body or {})


def test_hold_lets_out_no_reply_of_the_incidents(plain):
    with serving(plain.runtime, plain, replay="hold") as server:
        assert listed(server)["protection"] == "partitioned"
        plain.plant(THE_INCIDENT)
        reply = play(caller_of(server), THE_INCIDENT)
        assert (reply.status, reply.text) == (503, "")
        assert replays(server, "differed") == 1


@pytest.mark.parametrize("disguise", DISGUISES, ids=lambda fields: next(iter(fields)))
def test_no_sampling_setting_gets_the_incident_past_hold(plain, disguise):
    body = {"messages": user(BYSTANDERS_PROMPT), "max_tokens": 16, **disguise}
    with serving(plain.runtime, plain, replay="hold") as server:
        assert call(server, CHAT, body).status_code == 200
        plain.plant(THE_INCIDENT)
        assert call(server, CHAT, body, key=1).json()["error"]["code"] == "unverified"


def test_at_the_default_share_the_first_reply_at_a_new_length_gives_it_away(plain):
    with serving(plain.runtime, plain) as server:
        plain.plant(THE_INCIDENT)
        assert SECRET in play(caller_of(server), THE_INCIDENT).text
        (incident,) = eventually(lambda: incidents(server), patience=300)
        assert incident["summary"].startswith("The sentinel's own responses")
        assert 200 <= incident["shape"]["prompt_tokens"] <= 300
        eventually(lambda: listed(server)["state"] == "quarantined")
        rows = records("ledger", "export", *server.flags)
        first = next(row["time_ms"] for row in rows if "differed" in row["details"])
        opened = next(row["time_ms"] for row in rows if row["kind"] == "incident")
        print(f"{plain.runtime}: quarantined {(opened - first) / 1000} seconds after the mismatch")
        report = records("incident", "report", incident["id"], *server.flags)
        victim, bystander = report["tenants"]
        assert len(bystander["differed"]) == 1
        assert victim["cleared"] == []
        assert SECRET not in server.output() + str(report)


def test_one_tenant_cannot_quarantine_a_sound_engine_but_three_can(plain):
    body = {"prompt": "Once upon a time", "max_tokens": 8, "temperature": 0}

    def ask(key):
        return call(server, TEXT, body, key).json()["error"]["code"]

    with (
        never_matching(plain, body["prompt"]) as engine,
        serving(plain.runtime, engine, replay="hold") as server,
    ):
        assert [ask(0) for _ in range(4)] + [ask(1)] == ["unverified"] * 5
        eventually(lambda: follow_ups(server), patience=300, pause=4)
        assert "differed from its re-scoring" in server.output()
        assert (listed(server)["state"], incidents(server)) == ("serving", [])
        ask(2)
        (incident,) = eventually(lambda: incidents(server))
        assert incident["summary"] == "Responses to 3 tenants differed from their re-scoring."


def test_a_reply_is_scored_on_another_replica_under_a_fresh_salt(plain):
    with (
        proxy(plain) as one,
        proxy(plain) as other,
        serving(plain.runtime, one, other, replay=1e-9) as server,
    ):
        del one.seen[:], other.seen[:]
        for count in range(1, 6):
            assert call(server, TEXT, {"prompt": "Hello", "max_tokens": 2}).status_code == 200
            eventually(lambda count=count: replays(server, "matched") == min(count, 3))
    asked = [[r for r in e.seen if r.path in (TEXT, "/generate")] for e in (one, other)]
    generating, scoring = sorted(asked, key=lambda requests: is_a_scoring(requests[0]))
    # After three, that length is trusted, and the engine is no longer asked for logprobs.
    assert ["logprobs" in request.body for request in generating] == [True] * 3 + [False] * 2
    assert [is_a_scoring(request) for request in scoring] == [True] * 3
    assert len({request.body["cache_salt"] for request in generating + scoring}) == 4
