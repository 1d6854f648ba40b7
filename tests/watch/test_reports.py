"""An exposure report never understates."""

import json
import time

import pytest

from harness.partywall import partywall
from partywall.store.ledger import Entry
from partywall.store.model_store import Incident
from partywall.store.store import open_store
from tests.support.clients import admin, call, command, eventually, records, refusal, user
from tests.support.published import incidents
from tests.support.stand_in import CHAT, behind_a_gateway

HELLO = {"messages": user("Hello"), "max_tokens": 1}
NOW = time.time() - 100


def exposed(report):
    return [(one["tenant"], one["may_have_leaked"]) for one in report["tenants"]]


def test_siblings_are_in_and_the_report_says_what_serves(tiny, tiny_folder):
    def drop_salt(request, body):
        if body:
            del body["cache_salt"]

    model = {"fallback": {"source": tiny_folder, "context": 512}}
    settings = {"tenants": "abcdefgh", "sentinel": 1}
    with behind_a_gateway(tiny, tiny_folder, 2, model, **settings) as scene:
        server = scene.server
        ids = [call(server, CHAT, HELLO, key).json()["id"] for key in range(8)]
        scene.engine.intercept = drop_salt
        (incident,) = eventually(lambda: incidents(server))
        report = records("incident", "report", incident["id"], *server.flags)
        assert exposed(report) == [(name, [one]) for name, one in zip("abcdefgh", ids, strict=True)]
        assert report["window"]["from"] > "2020"
        both = "(sglang) is quarantined; its fallback (embedded) serves"
        for path in ("/state", f"/incidents/{incident['id']}"):
            assert both in admin(server, path).text


def test_an_incident_opened_by_hand_reaches_back_past_a_restart(tiny_folder, tmp_path):
    data = ["--data", tmp_path]
    with partywall(tiny_folder, data=tmp_path, tenants="a") as server:
        before = call(server, CHAT, HELLO).json()["id"]
    with partywall(tiny_folder, data=tmp_path, tenants="b") as server:
        after = call(server, CHAT, HELLO).json()["id"]
        assert "in the past" in refusal(
            "incident", "open", server.model, "--since", "2999-01-01", *data
        )
        incident = records("incident", "open", server.model, "--summary", "<b>Told", *data)
        eventually(lambda: call(server, "/ready").status_code == 503)
    report = records("incident", "report", incident["id"], *data)
    assert exposed(report) == [("a", [before]), ("b", [after])]
    page = command("incident", "report", incident["id"], "--format", "html", *data).stdout
    assert ("&lt;b&gt;Told" in page, "Not checked" in page) == (True, True)


def test_a_name_used_again_gets_none_of_its_last_holders_records(tiny_folder, tmp_path):
    data = ["--data", tmp_path]
    with partywall(tiny_folder, data=tmp_path, tenants=["acme"]) as server:
        old = call(server, CHAT, HELLO).json()["id"]
        records("tenant", "remove", "acme", *data)
        key = records("tenant", "add", "acme", "--contact", "new@acme.example", *data)["key"]
        assert records("usage", "acme", *data) == []
        new = call(server, CHAT, HELLO, key).json()["id"]
        assert [row["requests"] for row in records("usage", *data)] == [1, 1]
        incident = records("incident", "open", server.model, *data)
    tenants = records("incident", "report", incident["id"], *data)["tenants"]
    seen = [(one["removed"], one["contact"], one["may_have_leaked"]) for one in tenants]
    assert seen == [(True, None, [old]), (False, "new@acme.example", [new])]


@pytest.fixture
def history(tmp_path):
    """Requests on an old build, on the faulty one before its latest start, and after that."""

    def request(name, seconds, builds):
        facts = {"id": name, "tenant": "a", "tenant_id": "1", "model": "m", "role": "primary"}
        return Entry("request", facts | {"gateway": "g", "builds": builds}, NOW + seconds)

    details = {"role": "primary", "runtime": "vllm", "replica": "r", "gateway": "g"}
    details |= {"detector": "partition", "summary": "A hit.", "since": NOW + 25, "builds": ["new"]}
    incident = Incident.new("m", details)
    with open_store(tmp_path) as store:
        store.ledger.append([request("old", 0, ["old"]), request("first", 10, ["new"])])
        # The clock had stepped back.
        store.ledger.append([request("stepped", -50, ["new"]), request("last", 30, ["new"])])
        store.models.open_incident(incident)
        yield store, incident.id, ["incident", "report", incident.id, "--data", tmp_path]


def test_the_window_opens_when_the_build_first_served(history):
    store, _, line = history
    store.models.restore("m", store.models.settings("m"), [])
    later = {"id": "after the restore", "tenant": "a", "model": "m", "role": "primary"}
    store.ledger.append([Entry("request", later)])
    assert exposed(records(*line)) == [("a", ["first", "stepped", "last"])]


def test_since_widens_the_window_or_says_that_it_did_not(history):
    *_, line = history
    wider = command(*line, "--since", "2020-01-01", "--json")
    assert (wider.stderr, exposed(json.loads(wider.stdout))[0][1][0]) == ("", "old")
    assert "--since had no effect" in command(*line, "--since", "2999-01-01").stderr


def test_a_check_that_was_inconclusive_is_not_called_clean(history):
    store, incident, line = history
    probe = {"model": "other", "role": "primary", "replica": None, "probe": "partition"}
    probe |= {"verdict": "inconclusive", "reason": "Its requests failed.", "incident": incident}
    store.ledger.append([Entry("probe", probe), Entry("others_checked", {"incident": incident})])
    text = command(*line).stdout
    assert ("not checked. Its requests failed." in text, "no leak" in text) == (True, False)


def test_a_model_that_was_not_serving_is_named_as_not_checked(tiny, tiny_folder):
    def drop_salt(request, body):
        if body:
            del body["cache_salt"]

    model = {"fallback": {"runtime": "vllm", "urls": [tiny.origin + "/nothing"]}}
    with behind_a_gateway(tiny, tiny_folder, model=model, sentinel=1) as scene:
        scene.engine.intercept = drop_salt
        (incident,) = eventually(lambda: incidents(scene.server))
        line = ["incident", "report", incident["id"], *scene.server.flags]
        eventually(lambda: "not checked. It was not serving." in command(*line).stdout)
