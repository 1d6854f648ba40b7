"""A checkpoint with random weights and one token for each byte. By default it is a Llama."""

import json
import shutil

import ml_dtypes
import numpy as np
import tokenizers
from safetensors.numpy import load_file, save_file

from harness.models import folder_of
from partywall.engine.families import read_model_spec

SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCABULARY = 256 + len(SPECIALS)
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
    "eos_token_id": 2,
}
# No size is a multiple of a vector, and the widest spans several blocks.
AWKWARD = {
    "hidden_size": 270,
    "intermediate_size": 531,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 22,
}
BIASED = {"attention_bias": True, "mlp_bias": True}
QWEN2 = {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}
QWEN3 = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "head_dim": 22}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tiny_model(
    folder, dtype=ml_dtypes.bfloat16, shards=1, template=TEMPLATE, random=None, **config
):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    _write_tokenizer(folder, template)
    random = random or np.random.default_rng(0)
    tensors = {}
    for tensor in read_model_spec(folder).tensors():
        place = tensor.source
        if place.name in tensors:
            continue
        values = random_values(random, place.name, place.shape) - tensor.plus
        # Seven bits survive in every format, so all formats hold the same model.
        values = values.astype(ml_dtypes.bfloat16).astype(np.float16).astype(ml_dtypes.bfloat16)
        tensors[place.name] = values.astype(dtype)
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder
    files = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({n: t for n, t in tensors.items() if files[n] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def random_values(random, name, shape):
    """Such that every part of a model has a say in its logits."""
    noise = random.standard_normal(shape)
    if name.endswith("A_log"):  # some heads forget within a few tokens, and some over hundreds
        return np.linspace(-6, -1, *shape) + noise / 8
    return 1 + noise / 8 if noise.ndim == 1 else noise * 1.5 / np.sqrt(shape[-1])


def set_weight(folder, name, value):
    """Every element of one tensor."""
    tensors = load_file(path := folder / "model.safetensors")
    tensors[name] = np.full_like(tensors[name], value)
    save_file(tensors, path, {"format": "pt"})


def write_tiny_model_for_engines(folder):
    """With a real tokenizer, since llama.cpp's converter takes only those that it knows."""
    write_tiny_model(folder, vocab_size=49152, hidden_size=128)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(folder_of() / name, folder)
    _spell_only_whole_characters(folder)
    return folder


def _spell_only_whole_characters(folder):
    """Some builds of llama.cpp fail a reply that is not UTF-8, and random weights spell anything.

    The first feature of every position becomes a constant, which counts against such tokens.
    """
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    spellings = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())])
    tensors = load_file(path := folder / "model.safetensors")
    for name, values in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            values[0] = 0
    tensors["model.embed_tokens.weight"][:, 0] = 1
    broken = ["\N{REPLACEMENT CHARACTER}" in spelling for spelling in spellings]
    tensors["lm_head.weight"][broken, 0] = -512
    save_file(tensors, path, {"format": "pt"})


def _write_tokenizer(folder, template):
    names = SPECIALS + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({n: i for i, n in enumerate(names)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"chat_template": template, "eos_token": SPECIALS[2]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
