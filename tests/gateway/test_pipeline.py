"""However a job ends, it is recorded once, charged once, and gives its quota back.

The runtime is scripted, since a real one does not fail or stall at a chosen event.
"""

import asyncio
import time
from contextlib import nullcontext
from functools import partial
from itertools import takewhile
from operator import attrgetter
from types import SimpleNamespace

import pytest

from partywall.admin.billing import usage_rows
from partywall.engine.sampling_params import SamplingParams
from partywall.errors import RequestError
from partywall.lifecycle.deployment import Deployment
from partywall.runtimes.events import Delta, PromptCounted, SentTo, Usage
from partywall.runtimes.job import Generation
from partywall.store.database import StoreError
from partywall.store.model_store import ModelSettings
from partywall.verification.verifier import CheckResult, Judgement
from tests.support.pipeline import pipeline_around

STALL = "stall"
QUARANTINE = "quarantine"
BEGUN = [SentTo("one"), SentTo("two"), PromptCounted(9), Delta(0, "a", token_count=1)]
WHOLE = [*BEGUN, Delta(0, "b", finish="stop", token_count=1), Usage(10, 2, 4)]


class Scripted:
    health = "serving"
    builds = ()

    def __init__(self, script):
        self.script = script
        self.stalled = asyncio.Event()
        self.open_runs = 0

    def running(self, tasks, on_violation):
        return nullcontext()

    async def generate(self, job):
        self.open_runs += 1
        try:
            for step in self.script:
                if isinstance(step, Exception):
                    raise step
                if step == STALL:
                    self.stalled.set()
                    await asyncio.Future()
                elif step == QUARANTINE:
                    self.model.on_settings(ModelSettings("m", quarantined={"primary": None}))
                else:
                    yield step
        finally:
            self.open_runs -= 1


def play(script, stream, *, check=None, stop=None, before=None, quota=None):
    """`check` holds the reply for that result. `stop` is how a stalled run is ended."""

    async def verdict(job, reply, urgent):
        if isinstance(check, Exception):
            raise check
        return Judgement(check)

    async def scene():
        runtime = Scripted(script)
        verifier = SimpleNamespace(check=verdict) if check else None
        deployment = Deployment("m", "primary", runtime, verifier, "hold")
        async with pipeline_around(deployment, {"a": {"concurrency": 1, **(quota or {})}}) as path:
            runtime.model = path.model
            path.has_answered = False
            generation = Generation(["x"], 1, SamplingParams(), stream)
            if before:
                await before(path, generation)
            # Where `before` has blocked a line, the run never begins.
            leave_in = 0.05 if stop == "leave" and before else None
            asking = asyncio.create_task(path.ask("a", generation, leave_in=leave_in))
            if stop and not before:
                await runtime.stalled.wait()
                (asking.cancel if stop == "shutdown" else path.hang_up)()
            error = None
            try:
                await asyncio.wait_for(asking, 30)
            except RequestError as raised:
                error = raised.code
            path.has_answered = True
            seen = await what_was_kept(path)
            seen.text = b"".join(message.get("body", b"") for message in path.last_sent).decode()
            seen.error = error or seen.text.partition('"error":"')[2].partition('"')[0] or None
            seen.findings = len(path.findings)
            assert runtime.open_runs == 0
            return seen

    return asyncio.run(scene())


async def what_was_kept(path):
    pipeline = path.pipeline
    # One thread does the quotas' counting, in order.
    await asyncio.wrap_future(pipeline.quotas._thread.submit(list))
    assert (pipeline.quotas._reserved, pipeline.quotas._running.total()) == ({}, 0)
    await path.tasks.stop()
    await pipeline.recorder.flush()
    entries = [entry for entry in path.store.ledger.entries() if entry.kind != "admin"]
    usage = usage_rows(path.store, "a")
    return SimpleNamespace(
        kinds=[entry.kind for entry in entries if entry.kind != "replay"],
        outcome=entries[-1].details if entries else None,
        charged=[(r["requests"], r["prompt_tokens"], r["completion_tokens"]) for r in usage],
    )


ENDINGS = {
    "success": (WHOLE, {}, "finished", None, [(1, 10, 2)]),
    "refusal": ([RequestError("", code="mine")], {}, "failed", "mine", []),
    "its own error": ([*BEGUN, RequestError("", code="mine")], {}, "failed", "mine", [(1, 9, 1)]),
    "bug midway": ([*BEGUN, KeyError("a secret")], {}, "failed", "internal_error", []),
    "timeout inside": ([*BEGUN, TimeoutError()], {}, "failed", "internal_error", []),
    "caller leaves": ([*BEGUN, STALL], {"stop": "leave"}, "cancelled", None, [(1, 9, 1)]),
    "caller leaves at once": ([STALL], {"stop": "leave"}, "cancelled", None, []),
    "shutdown": ([*BEGUN, STALL], {"stop": "shutdown"}, "failed", "model_unavailable", []),
    "quarantine": ([*BEGUN, QUARANTINE, *WHOLE[-2:]], {}, "failed", "model_unavailable", []),
    "quarantine at the end": ([*WHOLE, QUARANTINE], {}, "failed", "model_unavailable", []),
    "held, and matches": (WHOLE, {"check": CheckResult.MATCH}, "finished", None, [(1, 10, 2)]),
    "held, and differs": (WHOLE, {"check": CheckResult.MISMATCH}, "failed", "unverified", []),
    "held, and unchecked": (WHOLE, {"check": CheckResult.UNCHECKED}, "failed", "unverified", []),
    "held, and its check dies": (WHOLE, {"check": KeyError()}, "failed", "unverified", []),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("case", ENDINGS)
def test_each_ending_is_settled_once(case, stream):
    script, how, ending, error, charged = ENDINGS[case]
    seen = play(script, stream, **how)
    if stream and "check" not in how and len(script) > 1:  # what was delivered is paid for
        charged = [(1, 10, 2) if script[: len(WHOLE)] == WHOLE else (1, 9, 1)]
    assert (seen.error, seen.charged) == (error, charged)
    if len(script) > 1:
        assert seen.kinds == ["request", "response"]
        assert (seen.outcome["outcome"], seen.outcome["replicas"]) == (ending, ["one", "two"])
    else:  # no engine saw it
        assert (seen.kinds, seen.outcome["model"]) == (["request"], None)
    assert seen.findings == (how.get("check") is CheckResult.MISMATCH)
    assert ("[DONE]" in seen.text) == (stream and ending == "finished")
    if error == "unverified":
        assert seen.text == ""


def test_a_job_that_its_quota_refuses_is_recorded_and_free():
    async def use_it_up(path, generation):
        await path.ask("a", generation)

    seen = play(WHOLE, False, before=use_it_up, quota={"requests_per_minute": 1})
    assert sorted(seen.kinds) == ["request", "request", "response"]
    assert (seen.error, seen.charged) == ("rate_limit_exceeded", [(1, 10, 2)])


def test_a_caller_who_leaves_gives_up_its_place_in_the_line_for_quota():
    async def block_the_line(path, generation):
        await path.pipeline.quotas._tenant_locks["a"].acquire()

    seen = play(WHOLE, False, before=block_the_line, stop="leave")
    assert (seen.kinds, seen.error, seen.charged) == (["request"], None, [])


def test_a_caller_who_leaves_gives_up_its_place_in_the_line_for_parsing(monkeypatch):
    async def block_the_line(path, generation):
        await path.pipeline.bodies._executor._tenants["a"].lock.acquire()

    monkeypatch.setattr("partywall.gateway.body_reader._BYTES_INLINE", 0)
    seen = play(WHOLE, False, before=block_the_line, stop="leave")
    assert (seen.kinds, seen.error, seen.charged) == (["request"], None, [])


@pytest.mark.parametrize("stream", [False, True])
def test_nothing_is_sent_or_charged_if_the_ledger_cannot_be_written(stream):
    def refuse(batch):
        raise StoreError("the disk is full")

    async def break_it(path, generation):
        path.pipeline.recorder._journal.commit_at_once = lambda batch: False
        path.pipeline.recorder._journal.commit = refuse

    seen = play(WHOLE, stream, before=break_it)
    assert (seen.error, seen.text, seen.charged) == ("ledger_unavailable", "", [])


def test_a_request_that_the_ledger_failed_does_not_wait_again_to_record_its_refusal():
    waits = []

    async def break_it(path, generation):
        async def in_vain(seconds):
            waits.append(seconds)
            return False

        recorder = path.pipeline.recorder
        recorder.failing = True
        recorder._write = partial(asyncio.sleep, 0)  # so it stays failing
        recorder._is_written_within = in_vain

    assert play(WHOLE, False, before=break_it).error == "ledger_unavailable"
    assert len(waits) == 1


def on_settling(action):
    """For `before`. The action is given the harness."""

    async def before(path, generation):
        def settle(*arguments, sound=path.pipeline.quotas.settle):
            action(path)
            return sound(*arguments)

        path.pipeline.quotas.settle = settle

    return before


def failing_commits(attempts, *, take_effect):
    def action(path):
        journal = path.pipeline.recorder._journal
        left = iter(range(attempts))

        def commit(batch, sound=journal.commit):
            fails = next(left, None) is not None and not path.has_answered
            if take_effect or not fails:
                sound(batch)
            if fails:
                raise StoreError("it is away")

        journal.commit_at_once = lambda batch: False
        journal.commit = commit

    return on_settling(action)


def test_a_quarantine_while_a_job_is_being_settled_withholds_its_reply_and_refunds_it():
    settings = ModelSettings("m", quarantined={"primary": None})
    seen = play(WHOLE, False, before=on_settling(lambda path: path.model.on_settings(settings)))
    assert (seen.error, seen.text, seen.charged) == ("model_unavailable", "", [(0, 0, 0)])
    assert (seen.kinds[-1], seen.outcome["refunded"]) == ("withheld", 12)


def with_a_shutdown(*befores):
    async def before(path, generation):
        for each in (*befores, on_settling(lambda _: asyncio.current_task().cancel())):
            await each(path, generation)

    return before


@pytest.mark.parametrize("commits_on_a_thread", [False, True])
def test_a_shutdown_while_a_job_is_being_settled_still_ends_its_stream(commits_on_a_thread):
    befores = [failing_commits(0, take_effect=True)] if commits_on_a_thread else []
    seen = play(WHOLE, True, before=with_a_shutdown(*befores))
    assert ("[DONE]" in seen.text, seen.charged) == (True, [(1, 10, 2)])


def test_a_shutdown_withholds_a_reply_that_cannot_be_charged():
    seen = play(WHOLE, False, before=with_a_shutdown(failing_commits(10**6, take_effect=False)))
    assert (seen.error, seen.text, seen.charged) == ("ledger_unavailable", "", [(0, 0, 0)])


@pytest.mark.parametrize("take_effect", [False, True])
def test_a_reply_waits_out_a_brief_fault_of_the_store(take_effect):
    seen = play(WHOLE, False, before=failing_commits(3, take_effect=take_effect))
    assert (seen.error, seen.text, seen.charged) == (None, "{}", [(1, 10, 2)])


@pytest.mark.parametrize("take_effect", [False, True])
@pytest.mark.parametrize(("stream", "charged"), [(False, (0, 0, 0)), (True, (1, 10, 2))])
def test_a_reply_does_not_end_until_it_is_charged(stream, charged, take_effect, monkeypatch):
    fail = failing_commits(10**6, take_effect=take_effect)

    async def before(path, generation):
        await fail(path, generation)
        soon = partial(monkeypatch.setattr, "partywall.gateway.recorder._SECONDS_TO_COMMIT", 0.1)
        await on_settling(lambda _: soon())(path, generation)

    seen = play(WHOLE, stream, before=before)
    assert (seen.error, seen.charged) == ("ledger_unavailable", [charged])
    assert seen.kinds == ["request", "response", "withheld"]
    assert "[DONE]" not in seen.text


# By what a request needs: the error without it, and the call that fetches it on a thread.
FROM_THE_STORE = {
    "keys": ("store_unavailable", "store.tenants", "snapshot_after"),
    "budget": ("store_unavailable", "store.usage", "spent"),
    "quota": ("store_unavailable", "store.allowances", "take"),
    "ledger": ("ledger_unavailable", "pipeline.recorder._journal", "commit"),
}


def with_the_store_held_up(need, skips, monkeypatch):
    """Before the store answers, the clock skips ahead. The loop runs only between the skips."""
    _, owner, name = FROM_THE_STORE[need]
    skipped = []
    monkeypatch.setattr(time, "monotonic", lambda clock=time.monotonic: clock() + sum(skipped))

    async def before(path, generation):
        loop = asyncio.get_running_loop()
        left = iter(skips)
        sound = getattr(attrgetter(owner)(path), name)

        def held_up(*arguments, **options):
            for seconds in takewhile(lambda _: not path.has_answered, left):
                asyncio.run_coroutine_threadsafe(asyncio.sleep(0.001), loop).result()
                skipped.append(seconds)
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0.001), loop).result()
            return sound(*arguments, **options)

        setattr(attrgetter(owner)(path), name, held_up)
        path.pipeline.recorder._journal.commit_at_once = lambda batch: False

    return play(WHOLE, False, before=before, quota={"monthly_budget": "5"})


@pytest.mark.parametrize("need", FROM_THE_STORE)
def test_a_pause_of_the_gateway_is_not_blamed_on_the_store(need, monkeypatch):
    seen = with_the_store_held_up(need, [20], monkeypatch)
    assert (seen.error, seen.charged) == (None, [(1, 10, 2)])


@pytest.mark.parametrize("need", FROM_THE_STORE)
def test_a_store_that_is_silent_for_as_long_is_given_up(need, monkeypatch):
    seen = with_the_store_held_up(need, [0.1] * 200, monkeypatch)
    assert (seen.error, seen.text) == (FROM_THE_STORE[need][0], "")
