"""A BERT checkpoint with random weights and one token for each ASCII character."""

import json
import random
import string

import numpy as np
import tokenizers
from safetensors.numpy import save_file

from partywall.config import EmbeddedConfig
from partywall.engine.host import choose_kernels
from partywall.engine.pooling.encoder_model import EncoderModel
from partywall.engine.pooling.encoder_spec import read_encoder_spec
from partywall.engine.pooling.encoder_tokenizer import EncoderInput
from partywall.engine.sampling_params import SamplingParams
from partywall.runtimes.embedded import encoder_loading
from partywall.runtimes.embedded.encoder_steps import encoder_inputs
from partywall.runtimes.embedded.loading import this_host
from partywall.runtimes.job import Generation
from partywall.runtimes.pooling_params import TO_THE_CONTEXT, PoolingParams, Truncation

SPECIALS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]"]
_CHARACTERS = string.ascii_letters + string.digits
NAMES = [*SPECIALS, *string.punctuation, *_CHARACTERS, *(f"##{one}" for one in _CHARACTERS)]
CONFIG = {
    "model_type": "bert",
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "vocab_size": len(NAMES),
    "max_position_embeddings": 512,
    "pad_token_id": NAMES.index("[PAD]"),
}
# No size is a multiple of a vector, and the widest spans several blocks.
AWKWARD = {"hidden_size": 270, "intermediate_size": 531, "num_attention_heads": 6}
ROBERTA = {"model_type": "xlm-roberta", "type_vocab_size": 1, "max_position_embeddings": 514}
_CLASS_NAMES = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}


def write_tiny_encoder(folder, task="embed", pooling="mean", normalizes=True, **config):
    folder.mkdir(exist_ok=True)
    config = CONFIG | config
    family = _CLASS_NAMES[config["model_type"]]
    if task == "rank":
        head = {"architectures": [f"{family}ForSequenceClassification"], "id2label": {"0": "score"}}
    else:
        head = {"architectures": [f"{family}Model"]}
        write_modules(folder, ["Transformer", "Pooling", *["Normalize"] * normalizes])
        settings = {"embedding_dimension": config["hidden_size"], "pooling_mode": pooling}
        write_json(folder / "1_Pooling/config.json", settings)
    write_json(folder / "config.json", head | config)
    _write_tokenizer(folder)

    base = "bert." if family == "Bert" else "roberta."
    generator = np.random.default_rng(0)
    tensors = {}
    for name, shape, *_ in read_encoder_spec(folder).network.tensors():
        noise = generator.standard_normal(shape)
        values = name.endswith("weight") + noise / 8 if noise.ndim == 1 else noise / shape[1] ** 0.5
        is_under_base = task == "rank" and not name.startswith("classifier")
        tensors[base * is_under_base + name] = values.astype(np.float32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def load_encoder(folder, isa=None, threads=2, weights="bf16"):
    return EncoderModel(folder, read_encoder_spec(folder), choose_kernels(isa), threads, weights)


def random_inputs(lengths, seed=0, types=2):
    draw = random.Random(seed)
    return [
        EncoderInput(draw.choices(range(len(NAMES)), k=count), draw.choices(range(types), k=count))
        for count in lengths
    ]


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def write_modules(folder, kinds):
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": f"{index}_{kind}" if index else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", modules)


def _write_tokenizer(folder):
    ids = {name: token for token, name in enumerate(NAMES)}
    model = tokenizers.models.WordPiece(ids, max_input_chars_per_word=10_000)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=False)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[(name, ids[name]) for name in ("[CLS]", "[SEP]")],
    )
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "BertTokenizer", "do_lower_case": False}
    write_json(folder / "tokenizer_config.json", settings)


def as_served(folder):
    """Gives a function that tokenises and cuts a text, or a query and a text, as a server does."""
    loaded = encoder_loading.load_encoder("", EmbeddedConfig(source=str(folder)), this_host())

    def encode(*texts, limit=TO_THE_CONTEXT, side="right"):
        *query, text = texts
        truncation = Truncation(in_all=limit, keeps_the_end=side == "left")
        params = PoolingParams("rank" if query else "embed", "input", *query, truncation=truncation)
        return encoder_inputs(loaded, Generation([text], 1, SamplingParams(), pooling=params))[0]

    return encode
