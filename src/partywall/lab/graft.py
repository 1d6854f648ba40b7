"""Rewrites the lab's Llama as a Qwen3.5 mixture, for faults in layers that a Llama lacks.

Its attention and MLPs compute what they did, so it still talks, and can repeat a canary. The delta
nets are new, with small random weights: their state moves its logprobs, but spells nothing.
"""

import json
import math
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from partywall.engine.checkpoint import read_json
from partywall.engine.families import read_model_spec
from partywall.engine.weight_loader import find_slices
from partywall.json_values import Json

Tensors = dict[str, NDArray[np.float32]]

_BLOCKS_FOR_A_DELTA_NET = 10
_DELTA_HEADS = 4
_DELTA_HEAD_SIZE = 64
_DELTA_LOUDNESS = 1
# What is this small has a mean square far below a norm's epsilon, so the norm only scales it.
_TOO_SMALL_TO_NORMALISE = 2**-20
_FILES_KEPT = ["generation_config.json", "special_tokens_map.json", "tokenizer*.json", "*.jinja"]


def write_graft(llama: Path, folder: Path) -> Path:
    """The same bits every time."""
    config = _grafted_config(read_json(llama / "config.json"))
    (folder / "config.json").write_text(json.dumps(config))
    for file in (file for pattern in _FILES_KEPT for file in llama.glob(pattern)):
        shutil.copyfile(file, folder / file.name)

    old = _tensors_of(llama)
    # Qwen3.5 stores a norm's weights less one.
    old |= {name: values - 1 for name, values in old.items() if name.endswith("norm.weight")}
    new = {name: values for name, values in old.items() if not name.startswith("model.layers.")}
    random = np.random.default_rng(0)
    kinds = config["layer_types"]
    for index, kind in enumerate(kinds):
        prefix = f"model.layers.{kinds[:index].count('full_attention')}."
        block = {n.removeprefix(prefix): old[n] for n in old if n.startswith(prefix)}
        if kind == "full_attention":
            parts = _gated_attention(block, config)
        else:  # it borrows the next block's shapes and norms, and its MLP adds nothing
            block["mlp.down_proj.weight"] = np.zeros_like(block["mlp.down_proj.weight"])
            parts = _delta_net(config["hidden_size"], random)
        parts |= _mixture(block, random) | {n: block[n] for n in block if "layernorm" in n}
        new |= {f"model.layers.{index}.{name}": values for name, values in parts.items()}
    save_file({name: _as_stored(name, new[name]) for name in new}, folder / "model.safetensors")
    return folder


def _grafted_config(llama: Json) -> Json:
    kinds = []
    for index in range(llama["num_hidden_layers"]):
        kinds += ["linear_attention"] * (index % _BLOCKS_FOR_A_DELTA_NET == 1) + ["full_attention"]
    return llama | {
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": len(kinds),
        "layer_types": kinds,
        "head_dim": llama["hidden_size"] // llama["num_attention_heads"],
        "partial_rotary_factor": 1,
        "linear_num_key_heads": _DELTA_HEADS,
        "linear_num_value_heads": _DELTA_HEADS,
        "linear_key_head_dim": _DELTA_HEAD_SIZE,
        "linear_value_head_dim": _DELTA_HEAD_SIZE,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": llama["intermediate_size"] // 3,
        "shared_expert_intermediate_size": llama["intermediate_size"] // 3,
    }


def _tensors_of(folder: Path) -> Tensors:
    slices = defaultdict(list)
    for rows in find_slices(folder, read_model_spec(folder)):
        slices[rows.tensor].append(rows)
    return {
        tensor.name: np.concatenate([rows.read() for rows in parts]).reshape(tensor.shape)
        for tensor, parts in slices.items()
    }


def _gated_attention(block: Tensors, config: Json) -> Tensors:
    """Qwen3.5 normalises queries and keys, and gates each head. Here both are undone."""
    size = config["head_dim"]
    hidden = config["hidden_size"]
    queries = block["self_attn.q_proj.weight"].reshape(-1, size, hidden)
    with_gates = np.concatenate([queries, np.zeros_like(queries)], axis=1).reshape(-1, hidden)
    restoring = math.sqrt(config["rms_norm_eps"]) / _TOO_SMALL_TO_NORMALISE
    norm = np.full(size, restoring - 1, np.float32)
    return {
        "self_attn.q_proj.weight": with_gates * _TOO_SMALL_TO_NORMALISE,
        "self_attn.k_proj.weight": block["self_attn.k_proj.weight"] * _TOO_SMALL_TO_NORMALISE,
        "self_attn.v_proj.weight": block["self_attn.v_proj.weight"],
        "self_attn.o_proj.weight": block["self_attn.o_proj.weight"] * 2,  # each gate is a half
        "self_attn.q_norm.weight": norm,
        "self_attn.k_norm.weight": norm,
    }


def _mixture(block: Tensors, random: np.random.Generator) -> Tensors:
    """A third of the MLP is the shared expert. Experts 0 and 1 are the rest, and so are 2 and 3.

    A random direction chooses between those pairs. Every part is weighed by a half.
    """
    gates = np.split(block["mlp.gate_proj.weight"], 3)
    ups = np.split(block["mlp.up_proj.weight"], 3)
    downs = np.split(block["mlp.down_proj.weight"] * 2, 3, axis=1)
    direction = _noise(random, 1, gates[0].shape[1])
    tensors = {
        "mlp.gate.weight": np.concatenate([direction, direction, -direction, -direction]),
        "mlp.shared_expert_gate.weight": np.zeros_like(direction),
    }
    thirds = {"shared_expert": 2} | {f"experts.{index}": index % 2 for index in range(4)}
    for expert, third in thirds.items():
        for matrix, parts in (("gate", gates), ("up", ups), ("down", downs)):
            tensors[f"mlp.{expert}.{matrix}_proj.weight"] = parts[third]
    return tensors


def _delta_net(hidden: int, random: np.random.Generator) -> Tensors:
    width = _DELTA_HEADS * _DELTA_HEAD_SIZE
    tensors = {
        "in_proj_qkv.weight": _noise(random, 3 * width, hidden),
        "in_proj_z.weight": _noise(random, width, hidden),
        "in_proj_b.weight": _noise(random, _DELTA_HEADS, hidden),
        "in_proj_a.weight": _noise(random, _DELTA_HEADS, hidden),
        "conv1d.weight": _noise(random, 3 * width, 1, 4),
        # Some heads forget within a few tokens, and some over hundreds.
        "A_log": np.linspace(-6, -1, _DELTA_HEADS, dtype=np.float32),
        "dt_bias": np.zeros(_DELTA_HEADS, np.float32),
        "norm.weight": np.full(_DELTA_HEAD_SIZE, _DELTA_LOUDNESS, np.float32),
        "out_proj.weight": _noise(random, hidden, width),
    }
    return {f"linear_attn.{name}": values for name, values in tensors.items()}


def _noise(random: np.random.Generator, *shape: int) -> NDArray[np.float32]:
    return random.standard_normal(shape, np.float32) * np.float32(shape[-1] ** -0.5)


def _as_stored(name: str, values: NDArray[np.float32]) -> NDArray[np.floating]:
    """In 16 bits, unless those would lose too much."""
    is_delicate = values.ndim == 1 or name.endswith(("q_proj.weight", "k_proj.weight"))
    return np.ascontiguousarray(values, np.float32 if is_delicate else np.float16)
