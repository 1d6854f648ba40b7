"""Settings for `write_tiny_model`, one for each family. No size is a multiple of a vector."""

from tests.support.tiny import CONFIG

WINDOW = 40
SLIDING = "sliding_attention"
FULL = "full_attention"
_SIZES = {
    "hidden_size": 54,
    "intermediate_size": 83,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 22,
}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
_GEMMA4 = {
    "sliding_window": WINDOW,
    "global_head_dim": 38,
    "final_logit_softcapping": 6.0,
    "tie_word_embeddings": True,
}
_QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", FULL, "linear_attention"],
    "partial_rotary_factor": 0.5,
    "head_dim": 20,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 18,
    "linear_value_head_dim": 21,
}


def family(architecture, model_type, **settings):
    return {"architectures": [architecture], "model_type": model_type} | _SIZES | settings


FAMILIES = {
    "granite": family("GraniteForCausalLM", "granite", **_GRANITE),
    "smollm3": family(
        "SmolLM3ForCausalLM",
        "smollm3",
        pad_token_id=0,
        no_rope_layer_interval=2,
        tie_word_embeddings=True,
    ),
    "granite-moe": family(
        "GraniteMoeForCausalLM",
        "granitemoe",
        **_GRANITE,
        intermediate_size=27,
        num_local_experts=7,
        num_experts_per_tok=3,
    ),
    "qwen3-moe": family(
        "Qwen3MoeForCausalLM",
        "qwen3_moe",
        num_experts=7,
        num_experts_per_tok=3,
        moe_intermediate_size=27,
        norm_topk_prob=True,
    ),
    "gemma3": family(
        "Gemma3ForCausalLM",
        "gemma3_text",
        num_hidden_layers=3,
        sliding_window=WINDOW,
        sliding_window_pattern=2,
        query_pre_attn_scalar=30,
        rope_theta=1e6,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
        tie_word_embeddings=True,
    ),
    # As the small ones are: with an input for each layer, and the last two borrow their caches.
    "gemma4": family(
        "Gemma4ForCausalLM",
        "gemma4_text",
        **_GEMMA4,
        num_hidden_layers=5,
        layer_types=[SLIDING, FULL, SLIDING, SLIDING, FULL],
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=11,
        vocab_size_per_layer_input=259,
    ),
    "gemma4-moe": family(
        "Gemma4ForCausalLM",
        "gemma4_text",
        **_GEMMA4,
        layer_types=[SLIDING, FULL],
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        enable_moe_block=True,
        num_experts=7,
        top_k_experts=3,
        moe_intermediate_size=27,
    ),
    "mistral": family("MistralForCausalLM", "mistral", sliding_window=WINDOW),
    "glm": family(
        "Glm4MoeLiteForCausalLM",
        "glm4_moe_lite",
        num_hidden_layers=3,
        num_key_value_heads=6,
        head_dim=10,  # transformers' other name for qk_rope_head_dim
        q_lora_rank=29,
        kv_lora_rank=37,
        qk_nope_head_dim=19,
        qk_rope_head_dim=10,
        v_head_dim=23,
        n_routed_experts=7,
        num_experts_per_tok=3,
        moe_intermediate_size=27,
    ),
    "qwen3.5": family("Qwen3_5ForCausalLM", "qwen3_5_text", **_QWEN3_5),
    "qwen3.5-moe": family(
        "Qwen3_5MoeForCausalLM",
        "qwen3_5_moe_text",
        **_QWEN3_5,
        num_experts=7,
        num_experts_per_tok=3,
        moe_intermediate_size=27,
        shared_expert_intermediate_size=35,
    ),
}


def variant(name, without=(), **settings):
    return {key: value for key, value in (FAMILIES[name] | settings).items() if key not in without}


def multimodal(settings, architecture, model_type, vision=None, **outer):
    """A family as it is published, under `text_config`."""
    text = CONFIG | settings
    del text["architectures"], text["model_type"]
    wrapper = {"architectures": [architecture], "model_type": model_type}
    return wrapper | {"text_config": text, "vision_config": vision} | outer
