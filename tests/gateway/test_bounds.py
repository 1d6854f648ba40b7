"""Work is bounded, and all that is done is paid for once."""

import asyncio
import csv
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import pytest

from harness.partywall import altered, gateway
from harness.postgres import postgres
from partywall.engine.recent_load import RecentLoad
from partywall.engine.schema_sandbox import is_safe_to_compile
from partywall.gateway.apis.api_adapter import completion_endpoints
from partywall.runtimes.tenant_executor import TenantExecutor
from partywall.store.store import open_store
from tests.support.clients import admin, call, command, events_in, eventually, records, user
from tests.support.inside import served_in_process
from tests.support.stand_in import CHAT, behind_a_gateway

TEXT = "/v1/completions"
LOSES_ACKNOWLEDGEMENTS = """
import itertools
from partywall.store import inbox
turns = itertools.count()
async def post(line, posting, patience, sound=inbox.post_directly):
    is_taken = await sound(line, posting, patience)
    if is_taken and "charged" in posting.body and next(turns) == 0:
        print("lost", flush=True)
        return False
    return is_taken
inbox.post_directly = post
"""


@pytest.fixture(scope="module")
def server(tiny_folder):
    models = {"@SUM(1+1)": {"source": tiny_folder, "replay": 0}}
    with gateway(models, "--threads", 1, tenants="abcdef") as running:
        yield running


def used(server, tenant):
    rows = records("usage", tenant, *server.flags)
    names = ("requests", "prompt_tokens", "completion_tokens")
    return tuple(sum(row[name] for row in rows) for name in names)


@contextmanager
def taking_at_most(server, megabytes):
    def peak():
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) >> 10

    before = peak()
    yield
    assert peak() - before <= megabytes


@pytest.mark.parametrize("count", [190_000, 700_000])
def test_a_body_of_unknown_fields_is_refused_cheaply(server, count):
    body = json.dumps({f"{n:x}": 0 for n in range(count)}, separators=(",", ":"))
    with taking_at_most(server, 120):
        assert call(server, CHAT, content=body).status_code in (400, 413)


def test_no_list_or_table_in_a_body_gathers_an_error_for_each_item():
    def unbounded(schema):
        if isinstance(schema, dict):
            inner = schema.get("items_schema") or schema.get("values_schema") or {"type": "any"}
            is_checked = schema.get("type") in ("list", "dict") and inner["type"] != "any"
            if is_checked and not schema.get("fail_fast"):
                yield str(inner)[:200]
            schema = [value for key, value in schema.items() if key != "json_schema_input_schema"]
        for part in schema if isinstance(schema, list) else ():
            yield from unbounded(part)

    for endpoint in completion_endpoints():
        endpoint.body.model_rebuild(force=True)
        assert list(unbounded(endpoint.body.__pydantic_core_schema__)) == []


def test_echoed_logprobs_are_bounded_and_each_choice_is_charged(server):
    body = {"prompt": "a" * 2000, "echo": True, "logprobs": 20, "max_tokens": 1}
    with taking_at_most(server, 120):
        assert call(server, TEXT, body | {"n": 128}).json()["error"]["code"] == "too_many_logprobs"
    assert call(server, TEXT, body | {"prompt": "a" * 50, "n": 4}, key=1).is_success
    assert used(server, "b") == (1, 200, 4)


def test_a_stream_that_ends_in_an_error_is_charged(server):
    properties = {"a": {"const": "x" * 40}, "b": {"$ref": "#/$defs/loop"}}
    schema = {"type": "object", "properties": properties, "required": ["a", "b"]}
    schema["$defs"] = {"loop": {"$ref": "#/$defs/loop"}}
    wanted = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    body = {"messages": user("Hi"), "response_format": wanted, "stream": True}
    assert "error" in events_in(call(server, CHAT, body, key=2).text)[-1]
    assert used(server, "c")[2] >= 40


def test_a_caller_who_leaves_an_unstreamed_upstream_request_pays_for_its_output(tiny, tiny_folder):
    with behind_a_gateway(tiny, tiny_folder) as scene:
        server = scene.server
        body = {"model": "m", "prompt": "a", "max_tokens": 2000, "n": 32, "ignore_eos": True}
        headers = {"authorization": f"Bearer {server.keys[0]}"}

        def leave_and_look():
            with suppress(httpx2.TimeoutException):
                httpx2.post(
                    server.origin + TEXT, json=body, headers=headers, timeout=1, trust_env=False
                )
            return used(server, "a")[2]

        eventually(leave_and_look, patience=30)


def test_a_commit_whose_acknowledgement_is_lost_charges_once(tiny_folder):
    with (
        postgres() as database,
        gateway(
            {"m": {"source": tiny_folder}},
            command=altered(LOSES_ACKNOWLEDGEMENTS),
            database=database.url,
        ) as server,
    ):
        assert call(server, TEXT, {"prompt": "abc", "max_tokens": 1}).is_success
        eventually(lambda: "lost" in server.output())
        assert call(server, TEXT, {"prompt": "abc", "max_tokens": 1}, key=1).is_success
        eventually(lambda: used(server, "b")[0])
        assert used(server, "a") == (1, 3, 1)


def test_refusals_are_counted_together(tiny_folder):
    with gateway({"m": {"source": tiny_folder}}) as server:
        for body in [{"n": -1}, {"prompt": "a" * 90_000}, {"prompt": "a", "model": "other"}] * 20:
            assert call(server, TEXT, body).status_code in (400, 404)
        server.process.terminate()
        server.process.wait()
        with open_store(server.data) as store:
            entries = [entry for entry in store.ledger.entries() if entry.kind != "admin"]
    assert len(entries) <= 22
    assert sum(entry.details.get("count", 1) for entry in entries) == 60


def test_held_replies_are_bounded(tiny_folder):
    never_checks = altered(
        "import asyncio\nfrom partywall.verification.exact_replay import ExactReplay\n"
        "ExactReplay.check = lambda *_, **__: asyncio.sleep(60)"
    )
    models = {"m": {"source": tiny_folder, "replay": "hold"}}
    with ThreadPoolExecutor(65) as pool, gateway(models, command=never_checks) as server:
        body = {"prompt": "a", "max_tokens": 1}
        replies = [pool.submit(call, server, TEXT, body) for _ in range(65)]
        (refused,) = eventually(lambda: [one for one in replies if one.done()], patience=50)
        assert (refused.result().status_code, "held" in refused.result().text) == (429, True)


def test_a_prompt_from_before_a_purge_leaves_nothing_cached(tiny_folder, tmp_path):
    with served_in_process(tiny_folder, tmp_path, replay=0) as server, ThreadPoolExecutor() as pool:
        batch = server.scheduler.batch
        batch.admit = lambda tenant: None
        reply = pool.submit(call, server, TEXT, {"prompt": "a" * 1000, "max_tokens": 1})
        eventually(lambda: batch.queue)
        before = server.instance.pipeline.tenants._snapshot
        server.instance.admin.purge_tenant("a")
        eventually(lambda: server.instance.pipeline.tenants._snapshot is not before)
        assert call(server, TEXT, {"prompt": ""}, key=1).status_code == 400
        del batch.admit
        assert call(server, TEXT, {"prompt": "b", "max_tokens": 1}, key=1).is_success
        assert reply.result().is_success
        assert not server.scheduler.pool.accounts.held().get("a")


def test_a_flood_is_told_from_light_tenants_however_many_there_are():
    load = RecentLoad(lambda: 0)
    load.add("flood", 5000)
    for number in range(200):
        load.add(str(number), 20)
    load.add("frequent", 5000)
    assert load.heavy_among({"flood": 8000, "7": 48, "frequent": 64}) == {"flood"}


def test_the_time_of_a_schemas_trial_counts_against_its_tenant():
    async def debt():
        executor = TenantExecutor(share=0.001)
        await executor.run("a", lambda: is_safe_to_compile('start: "a"' + " " * 10_000))
        return (executor._tenants["a"].paid_by - time.monotonic()) * 0.001

    # Starting Python takes longer than this, and waiting for it takes less.
    assert asyncio.run(debt()) > 0.015


def test_a_models_name_is_no_formula_in_a_spreadsheet(server):
    call(server, TEXT, {"prompt": "a", "max_tokens": 1}, key=3)
    (row,) = csv.DictReader(command("usage", "d", "--csv", *server.flags).stdout.splitlines())
    assert row["model"] == "'@SUM(1+1)"


def test_each_key_of_the_admin_port_has_its_role(server):
    def statuses(role):
        key = (server.data / f"{role}.key").read_text().strip()
        acting = {"method": "POST", "headers": {"x-partywall-console": "1"}}
        calls = [("/metrics", {}), ("/state", {}), ("/quarantine?model=none", acting)]
        return [admin(server, path, key=key, **how).status_code for path, how in calls]

    assert statuses("metrics") == [200, 403, 403]
    assert statuses("viewer") == [200, 200, 403]
    assert statuses("admin") == [200, 200, 404]
