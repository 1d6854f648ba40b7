"""Divides memory so that the shared prompts, every reserve and one full context always fit."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from partywall.engine.page_budget import most_pages, pages_for_a_reserved_page
from partywall.errors import SetupError
from partywall.isolation.layout import PAGE_TOKENS, PageLayout, pages_for

MB = 2**20
_DEFAULT_CACHE = 2048 * MB
# Python, the tokenizer, and a step's scratch and logits.
_OVERHEAD = 200 * MB


@dataclass(frozen=True)
class PoolPlan:
    pages: int
    context: int
    reservable_pages: int  # each with its share of side pages


def reserved_pages(reserves: Iterable[int]) -> int:
    return sum(map(pages_for, reserves))


def cache_bytes(
    name: str, cache_mb: int | None, weights: int, available: int, narrower: Mapping[str, int]
) -> int:
    """`narrower` has the size of the weights in other modes, widest first."""
    spare = available - weights - _OVERHEAD
    cache = min(_DEFAULT_CACHE, spare // 2) if cache_mb is None else cache_mb * MB
    if 0 < cache <= spare:
        return cache
    spare_in = {mode: spare + weights - size for mode, size in narrower.items()}
    if spare >= MB:
        remedy = f"it would fit with --cache-mb {spare // MB} or less"
    elif mode := next((mode for mode, left in spare_in.items() if left >= MB), None):
        remedy = (
            f"it would fit with --weights {mode} and a cache of {spare_in[mode] // MB} MB or less"
        )
    else:
        *_, (mode, size) = narrower.items()
        remedy = (
            f"even with --weights {mode} it needs more than {(size + _OVERHEAD) // MB} MB, so "
            f"choose a model of under {max(0, available - _OVERHEAD) // 10**6} million parameters, "
            "or an upstream runtime"
        )
    caching = f", {cache_mb} MB of cache" if cache_mb else ""
    raise SetupError(
        f"not enough memory for {name}: it needs {weights // MB} MB of weights{caching} and "
        f"{_OVERHEAD // MB} MB to work in, and {max(0, available) // MB} MB is available; {remedy}"
    )


def plan_pool(
    name: str,
    *,
    cache: int,
    layout: PageLayout,
    context: int | None,
    model_context: int,
    shared_pages: int,
    reserved_pages: int,
) -> PoolPlan:
    """Without a stated context, offer as much of the model's as the pool can hold."""
    if context is not None and context > model_context:
        raise SetupError(f"a context of {context} is more than {name} has: {model_context} tokens")
    page_bytes = 2 * layout.f16_per_page
    pages = cache // page_bytes
    rate = pages_for_a_reserved_page(layout)
    set_aside = shared_pages + reserved_pages * rate
    lengths = range(1, model_context + 1)
    fitting = bisect_right(lengths, pages - set_aside, key=partial(most_pages, layout))
    offered = context or fitting or min(model_context, PAGE_TOKENS)
    if offered > fitting:
        needed = (most_pages(layout, offered) + set_aside) * page_bytes
        needs = [f"a context of {offered} tokens"]
        if shared_pages:
            needs.append(f"shared prompts of {shared_pages * page_bytes / MB:.1f} MB")
        if reserved_pages:
            needs.append(f"tenants' reserves of {reserved_pages * PAGE_TOKENS}")
        shorter = f", or lower --context to {fitting}" if fitting else ""
        raise SetupError(
            f"a cache of {cache // MB} MB is too small for {name}: it takes {-(-needed // MB)} MB "
            f"to hold {' and '.join(needs)}; raise --cache-mb{shorter}"
        )
    return PoolPlan(pages, offered, (pages - shared_pages - most_pages(layout, offered)) // rate)
