"""Replay on the real engine, sound and with each of the lab's faults."""

import asyncio
import random
from contextlib import asynccontextmanager, suppress

import pytest

from harness.partywall import gateway
from partywall.config import EmbeddedConfig
from partywall.engine.background import BackgroundQueue
from partywall.engine.running_batch import RunningBatch
from partywall.engine.sampling_params import SamplingParams
from partywall.engine.structured_output import GrammarError
from partywall.errors import RequestError
from partywall.lab.engine_parts import EngineFault
from partywall.lab.fault import Fault
from partywall.lab.fault_list import FAULTS
from partywall.lab.lab_model import misfit
from partywall.lab.lab_server import faulty_deployment
from partywall.runtimes.embedded.loading import load_model, this_host
from partywall.runtimes.events import Delta
from partywall.runtimes.job import Chat, Generation
from partywall.runtimes.output_format import ANY_OBJECT, OutputFormat, Schema, Tool
from tests.support.clients import call, user
from tests.support.families import FAMILIES
from tests.support.forms import PLACE
from tests.support.marks import briefly
from tests.support.pipeline import pipeline_around
from tests.support.tiny import write_tiny_model

CONTEXT = 512
ENGINE_FAULTS = [name for name, fault in FAULTS.items() if issubclass(fault, EngineFault)]
LAYER_FAULTS = ["stale-recurrent-state", "misrouted-experts"]
LLAMA_FAULTS = [name for name in ENGINE_FAULTS if name not in LAYER_FAULTS]
FORMS = [
    OutputFormat(),
    OutputFormat(),
    OutputFormat(schema=Schema(PLACE)),
    OutputFormat((Tool("f", None, ANY_OBJECT),), True),
]
STEMS = ["".join(random.Random(seed).choices("abc é", k=330)) for seed in range(4)]
TENANTS = {f"t{number}": {} for number in range(12)}


@asynccontextmanager
async def running(folder, share, fault=Fault):
    config = EmbeddedConfig(source=str(folder), context=CONTEXT, cache_mb=1)
    loaded = load_model("tiny", config, this_host(threads=1), 0)
    async with pipeline_around(faulty_deployment("tiny", loaded, fault(), share), TENANTS) as path:
        yield path


def any_generation(chance):
    text = chance.choice(STEMS)[: chance.choice([1, 20, 150, 330])]
    text += chance.choice(["", str(chance.random())]) * (len(text) > 1)
    chat = len(text) > 1 and chance.random() < 0.4
    form = chance.choice(FORMS)
    options = SamplingParams(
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
    return Generation([prompt], chance.choice([1, 1, 3]), options, stream=True)


async def traffic(path, count, clients, on_answer=lambda *_: None):
    """A third of the callers leave early."""

    async def client(number):
        chance = random.Random(number)
        for _ in range(count // clients):
            generation = any_generation(chance)
            tenant = f"t{number % 12}"
            with suppress(RequestError):
                if chance.random() < 0.1:
                    await path.ask(tenant, generation, leave_in=0.002)
                    continue
                if chance.random() < 0.1:
                    await path.leave_in_mid_run(tenant, generation)
                    continue
                leave_after = chance.choice([None, None, 2])
                answer = await path.ask(tenant, generation, leave_after)
                on_answer(generation, answer)

    await asyncio.gather(*map(client, range(clients)))


def test_a_healthy_engine_raises_no_alarm(tiny_folder, long, monkeypatch):
    wanted = 10_000 if long else 300
    preemptions = []
    preempt = RunningBatch._preempt
    monkeypatch.setattr(
        RunningBatch, "_preempt", lambda *given: preemptions.append(preempt(*given))
    )

    async def soak():
        async with running(tiny_folder, share=1) as path:
            while path.results.total() < wanted:
                await traffic(path, 300, clients=60)
                await path.checks_done()
            return path.results

    outcomes = asyncio.run(soak())
    print(outcomes, len(preemptions), "preemptions")
    assert set(outcomes) == {"matched"}
    assert preemptions


def wrong_answers(folder, fault, share, count):
    """How many differ from a sound engine's, and whether replay saw any."""

    async def compare():
        answers = []
        async with running(folder, share, FAULTS[fault]) as path:
            await traffic(path, count, 4, lambda *answer: answers.append(answer))
            await path.checks_done()
            state = bool(path.findings)
        async with running(folder, 0) as sound:
            rights = [await sound.ask("t0", generation) for generation, _ in answers]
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


@pytest.mark.parametrize("fault", briefly("sticky-bias", *LLAMA_FAULTS, count=3))
def test_hold_lets_out_nothing_that_a_fault_touched(tiny_folder, fault, long):
    count = 400 if long else 120
    assert wrong_answers(tiny_folder, fault, 0, count)[0] > 0
    assert wrong_answers(tiny_folder, fault, "hold", count) == (0, True)


@pytest.fixture(scope="module")
def hybrid_folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("hybrid"), **FAMILIES["qwen3.5-moe"])


@pytest.mark.parametrize("fault", LAYER_FAULTS)
def test_hold_lets_out_nothing_that_a_faulty_layer_touched(hybrid_folder, fault, long):
    count = 400 if long else 60
    assert wrong_answers(hybrid_folder, fault, 0, count)[0] > 0
    assert wrong_answers(hybrid_folder, fault, "hold", count) == (0, True)


@pytest.mark.parametrize("fault", LAYER_FAULTS)
def test_the_same_model_raises_no_alarm_once_it_is_mended(hybrid_folder, fault):
    planted = FAULTS[fault]()

    async def answer():
        async with running(hybrid_folder, "hold", lambda: planted) as path:
            planted.mend()
            await traffic(path, 60, 4)
            await path.checks_done()
        return path

    path = asyncio.run(answer())
    assert (set(path.results), path.findings) == ({"matched"}, [])


@pytest.mark.long
@pytest.mark.parametrize("family", ["gemma3", "gemma4-moe", "glm", "qwen3.5-moe"])
def test_a_fault_that_fits_a_family_does_harm_there_and_is_held(tmp_path, family):
    folder = write_tiny_model(tmp_path / "model", **FAMILIES[family])
    for fault in (name for name in ENGINE_FAULTS if not misfit(FAULTS[name](), str(folder))):
        assert wrong_answers(folder, fault, 0, 400)[0] > 0, fault
        assert wrong_answers(folder, fault, "hold", 400) == (0, True), fault


@pytest.mark.parametrize("fault", briefly("uncleared-buffer", "misrouted-reply"))
def test_a_sample_finds_a_fault(tiny_folder, fault):
    assert wrong_answers(tiny_folder, fault, 0.5, 120)[1]


def test_a_stream_that_was_cancelled_is_replayed_too(tiny_folder):
    async def leave():
        async with running(tiny_folder, 1, FAULTS["uncleared-buffer"]) as path:
            await path.ask("t0", Generation([STEMS[0]], 1, SamplingParams(max_tokens=1)))
            await path.checks_done()
            await path.ask(
                "t1", Generation(["b"], 1, SamplingParams(400, ignore_eos=True), True), 2
            )
            await path.checks_done()
        return path

    path = asyncio.run(leave())
    assert path.results == {"matched": 1, "differed": 1}


def test_hold_from_the_config_still_streams(tiny_folder):
    with gateway({"tiny": {"source": tiny_folder, "replay": "hold"}}) as server:
        reply = call(server, "/v1/completions", {"prompt": "a", "stream": True})
    assert reply.text.endswith("data: [DONE]\n\n")


def test_background_work_gets_three_hundredths_of_busy_time_in_turns():
    background = BackgroundQueue()
    ran = []
    for tenant in "aab":
        background.add(tenant, (ran.append(name) for name in tenant * 1000), urgent=False)
    for _ in range(1000):
        background.earn(0.01)
        if background.due:
            background.step()
            background.spend(0.01)
    assert ran[:30] == ["a", "b"] * 15
    assert len(ran) <= 31


@pytest.mark.parametrize("part", ["GrammarCompiler.compile", "GrammarMatcher.applied_to"])
def test_a_grammar_that_reaches_a_limit_only_in_replay_is_no_alarm(tiny_folder, monkeypatch, part):
    def at_its_limit(*_):
        raise GrammarError

    async def answer():
        async with running(tiny_folder, 1) as path:
            chat = Chat(user("a"), OutputFormat(schema=Schema(PLACE)))
            verifier = path.model.deployments["primary"].verifier

            def check(*arguments, urgent, sound=verifier.check):
                monkeypatch.setattr(f"partywall.engine.structured_output.{part}", at_its_limit)
                return sound(*arguments, urgent=urgent)

            verifier.check = check
            await path.ask("t0", Generation([chat], 1, SamplingParams()))
            await path.checks_done()
        return path.results

    assert asyncio.run(answer()) == {"failed": 1}
