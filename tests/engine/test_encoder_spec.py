"""What an encoder's checkpoint says is honoured, or refused by name."""

import itertools
import json

import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

from partywall.engine.pooling.encoder_spec import read_encoder_spec
from partywall.engine.pooling.encoder_tokenizer import EncoderTokenizer
from partywall.errors import SetupError
from tests.support.tiny_encoder import (
    NAMES,
    ROBERTA,
    as_served,
    load_encoder,
    random_inputs,
    write_json,
    write_modules,
    write_tiny_encoder,
)

POOLING = "1_Pooling/config.json"
TRANSFORMER = "sentence_bert_config.json"
MODEL = "config_sentence_transformers.json"
TOKENIZER = "tokenizer_config.json"
PROMPTED = {"prompts": {"query": "q: "}, "default_prompt_name": "query"}


def checkpoint(folder, changes, task="embed"):
    """`changes` has, by file, the keys to set. A list replaces the file, and None removes it."""
    write_tiny_encoder(folder, task)
    for name, change in changes.items():
        path = folder / name
        if change is None:
            path.unlink()
        elif isinstance(change, dict) and path.exists():
            write_json(path, json.loads(path.read_text()) | change)
        else:
            write_json(path, change)
    return folder


def modules(*paths):
    kinds = (f"sentence_transformers.models.{kind}" for kind in ("Transformer", "Pooling"))
    return [{"type": kind, "path": path} for kind, path in zip(kinds, paths, strict=True)]


def tokenizer_of(folder):
    return EncoderTokenizer(folder, read_encoder_spec(folder))


def spelled(encoded):
    return " ".join(NAMES[token] for token in encoded.tokens)


def test_a_decoder_is_not_an_encoder(tiny_folder):
    assert read_encoder_spec(tiny_folder) is None


@pytest.mark.parametrize(
    ("task", "changes", "expected"),
    [
        ("embed", {}, {"task": "embed", "dimensions": 32, "context": 512, "normalizes": True}),
        ("rank", {}, {"task": "rank", "dimensions": 1, "activation": "sigmoid"}),
        ("embed", {"modules.json": None}, {"pooling": "mean", "normalizes": False}),
        ("embed", {POOLING: {"pooling_mode": ["max"]}}, {"pooling": "max"}),
        (
            "embed",
            {POOLING: {"pooling_mode": None, "pooling_mode_cls_token": True}},
            {"pooling": "cls"},
        ),
        ("embed", {TOKENIZER: {"model_max_length": 100}}, {"context": 100}),
        ("embed", {TOKENIZER: {"model_max_length": 1e30}}, {"context": 512}),
        (
            "embed",
            {TOKENIZER: {"model_max_length": 9}, TRANSFORMER: {"max_seq_length": 64}},
            {"context": 64},
        ),
        ("embed", {"config.json": ROBERTA, TRANSFORMER: {"max_seq_length": 514}}, {"context": 512}),
        (
            "embed",
            {"config.json": {"architectures": ["BertForSequenceClassification"]}},
            {"task": "embed"},
        ),
        ("rank", {MODEL: {"activation_fn": "torch.nn.Identity"}}, {"activation": "identity"}),
        (
            "rank",
            {"config.json": {"sentence_transformers": {"activation_fn": "torch.nn.Identity"}}},
            {"activation": "identity"},
        ),
    ],
)
def test_settings_are_read(tmp_path, task, changes, expected):
    spec = read_encoder_spec(checkpoint(tmp_path, changes, task))
    assert {name: getattr(spec, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("task", "changes", "words"),
    [
        ("embed", {"config.json": {"hidden_act": "relu"}}, "unsupported hidden_act"),
        ("embed", {"config.json": {"position_embedding_type": "alibi"}}, "position_embedding_type"),
        ("embed", {"config.json": {"is_decoder": True}}, "unsupported is_decoder"),
        ("embed", {"config.json": {"auto_map": {"AutoModel": "own.Code"}}}, "unsupported auto_map"),
        ("embed", {"config.json": {"num_attention_heads": 5}}, "multiple of num_attention_heads"),
        ("embed", {"config.json": {"architectures": ["BertForTokenClassification"]}}, "neither"),
        ("embed", {"config.json": ROBERTA | {"pad_token_id": 600}}, "pad_token_id"),
        ("embed", {"config.json": {"vocab_size": 9}}, "vocab_size is 9"),
        ("embed", {"config.json": {"num_hidden_layers": 1}}, "which config.json does not use"),
        ("embed", {"config.json": {"num_hidden_layers": 3}}, "lack the tensor encoder.layer.2"),
        ("embed", {"config.json": {"intermediate_size": 64}}, "but config.json implies"),
        ("rank", {"config.json": {"id2label": {"0": "no", "1": "yes"}}}, "it has 2 labels"),
        ("rank", {MODEL: {"activation_fn": "torch.nn.Tanh"}}, "unsupported activation"),
        ("embed", {"modules.json": [{"path": ""}]}, "modules.json: unsupported type"),
        ("embed", {"modules.json": modules("0_BERT", "1_Pooling")}, "not in 0_BERT"),
        ("embed", {"modules.json": modules("", "../other")}, "leads out of the model's folder"),
        ("embed", {POOLING: None}, "1_Pooling has no config.json"),
        ("embed", {POOLING: {"pooling_mode": ["cls", "mean"]}}, "unsupported pooling"),
        ("embed", {POOLING: {"include_prompt": False}, MODEL: PROMPTED}, "include_prompt"),
        ("embed", {MODEL: {"default_prompt_name": "absent"}}, "'absent' is not in prompts"),
        ("embed", {MODEL: {"model_type": "SparseEncoder"}}, "unsupported model_type"),
        ("embed", {TRANSFORMER: {"max_seq_length": 0}}, "unsupported max_seq_length"),
        ("embed", {"tokenizer.json": None}, "has no tokenizer.json"),
        ("embed", {"tokenizer.json": []}, "cannot read"),
        ("embed", {"tokenizer.json": {"post_processor": None}}, "adds no special tokens"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, task, changes, words):
    folder = checkpoint(tmp_path, changes, task)
    with pytest.raises(SetupError, match=words):
        _ = tokenizer_of(folder), load_encoder(folder)


def test_a_module_that_the_engine_lacks_is_named(tmp_path):
    write_modules(write_tiny_encoder(tmp_path), ["Transformer", "Pooling", "Dense"])
    with pytest.raises(SetupError, match=r"unsupported modules .*Dense"):
        read_encoder_spec(tmp_path)


def test_tensors_may_have_a_prefix_and_tensorflows_names(tmp_path):
    inputs = random_inputs([6])
    expected = load_encoder(write_tiny_encoder(tmp_path)).run(inputs)
    tensors = {
        f"bert.{name}".replace("Norm.weight", "Norm.gamma").replace(
            "Norm.bias", "Norm.beta"
        ): values
        for name, values in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    assert load_encoder(tmp_path).run(inputs).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "[CLS] A [MASK] [SEP] B [SEP]"),
        ({TRANSFORMER: {"do_lower_case": True}}, "[CLS] a [MASK] [SEP] b [SEP]"),
        ({TOKENIZER: {"do_lower_case": True}}, "[CLS] a [MASK] [SEP] b [SEP]"),
        ({MODEL: PROMPTED}, "[CLS] q : A [MASK] [SEP] B [SEP]"),
    ],
)
def test_a_pair_is_tokenized_as_the_checkpoint_says(tmp_path, changes, expected):
    encoded = tokenizer_of(checkpoint(tmp_path, changes)).encode("A [MASK]", "B")
    assert spelled(encoded) == expected
    assert encoded.types == [0] * (len(encoded.tokens) - 2) + [1, 1]


@pytest.mark.parametrize(
    "changes", [{"config.json": ROBERTA}, {TOKENIZER: {"model_input_names": ["input_ids"]}}]
)
def test_a_model_that_takes_no_types_gets_only_the_first(tmp_path, changes):
    tokenizer = tokenizer_of(checkpoint(tmp_path, changes))
    assert tokenizer.encode("a", "b").types == [0] * 5


def test_the_files_own_padding_and_truncation_are_ignored(tmp_path):
    theirs = tokenizers.Tokenizer.from_file(
        path := str(write_tiny_encoder(tmp_path) / "tokenizer.json")
    )
    theirs.enable_truncation(4)
    theirs.enable_padding(length=20)
    theirs.save(path)
    assert spelled(tokenizer_of(tmp_path).encode("a b c d")) == "[CLS] a b c d [SEP]"


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("processor", [None, "BertProcessing", "RobertaProcessing"])
def test_truncation_is_the_librarys_longest_first(tmp_path, side, processor):
    changes = {}
    if processor:
        made = getattr(tokenizers.processors, processor)(("[SEP]", 3), ("[CLS]", 2))
        changes["tokenizer.json"] = {"post_processor": json.loads(made.__getstate__())}
    ours = as_served(checkpoint(tmp_path, changes))
    theirs = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    firsts = ["a", "abc", "a[SEP]cde", "abcdefgh", "abcdefghijkl" + " " * 600]
    seconds = [None, "", "z", "zyx", "zyxwv", "zyxwvutsr"]
    for first, second, limit in itertools.product(firsts, seconds, range(6, 16)):
        theirs.enable_truncation(limit, direction=side)
        expected = theirs.encode(first, second)
        texts = [first] if second is None else [first, second]
        assert ours(*texts, limit=limit, side=side) == (expected.ids, expected.type_ids)
