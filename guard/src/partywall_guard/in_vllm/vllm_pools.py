"""Makes a pool of each of vLLM's cache groups. They overlay the same blocks, so share owners."""

from typing import Any

import torch
from torch import Tensor

from partywall_guard.hooks import refuse_features
from partywall_guard.paged_memory import (
    SAMPLE_BYTES,
    LayerView,
    PagedMemory,
    UncoveredError,
    as_integers,
)
from partywall_guard.pools import KVPool, StatePool
from partywall_guard.step import NOBODY

_NAMES = {"FullAttentionSpec": "paged", "MLAAttentionSpec": "mla", "SlidingWindowSpec": "window"}


def find_pools(runner: Any) -> list[StatePool]:
    blocks = runner.kv_cache_config.num_blocks
    owners = torch.full((blocks,), NOBODY, device=runner.device)
    modules = runner.compilation_config.static_forward_context
    drafts = _draft_layers(runner)
    config = runner.vllm_config
    pools: list[StatePool] = []
    for group in runner.kv_cache_config.kv_cache_groups:
        spec = group.kv_cache_spec
        if type(spec).__name__ == "UniformTypeKVCacheSpecs":
            spec = _spec_of_all(spec, drafts)
        layers = [modules[name] for name in group.layer_names if name not in drafts]
        drafters = [modules[name] for name in group.layer_names if name in drafts]
        kind = type(spec).__name__
        partial = kind in ("MambaSpec", "SlidingWindowSpec")
        refuse_features(
            {
                "a cache group of draft layers alone": not layers,
                "speculation beside recurrent state": kind == "MambaSpec"
                and config.speculative_config,
                "a KV connector beside windows or recurrent state": partial
                and config.kv_transfer_config,
            }
        )
        if kind == "MambaSpec":
            parts = [_by_block(part, blocks) for layer in layers for part in layer.kv_cache]
            pools.append(StatePool("state", PagedMemory(parts), spec.block_size, owners))
        elif kind in _NAMES:
            refuse_features({"rows that hold several tokens": spec.tokens_per_state != 1})
            window = spec.sliding_window - 1 if kind == "SlidingWindowSpec" else None
            sampled = _sampled(layers, blocks, spec.block_size, runner.model_config.dtype)
            buffers = [layer.pages for layer in sampled]
            buffers += [_by_block(drafter.kv_cache, blocks) for drafter in drafters]
            name = _NAMES[kind] + ("+draft" if drafters else "")
            pools.append(
                KVPool(name, PagedMemory(buffers, sampled), spec.block_size, owners, window)
            )
        else:
            raise UncoveredError(f"it does not cover a {kind}")
    if not pools:
        raise UncoveredError("it does not cover a model with no KV cache")
    return pools


def _draft_layers(runner: Any) -> set[str]:
    """They run after a step is checked, and rewrite their rows, so those are not sealed."""
    if speculator := getattr(runner, "speculator", None):  # of the second model runner
        return set(speculator.draft_attn_layer_names)
    return set(getattr(getattr(runner, "drafter", None), "_draft_attn_layer_names", ()))


def _spec_of_all(group: Any, drafts: set[str]) -> Any:
    """A draft model's rows may have another size than the target's, which must be all alike."""
    first, *others = (spec for name, spec in group.kv_cache_specs.items() if name not in drafts)
    refuse_features({"layers whose rows differ in size": any(spec != first for spec in others)})
    return first


def _by_block(cache: Tensor, blocks: int) -> Tensor:
    """A kernel's blocks can be smaller than the scheduler's."""
    return cache.view(blocks, len(cache) // blocks, *cache.shape[1:])


def _sampled(
    modules: list[Any], blocks: int, block_size: int, dtype: torch.dtype
) -> list[LayerView]:
    offsets: dict[object, Tensor] = {}
    layers = []
    for module in modules:
        if getattr(module, "kv_sharing_target_layer_name", None):
            continue
        pages = _by_block(module.kv_cache, blocks)
        layout = (type(module.impl), pages.shape, pages.stride())
        if layout not in offsets:
            offsets[layout] = _find_rows(module, pages, block_size, dtype)
        layers.append(LayerView(pages, offsets[layout]))
    return layers


def _find_rows(module: Any, pages: Tensor, block_size: int, dtype: torch.dtype) -> Tensor:
    """Each back end packs a block in its own way, so this watches its kernel write to block 1.

    One write covers the rows whose number has one bit set. So the writes that touch an element
    spell its row's number.
    """
    block = as_integers(pages)[1]
    numbers = torch.arange(1, block_size + 1)
    found = torch.zeros(block.shape, dtype=torch.int64)
    for bit in range(block_size.bit_length()):
        block.zero_()
        slots = block_size - 1 + numbers[numbers >> bit & 1 == 1]
        _write_ones(module, slots.to(pages.device), dtype)
        found |= (block != 0).cpu().long() << bit
    block.zero_()
    offsets = (torch.ones(block.shape).nonzero() * torch.tensor(block.stride())).sum(1)
    width = SAMPLE_BYTES // pages.element_size()
    rows = [offsets[found.flatten() == number] for number in numbers]
    if len({len(row) for row in rows}) != 1 or len(rows[0]) < width:
        raise UncoveredError(f"it cannot find the rows that {type(module.impl).__name__} writes")
    return torch.stack([row.sort().values[-width:] for row in rows])


def _write_ones(module: Any, slots: Tensor, dtype: torch.dtype) -> None:
    def ones(*shape: int) -> Tensor:
        return torch.ones((len(slots), *shape), dtype=dtype, device=slots.device)

    cache = module.kv_cache
    if hasattr(module, "kv_lora_rank"):
        latents = (ones(module.kv_lora_rank), ones(1, module.qk_rope_head_dim))
        module.impl.do_kv_cache_update(
            *latents, cache, slots, module.kv_cache_dtype, module._k_scale
        )
    else:
        keys = ones(module.num_kv_heads, module.head_size)
        values = ones(module.num_kv_heads, module.head_size_v)
        module.impl.do_kv_cache_update(module, keys, values, cache, slots)
