"""A GGUF file's tensors, under the names that transformers has for them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from partywall.engine.checkpoint import UnsupportedModelError
from partywall.engine.gguf.architectures import architecture_of, head_size_in
from partywall.engine.gguf.file_header import ListedTensor, damaged, quoted
from partywall.engine.gguf.split_files import GgufFiles

ROPE_DIVISORS = "rope_freqs.weight"
_OUTSIDE_BLOCKS = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
_IN_A_BLOCK = re.compile(r"blk\.(0|[1-9][0-9]{0,3})\.(\w+)\.(weight|bias)")
_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_MOST_EXPERTS = 2**10


class RenamedTensor(NamedTuple):
    """One that a family may declare. Each of a stack of experts is one."""

    name: str
    path: Path
    listed: ListedTensor
    interleaved_head: int = 0  # a head's size, if its two halves were shuffled together


def renamed_tensors(files: GgufFiles) -> Iterator[RenamedTensor]:
    architecture, stated = architecture_of(files.metadata)
    modules = _MODULES | dict(architecture.modules)
    interleaved = head_size_in(stated) if architecture.pairs_neighbours else 0
    for path, listed in files.tensors.values():
        if listed.name in _OUTSIDE_BLOCKS:
            yield RenamedTensor(_OUTSIDE_BLOCKS[listed.name], path, listed)
        elif (found := _IN_A_BLOCK.fullmatch(listed.name)) and found[2] in modules:
            name = f"model.layers.{found[1]}.{modules[found[2]]}.{found[3]}"
            if "#" in name:
                yield from _experts(name, path, listed)
            else:
                is_rotated = found[2] in ("attn_q", "attn_k")
                yield RenamedTensor(name, path, listed, interleaved if is_rotated else 0)
        elif listed.name != ROPE_DIVISORS:
            raise UnsupportedModelError(f"{path}: unsupported tensor {quoted(listed.name)}")


def _experts(name: str, path: Path, stack: ListedTensor) -> Iterator[RenamedTensor]:
    if len(stack.shape) != 3 or stack.shape[0] > _MOST_EXPERTS:
        raise damaged(path, f"{stack.name} has the shape {list(stack.shape)}")
    first = stack._replace(shape=stack.shape[1:])
    for index in range(stack.shape[0]):
        expert = first._replace(start=first.start + index * first.size)
        yield RenamedTensor(name.replace("#", str(index)), path, expert)
