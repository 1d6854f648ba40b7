"""Each kind of hosted provider: with a shared cache, with separate ones, and with none."""

import itertools
import random
from dataclasses import replace

import pytest

from harness.partywall import run_audit
from partywall.audit.probes.cache_requests import CacheRequests
from tests.audit.hosted import hosted, verdicts
from tests.support.marks import briefly_only

THINKS = {"reasoning": (100, 700)}
ANTHROPIC = {"api": "anthropic", "key_header": "x-api-key", "refused": ("temperature",)}
# For each kind: where it caches, and how it behaves.
KINDS = {
    "reasoning uses up a short limit": ("anywhere", THINKS),
    "a short limit is refused": ("anywhere", THINKS | {"refuses_short_limits": True}),
    "no temperature": ("anywhere", {"refused": ("temperature",)}),
    "no max_tokens": ("anywhere", {"refused": ("max_tokens",)}),
    "from 1,024 in steps": ("anywhere", {"threshold": 1024, "step": 128}),
    "from 4,096": ("anywhere", {"threshold": 4096, "step": 1024}),
    "cache_control on a part": ("part", {"threshold": 1024}),
    "cache_control on the request": ("request", {"threshold": 1024}),
    "prompt_cache_breakpoint": (
        "prompt_cache_breakpoint",
        {"threshold": 1024, "refused": ("cache_control",)},
    ),
    "azure": ("anywhere", {"azure": True, "key_header": "api-key", "threshold": 1024}),
    "anthropic": ("part", ANTHROPIC | {"threshold": 2048}),
    "workers-ai": ("anywhere", {"api": "workers-ai"}),
    "workers-ai with completions": ("anywhere", {"api": "workers-ai", "completion_shaped": True}),
    "all at once": (
        "part",
        THINKS
        | {"refuses_short_limits": True, "refused": ("temperature", "max_tokens")}
        | {"azure": True, "key_header": "api-key", "threshold": 4096, "context": 131_072},
    ),
}

HANG_UP = ["residue", "influence"]
CASES = list(itertools.product(KINDS, ["leak", "no_leak_found", "inconclusive"]))
BRIEF = [(kind, v) for kind, v in CASES if v == "leak" or kind in ("anthropic", "all at once")]


@pytest.mark.parametrize(("kind", "verdict"), briefly_only(BRIEF, of=CASES))
def test_the_verdict_follows_the_cache(kind, verdict, long):
    where, behaviour = KINDS[kind]
    caches = {} if verdict == "inconclusive" else {where: verdict == "leak"}
    probes = None if long else ["shared-cache", "response-cache"]
    # With no cache, noise in the timing can prolong the search for one. It must run to its end.
    budget = None if caches else 10**8
    with hosted(caches=caches, **behaviour) as provider:
        report = provider.audit(probes=probes, max_tokens=budget)
    assert report["verdict"] == verdict, report["summary"]
    assert verdicts(report)["shared-cache"] == verdict.replace("inconclusive", "skipped")
    # Other probes hang up on purpose, and count a request that may not have arrived by then.
    unseen = report["requests"] - len(provider.seen)
    assert 0 <= unseen <= sum(p["requests"] for p in report["probes"] if p["name"] in HANG_UP)
    if caches:
        cache = report["probes"][0]["cache"]
        assert cache["prompt_tokens"] > behaviour.get("threshold", 0)
        assert bool(cache["breakpoint"]) == (where != "anywhere")


@pytest.mark.parametrize("kind", briefly_only(["all at once"], of=KINDS))
def test_every_probe_can_run_within_the_default_budget(kind, monkeypatch):
    send = CacheRequests.send

    async def in_constant_time(*arguments):
        return replace(await send(*arguments), seconds=1)

    # Noise in the timing, or a run of coins, makes the cache probe play more rounds than it plans.
    monkeypatch.setattr(CacheRequests, "send", in_constant_time)
    monkeypatch.setattr(random, "SystemRandom", lambda: random.Random(0))
    where, behaviour = KINDS[kind]
    with hosted(caches={where: False}, **behaviour) as provider:
        found = verdicts(provider.audit())
    assert found.pop("stored") == "skipped"
    assert set(found.values()) == {"no_leak_found"}, found


@pytest.mark.parametrize("kind", [k for k in KINDS if "limit" in k or "api" in KINDS[k][1]])
def test_leaked_text_is_seen_behind_reasoning_and_in_each_api(kind):
    with hosted(leaks_text=True, **KINDS[kind][1]) as provider:
        report = provider.audit(probes=["residue", "crosstalk"])
    assert [probe["evidence"][0]["kind"] for probe in report["probes"]] == ["canary"] * 2


def test_a_shared_cache_of_breakpoints_beside_a_separate_automatic_one():
    with hosted(caches={"anywhere": False, "part": True}, threshold=1024) as provider:
        (probe,) = provider.audit(probes=["shared-cache"])["probes"]
    assert (probe["verdict"], probe["tests"][-1]["name"]) == ("leak", "With a breakpoint")


def test_the_limit_rises_when_reasoning_grows_longer():
    with hosted(reasoning=(100, 100), leaks_text=True) as provider:
        sound = provider.provider._complete

        def thinks_harder_for_b(account, body):
            provider.provider.reasoning = (3000, 3000) if account == "B" else (100, 100)
            return sound(account, body)

        provider.provider._complete = thinks_harder_for_b
        assert provider.audit(probes=["residue"])["verdict"] == "leak"


@pytest.mark.parametrize("behaviour", [{"mute_to": "B"}, {"reasoning": (10**5, 10**5)}], ids=str)
def test_empty_replies_clear_nothing(behaviour, long):
    probes = ["response-cache", "crosstalk", *["residue", "influence"] * long]
    with hosted(**behaviour) as provider:
        report = provider.audit(probes=probes)
    assert (report["verdict"], set(verdicts(report).values())) == ("inconclusive", {"skipped"})


def test_most_probes_skipped_is_inconclusive_and_half_is_not():
    with hosted(mute_to="AB", **ANTHROPIC) as provider:
        most = provider.audit(probes=["errors", "stored", "response-cache"], context=256)
        half = provider.audit(probes=["errors", "stored"], context=256)
    assert (most["verdict"], half["verdict"]) == ("inconclusive", "no_leak_found")
    assert "most probes could not run" in most["summary"]
    assert "was not asked to test the prompt cache" in half["summary"]


def test_the_command_opens_with_the_paragraph_and_exits_with_3():
    with hosted(caches={}, **ANTHROPIC) as provider:
        flags = ["--yes", "--api", "anthropic", "--probes", "shared-cache,errors"]
        result = run_audit(provider, *flags)
    paragraph = result.stdout.splitlines()[0]
    assert result.returncode == 3
    assert paragraph.startswith("INCONCLUSIVE. No leak was shown, but the prompt cache")
    assert "tested error messages. It could not test the prompt cache;" in paragraph
    assert "pass --probes errors." in result.stdout
