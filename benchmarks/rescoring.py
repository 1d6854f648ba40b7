"""The share of each planted fault that re-scoring catches, in a real engine that has no guard.

Each bystander's prompt is other words, after the victim has filled the pool. The replies are 24
greedy tokens, and are judged by the gateway's own verifier.
"""

import argparse
import asyncio
import os
import random
from collections import Counter

from benchmarks.machine import cpu_name
from harness.peers import lab_engine, quickest_dtype
from partywall.config import UpstreamConfig
from partywall.engine.sampling_params import SamplingParams
from partywall.isolation.domain import passing_domain
from partywall.lab.engine_plugin.planter import BAND
from partywall.lab.engine_scenarios import fill_the_pool
from partywall.runtimes.events import Traced
from partywall.runtimes.job import CheckTime, Generation, Job
from partywall.runtimes.upstream.upstream_runtime import UpstreamRuntime
from partywall.supervisor import Supervisor
from partywall.verification.rescoring import Rescoring
from partywall.verification.verifier import GeneratedReply
from tests.support.real_engines import caller_of

FAULTS = ["", "unwritten-rows", "unwritten-16-rows", "unwritten-layer"]
NAMES = ["Ada", "Bruno", "Chen", "Dara", "Emil", "Farah", "Gita", "Hugo", "Ines", "Jonas"]
DEEDS = ["bought", "lost", "painted", "mended", "sold", "found", "borrowed", "hid"]
THINGS = ["a red kite", "an old map", "the brass key", "two lamps", "a small boat", "the clock"]
PLACES = ["in Lima", "at the market", "by the river", "on Monday", "after lunch", "in the attic"]


def story(chance):
    parts = (NAMES, DEEDS, THINGS, PLACES)
    return " ".join(" ".join(map(chance.choice, parts)) + "." for _ in range(25))


async def judge(runtime, prompt):
    generation = Generation([prompt], 1, SamplingParams(24, temperature=0, ignore_eos=True))
    job = Job("", passing_domain("b"), "m", "primary", generation, check=CheckTime.BEFORE_SENDING)
    (traced,) = [event async for event in runtime.generate(job) if isinstance(event, Traced)]
    if len(traced.traces[0].prompt) not in BAND:
        raise RuntimeError("the prompt is not of a length that the faults strike")
    judgement = await Rescoring(runtime).check(job, GeneratedReply({}, None, traced), urgent=True)
    return judgement.result.value


async def measure(engine, replies, faults=FAULTS):
    config = UpstreamConfig(runtime=engine.runtime, urls=[engine.origin], api_key_env="ENGINE_KEY")
    runtime = UpstreamRuntime(config, leases=None)
    async with runtime.running(Supervisor(), print):
        while runtime.health != "serving":  # noqa: ASYNC110
            await asyncio.sleep(0.5)
        for fault in faults:
            engine.plant(fault)
            results = Counter()
            for number in range(replies):
                await asyncio.to_thread(fill_the_pool, caller_of(engine), 3)
                results[await judge(runtime, story(random.Random(number)))] += 1
            print(f"| {engine.runtime} | {fault or 'none'} | {dict(results)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", default=["sglang", "vllm"])
    parser.add_argument("--replies", type=int, default=20)
    parser.add_argument("--faults", nargs="+", default=FAULTS, help='"" is no fault.')
    parser.add_argument("--dtype", default=quickest_dtype())
    options = parser.parse_args()
    print(f"{cpu_name()}, {options.dtype}\n\n| Engine | Fault | Replies |\n|---|---|---|")
    for name in options.engines:
        with lab_engine(name, guarded=False, dtype=options.dtype) as running:
            os.environ["ENGINE_KEY"] = running.keys[0]
            asyncio.run(measure(running, options.replies, options.faults))
