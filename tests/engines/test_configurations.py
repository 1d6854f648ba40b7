"""Each of these starts an engine of its own: with another kind of pool, or with a broken guard."""

import subprocess
from collections import Counter

import pytest

from harness.models import MIXTURE, SMALL
from harness.partywall import gateway, upstream
from harness.peers import install_the_guard, lab_engine, python_of
from partywall.lab.engine_plugin.planter import ENGINE_FAULTS
from partywall.lab.engine_scenarios import bystanders_reply, play
from tests.support.architectures import write_architecture
from tests.support.clients import call, eventually, metric, records
from tests.support.engine_setups import absorbed, interpreted, two_ranks
from tests.support.honest_traffic import send_honest_traffic
from tests.support.published import incidents, listed
from tests.support.real_engines import caller_of, serving, violations_in

pytestmark = [pytest.mark.engines, pytest.mark.long]

CHECKS_A_DSA_POOL = """
import torch
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool
from sglang.srt.runtime_context import publish
from sglang.srt.server_args import ServerArgs
from partywall_guard.in_sglang.sglang_pools import kv_pool
from partywall_guard.self_test import require_sound
publish(ServerArgs(model_path="dummy"), role="scheduler")
cache = DSATokenToKVPool(256, 64, 512, torch.bfloat16, 64, 2, "cpu", 128, False, 576)
require_sound(pool := kv_pool(cache))
for buffer in (buffers := [*cache.kv_buffer, *cache.index_key_cache.buffer]):
    buffer.fill_(1)
pool.hand_over(torch.tensor([2]), torch.tensor([1]))
print([(buffer == 1).reshape(5, -1).any(1).tolist() for buffer in buffers])
"""


# The architecture, the pools that the guard should find, the engine's flags, and how to start it.
SETUPS = {
    "sglang": {
        "pages, overlapped": ("dense", ["paged"], ["--page-size", 16], {"overlap": True}),
        "chunked": ("moe", ["paged"], ["--chunked-prefill-size", 128], {"overlap": True}),
        "window": ("sliding-window", ["paged", "window"], ["--swa-full-tokens-ratio", 1], {}),
        "mla": ("mla", ["mla"], [], {"alter": absorbed}),
        "hybrid": (
            "hybrid",
            ["paged", "state"],
            ["--max-mamba-cache-size", 32],
            # Interpreted in bfloat16, it gives NaN, with or without the guard.
            {"alter": interpreted, "dtype": "float32"},
        ),
    },
    "vllm": {
        "async": ("dense", ["paged"], ["--async-scheduling"], {}),
        "chunked": ("moe", ["paged"], ["--max-num-batched-tokens", 128, "--max-num-seqs", 8], {}),
        "window": ("sliding-window", ["paged", "window"], [], {"pool": 2048}),
        "hybrid": ("hybrid", ["paged", "state"], [], {"pool": 2048}),
        "two ranks": ("dense", ["paged"], ["--tensor-parallel-size", 2], {"alter": two_ranks}),
        "mla": ("mla", ["mla"], ["--block-size", 16, "--num-gpu-blocks-override", 64], {}),
    },
}


@pytest.mark.parametrize(("engine", "setup"), [(e, s) for e in SETUPS for s in SETUPS[e]])
def test_each_kind_of_pool_is_guarded(engine, setup, tmp_path):
    """The pool is so small that honest requests are also evicted and preempted."""
    architecture, pools, flags, options = SETUPS[engine][setup]
    model = write_architecture(tmp_path, architecture)
    options = {"model": model, "dtype": "bfloat16", **options}
    with lab_engine(engine, *flags, guarded=True, **options) as server:
        report = call(server, "/v1/guard").json()
        assert report["uncovered"] == []
        assert sorted(report["schedulers"][0]["workers"][0]["pools"]) == pools
        endings = send_honest_traffic(server, 16 if "alter" in options else 120)
        assert endings[200] > endings.total() / 2
        assert violations_in(server) == {}
        for fault in ("unwritten-16-rows", "foreign-page-table", "late-write"):
            before = Counter(violations_in(server)).total()
            server.plant(fault)
            assert play(caller_of(server), fault).status >= 500
            assert Counter(violations_in(server)).total() > before


def test_a_dsa_pools_index_keys_are_wiped_too(tmp_path):
    """No CPU can run DSA's kernels, so this has only SGLang's own pool."""
    install_the_guard("sglang", tmp_path)
    command = [python_of("sglang"), "-c", CHECKS_A_DSA_POOL]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert output.splitlines()[-1] == str([[True, True, False, True, True]] * 4)


def edited(file, old, new):
    def alter(folder):
        path = folder / "partywall_guard" / file
        text = path.read_text()
        assert old in text
        path.write_text(text.replace(old, new))

    return alter


def with_a_moved_hook(engine):
    """The same to the guard as an engine that has renamed the method."""
    if engine == "sglang":
        return edited("in_sglang/guarded_scheduler.py", '"process_batch_result"', '"moved"')
    return edited("in_vllm/guarded_worker.py", '"sample_tokens"', '"moved"')


BREAKAGES = {
    "no wiping": (
        lambda _: edited("paged_memory.py", "buffer.index_fill_(0, pages, 0)", "pass"),
        "self-test of wiping failed",
    ),
    "no request is failed": (
        lambda engine: {
            "sglang": edited("in_sglang/guarded_scheduler.py", "self._abort(request,", "dict("),
            "vllm": edited("in_vllm/planner.py", "request is None or", "True or"),
        }[engine],
        "let a drill through",
    ),
    "a moved hook": (with_a_moved_hook, "the engine is not as it expects"),
    "another version": (
        lambda _: edited("hooks.py", 'f"{series}."', '"0.1."'),
        "its guard is not in place",
    ),
    "it cannot be imported": (
        lambda _: edited("pools.py", "import torch", "import missing"),
        "it has no guard",
    ),
}


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_a_broken_guard_never_shows_as_guarded(name, breakage):
    alteration, cause = BREAKAGES[breakage]
    with (
        lab_engine(name, guarded=True, alter=alteration(name)) as engine,
        gateway({"m": upstream(name, engine, require_guard=True)}) as server,
    ):
        assert cause in eventually(lambda: listed(server)["cause"], patience=300)
        assert (listed(server)["state"], listed(server)["protection"]) == ("refused", "partitioned")
        assert bystanders_reply(caller_of(engine), "still serves").status == 200


def test_the_drill(name):
    flags = ["--engine", name, "--engine-python", python_of(name)]
    faults = records("drill", "--all", *flags)["faults"]
    print(faults)
    assert [fault["name"] for fault in faults] == list(ENGINE_FAULTS)
    assert faults[0]["spelt_the_secret"]
    for fault in faults:
        assert (fault["changed_the_reply"], fault["caught"]) == (True, True)
        assert fault["withheld_under_hold"]


@pytest.mark.parametrize(("model", "replies"), [(SMALL, 1600), (MIXTURE, 400)])
def test_honest_traffic_raises_no_alarm_for_long(name, model, replies):
    with (
        lab_engine(name, guarded=True, model=model, pool=4096) as engine,
        serving(name, engine, replay="hold", require_guard=True) as server,
    ):
        endings = send_honest_traffic(server, replies, clients=16)
        print(endings, metric(server, "partywall_replays_total", outcome="differed"), "differed")
        assert (violations_in(engine), incidents(server)) == ({}, [])
        assert endings.keys() <= {200, "left", "unverified"}
        assert endings["unverified"] <= replies / 200
