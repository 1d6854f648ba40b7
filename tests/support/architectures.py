"""Small checkpoints with random weights, one for each kind of pool that an engine can have."""

import shutil

from harness.models import folder_of

_SIZES = {
    "vocab_size": 49152,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "initializer_range": 0.06,
}
_YARN = {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 2048}
ARCHITECTURES = {
    "dense": {"model_type": "llama"},
    "qwen": {"model_type": "qwen3", "head_dim": 64},
    "moe": {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2},
    "sliding-window": {
        "model_type": "gemma2",
        "head_dim": 64,
        "sliding_window": 160,
        "hidden_act": "gelu_pytorch_tanh",
        "final_logit_softcapping": None,
    },
    "mla": {
        "model_type": "deepseek_v2",
        "first_k_dense_replace": 4,
        "moe_layer_freq": 1,
        "num_experts_per_tok": 2,
        "q_lora_rank": None,
        "rope_scaling": _YARN,
    },
    "hybrid": {
        "model_type": "lfm2",
        "layer_types": ["conv", "full_attention", "full_attention", "conv"],
        "block_auto_adjust_ff_dim": False,
        "block_dim": 128,
        "conv_dim": 128,
    },
}


def write_architecture(folder, name, noise=0):
    """With `noise`, it is a draft model for the same without: it often agrees, but not always."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(**_SIZES | ARCHITECTURES[name])
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if noise:
        model.lm_head.weight.data += noise * torch.randn_like(model.lm_head.weight)
    model.save_pretrained(folder)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(folder_of() / file, folder)
    return folder


def write_eagle_head(folder, target, engine):
    """One layer of random weights, for a Llama. Its drafts are all rejected."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, LlamaModel

    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(target, num_hidden_layers=1, tie_word_embeddings=False)
    config.architectures = ["LlamaForCausalLMEagle" if engine == "sglang" else "LlamaForCausalLM"]
    config.save_pretrained(folder)
    absent = ("norm.", "layers.0.input_layernorm.")
    weights = {k: v for k, v in LlamaModel(config).state_dict().items() if not k.startswith(absent)}
    weights["fc.weight"] = torch.randn(config.hidden_size, 2 * config.hidden_size) / 50
    save_file(weights, folder / "model.safetensors")
    return folder
