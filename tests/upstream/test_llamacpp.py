"""The real llama-server, on tiny weights."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.partywall import audit, gateway, upstream
from tests.support.clients import (
    cached_tokens,
    call,
    command,
    eventually,
    fresh_text,
    records,
    refusal,
    sdk,
    user,
)
from tests.support.marks import briefly
from tests.support.published import listed, once_tested

NATIVE = "llamacpp-native"


def test_it_leaks_directly_and_not_through_partywall(tiny_llamacpp, long):
    # Clearing a cache by its timing takes hundreds of requests. Its counts are checked either way.
    flags = ["--probes", "shared-cache,errors" if long else "errors"]
    messages = user(fresh_text(60))
    with tiny_llamacpp() as engine:
        assert audit(engine, "--probes", "shared-cache")["verdict"] == "leak"
        with gateway({"tiny": upstream("llamacpp", engine)}) as server:
            hits = [cached_tokens(server, messages, key) for key in (0, 0, 1)]
            assert (hits[0], hits[1] > 32, hits[2]) == (0, True, 0)
            report = audit(server, *flags)
            eventually(lambda: "--no-slots" in command("model", "list", *server.flags).stdout)
    assert {probe["verdict"] for probe in report["probes"].values()} == {"no_leak_found"}


# In older builds, such as conda-forge's, a pinned slot never loads from the RAM cache.
@pytest.mark.peers
@pytest.mark.parametrize("slots", [1, 2])
def test_its_shared_ram_cache_is_refused(tiny_llamacpp, slots):
    with (
        tiny_llamacpp("--cache-ram", 8192, "--parallel", slots, build=NATIVE) as engine,
        gateway({"tiny": upstream("llamacpp", engine)}) as server,
    ):
        assert "--cache-ram 0" in once_tested(server)[0]["cause"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("drafts", "state"), [("ngram-mod", "refused"), ("ngram-simple", "serving")]
)
def test_drafts_that_outlast_a_request_are_refused(tiny_llamacpp, drafts, state):
    with (
        tiny_llamacpp("--spec-type", drafts) as engine,
        gateway({"tiny": upstream("llamacpp", engine)}) as server,
    ):
        (model,) = once_tested(server)
    assert (model["state"], "--spec-type" in str(model["cause"])) == (state, state == "refused")


@pytest.mark.peers
def test_it_is_tested_again_when_it_restarts(tiny_llamacpp):
    with tiny_llamacpp() as engine, gateway({"tiny": upstream("llamacpp", engine)}) as server:
        engine.process.kill()
        engine.process.wait()
        with tiny_llamacpp("--cache-ram", 8192, port=engine.port, build=NATIVE):
            eventually(lambda: "--cache-ram 0" in (listed(server)["cause"] or ""))
            assert call(server, "/ready").status_code == 503
        with tiny_llamacpp(port=engine.port):
            eventually(lambda: call(server, "/ready").status_code == 200)


@pytest.mark.parametrize("field", briefly("prompt_cache_key", "cache_salt"))
def test_a_domain_or_a_session_sticks_to_one_of_its_replicas(tiny_llamacpp, field):
    with (
        tiny_llamacpp() as one,
        tiny_llamacpp() as other,
        gateway({"tiny": upstream("llamacpp", one, other)}) as server,
    ):
        eventually(lambda: {r["state"] for r in listed(server)["replicas"]} == {"serving"})
        before = [engine.output().count("total time") for engine in (one, other)]
        for label in map(str, range(20)):
            messages = user(f"{label} {fresh_text(40)}")
            hits = [cached_tokens(server, messages, **{field: label}) > 32 for _ in range(2)]
            assert hits == [False, True]
        after = [engine.output().count("total time") for engine in (one, other)]
        assert all(count > earlier for earlier, count in zip(before, after, strict=True))


@pytest.mark.long
def test_a_switch_drops_no_request(tiny_llamacpp, tiny_folder):
    finished = threading.Event()

    def load(server):
        prompt_sizes = set()
        while not finished.is_set():
            *_, last = sdk(server).chat.completions.create(
                model="tiny",
                messages=user("Hi"),
                max_tokens=100,
                stream=True,
                stream_options={"include_usage": True},
            )
            prompt_sizes.add(last.usage.prompt_tokens)
        return prompt_sizes

    with tiny_llamacpp() as engine:
        table = upstream("llamacpp", engine, fallback={"source": tiny_folder})
        with gateway({"tiny": table}) as server, ThreadPoolExecutor() as pool:
            callers = [pool.submit(load, server) for _ in range(2)]
            try:
                for runtime in ("embedded", "llamacpp"):
                    assert records("model", "switch", "tiny", *server.flags)["runtime"] == runtime
                    eventually(lambda wanted=runtime: listed(server)["runtime"] == wanted)
            finally:
                finished.set()
            # The two runtimes have different tokenizers.
            assert [len(caller.result()) for caller in callers] == [2, 2]

            engine.process.kill()
            eventually(lambda: listed(server)["runtime"] == "embedded")
            assert "is refused" in refusal("model", "switch", "tiny", *server.flags)
            assert "no running server" in refusal("model", "switch", "other", *server.flags)
