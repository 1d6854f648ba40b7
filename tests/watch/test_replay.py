"""Replay on the real engine, sound and with each of the lab's faults."""

import asyncio
import random
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace

import pytest

from harness.partywall import gateway
from partywall.config import EmbeddedConfig
from partywall.engine.chores import Chores
from partywall.engine.constraint import GrammarError
from partywall.engine.options import Options
from partywall.errors import RequestError
from partywall.lab.catalogue import FAULTS
from partywall.lab.engine_parts import EngineFault
from partywall.lab.fault import Fault
from partywall.runtimes.embedded.loading import load_model, this_host
from partywall.runtimes.embedded.runtime import EmbeddedRuntime
from partywall.runtimes.form import ANY_OBJECT, Form, Schema, Tool
from partywall.runtimes.protocol import Chat, Delta, Generation, join_by_choice
from partywall.watch.replay import Replayed
from tests.support.clients import call, user
from tests.support.engine import domain_of
from tests.support.forms import PLACE

CONTEXT = 512
ENGINE_FAULTS = [name for name, fault in FAULTS.items() if issubclass(fault, EngineFault)]
FORMS = [Form(), Form(), Form(schema=Schema(PLACE)), Form((Tool("f", None, ANY_OBJECT),), True)]
STEMS = ["".join(random.Random(seed).choices("abc é", k=330)) for seed in range(4)]


@asynccontextmanager
async def running(folder, share, fault=Fault):
    config = EmbeddedConfig(source=str(folder), context=CONTEXT, cache_mb=1)
    loaded, planted = load_model("tiny", config, this_host(threads=1), 0), fault()
    loaded = replace(loaded, scheduler=planted.in_engine(loaded.scheduler, CONTEXT))
    engine = EmbeddedRuntime("tiny", loaded)
    await (runtime := Replayed(planted.in_runtime(engine), engine, share)).start()
    runtime.scheduler = loaded.scheduler
    try:
        yield runtime
    finally:
        await runtime.close()


def any_generation(chance):
    text = chance.choice(STEMS)[: chance.choice([1, 20, 150, 330])]
    text += chance.choice(["", str(chance.random())]) * (len(text) > 1)
    chat = len(text) > 1 and chance.random() < 0.4
    form = chance.choice(FORMS)
    options = Options(
        repetition_penalty=chance.choice([1, 1.2]),
        max_tokens=chance.choice([1, 5, 40]),
        temperature=chance.choice([0, 1]),
        top_p=chance.choice([1, 0.9]),
        frequency_penalty=chance.choice([0, 0.5]),
        logit_bias=chance.choice([{}, {70: 5.0}]),
        stop=chance.choice([(), ("e", "ab")]),
        top_logprobs=chance.choice([None, None, 2]),
        echo=not chat and chance.random() < 0.1,
    )
    prompt = Chat(user(text[:99] if form else text), form) if chat else text
    return Generation([prompt], chance.choice([1, 1, 3]), options)


async def ask(runtime, tenant, generation, leave_after=None):
    deltas = []
    async with aclosing(runtime.generate(domain_of(tenant), generation)) as events:
        async for event in events:
            deltas += [event] * isinstance(event, Delta)
            if len(deltas) == leave_after:
                break
    return join_by_choice(deltas)


async def traffic(runtime, count, clients, on_answer=lambda *_: None):
    """A third of the callers leave early."""

    async def client(number):
        chance = random.Random(number)
        for _ in range(count // clients):
            generation, tenant = any_generation(chance), f"t{number % 12}"
            with suppress(RequestError):
                if chance.random() < 0.1:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(ask(runtime, tenant, generation), 0.002)
                    continue
                leave_after = chance.choice([None, None, 2])
                answer = await ask(runtime, tenant, generation, leave_after)
                on_answer(generation, answer)

    await asyncio.gather(*map(client, range(clients)))


async def settled(runtime):
    while runtime.is_replaying:  # noqa: ASYNC110
        await asyncio.sleep(0.01)


def test_a_healthy_engine_raises_no_alarm(tiny_folder, long):
    wanted, preemptions = 10_000 if long else 600, []

    async def soak():
        async with running(tiny_folder, share=1) as runtime:
            roster = runtime.scheduler.roster
            preempt = roster._preempt
            roster._preempt = lambda tenant: (preemptions.append(tenant), preempt(tenant))
            while runtime.outcomes.total() < wanted:
                await traffic(runtime, 600, clients=60)
                await settled(runtime)
            return runtime.outcomes

    outcomes = asyncio.run(soak())
    print(outcomes, len(preemptions), "preemptions")
    assert set(outcomes) == {"matched"}
    assert preemptions


def wrong_answers(folder, fault, share):
    """How many differ from a sound engine's, and whether replay saw any."""

    async def compare():
        answers = []
        async with running(folder, share, FAULTS[fault]) as runtime:
            await traffic(runtime, 400, 4, lambda *answer: answers.append(answer))
            await settled(runtime)
            state = "differed" in runtime.outcomes
        async with running(folder, 0) as sound:
            rights = [await ask(sound, "a", generation) for generation, _ in answers]
        pairs = [
            (c, right.get(i, Delta(i, "", [], None)))
            for (_, a), right in zip(answers, rights, strict=True)
            for i, c in a.items()
        ]
        wrong = [
            got.tokens != right.tokens[: len(got.tokens)]
            or got.logprobs != right.logprobs[: len(got.logprobs)]
            for got, right in pairs
        ]
        return sum(wrong), state

    return asyncio.run(compare())


@pytest.mark.parametrize("fault", [*ENGINE_FAULTS, "sticky-bias"])
def test_hold_lets_out_nothing_that_a_fault_touched(tiny_folder, fault):
    assert wrong_answers(tiny_folder, fault, 0)[0] > 0
    assert wrong_answers(tiny_folder, fault, "hold") == (0, True)


@pytest.mark.parametrize("fault", ["uncleared-buffer", "misrouted-reply"])
def test_a_sample_finds_a_fault(tiny_folder, fault):
    assert wrong_answers(tiny_folder, fault, 0.5)[1]


def test_a_stream_that_was_cancelled_is_replayed_too(tiny_folder):
    async def leave():
        async with running(tiny_folder, 1, FAULTS["uncleared-buffer"]) as runtime:
            await ask(runtime, "a", Generation([STEMS[0]], 1, Options(max_tokens=1)))
            await settled(runtime)
            await ask(runtime, "b", Generation(["b"], 1, Options(400, ignore_eos=True)), 2)
            await settled(runtime)
        return runtime

    runtime = asyncio.run(leave())
    assert runtime.outcomes == {"matched": 1, "differed": 1}


def test_hold_from_the_config_still_streams(tiny_folder):
    with gateway({"tiny": {"source": tiny_folder, "replay": "hold"}}) as server:
        reply = call(server, "/v1/completions", {"prompt": "a", "stream": True})
    assert reply.text.endswith("data: [DONE]\n\n")


def test_chores_get_three_hundredths_of_busy_time_in_turns():
    chores, ran = Chores(), []
    for tenant in "aab":
        chores.add(tenant, (ran.append(name) for name in tenant * 1000), urgent=False)
    for _ in range(1000):
        chores.earn(0.01)
        if chores.due:
            chores.step()
            chores.spend(0.01)
    assert ran[:30] == ["a", "b"] * 15
    assert len(ran) <= 31


@pytest.mark.parametrize("part", ["Grammars.compile", "Constraint.applied_to"])
def test_a_grammar_that_reaches_a_limit_only_in_replay_is_no_alarm(tiny_folder, monkeypatch, part):
    def at_its_limit(*_):
        raise GrammarError

    async def answer():
        async with running(tiny_folder, 1) as runtime:
            chat = Chat(user("a"), Form(schema=Schema(PLACE)))
            await ask(runtime, "a", Generation([chat], 1, Options()))
            monkeypatch.setattr(f"partywall.engine.constraint.{part}", at_its_limit)
            await settled(runtime)
        return runtime.outcomes

    assert asyncio.run(answer()) == {"failed": 1}
