"""What a customer can read: all of its own, and nothing of another's."""

import json
import re
from types import SimpleNamespace

import pytest

from harness.partywall import altered
from partywall.admin.evidence import evidence_of
from partywall.errors import SetupError
from partywall.evidence_file import check_evidence, signed_lines
from partywall.signing import SigningKey
from partywall.store.ledger import Entry
from partywall.store.store import open_store
from partywall.times import Month, when
from tests.support.admin_port import alerts_of, every, ok, printed, run
from tests.support.clients import eventually

NAMES = ("initech", "umbrella")


def customers_of(shop):
    """Each has used the model, and has been sent a notice of its incident."""
    customers = [shop.new_tenant(name, contact=f"soc@{name}.example") for name in NAMES]
    for one in customers:
        one["requests"] = [ok(shop.ask(one["key"]))["id"] for _ in range(2)]
    summary = "Reported by initech and umbrella."
    incident = ok(shop.admin.post("/incidents", json={"model": shop.model, "summary": summary}))
    done = ok(shop.admin.post(f"/incidents/{incident['id']}/publish", json={"message": "Mended."}))
    for one, notice in zip(customers, done["published"], strict=True):
        one["notice"] = notice["id"]
    return SimpleNamespace(shop=shop, incident=incident["id"], own=customers[0], other=customers[1])


@pytest.fixture(scope="module")
def scene(open_shop):
    with open_shop() as shop:
        yield customers_of(shop)


def routes_of(shop, notice):
    paths = ok(shop.get("x", "/openapi.json"))["paths"]
    return [path.format(id=notice) for path in paths if path.startswith("/v1/account")]


def all_that_it_reads(scene):
    shop = scene.shop
    read = {p: shop.get(scene.own["key"], p) for p in routes_of(shop, scene.own["notice"])}
    assert [reply.status_code for reply in read.values()] == [200] * 7
    return {path: reply.text for path, reply in read.items()}


def marks_of(customer):
    return [
        *(customer[n] for n in ("tenant", "tenant_id", "key_id", "notice")),
        *customer["requests"],
    ]


def routes_that_tell_of_the_other(read, scene):
    return [path for path, text in read.items() if any(m in text for m in marks_of(scene.other))]


@pytest.fixture(scope="module")
def read(scene):
    eventually(lambda: ok(scene.shop.get(scene.own["key"], "/v1/account"))["keys"][0]["last_used"])
    return all_that_it_reads(scene)


def test_no_route_tells_of_another_tenant(scene, read):
    assert [mark for mark in marks_of(scene.own) if mark not in "".join(read.values())] == []
    assert routes_that_tell_of_the_other(read, scene) == []


def test_no_route_can_be_pointed_at_another_tenant(scene):
    shop = scene.shop
    other = scene.other
    for path in routes_of(shop, scene.own["notice"]):
        assert [shop.get(key, path).status_code for key in ("pw_0", "x")] == [401, 401]
        for field in ("tenant", "name", "tenant_id", "account"):
            reply = shop.get(scene.own["key"], path, **{field: other["tenant"]})
            assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)
    theirs, none = (
        shop.get(scene.own["key"], f"/v1/account/notices/{notice}/requests")
        for notice in (other["notice"], "notice_0")
    )
    assert (theirs.status_code, theirs.text) == (404, none.text)


def test_nothing_moves_with_another_tenants_traffic(scene, read):
    def timeless(texts):
        """An export is signed with the time at which it was made."""
        return {
            p: re.sub(r'"(issued|signature|last_used)": "[^"]+"', "", t) for p, t in texts.items()
        }

    shop = scene.shop
    for model in shop.models:
        for _ in range(12):
            shop.ask(scene.other["key"], model=model)
    shop.new_tenant("newcomer")
    assert timeless(all_that_it_reads(scene)) == timeless(read)


@pytest.mark.long
def test_those_tests_see_a_route_that_forgets_whose_it_is(open_shop):
    fault = (
        "from partywall.store import notice_store, usage\n"
        "usage.ids_meant_by = lambda *_: None\n"
        "notice_store.NoticeStore.of = lambda store, _: store._select(True)"
    )
    with open_shop(command=altered(fault)) as shop:
        scene = customers_of(shop)
        leaking = routes_that_tell_of_the_other(all_that_it_reads(scene), scene)
    assert leaking == [f"/v1/account/{name}" for name in ("usage", "statement", "notices")]


def test_an_account_shows_its_models_and_its_notice(scene, read):
    account = json.loads(read["/v1/account"])
    models = [(m["state"], m["protection"], m["price"]["input"]) for m in account["models"]]
    assert (account["cache"], models[0]) == ("tenant", ("quarantined", "exact", "1.40"))
    (notice,) = json.loads(read["/v1/account/notices"])["data"]
    assert [one["id"] for one in notice["requests"]] == scene.own["requests"]
    assert ("Mended." in notice["text"], ":00:00Z until" in notice["text"]) == (True, True)


@pytest.mark.long
def test_an_account_shows_the_sentinels_last_check_only_to_the_hour(open_shop):
    with open_shop(sentinel=0.5) as shop:
        key = shop.keys[0]
        checked = eventually(lambda: ok(shop.get(key, "/v1/account"))["models"][0]["last_check"])
    assert checked.endswith(":00:00Z")


def test_any_change_to_evidence_makes_its_check_exit_with_1(scene, read, tmp_path):
    keys = tmp_path / "partywall.json"
    keys.write_text(scene.shop.get("x", "/.well-known/partywall.json").text)
    file = tmp_path / "evidence.jsonl"

    def check(data, key=keys):
        file.write_bytes(data if isinstance(data, bytes) else data.encode())
        return run("evidence", "verify", file, "--key", key)

    text = read["/v1/account/evidence"]
    assert "Requests: 2. Their protection: 2 exact." in check(text).stdout
    assert f"{scene.incident}, in @acme/tiny, with a notice." in check(text).stdout
    # As mail, or Windows, may leave it.
    for same in (text.replace("\n", "\r\n"), text.encode("utf-16"), text.rstrip()):
        assert check(same).exit_code == 0
    lines = text.splitlines(keepends=True)
    forged = "".join(signed_lines(map(json.loads, lines[:-1]), SigningKey(bytes(32))))
    changed = [text + "\n", text + lines[1], "", text.encode() + b"\xff", forged]
    changed += ["".join(lines[:n] + lines[n + 1 :]) for n in range(len(lines))]
    changed += ["".join([lines[0], lines[2], lines[1], *lines[3:]])]
    assert [check(one).exit_code for one in changed] == [1] * len(changed)
    for place, letter in enumerate(text):
        other = letter.upper() if letter.islower() else "x"
        assert not check_evidence(text[:place] + other + text[place + 1 :], [])["intact"]
    with pytest.raises(SetupError, match="cannot read"):
        run("evidence", "verify", tmp_path / "missing")


def test_evidence_has_the_checks_that_ran_and_the_gaps_in_them(tmp_path):
    month = Month(2026, 1)

    def at(hour, kind, **facts):
        return Entry(kind, {"model": "m", "role": "primary", **facts}, month.start + hour * 3600)

    def request(hour, name, tenant, day="2026-01-01"):
        ending = {"outcome": "finished", "protection": "guarded", "cost": "2", "day": day}
        return [
            at(hour, "request", id=name, tenant=tenant),
            at(hour, "response", id=name, **ending),
        ]

    def probe(hour, name, verdict="no_leak_found", **facts):
        return at(hour, "probe", probe=name, verdict=verdict, **facts)

    with open_store(tmp_path) as store:
        store.ledger.append([at(-9, "note")])
        store.ledger.append([at(0.1, "note")])
        store.tenants.add("own")
        own = store.tenants.named("own")
        entries = [*request(0, "of December", own.id, "2025-12-31"), probe(1.5, "partition")]
        entries += [e for hour in (1, 2, 3) for e in request(hour + 0.2, str(hour), own.id)]
        entries += [probe(2.5, "length", "inconclusive"), probe(3.5, "same-shape")]
        entries += [probe(3.6, "partition", incident="i"), *request(7, "another's", "ten:0")]
        entries += [at(3.7, "replay", id="3", outcome="matched"), at(9.5, "lost")]
        entries += [
            at(3.8, "withheld", id="2", refunded=5),
            at(1, "request", id="4", tenant=own.id),
        ]
        entries += request(31 * 24 + 0.01, "5", own.id, "2026-01-31")
        store.ledger.append(entries)
        store.ledger.prune_some(month.start)
        records = list(evidence_of(store, own, month))

    def of(kind, *fields):
        return [tuple(map(one.get, fields)) for one in records if one["type"] == kind]

    assert of("request", "id", "outcome", "protection", "cost", "replay") == [
        ("1", "finished", "guarded", "2", None),
        ("2", "withheld", "guarded", "0", None),
        ("3", "finished", "guarded", "2", "matched"),
        ("4", "unknown", None, None, None),
        ("5", "finished", "guarded", "2", None),
    ]
    assert of("checks", "day", "hours", "probes") == [("2026-01-01", [1], ["partition"])]
    assert [
        (a[5:13], b[5:13], count) for a, b, count in of("gap", "from", "until", "requests")
    ] == [
        ("01-01T02", "01-01T04", 2),
        ("02-01T00", "02-01T01", 1),
        ("01-01T00", "01-01T01", None),
        ("01-01T09", "01-01T10", None),
    ]


def test_an_incident_is_taken_to_its_end(scene, read, tmp_path, long):
    shop = scene.shop
    line = [scene.incident, *shop.flags]
    path = f"/incidents/{scene.incident}"
    (message := tmp_path / "message.txt").write_bytes("Mended.\r\n".encode("utf-16"))
    printed("incident", "publish", *line, "--message", message)
    assert len(every(shop.admin, f"{path}/notices")) == 2, "what is the same is not published again"

    times = [row["time_ms"] for row in every(shop.admin, "/ledger") if row["kind"] == "request"]
    since = when((times[2] + 0.1) / 1000)
    window = ok(shop.admin.post(f"{path}/window", json={"since": since, "reason": "The deploy."}))
    assert window["window"]["by"] == "admin.key"
    report = run("incident", "report", *line)
    assert "leaves out 2 requests: The deploy." in report.stderr
    (written,) = printed("incident", "notices", *line, "--out", tmp_path / "notices")
    assert (written["tenant"], written["contact"]) == ("umbrella", "soc@umbrella.example")
    (notice,) = (file.read_text() for file in (tmp_path / "notices").iterdir())
    assert [one in notice for one in (*scene.other["requests"], "initech")] == [True, True, False]
    with pytest.raises(SetupError, match="no request in the window"):
        run("incident", "publish", *line, "--tenant", "initech")

    printed("incident", "publish", *line)
    counts = [len(every(shop.admin, f"{path}/notices"))]
    counts += [
        len(ok(shop.get(one["key"], "/v1/account/notices"))["data"])
        for one in (scene.own, scene.other)
    ]
    assert counts == [3, 1, 2]
    actions = [one["action"] for one in every(shop.admin, "/ledger/changes")]
    assert (actions.count("notice publish"), actions.count("incident window")) == (3, 1)
    if long:
        restore = ok(shop.admin.post(f"/models/{shop.model}/restore"))
        assert restore["restored"], restore
        assert ok(shop.admin.get(path))["state"] == "closed"
        eventually(lambda: alerts_of(shop, "model.restored", model=shop.model))


def test_a_long_list_of_requests_comes_in_pages(scene):
    shop = scene.shop
    tenant = shop.new_tenant("busy")
    requests = [{"id": str(number)} for number in range(2001)]
    with open_store(shop.data) as store:
        incident = store.models.incident(scene.incident)
        notice = store.notices.publish(incident, tenant["tenant_id"], "Text.", lambda: requests)
    (listed,) = ok(shop.get(tenant["key"], "/v1/account/notices"))["data"]
    read = listed["requests"]
    cursor = listed["requests_next"]
    while cursor:
        page = ok(
            shop.get(tenant["key"], f"/v1/account/notices/{notice.id}/requests", cursor=cursor)
        )
        read += page["data"]
        cursor = page["next"]
    assert (listed["request_count"], read) == (2001, requests)


@pytest.mark.long
def test_exports_are_limited_for_each_tenant(shop):
    key = shop.new_tenant("exporter")["key"]
    replies = [shop.get(key, "/v1/account/evidence") for _ in range(14)]
    assert [reply.status_code for reply in replies[:12]] == [200] * 12
    assert (replies[-1].status_code, "retry-after" in replies[-1].headers) == (429, True)
    assert shop.get(shop.keys[0], "/v1/account/evidence").status_code == 200
