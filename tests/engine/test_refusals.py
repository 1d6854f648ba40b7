"""A setting that would not be honoured is refused by name, with another way to serve the model."""

import json
import re
import tomllib

import pytest

from partywall.config import UpstreamConfig
from partywall.engine.families import read_model_spec
from partywall.engine.pooling.encoder_spec import read_encoder_spec
from partywall.errors import SetupError
from partywall.runtimes.embedded.upstream_recipe import refusing_with_a_recipe
from tests.support.engine import ROOT
from tests.support.families import FAMILIES, FULL, SLIDING, multimodal, variant
from tests.support.tiny import CONFIG

FP8 = {"quantization_config": {"quant_method": "fp8"}}
GRANITE4 = {"architectures": ["GraniteMoeHybridForCausalLM"], "model_type": "granitemoehybrid"}
QWEN3_5 = multimodal(variant("qwen3.5"), "Qwen3_5ForConditionalGeneration", "qwen3_5")


def refusal_of(folder, settings):
    (folder / "config.json").write_text(json.dumps(CONFIG | settings))
    with pytest.raises(SetupError) as refused, refusing_with_a_recipe("some/model", folder):
        _ = read_encoder_spec(folder) or read_model_spec(folder)
    return str(refused.value)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model_type": "gpt_oss"}, "model_type 'gpt_oss'"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        (FP8, "quantization_config: its weights are quantised"),
        (QWEN3_5 | FP8, "quantization_config"),
        (QWEN3_5 | {"text_config": QWEN3_5["text_config"] | FP8}, "quantization_config"),
        (QWEN3_5 | {"text_config": None}, "text_config"),
        (GRANITE4 | {"layer_types": ["mamba", "attention"]}, "layer_types: it has Mamba layers"),
        (GRANITE4, "Mamba layers"),
        ({"is_causal": False}, "is_causal"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope_type"),
        ({"rope_parameters": {FULL: {"rope_theta": 5.0}}}, FULL),
        ({"rope_theta": 1, "rope_scaling": {"rope_type": "yarn", "factor": 2}}, "rope_theta"),
        ({"num_key_value_heads": 3}, "a multiple of num_key_value_heads"),
        (variant("mistral", layer_types=[FULL, "chunked_attention"]), "layer_types"),
        (variant("mistral", layer_types=[FULL]), "layer_types"),
        (variant("mistral", sliding_window=2**35, max_position_embeddings=2**40), "sliding_window"),
        (variant("smollm3", no_rope_layers=[1]), "no_rope_layers"),
        (variant("qwen3-moe", num_experts_per_tok=8), "8 of 7 experts"),
        (variant("gemma3", attn_logit_softcapping=50.0), "attn_logit_softcapping"),
        (variant("gemma3", use_bidirectional_attention=True), "use_bidirectional_attention"),
        (variant("gemma3", hidden_activation="gelu"), "hidden_activation"),
        (variant("gemma4", use_bidirectional_attention="all"), "use_bidirectional_attention"),
        (variant("gemma4", num_kv_shared_layers=4), "num_kv_shared_layers"),
        (variant("gemma4", vocab_size_per_layer_input=9), "vocab_size_per_layer_input"),
        (variant("gemma4", per_layer_config={"1": {"sliding_window": 9}}), "sliding_window"),
        (variant("gemma4", rope_parameters={SLIDING: {}}), FULL),
        (variant("gemma4", global_head_dim=21), "must be even"),
        (variant("gemma4-moe", top_k_experts=None), "top_k_experts"),
        (variant("glm", n_group=2), "n_group"),
        (variant("glm", scoring_func="softmax"), "scoring_func"),
        (variant("qwen3.5", attn_output_gate=False), "attn_output_gate"),
        (variant("qwen3.5", linear_num_key_heads=4), "linear_num_key_heads"),
        (variant("qwen3.5-moe", mlp_only_layers=[0]), "mlp_only_layers"),
    ],
)
def test_a_setting_is_refused_by_name(tmp_path, settings, words):
    reason, recipe = refusal_of(tmp_path, settings).split(". To serve it")
    assert words in reason.removeprefix(str(tmp_path))
    assert "vllm serve some/model" in recipe


@pytest.mark.parametrize(
    ("settings", "task", "page"),
    [
        ({"model_type": "mamba"}, "generate", "deployment"),
        ({"model_type": "bert", "hidden_act": "relu"}, "embed", "embeddings"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "rank", "embeddings"),
    ],
)
def test_the_recipe_is_the_documented_one(tmp_path, settings, task, page):
    line = refusal_of(tmp_path, settings)
    (flags,) = re.findall(r"some/model (.+) --api-key", line)
    assert f"docs/{page}.md" in line
    assert flags in (ROOT / f"docs/{page}.md").read_text()
    (table,) = re.findall(r"give the model (.+), and an api_key_env", line)
    assert UpstreamConfig(**tomllib.loads(f"table = {{{table}}}")["table"]).task == task


@pytest.mark.long
@pytest.mark.parametrize("name", FAMILIES)
def test_no_value_of_any_setting_gives_a_traceback(tmp_path, name):
    config = CONFIG | FAMILIES[name]
    ropes = ["rope_scaling", "rope_parameters", "original_max_position_embeddings"]
    odd = [None, 0, -1, 1, True, 1e308, 1e-320, 10**400, float("nan"), "x", [], [[]], {}, {"a": 1}]
    yarn = {"rope_type": "yarn", "factor": 2}
    changes = [{key: value} for key in [*config, *ropes] for value in odd]
    for key in ("factor", "rope_theta", "beta_fast", "mscale_all_dim", ropes[-1]):
        changes += [{"rope_scaling": yarn | {key: value}} for value in odd]
    changes += [{"rope_scaling": {"type": "yarn"}, "max_position_embeddings": one} for one in odd]
    refusals = 0
    for change in changes:
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        try:
            read_model_spec(tmp_path)
        except SetupError:
            refusals += 1
    assert 0 < refusals < len(changes)
