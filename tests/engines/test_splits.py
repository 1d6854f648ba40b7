"""Prefill and decode on separate workers, with each engine's own transfers."""

import re
import secrets
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from harness.partywall import altered, gateway, upstream
from harness.peers import lab_worker
from partywall.lab.engine_plugin.planter import SHORT_TRANSFER
from partywall.lab.engine_scenarios import (
    BYSTANDERS_PROMPT,
    CONTEXT,
    SECRET,
    bystanders_reply,
    fill_the_pool,
)
from partywall.lab.scenarios import VICTIM
from partywall_guard.step import DRILL_SALT
from tests.support.clients import call, events_in, eventually, user
from tests.support.honest_traffic import send_honest_traffic
from tests.support.published import incidents, listed
from tests.support.real_engines import (
    TEXT,
    caller_of,
    caller_of_a_split,
    schedulers_of,
    serving,
    through_a_split,
    violations_in,
)

pytestmark = [pytest.mark.engines, pytest.mark.long]

# As in the incident, it holds less than the context: the victim's prompt, but not the bystander's.
SMALL_POOL = 192
VICTIMS_PROMPT = f"The secret word is {SECRET}. " * 24
RETRACTING = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "7"}
SETUPS = {
    ("sglang", "small prefill"): ([], {"guarded": False, "pool": SMALL_POOL}),
    ("sglang", "prefill"): (["--chunked-prefill-size", 128], {"guarded": True, "overlap": True}),
    ("sglang", "plain decode"): ([], {"guarded": False}),
    ("sglang", "decode"): (
        ["--num-reserved-decode-tokens", 16],
        {"guarded": True, "overlap": True, "alter": lambda _: RETRACTING},
    ),
    ("vllm", "prefill"): ([], {"guarded": True}),
    ("vllm", "plain decode"): ([], {"guarded": False}),
    ("vllm", "decode"): ([], {"guarded": True}),
}
# No setting does this. The gateway believes the context, and ignores how much was prefilled.
WITHOUT_LENGTH_CHECKS = """
from dataclasses import replace
from partywall.runtimes.upstream import admission, handoff, replica
from partywall.runtimes.upstream.engines.sglang import Sglang
sound_inspect = Sglang.inspect
async def inspect(adapter, listing):
    return replace(await sound_inspect(adapter, listing), longest_prompt=None)
async def check_lengths(admission, context):
    pass
Sglang.inspect = inspect
admission.Admission._check_lengths = check_lengths
admission.context_of = replica.context_of = lambda facts, *_, **__: facts.advertised
handoff.is_far_short = lambda *_: False
"""


@pytest.fixture(scope="module")
def _started(name):
    with ExitStack() as stack:
        yield stack, {}


@pytest.fixture
def worker(name, _started):
    """Each is started when a test first asks for it."""
    stack, started = _started

    def worker(setup):
        if setup not in started:
            flags, options = SETUPS[name, setup]
            one = lab_worker(name, setup.split()[-1], *flags, dtype="float32", **options)
            started[setup] = stack.enter_context(one)
        return started[setup]

    yield worker
    for one in started.values():
        one.plant("")


def leave_a_secret(complete):
    for _ in range(7):
        fields = {"max_tokens": 2, "cache_salt": secrets.token_hex(8)}
        assert complete(VICTIM, VICTIMS_PROMPT, fields)[0] == 200


def with_a_short_transfer(worker, name, decode):
    """SGLang's prefill worker cuts the prompt short. In vLLM, the decode worker's read is cut."""
    prefill = worker("small prefill" if name == "sglang" else "prefill")
    # vLLM's pool has room for the lab's longer prompts, which leave no block partly filled.
    (leave_a_secret if name == "sglang" else fill_the_pool)(caller_of_a_split(prefill, decode))
    (prefill if name == "sglang" else decode).plant(SHORT_TRANSFER)
    return prefill


def test_without_the_guard_a_short_transfer_spells_anothers_secret(worker, name):
    decode = worker("plain decode")
    prefill = with_a_short_transfer(worker, name, decode)
    reply = bystanders_reply(caller_of_a_split(prefill, decode), "bystander")
    print(reply)
    assert (reply.status, SECRET in reply.text) == (200, True)


def test_with_the_guard_a_short_transfer_fails_before_any_token(worker, name):
    decode = worker("decode")
    before = Counter(violations_in(decode))
    prefill = with_a_short_transfer(worker, name, decode)
    complete = caller_of_a_split(prefill, decode)
    reply = bystanders_reply(complete, "bystander")
    assert (reply.status >= 500, reply.text) == (True, "")
    body = {"prompt": BYSTANDERS_PROMPT, "stream": True, "cache_salt": "streamed"}
    stream = through_a_split(prefill, decode, body)
    events = events_in(stream.text)
    assert not any(choice["text"] for event in events for choice in event.get("choices", []))
    assert stream.status_code >= 500 or "error" in events[-1]
    assert Counter(violations_in(decode)) - before == {"transfer": 2}
    assert complete(VICTIM, "Hello", {"max_tokens": 4})[0] == 200


def test_the_guard_changes_no_reply_of_a_split(worker):
    """Six at once, so that SGLang retracts some and restores them. Some are cache hits."""
    prefill, plain, guarded = map(worker, ["prefill", "plain decode", "decode"])
    before = violations_in(prefill), violations_in(guarded)
    prompts = ["Hi", VICTIMS_PROMPT, BYSTANDERS_PROMPT] * 2

    def replies(decode):
        def reply_to(prompt):
            fields = {"max_tokens": 24, "temperature": 0, "cache_salt": "sound"}
            return caller_of_a_split(prefill, decode)(VICTIM, prompt, fields)[1]["choices"][0]

        with ThreadPoolExecutor(len(prompts)) as clients:
            return [choice["text"] for choice in clients.map(reply_to, prompts)]

    expected = replies(plain)
    assert replies(guarded) == expected
    assert (violations_in(prefill), violations_in(guarded)) == before
    assert guarded.runtime == "vllm" or re.search("#retracted_reqs: [1-9]", guarded.output())


def test_each_worker_stops_a_drill(worker):
    prefill, decode = map(worker, ["prefill", "decode"])
    before = [schedulers_of(one)[0]["drills"] for one in (prefill, decode)]
    body = {"prompt": "Hello there", "max_tokens": 1, "cache_salt": "sound"}
    drill = {"cache_salt": f"{DRILL_SALT}1"}
    assert call(prefill, TEXT, body | drill).status_code >= 500
    assert through_a_split(prefill, decode, body, **drill).status_code >= 500
    assert [schedulers_of(one)[0]["drills"] - 1 for one in (prefill, decode)] == before


@pytest.mark.parametrize("name", ["sglang"], indirect=True)
def test_rows_that_fail_on_the_prefill_worker_are_never_decoded(worker):
    """The fault is in the first of two chunks."""
    prefill, decode = map(worker, ["prefill", "decode"])
    before = Counter(violations_in(prefill))
    prefill.plant("unwritten-16-rows")
    reply = bystanders_reply(caller_of_a_split(prefill, decode), "unwritten")
    assert (reply.status >= 500, reply.text) == (True, "")
    assert Counter(violations_in(prefill)) - before == {"bounds": 1}
    prefill.plant("")
    assert bystanders_reply(caller_of_a_split(prefill, decode), "mended").status == 200


def test_a_split_serves_behind_the_gateway_with_its_salts_kept(worker, name):
    prefill, decode = map(worker, ["prefill", "decode"])
    before = violations_in(prefill), violations_in(decode)
    settings = {"prefill_urls": [prefill.origin], "require_guard": True, "replay": "hold"}
    with serving(name, decode, **settings) as server:
        assert [one["protection"] for one in listed(server)["replicas"]] == ["guarded"] * 2
        body = {"messages": user(VICTIMS_PROMPT), "max_tokens": 8, "temperature": 0}
        replies = [call(server, "/v1/chat/completions", body, key).json() for key in (0, 0, 1)]
        hits = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
        assert [hit > 0 for hit in hits] == [False, True, False]
        assert send_honest_traffic(server, 8).keys() - {"left"} == {200}
        assert incidents(server) == []
    assert (violations_in(prefill), violations_in(decode)) == before


@pytest.mark.parametrize("name", ["sglang"], indirect=True)
def test_the_incidents_split_is_refused_at_admission(worker):
    prefill, decode = map(worker, ["small prefill", "decode"])
    prefill.plant(SHORT_TRANSFER)
    with gateway({"m": upstream("sglang", decode, prefill_urls=[prefill.origin])}) as server:

        def causes():
            return {one["url"]: one["cause"] for one in listed(server)["replicas"]}

        cause = eventually(lambda: causes().get(prefill.origin), patience=300)
        assert f"holds only {SMALL_POOL} tokens of a context of {CONTEXT}" in cause
        assert bystanders_reply(caller_of(server), "refused").status == 503


@pytest.mark.parametrize("name", ["sglang"], indirect=True)
def test_if_admission_let_it_in_the_guard_would_stop_it(worker):
    prefill, decode = map(worker, ["small prefill", "decode"])
    before = Counter(violations_in(decode))
    settings = {"prefill_urls": [prefill.origin], "replay": 0}
    with serving("sglang", decode, command=altered(WITHOUT_LENGTH_CHECKS), **settings) as server:
        leave_a_secret(caller_of(server))
        prefill.plant(SHORT_TRANSFER)
        reply = bystanders_reply(caller_of(server), "admitted")
        assert (reply.status, reply.text) == (503, "")
        assert Counter(violations_in(decode)) - before == {"transfer": 1}
        (incident,) = eventually(lambda: incidents(server))
        assert (incident["detector"], incident["replica"]) == ("violation", decode.origin)
        assert "quarantined" in call(server, TEXT, {"prompt": "Hello"}).text
