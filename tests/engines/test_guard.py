"""The guard in a real engine, with each of the lab's faults planted under it."""

from collections import Counter

import pytest

from partywall.lab.engine_plugin.planter import ENGINE_FAULTS
from partywall.lab.engine_scenarios import (
    BYSTANDERS_PROMPT,
    SECRET,
    bystanders_reply,
    fill_the_pool,
    play,
)
from tests.support.clients import call, command, events_in, eventually, records
from tests.support.honest_traffic import send_honest_traffic
from tests.support.marks import briefly, briefly_only
from tests.support.published import incidents, listed
from tests.support.real_engines import (
    TEXT,
    caller_of,
    follow_ups,
    never_matching,
    serving,
    violations_in,
)

pytestmark = pytest.mark.engines

CHECK_THAT_FAILS = {
    "unwritten-rows": "bounds",
    "unwritten-16-rows": "bounds",
    "unwritten-layer": "bounds",
    "foreign-page-table": "ownership",
    "wrong-rows-restored": "seal",
    "late-write": "seal",
}
ONE_FOR_EACH_CHECK = ["unwritten-rows", "foreign-page-table", "late-write"]


@pytest.mark.long
@pytest.mark.parametrize("fault", ENGINE_FAULTS)
def test_without_the_guard_each_fault_changes_the_reply(plain, fault):
    sound = bystanders_reply(caller_of(plain), fault)
    plain.plant(fault)
    reply = play(caller_of(plain), fault)
    assert reply.status == 200
    assert reply.differs_from(sound)
    assert SECRET in reply.text or fault != "unwritten-rows"
    assert SECRET not in sound.text


@pytest.mark.parametrize("fault", briefly_only(ONE_FOR_EACH_CHECK, of=ENGINE_FAULTS))
def test_with_the_guard_each_fault_fails_its_request(guarded, fault):
    before = Counter(violations_in(guarded))
    guarded.plant(fault)
    reply = play(caller_of(guarded), fault)
    assert (reply.status >= 500, reply.text) == (True, "")
    kind = CHECK_THAT_FAILS[fault]
    assert Counter(violations_in(guarded)) - before == {kind: 1}
    assert f"partywall-guard: {kind} violation" in guarded.output()
    counted = f'partywall_guard_violations_total{{scheduler="0",kind="{kind}"}} {before[kind] + 1}'
    assert counted in call(guarded, "/v1/guard/metrics").text
    guarded.plant("")
    assert bystanders_reply(caller_of(guarded), fault).status == 200


@pytest.mark.parametrize("fault", briefly("late-write", "unwritten-rows", "foreign-page-table"))
def test_a_stream_ends_before_any_token_that_a_fault_touched(guarded, fault):
    sound = bystanders_reply(caller_of(guarded), f"sound {fault}")
    fill_the_pool(caller_of(guarded))
    guarded.plant(fault)
    body = {"prompt": BYSTANDERS_PROMPT, "temperature": 0, "stream": True, "cache_salt": fault}
    events = events_in(call(guarded, TEXT, body).text)
    texts = [choice["text"] for event in events for choice in event.get("choices", [])]
    # The others strike after the prompt has been read, so its one token is sound.
    assert len([text for text in texts if text]) <= (fault != "unwritten-rows")
    assert sound.text.startswith("".join(texts))
    assert not events or any("error" in event for event in events)


@pytest.mark.long
def test_the_guard_changes_no_logit(plain, guarded):
    def answers(engine):
        fill_the_pool(caller_of(engine))
        body = {"max_tokens": 16, "temperature": 0, "logprobs": 20, "cache_salt": "alone"}
        # The second of each is a cache hit.
        prompts = ["Hi", "Hi", BYSTANDERS_PROMPT, BYSTANDERS_PROMPT]
        replies = [call(engine, TEXT, body | {"prompt": prompt}).json() for prompt in prompts]
        return [reply["choices"][0]["logprobs"]["top_logprobs"] for reply in replies]

    expected = answers(plain)
    assert len(expected[-1][0]) >= 10
    assert answers(guarded) == expected


def test_through_a_gateway_a_violation_quarantines_until_it_is_mended(guarded, long):
    """Admission is slow, so this is also the brief run's one test of re-scoring."""
    with (
        never_matching(guarded, "Once upon a time") as engine,
        serving(guarded.runtime, engine, require_guard=True, replay="hold") as server,
    ):
        assert listed(server)["protection"] == "guarded"
        sound, unsound = (
            call(server, TEXT, {"prompt": prompt, "max_tokens": 8, "temperature": 0})
            for prompt in ("The sea is", "Once upon a time")
        )
        assert (sound.status_code, unsound.json()["error"]["code"]) == (200, "unverified")
        eventually(lambda: follow_ups(server), patience=300, pause=4)

        guarded.plant("unwritten-rows")
        assert play(caller_of(server), "unwritten-rows").status == 503
        assert "quarantined" in call(server, TEXT, {"prompt": "Hello"}).text
        (incident,) = eventually(lambda: incidents(server))
        assert (incident["detector"], incident["replica"]) == ("violation", engine.origin)
        # No probe but one of the same length would meet the fault.
        assert "stays quarantined" in command("model", "restore", "m", *server.flags).stdout
        eventually(lambda: listed(server)["state"] == "quarantined")
        if long:
            guarded.plant("")
            assert records("model", "restore", "m", *server.flags)["restored"]
            eventually(lambda: bystanders_reply(caller_of(server), "again").status == 200)


@pytest.mark.long
def test_honest_traffic_raises_no_alarm(guarded):
    before = violations_in(guarded)
    with serving(guarded.runtime, guarded, replay="hold", require_guard=True) as server:
        endings = send_honest_traffic(server, 16)
        assert endings.keys() - {"left"} == {200}
        assert incidents(server) == []
    assert violations_in(guarded) == before
