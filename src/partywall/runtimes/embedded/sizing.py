"""Divides memory so that the shared prompts, every reserve and one full context always fit."""

from collections.abc import Iterable
from dataclasses import dataclass

from partywall.errors import SetupError
from partywall.isolation.layout import PAGE_TOKENS, pages_for

MB = 2**20
_DEFAULT_CACHE = 2048 * MB
# Python, the tokenizer, and a step's scratch and logits.
_OVERHEAD = 200 * MB


@dataclass(frozen=True)
class PoolPlan:
    pages: int
    context: int
    reservable_pages: int


def reserved_pages(reserves: Iterable[int]) -> int:
    return sum(map(pages_for, reserves))


def cache_bytes(name: str, cache_mb: int | None, weights: int, available: int) -> int:
    spare = available - weights - _OVERHEAD
    cache = min(_DEFAULT_CACHE, spare // 2) if cache_mb is None else cache_mb * MB
    if not 0 < cache <= spare:
        caching = f", {cache_mb} MB of cache" if cache_mb else ""
        raise SetupError(
            f"not enough memory for {name}: it needs {weights // MB} MB of weights{caching} and "
            f"{_OVERHEAD // MB} MB to work in, and {max(0, available) // MB} MB is available"
        )
    return cache


def plan_pool(
    name: str,
    *,
    cache: int,
    page_bytes: int,
    context: int | None,
    model_context: int,
    shared_pages: int,
    reserved_pages: int,
) -> PoolPlan:
    """Without a stated context, offer as much of the model's as the pool can hold."""
    if context is not None and context > model_context:
        raise SetupError(f"a context of {context} is more than {name} has: {model_context} tokens")
    pages = cache // page_bytes
    open_pages = pages - shared_pages - reserved_pages
    offered = context or min(model_context, max(1, open_pages) * PAGE_TOKENS)
    if pages_for(offered) > open_pages:
        needed = (pages_for(offered) + shared_pages + reserved_pages) * page_bytes
        needs = [f"a context of {offered} tokens"]
        if shared_pages:
            needs.append(f"shared prompts of {shared_pages * PAGE_TOKENS}")
        if reserved_pages:
            needs.append(f"tenants' reserves of {reserved_pages * PAGE_TOKENS}")
        raise SetupError(
            f"a cache of {cache // MB} MB is too small for {name}: it takes {-(-needed // MB)} MB "
            f"to hold {' and '.join(needs)}; raise --cache-mb"
        )
    return PoolPlan(pages, offered, pages - shared_pages - pages_for(offered))
