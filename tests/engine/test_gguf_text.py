"""A GGUF file's tokenizer, templates and defaults are those of its checkpoint."""

import json
import re

import pytest
import sentencepiece
from blake3 import blake3

from harness.gguf import convert
from harness.installing import installed
from harness.models import GRANITE, MIXTURE, SMALL, SMOLLM3, folder_of
from partywall.engine.checkpoint import fetch_description
from partywall.engine.families import read_model_spec
from partywall.engine.gguf.description import description_of
from partywall.engine.gguf.split_files import open_gguf
from partywall.engine.gguf.tokenizer_json import TokenKind, tokenizer_of, vocabulary_in
from partywall.engine.gguf.typed_metadata import GgufMetadata
from partywall.engine.tokenizer import Tokenizer
from partywall.runtimes.chat.prompts import PromptEncoder
from partywall.runtimes.embedded.draft_loading import plan_draft
from tests.support.gguf_files import PROSE, converted, described, rewritten, sentencepiece_model
from tests.support.marks import briefly
from tests.support.tiny import TEMPLATE

AWKWARD = [
    "",
    " two  spaces,   three\t\ttabs \n\n\n and 1234567  89",
    "We'LL see: don't CamelCase/path\r\n#version 2",
    "caf\u00e9 cafe\u0301 \u65e5\u672c\u8a9e \U0001f999\u200d\u2642 \u00bd",
    PROSE,
]


@pytest.fixture
def files(tmp_path_factory):
    return converted(tmp_path_factory.getbasetemp())


def tokenizer_from(metadata, folder):
    described = tokenizer_of(vocabulary_in(metadata), metadata.get("general.architecture", str))
    (folder / "tokenizer.json").write_text(json.dumps(described))
    return Tokenizer(folder)


def sample(name):
    """llama.cpp keeps real vocabularies, with the ids that the originals give to some texts."""
    file = installed("llamacpp-source") / f"models/ggml-vocab-{name}.gguf"
    texts = file.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = file.with_suffix(".gguf.out").read_text().splitlines()
    ids = [list(map(int, line.split())) for line in lines]
    assert len(ids) > 40
    return open_gguf(file).metadata, texts[: len(ids)], ids


def assert_same_tokenizer(ours, original):
    for text in [*AWKWARD, " a".join(original.special_texts)]:
        for special in (False, True):
            expected = original.encode(text, add_special_tokens=special)
            assert ours.encode(text, add_special_tokens=special) == expected
    tokens = range(original.size)
    assert list(map(ours.spelling_of, tokens)) == list(map(original.spelling_of, tokens))
    assert ours.end_tokens >= original.end_tokens
    assert set(ours.special_texts) >= set(original.special_texts)


@pytest.mark.parametrize(
    "name", briefly("llama-spm", "qwen2", "llama-bpe", "phi-3", "refact", "starcoder", "gpt-2")
)
def test_real_vocabularies_give_the_ids_of_their_originals(name, tmp_path):
    metadata, texts, ids = sample(name)
    tokenizer = tokenizer_from(metadata, tmp_path)
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == ids


@pytest.mark.long
def test_sentencepiece_that_was_converted_without_its_scores_does_too(tmp_path):
    metadata, texts, ids = sample("llama-spm")
    flat = metadata._values | {"tokenizer.ggml.scores": [-1000.0] * 32_000}
    tokenizer = tokenizer_from(GgufMetadata("flat", flat), tmp_path)
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == ids


@pytest.mark.long
def test_gemmas_runs_of_spaces_and_newlines_are_tokens(tmp_path):
    """Gemma 4 has Gemma 3's pieces. Here they are put as the converter puts those."""
    metadata, texts, ids = sample("gemma-4")
    tokens = metadata.array("tokenizer.ggml.tokens", str)
    kinds = metadata.array("tokenizer.ggml.token_type", int)
    for token, text in enumerate(tokens):
        if re.fullmatch("\u2581{2,}|\n+|\t+", text):
            tokens[token] = text.replace("\u2581", " ")
            kinds[token] = TokenKind.USER_DEFINED.value
    keys = {
        "model": "llama",
        "add_space_prefix": False,
        "tokens": tokens,
        "token_type": kinds,
        "scores": [-float(token) for token in range(len(tokens))],
    }
    stated = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    tokenizer = tokenizer_from(GgufMetadata("gemma", stated), tmp_path)
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == ids


def test_a_byte_level_tokenizer_is_its_original(files):
    folder = described(files["qwen3-moe"])
    assert_same_tokenizer(Tokenizer(folder), Tokenizer(folder_of()))
    assert PromptEncoder(folder).template.source == PromptEncoder(folder_of()).template.source


@pytest.mark.long
def test_each_real_familys_tokenizer_is_its_original(tmp_path):
    models = (SMALL, MIXTURE, GRANITE, SMOLLM3)
    folders = {tmp_path / f"{i}.gguf": fetch_description(one, None) for i, one in enumerate(models)}
    convert(*((folder, file, "--vocab-only") for file, folder in folders.items()))
    for file, folder in folders.items():
        assert_same_tokenizer(Tokenizer(described(file)), Tokenizer(folder))


@pytest.mark.parametrize(("name", "space"), [("llama", " "), ("gemma3", "")])
def test_sentencepiece_agrees_with_its_library(files, name, space):
    original = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())
    tokenizer = Tokenizer(described(files[name]))
    for text in filter(None, AWKWARD):
        # Gemma's puts no space before a text, and the library's always does.
        ids = tokenizer.encode(text if space else f" {text}", add_special_tokens=True)
        assert ids == [original.bos_id(), *original.encode(text)]
        assert b"".join(map(tokenizer.bytes_of, ids)).decode() == f" {text}"
    assert tokenizer.marks_start_with_space == bool(space)
    assert tokenizer.end_tokens == {original.eos_id(), original.piece_to_id("<|im_end|>")}


def test_only_mistrals_sentencepiece_puts_no_space_after_a_special_token(files, tmp_path):
    tokens = open_gguf(files["llama"]).metadata.array("tokenizer.ggml.tokens", str)
    renamed = [token.replace("<|im_start|>", "[INST]") for token in tokens]
    mistral = rewritten(files["llama"], tmp_path / "m.gguf", {"tokenizer.ggml.tokens": renamed})
    for file, expected in [(files["llama"], b" a b"), (mistral, b" ab")]:
        tokenizer = Tokenizer(described(file))
        ids = tokenizer.encode("a</s>b", add_special_tokens=False)
        assert b"".join(map(tokenizer.bytes_of, ids)) == expected


def test_templates_and_sampling_defaults_are_kept(files, tmp_path):
    keys = {
        "tokenizer.chat_template.tool_use": "{{ tools }}",
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
    }
    encoder = PromptEncoder(described(rewritten(files["llama"], tmp_path / "a.gguf", keys)))
    assert (encoder.template.source, encoder.tool_template.source) == (TEMPLATE, "{{ tools }}")
    assert encoder.defaults.model_dump(exclude_none=True) == {"temperature": 0.6, "top_k": 20}


@pytest.mark.long
def test_it_can_be_the_draft_of_a_checkpoint_with_its_tokenizer(files):
    plan = plan_draft("target", read_model_spec(folder_of()), folder_of(), str(files["qwen3-moe"]))
    assert plan.spec.is_from_gguf


@pytest.mark.parametrize(
    ("name", "digest"), briefly(("llama-spm", "c1d4e3e22802b612"), ("qwen2", "3a864347d99f8a07"))
)
def test_what_receipts_hash_keeps_its_bytes(name, digest):
    """If this fails, receipts that were made from GGUF files no longer verify."""
    files = description_of(sample(name)[0], [], [])
    assert blake3(json.dumps(files).encode()).hexdigest(8) == digest
