"""The admin API: who may call what, retries, errors, and the commands through it."""

import base64
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from partywall.admin.operations import OPERATIONS
from partywall.admin.operations.inputs import checked
from partywall.admin.service import Attempt
from partywall.errors import SetupError
from tests.support.admin_port import client, every, ok, printed, run
from tests.support.clients import admin_origin, eventually, key_file
from tests.support.reloading import service_of

PAGES = "models model tenants tenant incidents incident exposure ledger credentials summary"
ROLES = ("metrics", "viewer", "admin")


@pytest.fixture(scope="module")
def document(shop):
    return ok(shop.admin.get("/openapi.json"))


@pytest.fixture(scope="module")
def credentials(shop):
    made = (shop.admin.post("/credentials", json={"name": f"Zoë {r}", "role": r}) for r in ROLES)
    return {one["role"]: one["key"] for one in map(ok, made)}


def test_every_route_against_every_role(shop, document, credentials):
    routes = [(m.upper(), path) for path, methods in document["paths"].items() for m in methods]
    assert len(routes) > 35
    routes += [("GET", path) for path in ("/", "/state", "/metrics", "/docs", "/incidents/x")]
    routes += [("GET", f"/{page}") for page in PAGES.split()]
    routes += [("GET", "/admin/v1/openapi.json"), ("POST", "/quarantine"), ("POST", "/restore")]
    revoked = ok(shop.admin.post("/credentials", json={"name": "gone", "role": "admin"}))
    ok(shop.admin.delete(f"/credentials/{revoked['id']}"))
    callers = [*credentials.items(), *((role, key_file(shop, role)) for role in ROLES)]
    callers += [(None, key) for key in (None, "pwa_0", shop.keys[0], revoked["key"])]
    changes = every(shop.admin, "/ledger/changes")
    seen = {}
    expected = {}
    for number, (role, key) in enumerate(callers):
        with client(admin_origin(shop), key) as http:
            for method, path in routes:
                # The unknown field stops whoever gets as far as the operation.
                url = path.format(name="a", id="x") + "?unknown=1"
                status = http.request(method, url, headers={"x-partywall-console": "1"}).status_code
                seen[number, method, path] = status if status in (401, 403, 405, 503) else "let in"
                needs = (
                    "admin" if method != "GET" else "metrics" if path == "/metrics" else "viewer"
                )
                may = role and ROLES.index(role) >= ROLES.index(needs)
                expected[number, method, path] = "let in" if may else 403 if role else 401
    assert seen == expected
    assert every(shop.admin, "/ledger/changes") == changes


def test_each_example_is_one_that_its_route_takes(document):
    described = {
        one["operationId"]: one for path in document["paths"].values() for one in path.values()
    }
    with_bodies = {name: one for name, one in described.items() if "requestBody" in one}
    assert len(with_bodies) > 10
    for name, one in with_bodies.items():
        path = {each["name"]: "x" for each in one["parameters"] if each["in"] == "path"}
        example = one["requestBody"]["content"]["application/json"]["example"]
        assert checked(OPERATIONS[name].takes, path | example).model_fields_set >= example.keys()


def test_the_two_ports_take_none_of_each_others_keys_or_routes(shop, credentials):
    for key in (credentials["admin"], key_file(shop)):
        assert [shop.ask(key).status_code, shop.get(key, "/v1/account").status_code] == [401, 401]
        assert shop.get(key, "/admin/v1/tenants").status_code == 404


def test_another_site_cannot_use_a_browsers_password(shop):
    password = base64.b64encode(f"me:{key_file(shop)}".encode()).decode()
    headers = {"authorization": f"Basic {password}", "origin": "http://elsewhere.example"}
    reply = shop.admin.post("/tenants", json={"name": "forged"}, headers=headers)
    assert (reply.status_code, "access-control-allow-origin" in reply.headers) == (403, False)
    assert shop.admin.get("/tenants/forged", headers=headers).status_code == 404


def test_the_ledger_says_who_changed_what_from_what_to_what(shop, credentials):
    shop.new_tenant("audited", contact="old@audited.example", concurrency=2)
    change = {"contact": "new@audited.example", "concurrency": None, "cache": "tenant"}
    with client(shop.admin.base_url, credentials["admin"]) as http:
        ok(http.patch("/tenants/audited", json=change))
    printed("tenant", "suspend", "audited", *shop.flags)
    added, changed, suspended = every(shop.admin, "/ledger/changes", limit=3)[-3:]
    assert (added["by"], added["changes"]["name"]["to"]) == ("admin.key", "audited")
    assert (changed["by"], changed["action"]) == ("Zoë admin", "tenant set")
    assert changed["changes"] == {
        "contact": {"from": "old@audited.example", "to": "new@audited.example"},
        "concurrency": {"from": 2, "to": None},
    }
    assert suspended["by"].startswith("local:")
    assert "suspended: false -> true" in run("ledger", "changes", *shop.flags).stdout
    assert "audited" not in "".join(row["details"] for row in every(shop.admin, "/ledger"))


def test_a_retry_takes_effect_once_and_the_store_never_has_its_key(shop):
    shop.new_tenant("retried")

    def add(label="one"):
        headers = {"idempotency-key": "the same"}
        return shop.admin.post("/tenants/retried/keys", json={"label": label}, headers=headers)

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: ok(add()), range(8))
    assert others == [first] * 7
    assert len(every(shop.admin, "/tenants/retried/keys")) == 2
    assert shop.ask(first["key"]).status_code == 200
    assert "another request" in add("two").json()["error"]["message"]
    stored = b"".join(file.read_bytes() for file in shop.data.glob("partywall.db*"))
    assert first["key"][3:].encode() not in stored


def test_a_change_whose_answer_is_not_kept_is_not_made(shop):
    def add_and_fail(admin):
        admin.add_tenant("half", {})
        raise SetupError("the gateway died")

    with service_of(shop) as admin, pytest.raises(SetupError, match="died"):
        admin.once(Attempt("credential", "key", "request"), add_and_fail, is_quick=True)
    assert shop.admin.get("/tenants/half").status_code == 404


def test_a_page_is_not_shifted_by_changes_before_it(shop):
    for name in ("0-a", "0-c", "0-d"):
        shop.new_tenant(name)
    first = ok(shop.admin.get("/tenants", params={"limit": 2}))
    shop.new_tenant("0-b")
    ok(shop.admin.delete("/tenants/0-c"))
    second = ok(shop.admin.get("/tenants", params={"limit": 1, "cursor": first["next"]}))
    assert [one["tenant"] for one in first["data"] + second["data"]] == ["0-a", "0-c", "0-d"]


BAD = [
    ("POST /tenants", {"name": "a"}, 409, "exists"),
    ("POST /tenants", {}, 400, "name: this is required"),
    ("POST /tenants", {"name": "x y"}, 400, "cannot be a tenant's name"),
    ("POST /tenants", {"name": "x\ud800"}, 400, "name"),
    ("POST /tenants", {"name": "x", "monthly_buget": "1"}, 400, "did you mean monthly_budget"),
    ("POST /tenants", {"name": "x", "\ud800": 1}, 400, ""),
    ("POST /tenants", b'{"name": ', 400, "not valid JSON"),
    ("POST /tenants", b"[" * 100_000, 400, "not valid JSON"),
    ("POST /tenants", b"\xff\xfe\xfd", 400, "not valid JSON"),
    ("POST /tenants", b"[]", 400, "JSON object"),
    ("POST /tenants", b" " * 2**21, 413, "1 MB"),
    ("POST /tenants?name=x", {}, 400, "in the JSON body"),
    ("PATCH /tenants/a", {}, 400, "nothing to set"),
    ("PATCH /tenants/a", {"name": "b"}, 400, "cannot be changed"),
    ("PATCH /tenants/a", {"cache": None}, 400, "cache"),
    ("PATCH /tenants/a", {"concurrency": True}, 400, "whole number"),
    ("PATCH /tenants/a", b'{"concurrency": 1e999999999}', 400, "concurrency"),
    ("PATCH /tenants/a", {"cache_reserve": 2**40}, 409, "does not fit"),
    *(
        ("PATCH /tenants/a", {"monthly_budget": amount}, 400, "monthly_budget")
        for amount in ("$5", "-1", "NaN", "1e400", "1e-400", "1,000", True, [], float("inf"))
    ),
    ("PATCH /tenants/nobody", {"cache": "off"}, 404, "no tenant 'nobody'"),
    ("GET /tenants/%00", None, 404, "no tenant"),
    ("GET /tenants?limit=0", None, 400, "limit"),
    ("GET /tenants?cursor=%C3%A9!", None, 400, "cursor"),
    ("GET /usage?cursor=WyJ4Il0", None, 400, "cursor"),
    ("GET /ledger?cursor=WyJ4Il0", None, 400, "cursor"),
    ("GET /usage?tenant=nobody", None, 404, "no tenant"),
    ("GET /usage?since=yesterday", None, 400, "2026-12-31"),
    ("GET /usage?since=2026-02-02&until=2026-02-01", None, 400, "after"),
    ("GET /statement?month=2026-13", None, 400, "such as 2026-12"),
    ("POST /tenants/a/keys", {"expires_at": "2001-01-01T00:00:00Z"}, 400, "has passed"),
    ("POST /tenants/a/keys", {"expires_at": "9999-12-31T23:59:59-23:00"}, 400, "before 9000"),
    ("POST /tenants/a/keys", {"sha256": "sk-1234"}, 400, "64 hex digits"),
    ("POST /tenants/a/keys", {"models": "m"}, 400, "list"),
    ("DELETE /keys/key_0", None, 404, "no such key"),
    ("POST /credentials", {"name": "admin.key", "role": "admin"}, 400, ".key"),
    ("POST /credentials", {"name": "x", "role": "root"}, 400, "'viewer'"),
    ("POST /models/none/such/quarantine", {}, 404, "no model 'none/such'"),
    ("POST /models/@acme/tiny/restore", {}, 409, "not quarantined"),
    ("POST /incidents", {"model": "=free", "since": "2999-01-01"}, 400, "in the past"),
    ("POST /incidents/x/publish", {}, 404, "no incident"),
    ("PUT /tenants", {}, 405, "no route PUT"),
    ("GET /nothing", None, 404, "no route GET"),
]


def test_bad_input_gets_an_error_that_names_its_cause(shop):
    wrong = []
    for route, body, status, words in BAD:
        content = json.dumps(body) if isinstance(body, dict) else body
        reply = shop.admin.request(*route.split(), content=content)
        if reply.status_code != status or words not in reply.json()["error"]["message"]:
            wrong.append((route, reply.status_code, reply.text))
    assert wrong == []


def test_input_as_people_write_it_is_taken(shop):
    body = '\ufeff{"name": "casual", "monthly_budget": 19.99, "requests_per_minute": "600"}'
    form = {"content-type": "application/x-www-form-urlencoded"}  # as `curl -d` sends
    tenant = ok(shop.admin.post("/tenants", content=body.encode(), headers=form))
    assert (tenant["monthly_budget"], tenant["requests_per_minute"]) == ("19.99", 600)
    for given in ("2099-01-01", "2099-01-01t00:00:00z", "2099-01-01 01:00:00.000+01:00"):
        key = ok(shop.admin.post("/tenants/casual/keys", json={"expires_at": given}))
        assert key["expires_at"] == "2099-01-01T00:00:00Z"


def test_answers_are_as_the_openapi_document_says(shop, document):
    shop.ask(shop.keys[0])
    made = shop.new_tenant("described")
    for route, reply in {
        "post /tenants": made,
        "post /keys/{id}/rotate": ok(shop.admin.post(f"/keys/{made['key_id']}/rotate")),
        **{f"get {p}": ok(shop.admin.get(p)) for p in ("/tenants", "/keys", "/usage", "/models")},
    }.items():
        method, path = route.split()
        content = document["paths"][f"/admin/v1{path}"][method]["responses"]["200"]["content"]
        jsonschema.validate(reply, content["application/json"]["schema"] | document)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_schemathesis_finds_no_failure(open_shop, kind, request, tmp_path):
    database = {"database": request.getfixturevalue("url")} if kind == "postgresql" else {}
    with open_shop(**database, access_log=False) as shop:
        line = [
            sys.executable,
            "-m",
            "schemathesis.cli",
            "run",
            f"{shop.admin.base_url}openapi.json",
        ]
        line += ["--url", admin_origin(shop), "--header", f"Authorization: Bearer {key_file(shop)}"]
        line += ["--checks", "not_a_server_error,response_schema_conformance", "--no-shrink"]
        line += ["--max-examples", "15", "--suppress-health-check", "all", "--phases", "fuzzing"]
        result = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert (result.returncode, "passed" in result.stdout) == (0, True), result.stdout
        assert '"ERROR"' not in shop.output()


@pytest.fixture
def elsewhere(shop, credentials):
    """The variables of a machine that has no data folder."""
    return {"PARTYWALL_ADMIN_URL": admin_origin(shop), "PARTYWALL_ADMIN_KEY": credentials["admin"]}


def test_the_commands_do_the_same_from_another_machine(shop, elsewhere, tmp_path):
    key = printed("tenant", "add", "remote", "--budget", "5", "--rpm", 60, env=elsewhere)["key"]
    ok(shop.ask(key))
    eventually(lambda: printed("key", "list", "remote", env=elsewhere)[0]["last_used"])
    new = printed("key", "rotate", key, "--overlap", "2h", "--label", "new", env=elsewhere)
    assert printed("key", "revoke", key, env=elsewhere)["id"] == new["replaces"]["id"]
    assert key not in shop.output()
    for line in (
        "tenant list",
        "key list remote --json",
        "credential list",
        "usage remote --by key --csv",
        "statement remote",
        "statement --csv",
        "model list",
        "incident list",
        "ledger export",
        "ledger changes",
    ):
        there = run(*line.split(), env=elsewhere)
        here = run(*line.split(), *shop.flags)
        # On the gateway's own machine, models are in the config's order.
        order = sorted if line == "model list" else list
        assert order(there.stdout.split("\n")) == order(here.stdout.split("\n")), line
    assert printed("reload", env=elsewhere)[0]["outcome"] == "applied"
    assert not (tmp_path / "data").exists()


def test_a_command_from_another_machine_says_what_is_wrong(shop, elsewhere, credentials):
    for changed, line, words in (
        ({}, "tenant purge nobody", "no tenant 'nobody'"),
        ({}, "tenant remove ..", "none by that name"),
        ({}, "tenant remove a/keys", "no route"),
        ({}, "tenant set a --budget lots", "--monthly-budget: it should be an amount"),
        ({}, "tenant list --data /elsewhere", "and not both"),
        ({"PARTYWALL_ADMIN_KEY": ""}, "tenant list", "PARTYWALL_ADMIN_KEY"),
        ({"PARTYWALL_ADMIN_KEY": credentials["viewer"]}, "tenant purge a", "the role admin"),
        ({"PARTYWALL_ADMIN_URL": shop.origin}, "tenant list", "API port"),
        ({"PARTYWALL_ADMIN_URL": "gateway:9000"}, "tenant list", "no answer from"),
    ):
        with pytest.raises(SetupError, match=words):
            run(*line.split(), env=elsewhere | changed)
