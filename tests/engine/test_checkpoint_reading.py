"""A checkpoint's files mean what they do to transformers. Earlier receipts outlast a correction."""

import copy
import hashlib
import json
import math
import struct
from typing import get_args

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from harness.partywall import partywall
from partywall.engine.arithmetic import WeightsMode, arithmetic_version
from partywall.engine.families import read_model_spec
from partywall.engine.packing import weight_bytes
from partywall.engine.weight_loader import find_slices, with_stored_head
from partywall.errors import SetupError
from partywall.receipt_check import check_receipt
from partywall.registry import MODEL_FAMILIES
from partywall.runtimes.embedded.loading import this_host
from tests.support.clients import call
from tests.support.engine import ROOT, all_logits, digest_of, load, random_tokens
from tests.support.families import FAMILIES, variant
from tests.support.oracle import oracle
from tests.support.tiny import CONFIG, write_tiny_model

TOKENS = random_tokens(100, 0)
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 2048}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
BOTH_ROPES = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "rope_scaling": {"rope_type": "linear", "factor": 4.0},
}


def spec_of(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return read_model_spec(folder)


def rewritten(folder, change):
    tensors = load_file(path := folder / "model.safetensors")
    save_file(change(tensors), path, {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("settings", "arithmetic"),
    [
        ({"rope_parameters": LLAMA3 | {"rope_theta": 500.0, ORIGINAL: 64}}, 1),
        ({"rope_parameters": BOTH_ROPES["rope_scaling"], "rope_scaling": None}, 1),
        ({"rope_scaling": {"type": "yarn", "rope_type": "linear", "factor": 2.0}}, 1),
        (BOTH_ROPES, 3),
        ({"rope_scaling": LLAMA3 | {ORIGINAL: 64}, ORIGINAL: 256}, 3),
        ({"rope_scaling": LLAMA3, "max_position_embeddings": 512}, 3),
        ({"rope_scaling": YARN}, 3),
        ({"rope_scaling": {"type": "yarn", "factor": 2.0}}, 3),
        ({"rope_scaling": YARN | {"factor": None}}, 3),
        ({"rope_scaling": YARN | {"truncate": False, "beta_fast": 8, "beta_slow": 2}}, 3),
        ({"rope_scaling": YARN | {"attention_factor": 0.8, ORIGINAL: 4}}, 3),
        ({"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}}, 3),
        ({"rope_scaling": {"rope_type": "proportional", "partial_rotary_factor": 0.3}}, 1),
    ],
)
def test_rope_is_transformers(tmp_path, settings, arithmetic):
    spec = spec_of(tmp_path, CONFIG | {"head_dim": 64} | settings)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    radians, multiplier = ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]](config)
    rope = spec.layers[0].rope
    np.testing.assert_allclose(np.array(rope.frequencies) * math.tau, radians, rtol=2e-6)
    assert rope.multiplier == pytest.approx(multiplier)
    assert arithmetic_version(spec, "bf16") == arithmetic


def test_yarn_keeps_its_bits_and_lengthens_the_context(tmp_path):
    scaling = YARN | {ORIGINAL: 8192, "truncate": False}
    spec = spec_of(tmp_path, CONFIG | {"head_dim": 64, "rope_scaling": scaling})
    rope = spec.layers[0].rope
    bits = struct.pack("<33d", *rope.frequencies, rope.multiplier)
    assert hashlib.sha256(bits).hexdigest()[:16] == "c5e054f61df891e4"
    assert spec.context == 4 * 8192


@pytest.mark.parametrize("model_type", MODEL_FAMILIES)
def test_what_a_config_leaves_out_is_as_transformers_fills_it_in(tmp_path, model_type):
    sizes = ["num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"]
    text = transformers.AutoConfig.for_model(model_type).get_text_config()
    stated = {"model_type": model_type, "text_config": {}}
    if text.model_type == model_type:
        stated = {key: getattr(text, key, 8) for key in ["model_type", "vocab_size", *sizes]}
    if model_type == "granitemoehybrid":
        stated["layer_types"] = ["attention"] * text.num_hidden_layers
    filled = transformers.AutoConfig.for_model(**copy.deepcopy(stated))
    whole = json.loads(filled.to_json_string(use_diff=False))
    assert spec_of(tmp_path, stated) == spec_of(tmp_path, whole)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_config_means_the_same_once_transformers_has_saved_it(tmp_path, name):
    spec = spec_of(tmp_path, CONFIG | FAMILIES[name])
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert read_model_spec(tmp_path) == spec


def test_a_window_that_holds_the_context_is_none(tmp_path):
    def window(size):
        return spec_of(tmp_path, CONFIG | variant("mistral", sliding_window=size)).layers[0].window

    assert [window(8191), window(8192)] == [8191, None]


def tied(folder, change, **settings):
    """Its config says that the head is the embedding, whatever its weights say."""
    rewritten(write_tiny_model(folder, **settings), change)
    spec_of(folder, CONFIG | settings | {"tie_word_embeddings": True})
    return folder


@pytest.mark.parametrize(
    ("change", "is_tied", "arithmetic"),
    [
        (lambda held: held | {HEAD: held[EMBEDDING]}, True, 1),
        (lambda held: held, False, 3),
        (lambda held: {name: held[name] for name in held.keys() - {EMBEDDING}}, True, 3),
    ],
    ids=["the same", "another", "alone"],
)
def test_a_stored_head_beside_tie_word_embeddings(tmp_path, change, is_tied, arithmetic):
    model = load(tied(tmp_path, change))
    assert np.abs(all_logits(model, TOKENS) - oracle(tmp_path, TOKENS).numpy()).max() < 0.06
    assert (model.spec.lm_head == model.spec.embedding) == is_tied
    assert arithmetic_version(model.spec, "bf16") == arithmetic


def test_a_head_that_differs_only_in_its_last_value_is_not_tied(tmp_path):
    def change(held):
        head = held[EMBEDDING].copy()
        head[-1, -1] += 1
        return held | {HEAD: head}

    folder = tied(tmp_path, change, vocab_size=9000)  # more than one read
    assert with_stored_head(folder, read_model_spec(folder)).lm_head.name == "lm_head"


def exchange(folder, **options):
    with partywall(folder, **options) as server:
        request = {"model": server.model, "prompt": "Once upon a time", "max_tokens": 4}
        return {"request": request, "response": call(server, "/v1/completions", request).json()}


def test_receipts_of_both_readings_verify(tmp_path):
    """The first was written by the code of commit 115c44e, for these very files."""
    folder = tied(tmp_path / "model", lambda held: held, **BOTH_ROPES)
    first = json.loads((ROOT / "tests/engine/receipt-first-reading.json").read_text())
    records = [first, exchange(folder)]
    assert [record["response"]["receipt"]["arithmetic"] for record in records] == [1, 3]
    assert all(check_receipt(record, this_host(), str(folder)).matches for record in records)


def one_by_one(held):
    """Stacked experts, as separate tensors."""
    for name in [name for name in held if name.endswith("experts.gate_up_proj")]:
        module = name.removesuffix(".gate_up_proj")
        pairs = zip(held.pop(name), held.pop(f"{module}.down_proj"), strict=True)
        for index, (gate_up, down) in enumerate(pairs):
            parts = zip(("gate", "up", "down"), (*np.split(gate_up, 2), down), strict=True)
            held |= {f"{module}.{index}.{part}_proj.weight": values for part, values in parts}
    assert any(".experts.0." in name for name in held)
    return held


def beside(*names):
    return lambda held: held | dict.fromkeys(names, held["model.norm.weight"])


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen3.5-moe", one_by_one),
        ("qwen3.5", beside("mtp.layers.0.input_layernorm.weight", "model.visual.merger.norm.bias")),
        ("glm", beside("model.layers.3.eh_proj.weight")),
        ("gemma4", beside("model.layers.4.self_attn.k_norm.weight")),
    ],
)
def test_another_published_layout_is_the_same_model(tmp_path, name, change):
    folder = write_tiny_model(tmp_path, **FAMILIES[name])
    expected = digest_of(all_logits(load(folder), TOKENS))
    assert digest_of(all_logits(load(rewritten(folder, change)), TOKENS)) == expected


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("glm", "model.layers.4.eh_proj.weight"),
        ("gemma3", "language_model.model.layers.0.self_attn.sinks"),
        ("qwen3-moe", "model.layers.0.mlp.experts.7.up_proj.weight"),
    ],
)
def test_a_tensor_that_no_layer_uses_is_refused(tmp_path, name, extra):
    folder = rewritten(write_tiny_model(tmp_path, **FAMILIES[name]), beside(extra))
    with pytest.raises(SetupError, match=f"{extra}, which config.json does not use"):
        find_slices(folder, read_model_spec(folder))


@pytest.mark.parametrize("weights", get_args(WeightsMode))
def test_weight_bytes_is_what_the_back_end_holds(tmp_path, weights):
    """With sizes that leave no band part empty."""
    folder = write_tiny_model(
        tmp_path, hidden_size=320, intermediate_size=64, vocab_size=320, tie_word_embeddings=True
    )
    held = load_file(folder / "model.safetensors")
    floats = sum(values.size for values in held.values() if values.ndim == 1)
    model = load(folder, weights=weights)
    assert weight_bytes(model.spec, weights) == 4 * floats + model.backend._model.packed().size
