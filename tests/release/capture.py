"""Pins a release: on its commit, run `python -m tests.release.capture tests/release/COMMIT`.

Write that folder's partywall.toml first, with every key. What is captured is never edited again.
"""

import json
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from harness.models import SMALL
from harness.partywall import gateway, lab, partywall, run_audit, upstream
from harness.postgres import postgres
from partywall.config import read_config
from tests.release.surface import surface
from tests.support.clients import call, eventually, fresh_text, records, run_path, user
from tests.support.forms import AS_PLACE, ONE_CALL
from tests.support.stand_in import CHAT, stand_in
from tests.support.tiny import write_tiny_model

SOUND = "@acme/sound"
LEAKY = "@acme/leaky"
ASKED = {"model": SMALL, "seed": 7}
REQUESTS = {
    "chat": {"messages": user("Name a fruit."), "max_tokens": 6, "n": 2, "logprobs": True},
    "text": {"prompt": "Once upon", "max_tokens": 4, "echo": True, "logprobs": 1, "top_p": 0.9},
    "response": {"input": "A city?", "text": {"format": AS_PLACE}, "repetition_penalty": 1.1},
    "call": {"messages": user("Time in Oslo?"), **ONE_CALL},
    "run": {"prompt": "Hello", "max_tokens": 4, "min_p": 0.05},
}


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def capture_exchanges(folder):
    for weights in ("bf16", "q8"):
        with partywall(SMALL, "--weights", weights) as server:
            routes = {"text": "/v1/completions", "response": "/v1/responses"}
            routes["run"] = run_path(server)
            for name, fields in REQUESTS.items():
                for stream in (False, True):
                    request = {**ASKED, **fields, "stream": stream, "cache_salt": f"{name}{stream}"}
                    if name == "run":
                        del request["model"]
                    route = routes.get(name, CHAT)
                    reply = call(server, route, content=json.dumps(request)).raise_for_status()
                    response = reply.text if stream else reply.json()
                    file = f"{weights}-{name}-{'streamed' if stream else 'whole'}.json"
                    exchange = {"route": route, "request": request, "response": response}
                    write_json(folder / "exchanges" / file, exchange)


def drop_salt(request, body):
    if body:
        del body["cache_salt"]


def live_through_an_incident(server, engine):
    """Returns each key, with the status that it now gets from /v1/models."""
    flags = server.flags
    limits = ["--rpm", 600, "--tpm", 90_000, "--concurrency", 4, "--cache-reserve", 64]
    records("tenant", "set", "acme", "--contact", "Zoë <security@acme.example>", *limits, *flags)
    records("tenant", "set", "globex", "--cache", "user", "--models", f"{SOUND},{LEAKY}", *flags)
    revoked = records("key", "add", "acme", *flags)["key"]
    records("key", "revoke", revoked, *flags)
    body = {"messages": user(fresh_text(20)), "max_tokens": 2}
    for key in (0, 1, 2, 0):
        for model in (SOUND, LEAKY):
            call(server, CHAT, {**body, "model": model}, key).raise_for_status()
    call(server, CHAT, {"messages": []})
    records("tenant", "purge", "globex", *flags)
    records("tenant", "remove", "gone", *flags)

    engine.intercept = drop_salt
    (incident,) = eventually(lambda: records("incident", "list", *flags))
    eventually(lambda: records("incident", "report", incident["id"], *flags)["others"]["finished"])
    server.process.terminate()
    server.process.wait()
    return dict(zip([*server.keys, revoked], [200, 200, 401, 401], strict=True))


def capture_store(folder, tiny, tiny_folder, **settings):
    with stand_in(tiny) as engine:
        models = {
            LEAKY: upstream("sglang", engine, tokenizer=tiny_folder),
            SOUND: {"source": tiny_folder, "context": 1024, "replay": 1},
        }
        settings |= {"tenants": ("acme", "globex", "gone"), "sentinel": 0.5}
        with gateway(models, key=tiny.keys[0], **settings) as server:
            keys = live_through_an_incident(server, engine)
            (incident,) = records("incident", "list", *server.flags)
            commands = ["tenant list", "key list", "usage", "incident list"]
            commands += [f"incident {verb} {incident['id']}" for verb in ("show", "report")]
            commands += [f"ledger {verb}" for verb in ("export", "head", "verify")]
            printed = {line: records(*line.split(), *server.flags) for line in commands}
            write_json(folder / "expected.json", {"keys": keys, "printed": printed})
            shutil.copy(server.data / "ledger.key", folder)
            if url := settings.get("database"):
                dump = ["pg_dump", "--no-owner", "--inserts", "--file", folder / "dump.sql", url]
                subprocess.run(dump, check=True)
            else:
                with closing(sqlite3.connect(server.data / "partywall.db")) as database:
                    database.execute("VACUUM INTO ?", [str(folder / "partywall.db")])


def capture_audit(folder):
    with lab("shared-cache") as server:
        result = run_audit(server, "--yes", "--json", "--own-server", "--context", 2048)
    write_json(folder / "audit.json", json.loads(result.stdout))


def config_as_read(folder):
    text = read_config(folder / "partywall.toml").model_dump_json()
    return json.loads(text.replace(str(folder), "."))


def main(folder):
    write_json(folder / "config.json", config_as_read(folder))
    with tempfile.TemporaryDirectory() as scratch:
        tiny_folder = write_tiny_model(Path(scratch))
        with gateway({"tiny": {"source": tiny_folder, "replay": 1}}, sentinel=0.01) as server:
            write_json(folder / "surface.json", surface(server))
        with partywall(tiny_folder, "--context", 2048) as tiny, postgres() as database:
            capture_store(folder / "sqlite", tiny, tiny_folder)
            capture_store(folder / "postgresql", tiny, tiny_folder, database=database.url)
    capture_exchanges(folder)
    capture_audit(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
