"""What admission makes of splits, ranks, drafts, blocks and versions that are unsound."""

from contextlib import ExitStack

import pytest

from tests.support.clients import call, eventually
from tests.support.fleet_stand_ins import RankGuards, Sglang, Vllm
from tests.support.fleets import table_for, watched
from tests.support.marks import briefly_only
from tests.support.published import incidents
from tests.support.stand_in import CONTEXT

TEXT = "/v1/completions"
SMALL_POOL = 1400
KNOWN_BAD = [
    {"runtime": "vllm", "since": "0.40", "fixed_in": "0.41", "reason": "ours crashed"},
    {"runtime": "vllm", "since": "0.41", "reason": "it may be slow", "action": "warn"},
]


def half(tiny, role, **options):
    return Sglang(tiny, f"--disaggregation-mode {role}", **options)


def unsalted(engine, only_rank=0):
    engine.before = lambda rank, body: body.update(cache_salt="") if rank == only_rank else None
    return engine


def guarded(engine, **options):
    engine.guard = RankGuards(engine.ranks, **options)
    return engine


TOO_SMALL = f"holds only {SMALL_POOL} tokens of a context of {CONTEXT}"
SHARED = "one domain hits another's cache"
# Each gives decode workers or whole engines, and any prefill workers.
REFUSED = {
    "the incident's split": (
        lambda t: ([half(t, "decode")], [half(t, "prefill", pool=SMALL_POOL)]),
        f"prefill: it {TOO_SMALL}",
    ),
    "a small decode pool": (
        lambda t: ([half(t, "decode", pool=SMALL_POOL)], [half(t, "prefill")]),
        f"decode: it {TOO_SMALL}",
    ),
    "halves swapped": (lambda t: ([half(t, "prefill")], [half(t, "decode")]), "in prefill_urls"),
    "a whole engine as a half": (lambda t: ([half(t, "decode")], [Sglang(t)]), "a whole engine"),
    "no salt in prefill": (lambda t: ([half(t, "decode")], [unsalted(half(t, "prefill"))]), SHARED),
    "no salt in decode": (
        lambda t: ([unsalted(Vllm(t, connector=True))], [Vllm(t, connector=True)]),
        SHARED,
    ),
    "no connector": (lambda t: ([Vllm(t)], [Vllm(t)]), "NixlConnector"),
    "suffix drafts": (lambda t: ([Vllm(t, drafts="suffix")],), "max_cached_requests to 0"),
    "a store that the guard finds": (
        lambda t: ([guarded(Vllm(t), shared=["its drafts are shared; use --this"])],),
        "use --this",
    ),
    "no salt on large blocks": (lambda t: ([unsalted(Vllm(t, block=700))],), SHARED),
    "a known fault": (lambda t: ([Vllm(t, version="0.26.1")],), "105752); upgrade it to 0.30.0"),
    "the operator's own": (lambda t: ([Vllm(t, version="0.40.2+cpu")],), "ours crashed"),
}
SERVED = {
    "one unsalted rank": lambda t: ([unsalted(Sglang(t, "--dp 2"), only_rank=1)],),
    "one unguarded rank": lambda t: ([guarded(Sglang(t, "--dp 2"), harmless=[0])],),
    "large blocks": lambda t: ([Vllm(t, block=700, version="0.41.0")],),
    "one bad prefill worker": lambda t: (
        [half(t, "decode")],
        [unsalted(half(t, "prefill")), half(t, "prefill")],
    ),
}
BRIEF = [*(name for name in REFUSED if name != "no salt in decode"), "one unsalted rank"]


@pytest.fixture(scope="module")
def server(tiny, tiny_folder, long):
    makers = {name: make for name, (make, _) in REFUSED.items()} | SERVED
    with ExitStack() as stack:
        fleets = {name: makers[name](tiny) for name in (makers if long else BRIEF)}
        models = {name: table_for(stack, tiny, tiny_folder, *one) for name, one in fleets.items()}
        running = stack.enter_context(watched(tiny, models, known_bad=KNOWN_BAD))
        running.fleets = fleets
        yield running


def ask(server, model, prompt="a", **fields):
    return call(server, TEXT, {"model": model, "prompt": prompt, "max_tokens": 1, **fields})


@pytest.mark.parametrize("case", briefly_only([n for n in BRIEF if n in REFUSED], of=REFUSED))
def test_it_is_refused(server, case):
    assert set(server.states(case)) == {"refused"}
    assert REFUSED[case][1] in server.view(case)["cause"]
    assert ask(server, case).status_code == 503


def test_the_incidents_split_is_sent_no_prompt(server):
    (decode,), (prefill,) = server.fleets["the incident's split"]
    assert decode.served == prefill.served == []


def test_an_unsound_rank_gets_no_tenant_while_the_other_serves(server):
    ((engine,),) = server.fleets[case := "one unsalted rank"]
    replicas = server.view(case)["replicas"]
    assert [one["url"] for one in replicas] == [f"{engine.origin}#rank={n}" for n in range(2)]
    assert [one["state"] for one in replicas] == ["serving", "refused"]
    assert "--grammar-backend llguidance" in str(replicas[0]["warnings"])
    for session in range(12):
        assert ask(server, case, "mine", cache_salt=str(session)).status_code == 200
    assert {one.rank for one in engine.served if one.body.get("prompt") == "mine"} == {0}


@pytest.mark.long
def test_each_rank_is_attested_and_watched_alone(server):
    ((engine,),) = server.fleets[case := "one unguarded rank"]
    replicas = server.view(case)["replicas"]
    assert [one["protection"] for one in replicas] == ["partitioned", "guarded"]
    assert "xgrammar" not in str(replicas[1]["warnings"])
    engine.guard.counts[1]["violations"] += 1
    (incident,) = eventually(lambda: incidents(server))
    assert incident["replica"] == f"{engine.origin}#rank=1"


@pytest.mark.long
def test_large_blocks_are_probed_past_and_a_doubt_is_only_a_warning(server):
    (replica,) = server.view("large blocks")["replicas"]
    assert (replica["state"], replica["cache_block"]) == ("serving", 700)
    assert "in version 0.41.0, it may be slow; no fix is known" in replica["warnings"]


@pytest.mark.long
def test_a_sound_worker_is_not_refused_for_its_partners_fault(server):
    case = "one bad prefill worker"
    eventually(lambda: server.states(case) == ["serving", "refused", "serving"])
    assert ask(server, case).status_code == 200
