"""The modes of the engines' published recipes, each behind a real gateway."""

from contextlib import contextmanager

import pytest

from harness.peers import lab_engine
from partywall.lab.engine_scenarios import CONTEXT
from partywall_guard.step import DRILL_SALT
from tests.support.architectures import write_architecture, write_eagle_head
from tests.support.clients import call, user
from tests.support.engine_setups import drafting_flags, two_ranks, with_drafts
from tests.support.real_engines import (
    TEXT,
    incidents,
    listed,
    schedulers_of,
    serving,
    violations_in,
)

pytestmark = [pytest.mark.engines, pytest.mark.long]

RANK = "X-data-parallel-rank"
# Whether it speculates, and its data-parallel ranks.
RECIPES = {"low latency": (True, 1), "balanced": (True, 2), "high throughput": (False, 2)}


@contextmanager
def engine_for(name, folder, speculates, ranks):
    def alter(plugins):
        cores = two_ranks(plugins) if ranks > 1 else {}
        return cores | (with_drafts(name, plugins) if speculates else {})

    model = write_architecture(folder / "target", "dense")
    flags = ["--data-parallel-size", ranks]
    if speculates:
        flags += drafting_flags(name, "eagle", write_eagle_head(folder / "head", model, name))
    with lab_engine(name, *flags, guarded=True, model=model, dtype="float32", alter=alter) as one:
        yield one


def steps_of(engine):
    return [one["workers"][0]["counters"]["steps"] for one in schedulers_of(engine)]


def each_entry_is_its_ranks(engine, ranks):
    for rank in range(ranks):
        before = [one["drills"] for one in schedulers_of(engine)]
        drill = {"prompt": "Hello", "max_tokens": 1, "cache_salt": DRILL_SALT}
        assert call(engine, TEXT, drill, headers={RANK: str(rank)}).status_code >= 500
        before[rank] += 1
        assert [one["drills"] for one in schedulers_of(engine)] == before


def a_tenant_keeps_to_one_rank_and_one_cache(server, engine):
    body = {"prompt": "The boat drifted down the river. " * 24, "max_tokens": 1}
    for key in range(4):
        before = steps_of(engine)
        usages = [call(server, TEXT, body, key=key).json()["usage"] for _ in range(3)]
        hits = [usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in usages]
        assert hits == [False, True, True]
        assert sum(map(int.__ne__, steps_of(engine), before)) == 1


def replies_can_fill_the_context(server):
    """Drafts are reserved beyond the reply, and the engine counts them against its context."""
    chat = {"messages": user("word " * (CONTEXT - 64)), "ignore_eos": True}
    unlimited = call(server, "/v1/chat/completions", chat)
    assert unlimited.status_code == 200, unlimited.text
    usage = unlimited.json()["usage"]
    assert usage["total_tokens"] > CONTEXT - 16
    to_the_brim = chat | {"max_tokens": usage["completion_tokens"]}
    assert (
        call(server, "/v1/chat/completions", to_the_brim).json()["usage"]["total_tokens"]
        == (usage["total_tokens"])
    )


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_serves_behind_the_gateway(name, recipe, tmp_path):
    speculates, ranks = RECIPES[recipe]
    with engine_for(name, tmp_path, speculates, ranks) as engine:
        each_entry_is_its_ranks(engine, ranks)
        with serving(name, engine, require_guard=True, replay=0) as server:
            places = [f"#rank={rank}" for rank in range(ranks)] if ranks > 1 else [""]
            replicas = [(one["url"], one["protection"]) for one in listed(server)["replicas"]]
            assert replicas == [(engine.origin + place, "guarded") for place in places]
            a_tenant_keeps_to_one_rank_and_one_cache(server, engine)
            replies_can_fill_the_context(server)
            assert (violations_in(engine), incidents(server)) == ({}, [])
