"""SGLang's and vLLM's published recipes for GLM-5.3, each as the gateway sees it.

Recipes that differ only in flags for the GPU are one case. docs/deployment.md lists them, and the
tests that run each mode on a real engine.
"""

from contextlib import ExitStack

import pytest

from tests.support.clients import cached_tokens, call, fresh_text, sdk, user
from tests.support.fleet_stand_ins import Sglang, Vllm
from tests.support.fleets import table_for, watched
from tests.support.marks import briefly_only
from tests.support.stand_in import CONTEXT


def eagle(steps):
    flags = f"--speculative-algorithm EAGLE --speculative-num-steps {steps}"
    return f"{flags} --speculative-eagle-topk 1 --speculative-num-draft-tokens {steps + 1}"


def with_dp(ranks):
    return f"--tp {ranks} --dp {ranks} --enable-dp-attention"


def sglang(flags):
    return lambda tiny: ([Sglang(tiny, flags)], [])


def sglang_split(flags):
    return lambda tiny: [
        [Sglang(tiny, f"{flags} --disaggregation-mode {role}")] for role in ("decode", "prefill")
    ]


def vllm(*nodes, **options):
    return lambda tiny: ([Vllm(tiny, ranks, **options) for ranks in nodes or [[0]]], [])


def vllm_split(tiny):
    return [[Vllm(tiny, connector=True, drafts="mtp")] for _ in range(2)]


# Each with the replicas that it makes, and the tokens that it reserves.
RECIPES = {
    "SGLang low-latency": (sglang(f"--tp 8 {eagle(5)}"), 1, 6),
    "SGLang balanced, BF16": (sglang(f"--tp 8 {eagle(1)}"), 1, 2),
    "SGLang high-throughput, FP8": (sglang(f"{with_dp(8)} {eagle(1)}"), 8, 2),
    "SGLang balanced, NVFP4": (sglang(f"{with_dp(4)} {eagle(2)}"), 4, 3),
    "SGLang high-throughput, NVFP4": (sglang(with_dp(8)), 8, 0),
    "SGLang high-throughput, BF16 or AMD": (sglang("--tp 8"), 1, 0),
    "SGLang split": (sglang_split(f"--tp 8 {eagle(5)}"), 2, 6),
    "SGLang split, with ranks": (sglang_split(f"{with_dp(2)} {eagle(1)}"), 4, 2),
    "vLLM with MTP": (vllm(drafts="mtp"), 1, 0),
    "vLLM tensor, expert or pipeline parallel": (vllm(), 1, 0),
    "vLLM data parallel, on two nodes": (vllm([0, 1], [2, 3]), 4, 0),
    "vLLM split": (vllm_split, 2, 0),
}
BRIEF = ["SGLang low-latency", "SGLang split, with ranks", "vLLM split"]
each_recipe = pytest.mark.parametrize("recipe", briefly_only(BRIEF, of=RECIPES))


@pytest.fixture(scope="module")
def server(tiny, tiny_folder, long):
    """One gateway, with a model for each recipe."""
    with ExitStack() as stack:
        fleets = {name: RECIPES[name][0](tiny) for name in (RECIPES if long else BRIEF)}
        models = {name: table_for(stack, tiny, tiny_folder, *one) for name, one in fleets.items()}
        running = stack.enter_context(watched(tiny, models))
        running.fleets = fleets
        yield running


@each_recipe
def test_every_rank_and_worker_is_admitted(server, recipe):
    assert server.states(recipe) == ["serving"] * RECIPES[recipe][1], server.view(recipe)
    for engine in (engine for half in server.fleets[recipe] for engine in half):
        long_prompts = [one for one in engine.served if len(str(one.body)) > CONTEXT]
        assert {one.rank for one in long_prompts} == set(range(engine.ranks))


@each_recipe
def test_a_reply_may_take_all_that_the_engine_leaves(server, recipe):
    context = CONTEXT - RECIPES[recipe][2]
    assert sdk(server).models.retrieve(recipe).max_model_len == context
    request = {"model": recipe, "prompt": [7] * (context - 20), "ignore_eos": True}
    reply = call(server, "/v1/completions", request | {"max_tokens": 20})
    assert reply.json()["usage"]["total_tokens"] == context
    too_long = call(server, "/v1/completions", request | {"max_tokens": 21})
    assert too_long.json()["error"]["code"] == "context_length_exceeded"
    # With no limit, the gateway asks for the rest of the context.
    stream = sdk(server).chat.completions.create(model=recipe, messages=user("Hi"), stream=True)
    with stream:
        assert next(stream).choices


@each_recipe
def test_a_tenant_returns_to_its_own_cache_and_to_no_other(server, recipe):
    messages = user(fresh_text(60))
    first, *again = [cached_tokens(server, messages, model=recipe) for _ in range(4)]
    assert min(again) > first + 100
    assert cached_tokens(server, messages, key=1, model=recipe) < first + 32
