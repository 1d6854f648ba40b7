"""Each family against transformers, on checkpoints that transformers writes, and on real ones."""

import gc
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from harness.models import GRANITE, MIXTURE, SMOLLM3, folder_of
from partywall.engine.tokenizer import read_without_cache
from tests.support.engine import all_logits, load, random_tokens
from tests.support.families import FAMILIES, FULL, SLIDING, WINDOW, family, multimodal, variant
from tests.support.marks import briefly_only
from tests.support.oracle import oracle, written_by_transformers

# Far past a window, over many pages, and into a second span of attention.
TOKENS = random_tokens(300, 0)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
BIASED = {"attention_bias": True}
LARGE_EPSILON = {"rms_norm_eps": 0.05}  # so that a norm with another one shows
SLIDES = {"use_sliding_window": True, "sliding_window": WINDOW}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIGLIP = _TOWER | {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
GEMMA4_VISION = _TOWER | {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
QWEN_VISION = _TOWER | {"depth": 1, "num_heads": 1, "out_hidden_size": 54}


def granite(kind, **settings):
    architectures = [f"GraniteMoe{kind}ForCausalLM"]
    named = {"architectures": architectures, "model_type": f"granitemoe{kind.lower()}"}
    return variant("granite-moe", **named, shared_intermediate_size=35, **settings)


def granite4(**settings):
    return granite("Hybrid", layer_types=["attention"] * 2, mamba_n_heads=6, **settings)


VARIANTS = FAMILIES | {
    "granite with biases": variant("granite", **BIASED, mlp_bias=True, tie_word_embeddings=True),
    "granite with a shared MLP": granite("Shared"),
    "granite 4": granite4(num_local_experts=0, position_embedding_type="rope"),
    "granite 4 with experts and no RoPE": granite4(position_embedding_type="nope"),
    "smollm3 with a window": variant("smollm3", **SLIDES, **BIASED, mlp_bias=True),
    "smollm3 with its own list and theta": variant(
        "smollm3", no_rope_layers=[0, 1], rope_theta=2e6
    ),
    "qwen2 with a window": family("Qwen2ForCausalLM", "qwen2", **SLIDES, max_window_layers=1),
    "qwen3 with a window": family(
        "Qwen3ForCausalLM", "qwen3", **SLIDES, layer_types=[SLIDING, FULL]
    ),
    "qwen3 with YaRN": family("Qwen3ForCausalLM", "qwen3", rope_scaling=YARN),
    "qwen3-moe with a dense layer": variant("qwen3-moe", mlp_only_layers=[1], norm_topk_prob=False),
    "qwen3-moe with a window": variant("qwen3-moe", **SLIDES, **BIASED, decoder_sparse_step=2),
    "mistral with no window": variant("mistral", sliding_window=None),
    "mistral with a window of two": variant("mistral", sliding_window=2),
    "mistral with a window of whole pages": variant("mistral", sliding_window=64),
    "mistral with a window past a span": variant("mistral", sliding_window=270),
    "ministral": family(
        "MinistralForCausalLM", "ministral", sliding_window=WINDOW, layer_types=[FULL, SLIDING]
    ),
    "gemma3 with a soft cap": variant("gemma3", **BIASED, final_logit_softcapping=4.0),
    "gemma3 as published": multimodal(
        variant("gemma3"), "Gemma3ForConditionalGeneration", "gemma3", SIGLIP, mm_tokens_per_image=4
    ),
    "gemma4 with everything": variant(
        "gemma4-moe",
        **BIASED,
        **LARGE_EPSILON,
        num_hidden_layers=4,
        layer_types=[FULL, SLIDING, SLIDING, SLIDING],  # the last is made full
        num_kv_shared_layers=2,
        hidden_size_per_layer_input=11,
        vocab_size_per_layer_input=300,
    ),
    "gemma4 as published": multimodal(
        variant("gemma4"), "Gemma4ForConditionalGeneration", "gemma4", GEMMA4_VISION
    ),
    "gemma4 unified": multimodal(
        variant("gemma4", hidden_size_per_layer_input=0),
        "Gemma4UnifiedForConditionalGeneration",
        "gemma4_unified",
    ),
    "glm with whole queries": variant(
        "glm", q_lora_rank=None, rope_interleave=False, norm_topk_prob=False, n_shared_experts=2
    ),
    "glm with YaRN": variant(
        "glm",
        **BIASED,
        **LARGE_EPSILON,
        rope_scaling=YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
        mlp_layer_types=["sparse", "dense", "sparse"],
    ),
    "gemma4 with published sizes of heads": variant(
        "gemma4", head_dim=256, global_head_dim=512, hidden_size_per_layer_input=256
    ),
    "glm with published sizes of heads": variant(
        "glm",
        q_lora_rank=768,
        kv_lora_rank=512,
        qk_nope_head_dim=192,
        qk_rope_head_dim=64,
        head_dim=64,
        v_head_dim=256,
        mlp_layer_types=["dense"] * 3,
    ),
    "qwen3.5 with published sizes of heads": variant(
        "qwen3.5",
        without=["partial_rotary_factor"],
        head_dim=256,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
    ),
    "qwen3.5 with YaRN": variant(
        "qwen3.5",
        without=["layer_types"],
        **BIASED,
        **LARGE_EPSILON,
        full_attention_interval=3,
        linear_conv_kernel_dim=3,
        rope_scaling=YARN,
    ),
    "qwen3.5 as published": multimodal(
        variant("qwen3.5"), "Qwen3_5ForConditionalGeneration", "qwen3_5", QWEN_VISION
    ),
    "qwen3.5-moe as published": multimodal(
        variant("qwen3.5-moe"), "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", QWEN_VISION
    ),
}
BRIEF = [*FAMILIES, "granite 4", "gemma3 as published"]


def errors(logits, exact):
    """The largest at each position."""
    return (torch.as_tensor(logits) - exact).abs_().amax(-1)


@pytest.fixture
def _one_thread():
    """On a tiny model, torch's threads spend their time waiting for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("_one_thread")
@pytest.mark.parametrize("name", briefly_only(BRIEF, of=VARIANTS))
def test_a_family_is_closer_to_float32_than_bf16_is(tmp_path, name):
    folder = written_by_transformers(tmp_path, VARIANTS[name])
    model = load(folder)
    exact = oracle(folder, TOKENS)
    ours = errors(all_logits(model, TOKENS, chunk=100), exact)
    theirs = errors(oracle(folder, TOKENS, torch.bfloat16), exact)
    print(f"{name}: median {ours.median():.4f} and largest {ours.max():.4f}", end="; ")
    print(f"bf16 {theirs.median():.4f} and {theirs.max():.4f}")
    assert ours.max() <= theirs.max()
    assert ours.median() <= min(0.01, theirs.median() / 10)
    # Where two experts all but tie, any rounding may send a token to the other.
    assert (ours > 0.03).sum() <= (3 if "experts" in model.spec.operations else 0)


@pytest.mark.long
@pytest.mark.parametrize("name", FAMILIES)
def test_every_tensor_of_a_tiny_model_counts(tmp_path, name):
    """So that one which a family dropped would take it past the bound above."""
    folder = written_by_transformers(tmp_path, FAMILIES[name])
    whole = torch.as_tensor(all_logits(load(folder), TOKENS))
    held = load_file(path := folder / "model.safetensors")
    # The norm that follows the last block undoes that block's scalar.
    undone = sorted(tensor for tensor in held if tensor.endswith("layer_scalar"))[-1:]
    for tensor in held.keys() - undone:
        values = held[tensor]
        neutral = 0 if tensor.endswith("bias") else round(values.astype(float).mean())
        save_file(held | {tensor: np.full_like(values, neutral)}, path)
        assert (errors(all_logits(load(folder), TOKENS), whole) > 0.03).sum() > 3, tensor


@pytest.mark.long
@pytest.mark.parametrize(("model", "length"), [(GRANITE, 600), (MIXTURE, 600), (SMOLLM3, 300)])
def test_real_weights_are_closer_to_float32_than_bf16_is(model, length):
    folder = folder_of(model)
    tokens = read_without_cache(folder / "tokenizer.json").encode(topics["execmodel"]).ids[:length]
    assert len(tokens) == length
    exact = oracle(folder, tokens)
    top, best = exact.log_softmax(-1).topk(3)

    def measured(name, compute):
        gc.collect()  # there is memory for only one copy of the largest
        logits = torch.as_tensor(compute())
        by_position = errors(logits, exact)
        in_top = (logits.log_softmax(-1).gather(-1, best) - top).abs().max()
        figures = torch.stack([by_position.median(), by_position.mean(), by_position.max(), in_top])
        print(f"{model}, {name}: median, mean, largest, top three {figures.numpy().round(3)}")
        return figures

    ours = measured("ours", lambda: all_logits(load(folder), tokens))
    theirs = measured("bf16", lambda: oracle(folder, tokens, torch.bfloat16))
    assert (ours <= theirs).all()
