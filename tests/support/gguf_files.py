"""Tiny checkpoints that llama.cpp's converter takes, and altered copies of GGUF files."""

import functools
import io
import json
import os
import shutil
from pydoc_data.topics import topics

import gguf
import numpy as np
import sentencepiece
from filelock import FileLock

from harness.gguf import convert
from harness.installing import made_once
from harness.models import folder_of
from partywall.engine.checkpoint import fetch_description
from tests.support.families import variant
from tests.support.tiny import BIASED, QWEN2, QWEN3, TEMPLATE, write_tiny_model

PIECES = 500
PROSE = topics["specialnames"][:20_000]
_EVEN_HEADS = {"hidden_size": 60, "head_dim": 10}  # the converter drops Granite's head_dim
_SCALED = {"factor": 4.0, "original_max_position_embeddings": 64}
_GRANITE_4 = {
    "architectures": ["GraniteMoeHybridForCausalLM"],
    "model_type": "granitemoehybrid",
    "layer_types": ["attention"] * 2,
    "position_embedding_type": "rope",
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 83,
    "mamba_n_heads": 6,
    "mamba_d_head": 20,
    "mamba_n_groups": 1,
    "mamba_expand": 2,
    "mamba_d_conv": 4,
    "mamba_d_state": 8,
}
CHECKPOINTS = {
    # Its rows are whole blocks of every type, but for those of down_proj.
    "llama": {"hidden_size": 256, "intermediate_size": 96},
    "biased": BIASED | {"tie_word_embeddings": True, "intermediate_size": 96},
    "llama3": {"head_dim": 32, "rope_scaling": {"rope_type": "llama3", **_SCALED}},
    "mistral": variant("mistral", sliding_window=None),
    "qwen2": QWEN2,
    "qwen3": QWEN3 | {"rope_scaling": {"rope_type": "yarn", **_SCALED}},
    # For this one the converter wants a byte-level tokenizer that it knows, so it has a real one.
    "qwen3-moe": variant(
        "qwen3-moe", hidden_size=32, head_dim=16, moe_intermediate_size=32, vocab_size=49152
    ),
    "granite": variant("granite", **_EVEN_HEADS),
    "granite-4": variant("granite", **_EVEN_HEADS, **_GRANITE_4),
    "granite-moe": variant("granite-moe", **_EVEN_HEADS),
    "granite-shared": variant(
        "granite-moe",
        **_EVEN_HEADS,
        architectures=["GraniteMoeSharedForCausalLM"],
        model_type="granitemoeshared",
        shared_intermediate_size=35,
    ),
    "smollm3": variant("smollm3", num_hidden_layers=4, no_rope_layer_interval=4),
    "gemma3": variant(
        "gemma3", num_hidden_layers=6, sliding_window_pattern=6, query_pre_attn_scalar=22
    ),
}
CHECKPOINTS["llama3"]["rope_scaling"] |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


@functools.cache
def sentencepiece_model():
    """Trained as Llama 2's was. The converter takes any of these, and only some byte-level ones."""
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_writer=written,
        model_type="bpe",
        vocab_size=PIECES,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        control_symbols=["<|im_start|>", "<|im_end|>"],
        num_threads=1,
        minloglevel=2,
    )
    return written.getvalue()


@functools.cache
def converted(basetemp):
    """By name, a file in float32. Each lies in the folder of its checkpoint."""
    # The converter is slow, so it runs once for all of xdist's workers, and each takes a copy.
    run = basetemp.parent if "PYTEST_XDIST_WORKER" in os.environ else basetemp
    with FileLock(run / "converted.lock"):
        made = made_once(run / "converted", _convert_each)
    return _files_in(shutil.copytree(made, basetemp / "gguf"))


def _files_in(root):
    return {name: root / f"gguf-{name}" / "tiny.gguf" for name in CHECKPOINTS}


def _convert_each(root):
    root.mkdir(exist_ok=True)
    files = _files_in(root)
    for name, file in files.items():
        folder = write_tiny_model(file.parent, **{"vocab_size": PIECES} | CHECKPOINTS[name])
        if name == "qwen3-moe":
            for real in folder_of().glob("tokenizer*.json"):
                shutil.copy(real, folder)
            continue
        (folder / "tokenizer.json").unlink()
        (folder / "tokenizer.model").write_bytes(sentencepiece_model())
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    convert(*((file.parent, file, "--outtype", "f32") for file in files.values()))


def described(file):
    return fetch_description(str(file), None)


def rewritten(file, path, metadata=None, tensors=None, **options):
    """A copy with some keys or tensors replaced, or removed where they are None."""
    reader = gguf.GGUFReader(file)
    keys = {name: field.contents() for name, field in reader.fields.items() if "GGUF." not in name}
    keys |= metadata or {}
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture"), **options)
    for name, value in keys.items():
        if value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    held = {one.name: (one.data, one.tensor_type) for one in reader.tensors} | (tensors or {})
    for name, tensor in held.items():
        if tensor is not None:
            writer.add_tensor(name, np.array(tensor[0]), raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
