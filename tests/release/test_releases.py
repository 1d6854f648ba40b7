"""What was written against a release, or stored by one, keeps working. These tests stay for good.

Each folder here holds what one release really produced: see capture.py.
"""

import json
import re
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from typer.testing import CliRunner

from harness.models import SMALL
from harness.partywall import gateway, lab, partywall, run_audit
from harness.postgres import postgres
from partywall import api
from partywall.cli.main import app
from tests.release.capture import LEAKY, SOUND, config_as_read
from tests.release.surface import surface
from tests.support.clients import call, events_in, eventually

RELEASES = [file.parent for file in sorted(Path(__file__).parent.glob("*/surface.json"))]
# These differ from one response to the next, or from one copy of the model to the next.
UNSTABLE = {"id", "item_id", "call_id", "created", "created_at", "date", "revision", "grammar"}

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def read(path):
    return json.loads(path.read_text())


def differences(then, now, ignored=(), place=""):
    """Where `now` lacks or has changed something. It may have more keys."""
    if isinstance(then, dict) and isinstance(now, dict):
        for key in then:
            if key not in now:
                yield f"{place}.{key} is gone"
            elif key not in ignored:
                yield from differences(then[key], now[key], ignored, f"{place}.{key}")
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for index, pair in enumerate(zip(then, now, strict=True)):
            yield from differences(*pair, ignored, f"{place}[{index}]")
    elif then != now:
        yield f"{place} was {then!r}, and is {now!r}"


def printed(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def test_its_flags_routes_fields_metrics_and_python_names_remain(release, tiny_folder):
    with gateway({"tiny": {"source": tiny_folder, "replay": 1}}, sentinel=0.01) as server:
        now = surface(server)
    then = read(release / "surface.json")
    assert {kind: set(then[kind]) - set(now[kind]) for kind in then} == {k: set() for k in then}


def test_its_config_means_the_same(release):
    assert list(differences(read(release / "config.json"), config_as_read(release))) == []


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_its_store_opens_whole_and_serves(release, kind, tiny_folder, tmp_path):
    data = shutil.copytree(release / kind, tmp_path / "data")
    expected = read(data / "expected.json")
    with ExitStack() as stack:
        settings = ["sentinel = 0"]
        if kind == "postgresql":
            url = stack.enter_context(postgres()).url
            # An older psql does not know \restrict.
            dump = re.sub(rb"(?m)^\\(un)?restrict .*", b"", (data / "dump.sql").read_bytes())
            restore = ["psql", "--set", "ON_ERROR_STOP=1", url]
            subprocess.run(restore, input=dump, check=True, capture_output=True)
            settings.append(f'database = "{url}"')
        settings += [f'models."{name}".source = "{tiny_folder}"' for name in (SOUND, LEAKY)]
        config = tmp_path / "partywall.toml"
        config.write_text("\n".join(settings))
        flags = ["--data", data, "--config", config]
        now = {line: printed(*line.split(), *flags) for line in expected["printed"]}
        # A draft's wording may improve.
        assert list(differences(expected["printed"], now, {"notice", "disclosure"})) == []

        server = stack.enter_context(partywall(None, "--config", config, tenants=(), data=data))
        for key, status in expected["keys"].items():
            body = {"prompt": "a", "max_tokens": 1}
            replies = [
                call(server, "/v1/completions", body | {"model": m}, key) for m in (SOUND, LEAKY)
            ]
            # The quarantine still holds.
            assert [one.status_code for one in replies] == [
                status,
                503 if status == 200 else status,
            ]
        head = now["ledger head"]["head"]
        verified = printed("ledger", "verify", "--head", head, *flags)
        assert verified["entries"] > now["ledger verify"]["entries"]
        before = sum(row["requests"] for row in now["usage"])
        eventually(lambda: sum(row["requests"] for row in printed("usage", *flags)) == before + 2)


@pytest.mark.parametrize("weights", ["bf16", "q8"])
def test_its_receipts_verify_and_its_requests_get_the_same_answers(release, weights, long):
    exchanges = {file.stem: read(file) for file in release.glob(f"exchanges/{weights}-*.json")}
    assert len(exchanges) >= 2
    with partywall(SMALL, "--weights", weights, "--threads", 1) as server:
        for name, exchange in exchanges.items():
            reply = call(server, exchange["route"], content=json.dumps(exchange["request"]))
            then = exchange["response"]
            if isinstance(then, str):
                assert framing(reply.text) == framing(then), name
            pair = (
                (events_in(then), events_in(reply.text))
                if isinstance(then, str)
                else (then, reply.json())
            )
            assert list(differences(*pair, UNSTABLE)) == [], name
    # Each loads the model anew.
    brief = [f"{weights}-chat-whole", f"{weights}-response-streamed"]
    for name in exchanges if long else brief:
        verdict = api.verify(exchanges[name]["request"], exchanges[name]["response"], model=SMALL)
        assert verdict == {"match": True, "differences": []}, name


def framing(stream):
    return re.sub(r"\{.*\}", "{}", stream)


def shape(value, place=""):
    """The type at each place in a JSON value, for all items of a list together."""
    if isinstance(value, dict):
        return {one for key, inner in value.items() for one in shape(inner, f"{place}.{key}")}
    if isinstance(value, list):
        return {(place, "list")}.union(*(shape(inner, f"{place}[]") for inner in value))
    return {(place, type(value).__name__)}


def test_its_audits_json_has_the_same_shape(release, tiny_folder):
    then = read(release / "audit.json")
    with lab("shared-cache", tiny_folder) as server:
        result = run_audit(server, "--yes", "--json", "--probes", "shared-cache,errors")
    now = json.loads(result.stdout)
    names = [probe["name"] for probe in now["probes"]]
    assert {probe["name"] for probe in then["probes"]} <= {*names, *now["not_run"]}
    assert (now["format"], now["verdict"]) == (then["format"], then["verdict"])

    then["probes"] = [probe for probe in then["probes"] if probe["name"] in names]
    assert {place for place, _ in shape(then)} <= {place for place, _ in shape(now)}
    # What one of the two runs did not measure is null there.
    measured = {place for place, kind in shape(now) if kind != "NoneType"}
    changed = {(p, kind) for p, kind in shape(then) - shape(now) if p in measured}
    assert {(place, kind) for place, kind in changed if kind != "NoneType"} == set()
