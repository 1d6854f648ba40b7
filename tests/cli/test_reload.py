"""A gateway takes a new config whole, or not at all. Replicas are in test_reload_replicas.py."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from harness.partywall import altered, config_text, gateway, partywall
from harness.processes import free_port
from partywall.errors import SetupError
from tests.support.browser import act, browser_page, sign_in
from tests.support.clients import (
    admin,
    admin_origin,
    cached_tokens,
    call,
    command,
    eventually,
    fresh_text,
    key_file,
    metric,
    records,
    refusal,
    user,
)
from tests.support.reloading import (
    ask_for_a_reload,
    complete,
    listing,
    offered,
    reload,
    service_of,
    try_to_reload,
    under_load,
    write,
)

# The real server. It says when a model's weights and cache are freed, and a test can hold up a
# load or a replay by making a file, or make replays differ.
WATCHED = altered("""
import asyncio, os, pathlib, sys, time, weakref
from partywall import assembly
from partywall.verification import exact_replay

def is_set(name):
    return pathlib.Path(sys.argv[sys.argv.index("--data") + 1], name).exists()

def load_model(name, *more, sound=assembly.load_model, **options):
    os.write(1, f"loading {name}\\n".encode())
    while is_set("hold-loads"):
        time.sleep(0.02)
    loaded = sound(name, *more, **options)
    for part in (loaded.runner.backend, loaded.scheduler.pool.memory):
        weakref.finalize(part, os.write, 1, f"freed {name}\\n".encode())
    return loaded

async def check(*arguments, sound=exact_replay.ExactReplay.check, **options):
    while is_set("hold-replays"):
        await asyncio.sleep(0.02)
    return await sound(*arguments, **options)

assembly.load_model = load_model
exact_replay.ExactReplay.check = check
exact_replay._agree = lambda *two, sound=exact_replay._agree: sound(*two) and not is_set("differ")
""")


@pytest.fixture(scope="module")
def small(tiny_folder):
    return {"source": tiny_folder, "cache_mb": 16, "replay": 0}


@pytest.fixture(scope="module")
def running(small):
    with gateway({"m": small}, "--threads", 1, "--context", 1024, command=WATCHED) as server:
        yield server


@pytest.fixture
def server(running, small):
    """Each test starts from the model "m" alone, and uses names of its own for others."""
    yield running
    for name in ("hold-loads", "hold-replays", "differ"):
        (running.data / name).unlink(missing_ok=True)
    reload(running, {"m": small})
    assert "Traceback" not in running.output()
    assert metric(running, "partywall_task_deaths_total") == 0


def times_freed(server, name):
    return server.output().count(f"freed {name}\n") / 2


def entries(server, kind):
    with service_of(server) as service:
        return [json.loads(r["details"]) for r in service.ledger_rows() if r["kind"] == kind]


def test_models_come_change_and_go_under_load_and_the_rest_keep_their_cache(server, small):
    chat = user(fresh_text(60))
    cached_tokens(server, chat)
    with under_load(server, "m"):
        assert reload(server, {"m": small, "new": small}) == ["added new"]
        assert offered(server) == ["m", "new"]
        assert call(server, "/v1/models/new").json()["max_model_len"] == 1024, "the flag holds"
        eventually(lambda: listing(server).get("new", {}).get("state") == "serving")

        with under_load(server, "new") as replies:
            changed = {"m": small | {"replay": "hold"}, "new": small | {"weights": "q8"}}
            assert reload(server, changed) == [
                "changed the replay of m",
                "gave new a new runtime, for its weights",
            ]
            eventually(lambda: times_freed(server, "new") == 1)
            assert "q8" in complete(server, "new").text
        assert metric(server, "partywall_requests_total", model="new") == len(replies) + 1

        assert reload(server, {"m": small | {"replay": "hold"}}) == ["removed new"]
        assert (offered(server), complete(server, "new").status_code) == (["m"], 404)
        eventually(lambda: times_freed(server, "new") == 2)
    assert cached_tokens(server, chat) > 0
    assert metric(server, "partywall_replays_total", model="m", outcome="matched") > 0
    assert 'model="new"' not in admin(server, "/metrics").text
    assert list(listing(server)) == ["m"]
    with service_of(server) as service:
        charged = sum(row["requests"] for row in service.usage(None, "new", None, None))
    assert charged == len(replies) + 1


def test_a_removed_model_finishes_a_held_reply_with_its_replay_and_charge(server, small):
    reload(server, {"m": small, "held": small | {"replay": "hold"}})
    (server.data / "hold-replays").touch()
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(complete, server, "held")
        eventually(lambda: "held" in [one["model"] for one in entries(server, "request")])
        reload(server, {"m": small})
        assert complete(server, "held").status_code == 404
        eventually(lambda: listing(server).get("held", {}).get("state") == "draining")
        assert "former primary (embedded) is draining, with 1" in admin(server, "/state").text
        assert "is draining, with 1" in command("model", "list", *server.flags).stdout
        (server.data / "hold-replays").unlink()
        assert reply.result().is_success
    assert {"id": reply.result().json()["id"], "outcome": "matched"} in entries(server, "replay")
    with service_of(server) as service:
        assert [row["requests"] for row in service.usage(None, "held", None, None)] == [1]
    eventually(lambda: times_freed(server, "held") == 1 and "held" not in listing(server))


def test_a_leak_that_is_found_after_a_removal_is_reported_and_outlasts_a_return(server, small):
    models = {"m": small, "leaky": small | {"replay": 1}}
    reload(server, models)
    (server.data / "hold-replays").touch()
    exposed = complete(server, "leaky").json()["id"]
    reload(server, {"m": small})
    (server.data / "differ").touch()
    (server.data / "hold-replays").unlink()
    with service_of(server) as service:
        (incident,) = eventually(service.incidents)
        (server.data / "differ").unlink()
        eventually(lambda: {"id": exposed, "outcome": "differed"} in entries(server, "replay"))
        with service.incident_report(incident["id"]) as report:
            assert [list(one["differed"]) for one in report["tenants"]] == [[exposed]]
            assert "removed leaky" in str(report["timeline"])
        eventually(lambda: times_freed(server, "leaky") == 1)
        reload(server, models)
        assert "it is quarantined" in complete(server, "leaky").text
        eventually(lambda: service.models().get("leaky", {}).get("roles"))
        assert service.restore_model("leaky")["cause"] is None
    eventually(lambda: complete(server, "leaky").is_success)


def test_no_reload_gets_an_engine_out_of_its_quarantine(server, small, tiny_folder):
    other = small | {"source": f"{tiny_folder}/../{tiny_folder.name}"}
    both = {"m": small, "q": small | {"fallback": other}}
    reload(server, both)
    with service_of(server) as service:
        eventually(lambda: "fallback" in service.models().get("q", {}).get("roles", []))
        service.switch_model("q", "fallback")
        eventually(lambda: service.models()["q"]["role"] == "fallback")
        service.quarantine_model("q")
        eventually(lambda: service.models()["q"]["role"] == "primary")

        for moved in ({"q": other | {"fallback": small}}, {"renamed": other}):
            cause = try_to_reload(server, {"m": small, **moved})["cause"]
            assert "is quarantined as the fallback of q" in cause
        reload(server, {"m": small, "q": small})
        assert "restore it first" in try_to_reload(server, {"m": small, "q": other})["cause"]
        eventually(lambda: list(service.models()["q"]["roles"]) == ["primary"])
        with pytest.raises(SetupError, match="cannot be probed"):
            service.restore_model("q")
    reload(server, both)
    assert metric(server, "partywall_state", model="q", role="fallback", state="quarantined") == 1


def test_a_bad_config_is_refused_whole(server, small):
    def with_a_good_model_and(models=None, **settings):
        return config_text({"good": small, **(models or {})}, **settings)

    engine = {"runtime": "vllm", "urls": [f"http://127.0.0.1:{free_port()}"]}
    secret = "postgresql://me:hunter2@127.0.0.1/db"
    cases = {
        "is not valid TOML": with_a_good_model_and()[:-20],
        "is empty": "# nothing yet\n",
        "lists no models": "sentinel = 0\n",
        "did you mean sentinel": with_a_good_model_and(sentinal=1),
        "database cannot change": with_a_good_model_and(database=secret),
        "client_timeout cannot change": with_a_good_model_and(client_timeout=5),
        "holds no key": with_a_good_model_and({"e": engine | {"api_key_env": "UNSET"}}),
        "there is no folder": with_a_good_model_and({"e": engine, "bad": {"source": "./none"}}),
        "not enough memory": with_a_good_model_and({"bad": small | {"cache_mb": 10**9}}),
    }
    before = metric(server, "partywall_reloads_total", outcome="refused")
    for words, text in cases.items():
        write(server, text)
        reply = ask_for_a_reload(server)
        assert (reply.status_code, words in reply.json()["cause"]) == (409, True), reply.text
        assert words in admin(server, "/state").text
        assert words in server.output()
        assert (offered(server), complete(server, "m").status_code) == (["m"], 200)
    server.config.unlink()
    assert "is gone" in ask_for_a_reload(server).text

    assert metric(server, "partywall_reloads_total", outcome="refused") == before + len(cases) + 1
    assert metric(server, "partywall_reload_refused") == 1
    eventually(lambda: "is gone" in str(entries(server, "reload")[-1]["cause"]))
    assert "hunter2" not in server.output() + str(entries(server, "reload"))
    eventually(lambda: times_freed(server, "good") == server.output().count("loading good") == 2)
    assert reload(server, {"m": small}) == []
    assert "was refused" not in admin(server, "/state").text


def test_a_slow_load_holds_up_no_request_and_no_other_reload_overlaps_it(server, small):
    (server.data / "hold-loads").touch()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(try_to_reload, server, {"m": small, "half": small})
        eventually(lambda: "loading half" in server.output())
        write(server, config_text({"m": small, "half": small, "whole": small}))
        second = pool.submit(ask_for_a_reload, server)
        for _ in range(5):
            server.process.send_signal(signal.SIGHUP)
            assert complete(server, "m").is_success
        assert (offered(server), server.output().count("loading half")) == (["m"], 1)
        (server.data / "hold-loads").unlink()
    assert "changed during the reload" in first.result()["cause"]
    assert second.result().is_success
    assert (offered(server), server.output().count("loading whole")) == (["m", "half", "whole"], 1)


def test_a_signal_and_the_command_both_reload(server, small):
    server.config.write_text(config_text({"m": small, "hup": small}))
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: offered(server) == ["m", "hup"])

    server.config.write_text(config_text({"m": small}, retention_days=30))
    result = command("reload", *server.flags)
    assert result.returncode == 0
    assert result.stdout.splitlines()[1:] == ["  changed retention_days", "  removed hup"]

    server.config.write_text("[models")
    result = command("reload", "--data", server.data, "--json")
    assert (result.returncode, json.loads(result.stdout)[0]["outcome"]) == (1, "refused")


def test_only_the_admin_may_reload(server):
    before = metric(server, "partywall_reloads_total")
    for role in ("metrics", "viewer"):
        key = (server.data / f"{role}.key").read_text().strip()
        assert ask_for_a_reload(server, key=key).status_code == 403
    assert ask_for_a_reload(server, key=server.keys[0]).status_code == 401
    assert admin(server, "/reload", method="POST").status_code == 403
    assert metric(server, "partywall_reloads_total") == before


def test_the_sentinel_follows_the_config(server, small):
    def watched(model):
        return metric(server, "partywall_sentinel_timestamp_seconds", model=model)

    def probed(model):
        return any(one["model"] == model for one in entries(server, "probe"))

    reload(server, {"m": small, "seen": small}, sentinel=0.5)
    eventually(lambda: watched("seen") and probed("seen"))
    reload(server, {"m": small, "seen": small | {"weights": "q8"}}, sentinel=0.5)
    eventually(lambda: times_freed(server, "seen") == 1 and watched("seen"))
    reload(server, {"m": small})
    eventually(lambda: times_freed(server, "seen") == 2 and not watched("m"))
    assert "seen" not in [one["model"] for one in entries(server, "incident")]


@pytest.mark.long
def test_a_reload_replaces_an_engine_that_has_halted_and_it_stays_quarantined(small):
    faulty = altered("""
from partywall.engine.scheduler import Scheduler
from partywall.isolation.violations import IsolationError

def fail_once(self, sound=Scheduler.step):
    Scheduler.step = sound
    raise IsolationError("ownership: planted")

Scheduler.step = fail_once
""")
    flags = ["--threads", 1, "--context", 1024]
    with gateway({"m": small}, *flags, command=faulty) as server, service_of(server) as service:
        assert complete(server, "m").status_code == 503
        eventually(lambda: service.incidents() and service.models())
        assert "partywall reload" in service.restore_model("m")["cause"]
        assert reload(server, {"m": small}) == ["gave m a new runtime, after a halt"]
        assert "it is quarantined" in complete(server, "m").text
        assert service.restore_model("m")["cause"] is None
        eventually(lambda: complete(server, "m").is_success)


@pytest.mark.long
def test_many_reloads_leave_no_thread_or_file_behind(server, small):
    process = psutil.Process(server.process.pid)

    def cycle(times):
        done = times_freed(server, "often")
        for _ in range(times):
            reload(server, {"m": small, "often": small | {"replay": 1}})
            assert complete(server, "often").is_success
            assert try_to_reload(server, {"m": small, "bad": {"source": "./none"}})["cause"]
            reload(server, {"m": small})
        eventually(lambda: times_freed(server, "often") == done + times)
        return process.num_threads(), process.num_fds()

    threads, files = cycle(3)
    cycle(30)
    # The pools that all models share grow a little, up to their limits.
    eventually(lambda: process.num_threads() < threads + 8 and process.num_fds() < files + 15)


@pytest.mark.long
def test_the_consoles_button(server, small):
    with browser_page() as page:
        sign_in(page, f"{admin_origin(server)}/models", key_file(server))
        write(server, config_text({"m": small, "<b>": small}))
        act(page, "Reload the config", said="Reloaded: added <b>.")
        write(server, "models = 1")
        act(page, "Reload the config")
        page.locator("dialog[open]").get_by_text("config is refused").wait_for()
        page.keyboard.press("Escape")
        page.locator("[data-kind=reload_refused]").wait_for()


@pytest.mark.long
def test_the_command_says_why_it_cannot_run(server, tiny_folder, tmp_path):
    data = ["--data", server.data]
    assert "reads other.toml" in refusal("reload", *data, "--config", "other.toml")
    for name in ("reload", "status"):
        assert "not both" in refusal(name, "--admin-url", server.origin, "--config", "any.toml")
    assert "should be like" in refusal("reload", *data, "--admin-url", "nonsense")
    assert "answered 404" in refusal("reload", *data, "--admin-url", server.origin)
    with partywall(tiny_folder, data=tmp_path) as killed:
        assert [one["changes"] for one in records("reload", "--data", tmp_path)] == [[]]
        its_own = killed.output().partition("Console at ")[2].partition(";")[0]
        assert "did not take" in refusal("reload", *data, "--admin-url", its_own)
    assert "no gateway on this machine" in refusal("reload", "--data", tmp_path)
