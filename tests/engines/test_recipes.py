"""The modes of the engines' published recipes, each behind a real gateway."""

from typing import NamedTuple

import pytest

from harness.peers import lab_engine, lab_worker
from partywall.lab.engine_scenarios import CONTEXT
from partywall_guard.step import DRILL_SALT
from tests.support.architectures import write_architecture, write_eagle_head
from tests.support.clients import call, user
from tests.support.engine_setups import (
    BUFFERS_BETWEEN_STAGES,
    ONLY_LOCAL_EXPERTS,
    add_to_the_plugin,
    drafting_flags,
    two_ranks,
    with_dp_attention,
    with_drafts,
)
from tests.support.honest_traffic import send_honest_traffic
from tests.support.published import incidents, listed
from tests.support.real_engines import TEXT, schedulers_of, serving, violations_in

pytestmark = [pytest.mark.engines, pytest.mark.long]

RANK = "X-data-parallel-rank"


class Recipe(NamedTuple):
    flags: str = ""
    ranks: int = 1  # data-parallel ones
    speculates: bool = False
    architecture: str = "dense"
    protection: str = "guarded"
    patch: str = ""  # for what the engine's CPU back end lacks


TWO_RANKS = "--data-parallel-size 2"
SHARDED = "--tensor-parallel-size 2"
DP_ATTENTION = f"{SHARDED} --attn-dp-size 2"
IN_BOTH = {
    "eagle": Recipe(speculates=True),
    "eagle on two ranks": Recipe(TWO_RANKS, 2, speculates=True),
    "data parallel": Recipe(TWO_RANKS, 2),
    "tensor parallel": Recipe(SHARDED),
}
ONLY_IN_SGLANG = {
    "dp attention": Recipe(DP_ATTENTION, 2, architecture="qwen"),
}
ONLY_IN_VLLM = {
    "expert parallel": Recipe(
        f"{SHARDED} --enable-expert-parallel", architecture="moe", patch=ONLY_LOCAL_EXPERTS
    ),
    "pipeline parallel": Recipe(
        "--pipeline-parallel-size 2", protection="partitioned", patch=BUFFERS_BETWEEN_STAGES
    ),
}
RECIPES = {"sglang": IN_BOTH | ONLY_IN_SGLANG, "vllm": IN_BOTH | ONLY_IN_VLLM}
CASES = [(name, mode) for name in RECIPES for mode in RECIPES[name]]


def setup_for(name, folder, recipe):
    """The engine's flags, and how to start it."""

    def alter(plugins):
        env = two_ranks(plugins) if recipe.flags else {}
        env |= with_dp_attention(plugins) if recipe.flags == DP_ATTENTION else {}
        add_to_the_plugin(plugins, recipe.patch)
        return env | (with_drafts(name, plugins) if recipe.speculates else {})

    model = write_architecture(folder / "target", recipe.architecture)
    flags = recipe.flags.split()
    if recipe.speculates:
        flags += drafting_flags(name, "eagle", write_eagle_head(folder / "head", model, name))
    return flags, {"guarded": True, "model": model, "dtype": "float32", "alter": alter}


def steps_of(engine):
    return [one["workers"][0]["counters"]["steps"] for one in schedulers_of(engine)]


def each_entry_is_its_ranks(engine, ranks):
    for rank in range(ranks):
        before = [one["drills"] for one in schedulers_of(engine)]
        drill = {"prompt": "Hello", "max_tokens": 1, "cache_salt": DRILL_SALT}
        assert call(engine, TEXT, drill, headers={RANK: str(rank)}).status_code >= 500
        before[rank] += 1
        assert [one["drills"] for one in schedulers_of(engine)] == before


def a_tenant_hits_only_its_own_cache(server, key):
    body = {"prompt": "The boat drifted down the river. " * 24, "max_tokens": 1}
    usages = [call(server, TEXT, body, key=key).json()["usage"] for _ in range(3)]
    hits = [usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in usages]
    assert hits == [False, True, True]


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


def honest_traffic_is_answered(server, name, recipe):
    # vLLM takes no bias while it speculates, and the gateway says so.
    refused = {"no logit_bias"} if name == "vllm" and recipe.speculates else set()
    assert send_honest_traffic(server, 12).keys() - {"left"} == {200} | refused


@pytest.mark.parametrize(("name", "mode"), CASES, indirect=["name"])
def test_a_recipe_serves_behind_the_gateway(name, mode, tmp_path):
    recipe = RECIPES[name][mode]
    is_guarded = recipe.protection == "guarded"
    flags, options = setup_for(name, tmp_path, recipe)
    with lab_engine(name, *flags, **options) as engine:
        if is_guarded:
            each_entry_is_its_ranks(engine, recipe.ranks)
        with serving(name, engine, require_guard=is_guarded, replay=0) as server:
            places = [f"#rank={rank}" for rank in range(recipe.ranks)] if recipe.ranks > 1 else [""]
            replicas = [(one["url"], one["protection"]) for one in listed(server)["replicas"]]
            assert replicas == [(engine.origin + place, recipe.protection) for place in places]
            for key in range(4):
                before = steps_of(engine) if is_guarded else []
                a_tenant_hits_only_its_own_cache(server, key)
                if is_guarded:
                    assert sum(map(int.__ne__, steps_of(engine), before)) == 1
            replies_can_fill_the_context(server)
            honest_traffic_is_answered(server, name, recipe)
            assert (violations_in(engine), incidents(server)) == ({}, [])


def test_a_split_with_eagle_serves_behind_the_gateway(name, tmp_path):
    flags, options = setup_for(name, tmp_path, IN_BOTH["eagle"])
    with (
        lab_worker(name, "prefill", *flags, **options) as prefill,
        lab_worker(name, "decode", *flags, **options) as decode,
        serving(
            name, decode, prefill_urls=[prefill.origin], require_guard=True, replay=0
        ) as server,
    ):
        for key in range(2):
            a_tenant_hits_only_its_own_cache(server, key)
        replies_can_fill_the_context(server)
        honest_traffic_is_answered(server, name, IN_BOTH["eagle"])
        assert (violations_in(prefill), violations_in(decode), incidents(server)) == ({}, {}, [])
