"""A fault around the server gives a prompt, clear error, and service returns by itself."""

import asyncio
import os
import resource
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import openai
import psutil
import pytest

from harness.partywall import altered, gateway, upstream
from harness.postgres import postgres
from partywall.admin.billing import usage_rows
from partywall.errors import SetupError
from partywall.store.store import open_store
from tests.support.clients import call, eventually, metric, sdk
from tests.support.stand_in import behind_a_gateway

TEXT = "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 1}


@contextmanager
def frozen(pid):
    processes = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


def test_idle_connections_with_no_key_make_room_for_callers(tiny_folder):
    models = {"m": {"source": tiny_folder}}
    with gateway(models, client_timeout=3600) as server, ExitStack() as held:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (256, 256))
        for _ in range(8):
            for _ in range(50):
                held.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            assert call(server, TEXT, SHORT).is_success


@pytest.mark.long
def test_a_frozen_engine_fails_its_requests_and_serves_again(tiny_llamacpp):
    impatient = altered(
        "from partywall.runtimes.upstream import engine_client\n"
        "engine_client._FOR_HEALTH = engine_client.aiohttp.ClientTimeout(total=3)"
    )
    with (
        tiny_llamacpp() as engine,
        gateway({"m": upstream("llamacpp", engine)}, command=impatient) as server,
    ):
        eventually(lambda: call(server, TEXT, SHORT).is_success)
        endless = {"ignore_eos": True, "logit_bias": {"500": 100}, "n": 16}
        stream = sdk(server).completions.create(
            model="m", prompt="a", max_tokens=2000, stream=True, extra_body=endless, timeout=90
        )
        with frozen(engine.process.pid), pytest.raises(openai.APIError, match="Send it again"):
            list(stream)
        eventually(lambda: call(server, TEXT, SHORT).is_success)


@pytest.mark.long
def test_an_engine_that_is_only_in_a_long_step_goes_on_serving(tiny, tiny_folder):
    impatient = altered(
        "from partywall.runtimes.upstream import engine_client\n"
        "engine_client._FOR_QUESTIONS = engine_client.aiohttp.ClientTimeout(total=2)"
    )
    unanswered = []

    def is_busy():
        unanswered.append(None)
        return asyncio.sleep(60)

    with behind_a_gateway(tiny, tiny_folder, command=impatient) as scene:
        server = scene.server
        scene.engine.describe = is_busy
        eventually(lambda: len(unanswered) > 1)
        assert call(server, TEXT, SHORT).is_success
        assert "is not serving" not in server.output()


@pytest.mark.long
def test_sigterm_ends_it_while_postgresql_is_frozen_and_loses_no_charge(tiny_folder):
    slow = altered(
        "from partywall.store import database\ndatabase.SECONDS_OF_SILENCE = 600\n"
        "import asyncio\nfrom partywall import server\nserver._SECONDS_TO_DRAIN = 1\n"
        "from partywall.gateway.response_writer import ResponseWriter\n"
        "async def write(*arguments, sound=ResponseWriter.write):\n"
        "    await sound(*arguments)\n    await asyncio.sleep(600)\n"
        "ResponseWriter.write = write"
    )
    models = {"m": {"source": tiny_folder}}
    with postgres() as database, gateway(models, database=database.url, command=slow) as server:
        body = {"prompt": [1, 2, 3], "logit_bias": {"65": 100}}
        stream = sdk(server).completions.create(model="m", stream=True, **body)
        next(stream)
        with frozen(database.pid):
            server.process.terminate()
            assert server.process.wait(60) == 1
        assert "may be unwritten" in server.output()
        (kept,) = server.data.glob("unwritten-*.json")
        twice = kept.read_bytes()
        with open_store(server.data, database.url) as store:
            for _ in range(2):
                kept.write_bytes(twice)
                store.new_journal()
            (row,) = usage_rows(store)
        assert (row["requests"], row["prompt_tokens"], kept.exists()) == (1, 3, False)


def test_a_damaged_file_of_charges_is_named_and_kept(tmp_path):
    (kept := tmp_path / "unwritten-1.json").write_text('{"writer": "1", "batches": [[1, [')
    with open_store(tmp_path) as store, pytest.raises(SetupError, match=r"1\.json: it is damaged"):
        store.new_journal()
    assert kept.exists()


def test_a_request_that_the_drain_cuts_gets_our_own_error(tiny_folder):
    hangs = altered(
        "import asyncio\nfrom partywall import server\nserver._SECONDS_TO_DRAIN = 1\n"
        "from partywall.runtimes.embedded.embedded_runtime import EmbeddedRuntime\n"
        "def hang(*_):\n    print('begun', flush=True)\n    return asyncio.sleep(600)\n"
        "EmbeddedRuntime.make_choices = hang"
    )
    with (
        ThreadPoolExecutor() as pool,
        gateway({"m": {"source": tiny_folder}}, command=hangs) as server,
    ):
        reply = pool.submit(call, server, TEXT, SHORT)
        eventually(lambda: "begun" in server.output())
        server.process.terminate()
        assert reply.result().json()["error"]["code"] == "model_unavailable"
        assert server.process.wait(60) == 0


def test_a_deleted_database_fails_closed(tiny_folder):
    with gateway({"m": {"source": tiny_folder}}) as server:
        assert call(server, TEXT, SHORT).is_success
        (server.data / "partywall.db").unlink()
        assert call(server, TEXT, SHORT).status_code == 503
        eventually(lambda: "deleted or replaced" in server.output())


@pytest.mark.long
def test_a_step_of_the_clock_raises_no_alert(tiny_folder):
    steps = altered(
        "import signal, time\nsound = time.time\n"
        "signal.signal(signal.SIGUSR1, lambda *_: setattr(time, 'time', lambda: sound() + 7200))"
    )
    with gateway({"m": {"source": tiny_folder}}, command=steps, sentinel=0.05) as server:

        def last_probe():
            return metric(server, "partywall_sentinel_timestamp_seconds")

        eventually(last_probe)
        os.kill(server.process.pid, signal.SIGUSR1)
        eventually(lambda: last_probe() > time.time() + 3600)
        assert "finished no probe" not in server.output()
