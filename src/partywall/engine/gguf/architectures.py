"""From a GGUF file's metadata to the config.json of one of our families.

Where the metadata is silent, a setting is what llama.cpp builds in for that architecture.
"""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from partywall.engine.gguf.typed_metadata import GgufMetadata
from partywall.json_values import Json

# Granite 4 states the sizes of Mamba layers even if it has none. Their tensors would be refused.
_HARMLESS = ("vocab_size", "attention.layer_norm_epsilon", "ssm.")
_BLOCKS_OF_GEMMA3_27B = 62


def _nothing_more(stated: GgufMetadata, config: Json) -> Json:
    return {}


class GgufArchitecture(NamedTuple):
    """What sets one `general.architecture` apart."""

    model_type: str
    settings: Callable[[GgufMetadata, Json], Json] = _nothing_more  # given the common ones
    pairs_neighbours: bool = False  # for RoPE, so the rows of queries and keys were reordered
    # Of its tensors, beside those that every architecture has. A # is an expert's number.
    modules: tuple[tuple[str, str], ...] = ()


def _experts(stated: GgufMetadata) -> Json:
    return {
        "num_local_experts": stated.require("expert_count", int),
        "num_experts_per_tok": stated.require("expert_used_count", int),
    }


def _qwen3_moe(stated: GgufMetadata, config: Json) -> Json:
    stated.allow_only("expert_shared_feed_forward_length", 0)
    width = stated.require("expert_feed_forward_length", int)
    return _experts(stated) | {"moe_intermediate_size": width, "norm_topk_prob": True}


def _granite(stated: GgufMetadata, config: Json) -> Json:
    stated.allow_only("rope.scaling.finetuned", True)  # here, whether it has RoPE at all
    # Without experts, the shared MLP is stored as the plain one.
    stated.unchecked("expert_shared_feed_forward_length")
    usual = 1 / math.sqrt(max(config["head_dim"], 1))
    return {
        "attention_multiplier": stated.get("attention.scale", float) or usual,
        "embedding_multiplier": stated.get("embedding_scale", float) or 1,
        "residual_multiplier": stated.get("residual_scale", float) or 1,
        "logits_scaling": stated.require("logit_scale", float),
    }


def _granite_moe(stated: GgufMetadata, config: Json) -> Json:
    shared = stated.get("expert_shared_feed_forward_length", int, 0)
    return _granite(stated, config) | _experts(stated) | {"shared_intermediate_size": shared}


def _smollm3(stated: GgufMetadata, config: Json) -> Json:
    if stated.unchecked("attention.rope_pattern") is None:
        return {"no_rope_layer_interval": 4}
    return {"no_rope_layers": stated.array("attention.rope_pattern", bool)}


def _gemma3(stated: GgufMetadata, config: Json) -> Json:
    window = stated.get("attention.sliding_window", int) or None
    scalar = config["head_dim"]
    if config["num_hidden_layers"] == _BLOCKS_OF_GEMMA3_27B:  # which no key records
        scalar = config["hidden_size"] / config["num_attention_heads"]
    return {
        "sliding_window": window,
        "sliding_window_pattern": stated.get("attention.sliding_window_pattern", int, 6)
        if window
        else 1,
        "rope_local_base_freq": stated.get("rope.freq_base_swa", float, 10_000.0),
        "query_pre_attn_scalar": scalar,
        "final_logit_softcapping": stated.get("final_logit_softcapping", float) or None,
    }


def _mlp(suffix: str, module: str) -> tuple[tuple[str, str], ...]:
    return tuple((f"ffn_{one}_{suffix}", f"{module}.{one}_proj") for one in ("gate", "up", "down"))


_QWEN_EXPERTS = (("ffn_gate_inp", "mlp.gate"), *_mlp("exps", "mlp.experts.#"))
_GRANITE_EXPERTS = (
    ("ffn_gate_inp", "block_sparse_moe.router.layer"),
    *_mlp("exps", "block_sparse_moe.#"),
    *_mlp("shexp", "shared_mlp"),
)
_GEMMA_NORMS = (
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_norm", "pre_feedforward_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
)
ARCHITECTURES = {
    "llama": GgufArchitecture("llama", pairs_neighbours=True),
    "smollm3": GgufArchitecture("smollm3", _smollm3, pairs_neighbours=True),
    "granite": GgufArchitecture("granite", _granite, pairs_neighbours=True),
    "granitemoe": GgufArchitecture(
        "granitemoeshared", _granite_moe, pairs_neighbours=True, modules=_GRANITE_EXPERTS
    ),
    "qwen2": GgufArchitecture("qwen2"),
    "qwen3": GgufArchitecture("qwen3"),
    "qwen3moe": GgufArchitecture("qwen3_moe", _qwen3_moe, modules=_QWEN_EXPERTS),
    "gemma3": GgufArchitecture("gemma3_text", _gemma3, modules=_GEMMA_NORMS),
}


def architecture_of(metadata: GgufMetadata) -> tuple[GgufArchitecture, GgufMetadata]:
    """With the part of the metadata that is its own."""
    metadata.allow_only("general.type", "model")  # and not an adapter, or a vision tower
    if (name := metadata.require("general.architecture", str)) not in ARCHITECTURES:
        known = f"the embedded engine reads {', '.join(ARCHITECTURES)}"
        raise metadata.unsupported("general.architecture", known)
    return ARCHITECTURES[name], metadata.under(name)


def head_size_in(stated: GgufMetadata) -> int:
    if (heads := stated.require("attention.head_count", int)) < 1:
        raise stated.unsupported("attention.head_count")
    return stated.get("attention.key_length", int, stated.require("embedding_length", int) // heads)


def config_of(metadata: GgufMetadata, tensors: Collection[str], divisors: list[float]) -> Json:
    """`divisors` has the values of the tensor rope_freqs, if there is one."""
    architecture, stated = architecture_of(metadata)
    head_size = head_size_in(stated)
    config = {
        "model_type": architecture.model_type,
        "vocab_size": len(metadata.array("tokenizer.ggml.tokens", str)),
        "num_hidden_layers": stated.require("block_count", int),
        "max_position_embeddings": stated.require("context_length", int),
        "hidden_size": stated.require("embedding_length", int),
        "intermediate_size": stated.require("feed_forward_length", int),
        "num_attention_heads": stated.require("attention.head_count", int),
        "num_key_value_heads": _kv_heads(stated),
        "head_dim": head_size,
        "rms_norm_eps": stated.require("attention.layer_norm_rms_epsilon", float),
        "rope_theta": stated.get("rope.freq_base", float, 10_000.0),
        "rope_scaling": _rope_scaling(stated, divisors),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
    }
    config |= architecture.settings(stated, config)
    stated.allow_only("attention.value_length", head_size)
    stated.allow_only("rope.dimension_count", head_size)
    stated.allow_only("attention.causal", True)
    stated.allow_only("expert_count", config.get("num_local_experts", 0))
    stated.allow_only("expert_used_count", config.get("num_experts_per_tok", 0))
    stated.refuse_the_rest(but=_HARMLESS)
    return config


def _kv_heads(stated: GgufMetadata) -> int:
    """Some converters state it for each block."""
    key = "attention.head_count_kv"
    if not isinstance(stated.unchecked(key), list):
        return stated.get(key, int, stated.require("attention.head_count", int))
    if len(counts := set(stated.array(key, int))) != 1:
        raise stated.unsupported(key)
    return counts.pop()


def _rope_scaling(stated: GgufMetadata, divisors: list[float]) -> Json:
    stated.allow_only("rope.scaling.type", "none", "linear", "yarn")
    stated.unchecked("rope.scaling.finetuned")
    kind = stated.get("rope.scaling.type", str, "linear")
    older = stated.get("rope.scale_linear", float)
    factor = stated.get("rope.scaling.factor", float) or older or 1
    original = stated.get("rope.scaling.original_context_length", int)
    if kind == "none" or (kind, factor) == ("linear", 1):
        return {"rope_type": "divided", "divisors": divisors} if divisors else {}
    if divisors:
        raise stated.unsupported("rope.scaling.factor", "the file also has rope_freqs")
    if kind == "linear":
        return {"rope_type": kind, "factor": factor}
    return {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": original,
        "beta_fast": stated.get("rope.scaling.yarn_beta_fast", float),
        "beta_slow": stated.get("rope.scaling.yarn_beta_slow", float),
        "truncate": stated.get("rope.scaling.yarn_truncate", bool),
    }
