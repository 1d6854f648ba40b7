"""The cache probes against simulated caches of large blocks, or with a threshold."""

import asyncio
import random

import pytest

from partywall.audit.budget import Budget
from partywall.audit.calls import CHAT, TEXT, Reply
from partywall.audit.probes.partition import Partition, check_partition
from partywall.audit.probes.shared_cache import SharedCacheProbe
from partywall.audit.results import ProbeResult
from partywall.audit.session import Endpoint, Session

TEMPLATE = 30


class Blocks:
    """A word is a token. As with speculative decoding, `redone` blocks are computed again."""

    def __init__(self, block, *, shared=False, redone=0, silent_on_a_miss=False, most=10**9):
        self.block = block
        self.shared = shared
        self.redone = redone
        self.silent_on_a_miss = silent_on_a_miss
        self.most = most
        self.seen = set()
        self.lengths = []

    async def send(self, call):
        body = call.body
        text = body.get("prompt") or " ".join(turn["content"] for turn in body["messages"])
        tokens = text.count(" ") + 1 + TEMPLATE * (call.path == CHAT)
        if tokens > self.most:
            return Reply(400)
        self.lengths.append(tokens)
        key = (self.shared or call.account, text[:40])
        blocks = max(0, (tokens - 2) // self.block - self.redone) * (key in self.seen)
        self.seen.add(key)
        cached = blocks * self.block or (None if self.silent_on_a_miss else 0)
        return Reply(200, 0.1, choices=1, prompt_tokens=tokens, cached_tokens=cached)


def session_with(engine, *, brief=False, context=131_072, **known):
    async def no_wait(seconds):
        pass

    measured = {"counts_tokens": True, "template_tokens": TEMPLATE, "tokens_per_word": 1}
    endpoint = Endpoint("m", context, **measured, **known)
    return Session(engine, endpoint, Budget(10**4, 10**9), random.Random(0), no_wait, brief=brief)


def partition(session, route=CHAT):
    found = asyncio.run(check_partition(session, route))
    return {Partition.SHARED: "leak", Partition.APART: "no_leak_found"}.get(found, "skipped")


def text_partition(session):
    return partition(session, TEXT)


def shared_cache(session):
    result = ProbeResult("", "")
    asyncio.run(SharedCacheProbe(session, result).run())
    return result.verdict


every_probe = pytest.mark.parametrize("probe", [partition, text_partition, shared_cache])
either_form = pytest.mark.parametrize("brief", [True, False])


@every_probe
@either_form
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("hinted", [True, False])
@pytest.mark.parametrize("block", [528, 2096, 4224])
def test_large_blocks_are_found_before_a_verdict(probe, brief, shared, hinted, block):
    engine = Blocks(block, shared=shared, redone=1, silent_on_a_miss=True)
    session = session_with(engine, brief=brief, cache_block=block if hinted else None)
    assert probe(session) == ("leak" if shared else "no_leak_found")
    assert 2 * block < session.endpoint.cached_length < (2.3 if hinted else 4.2) * block


@every_probe
@pytest.mark.parametrize("known", [{"cache_block": 2096}, {"cached_length": 4400}])
def test_what_is_known_spares_the_search(probe, known):
    engine = Blocks(2096)
    assert probe(session_with(engine, brief=True, **known)) == "no_leak_found"
    assert [tokens for tokens in engine.lengths if 64 < tokens <= 2 * 2096] == []


@pytest.mark.parametrize("hint", [None, 1, 16, 128])
def test_ordinary_blocks_take_ten_short_requests(hint):
    engine = Blocks(hint or 128)
    assert partition(session_with(engine, cache_block=hint)) == "no_leak_found"
    assert (len(engine.lengths), max(engine.lengths)) == (10, 202 + TEMPLATE)


@every_probe
@pytest.mark.parametrize(("context", "longest"), [(6000, 6000), (2**20, 32_900)])
def test_with_no_cache_the_search_ends_within_the_context(probe, context, longest):
    engine = Blocks(10**9)
    assert probe(session_with(engine, context=context)) == "skipped"
    assert longest - 200 < max(engine.lengths) < longest
    assert sum(engine.lengths) < 220_000


@every_probe
def test_a_refusal_ends_the_search_where_no_context_is_known(probe):
    assert probe(session_with(Blocks(10**9, most=8000), context=None)) == "skipped"


def test_an_engine_that_never_gives_a_count_is_told_from_one_that_never_hits():
    for silent, found in ((True, Partition.UNCOUNTED), (False, Partition.UNCACHED)):
        session = session_with(Blocks(10**9, silent_on_a_miss=silent), context=2048)
        assert asyncio.run(check_partition(session, CHAT)) is found
