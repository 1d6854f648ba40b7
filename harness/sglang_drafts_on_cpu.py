"""Lets SGLang speculate on a CPU. It runs in the engine's environment, with the lab's plugin.

Its plain PyTorch attention knows nothing of drafts, so this adds that. Trees are built and verified
by SGLang's own Triton kernels, interpreted. The workers, the allocator and the pools are unchanged.
"""

import torch
from sglang.kernels.ops.speculative import cache_locs, spec_tree
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.speculative import eagle_utils
from sglang.srt.speculative.draft_utils import DraftBackendFactory


def attend(backend, layer, queries, slots, mask=None):
    cache = backend.kv_layers.read(layer.layer_id)
    keys, values = (part[slots].transpose(0, 1) for part in (cache.key(), cache.value()))
    queries = queries.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim).transpose(0, 1)
    attention = torch.nn.functional.scaled_dot_product_attention
    output = attention(queries, keys, values, mask, scale=layer.scaling, enable_gqa=True)
    return output.transpose(0, 1).flatten(1)


def store(backend, layer, batch, keys, values):
    backend.kv_layers.layer(layer.layer_id).store(
        layer, KVWriteLoc(batch.out_cache_loc), keys, values
    )


def verify(backend, q, k, v, layer, batch, save_kv_cache=True):
    """Each draft sees its request's rows, and its own ancestors."""
    store(backend, layer, batch, k, v)
    width = batch.spec_info.draft_token_num
    lengths = (batch.seq_lens + width).tolist()
    sizes = [width * length for length in lengths]
    masks = batch.spec_info.custom_mask[: sum(sizes)].split(sizes)
    table = backend.req_to_token_pool.req_to_token[batch.req_pool_indices]
    parts = zip(q.split(width), table, lengths, masks, strict=True)
    return torch.cat(
        [attend(backend, layer, q, row[:n], mask.view(width, n)) for q, row, n, mask in parts]
    )


def forward_extend(backend, q, k, v, layer, batch, *args, **kwargs):
    run = verify if batch.forward_mode.is_target_verify() else sound_extend
    return run(backend, q, k, v, layer, batch, *args, **kwargs)


class DraftStep(TorchNativeAttnBackend):
    """Each branch sees its request's rows, and those that it has drafted so far."""

    def forward_decode(self, q, k, v, layer, batch, save_kv_cache=True):
        store(self, layer, batch, k, v)
        self.drafted[self.step] = batch.out_cache_loc
        branches = torch.stack(self.drafted[: self.step + 1], dim=1)
        topk = len(branches) // len(batch.seq_lens)
        table = self.req_to_token_pool.req_to_token[batch.req_pool_indices]
        prefixes = [row[:length] for row, length in zip(table, batch.seq_lens, strict=True)]
        slots = [torch.cat([prefixes[i // topk], own]) for i, own in enumerate(branches)]
        return torch.cat([attend(self, layer, *one) for one in zip(q, slots, strict=True)])


class DraftSteps:
    def __init__(self, factory):
        self.attn_backends = []
        drafted = [None] * factory.speculative_num_steps
        for step in range(factory.speculative_num_steps - 1):
            self.attn_backends.append(backend := DraftStep(factory.draft_model_runner))
            backend.step = step
            backend.drafted = drafted

    def init_forward_metadata(self, batch):
        pass


sound_extend = TorchNativeAttnBackend.forward_extend
TorchNativeAttnBackend.forward_extend = forward_extend
DraftBackendFactory.create_decode_backend = lambda factory: DraftSteps(factory)
DraftBackendFactory.create_draft_extend_backend = lambda factory: None
# On that device, these use Triton alone. Drafts are then verified greedily, at any temperature.
for module in (cache_locs, spec_tree, eagle_utils):
    module._is_xpu = True
