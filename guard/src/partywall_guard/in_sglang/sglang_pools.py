"""Finds SGLang's pools. Only classes whose every buffer is known are taken: no subclass is."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from partywall_guard.hooks import refuse_features
from partywall_guard.paged_memory import LayerView, PagedMemory, UncoveredError
from partywall_guard.pools import KVPool, StatePool


class SglangPools(NamedTuple):
    full: KVPool
    window: KVPool | None = None  # its slots are those of `full`, translated
    state: StatePool | None = None


def find_pools(runner: Any, drafters: Sequence[Any] = ()) -> SglangPools:
    """`drafters` are the draft model's runners. Their rows lie at the target's slots."""
    cache = runner.token_to_kv_pool
    drafts = [kv_pool(drafter.token_to_kv_pool) for drafter in drafters]
    match type(cache).__name__:
        case "SWAKVPool":
            refuse_features({"chunked attention": runner.model_config.attention_chunk_size})
            # Models differ on whether their window counts the token itself.
            window = kv_pool(cache.swa_kv_pool, runner.sliding_window_size - 1)
            return SglangPools(kv_pool(cache.full_kv_pool, drafts=drafts), window)
        case "HybridLinearKVPool":
            refuse_features({"speculation beside recurrent state": drafts})
            state = runner.token_to_kv_pool_allocator.state
            refuse_features({"state outside the Mamba pool": state.ckpt_pool or state.own_state})
            return SglangPools(kv_pool(cache.full_kv_pool), state=state_pool(cache.mamba_pool))
    return SglangPools(kv_pool(cache, drafts=drafts))


def kv_pool(cache: Any, window: int | None = None, drafts: Sequence[KVPool] = ()) -> KVPool:
    def paged(buffer: Tensor) -> Tensor:
        if getattr(cache, "use_hnd", False):
            return buffer.transpose(1, 2)
        pages = len(buffer) // cache.page_size
        return buffer[: pages * cache.page_size].view(pages, cache.page_size, *buffer.shape[1:])

    match kind := type(cache).__name__:
        case "MHATokenToKVPool":
            vectorised = cache.kv_cache_layout == "vectorized_5d"
            refuse_features({"4-bit KV": cache.is_quantized_kv_cache, "5D KV": vectorised})
            name = "paged"
            sampled = [paged(buffer) for buffer in cache.v_buffer]
            others = [paged(buffer) for buffer in cache.k_buffer]
        case "MLATokenToKVPool" | "DSATokenToKVPool":
            name = "mla"
            # A layer that shares another's rows has an empty buffer.
            sampled = [paged(buffer) for buffer in cache.kv_buffer if len(buffer)]
            others = []
            if kind == "DSATokenToKVPool":
                refuse_features({"pooled index keys": cache.index_kpool != 1})
                others = [buffer for buffer in cache.index_key_cache.buffer if len(buffer)]
        case _:
            raise UncoveredError(f"it does not cover a {kind}")
    for draft in drafts:
        fits = draft.page_size == cache.page_size and draft.memory.pages >= len(sampled[0])
        refuse_features({"a draft pool that has slots of its own": not fits})
        others += draft.memory.buffers
    name += "+draft" if drafts else ""
    memory = PagedMemory(sampled + others, [LayerView.token_major(pages) for pages in sampled])
    return KVPool(name if window is None else "window", memory, cache.page_size, window=window)


def state_pool(cache: Any) -> StatePool:
    state = cache.mamba_cache
    extra = type(cache).__name__ != "MambaPool" or cache._slot_siblings
    refuse_features({"extra state": extra, "ReplaySSM": cache.replayssm_write_pos is not None})
    buffers = [part.transpose(0, 1) for part in (*state.conv, state.temporal) if part.numel()]
    return StatePool("state", PagedMemory(buffers), page_size=1)
