"""A GGUF file that cannot be served as it was meant is refused in one line, which names it."""

import random
import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from harness.gguf import quantised
from partywall.engine.checkpoint import fetch_description
from partywall.errors import SetupError
from partywall.runtimes.chat.prompts import PromptEncoder
from tests.support.engine import load
from tests.support.gguf_files import PIECES, converted, described, rewritten

ONES = (np.ones(4, np.float32), Kind.F32)


@pytest.fixture
def file(tmp_path_factory):
    return converted(tmp_path_factory.getbasetemp())["biased"]


def load_all_of(path):
    PromptEncoder(folder := described(path))
    load(folder, threads=1)


def refusal_of(path):
    with pytest.raises(SetupError) as caught:
        load_all_of(path)
    (line,) = str(caught.value).splitlines()
    assert str(path.parent) in line
    return line


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"general.architecture": "mamba"}, "unsupported general.architecture: 'mamba'"),
        ({"general.type": "adapter"}, "unsupported general.type: 'adapter'"),
        ({"llama.expert_count": 8}, "unsupported llama.expert_count: 8"),
        ({"llama.a\nnovelty": 1}, r"unsupported llama.a\nnovelty: 1"),
        ({"llama.rope.scaling.type": "longrope"}, "rope.scaling.type: 'longrope'"),
        ({"llama.rope.dimension_count": 4}, "unsupported llama.rope.dimension_count"),
        ({"llama.block_count": None}, "has no llama.block_count"),
        ({"llama.block_count": "2"}, "unsupported llama.block_count: '2'"),
        ({"llama.block_count": 2**30}, "unsupported num_hidden_layers"),
        ({"llama.block_count": 1}, "which its metadata does not use"),
        ({"llama.attention.head_count": 0}, "unsupported llama.attention.head_count: 0"),
        ({"llama.attention.head_count_kv": [2, 4]}, "head_count_kv: [2, 4]"),
        ({"llama.feed_forward_length": 64}, "but its metadata implies [64, 32]"),
        ({"tokenizer.ggml.model": "bert"}, "unsupported tokenizer.ggml.model: 'bert'"),
        ({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "falcon"}, "pre: 'falcon'"),
        ({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": None}, "no tokenizer.ggml.pre"),
        (
            {
                "tokenizer.ggml.model": "gpt2",
                "tokenizer.ggml.pre": "qwen2",
                "tokenizer.ggml.merges": ["no such"],
            },
            "the merge 'no such' is not of its tokens",
        ),
        ({"tokenizer.ggml.tokens": ["a"] * PIECES}, "it has a token twice"),
        ({"tokenizer.ggml.token_type": [1]}, "unsupported tokenizer.ggml.token_type"),
        ({"tokenizer.ggml.eos_token_id": PIECES}, "there is no such token"),
        ({"tokenizer.chat_template": "{% if"}, "cannot use the chat template"),
        ({"general.sampling.top_p": 2.0}, "unsupported top_p"),
        ({"split.count": 3, "split.no": 1}, "its name must end in -00002-of-00003.gguf"),
    ],
)
def test_metadata_that_would_not_be_honoured(file, tmp_path, keys, words):
    assert words in refusal_of(rewritten(file, tmp_path / "a.gguf", keys))


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"output.weight": (np.zeros((2, 110), np.uint8), Kind.Q3_K)}, "tensor type Q3_K, in"),
        ({"blk.0.attn_sinks.weight": ONES}, "unsupported tensor 'blk.0.attn_sinks.weight'"),
        ({"blk.1.attn_v.weight": None}, "lack the tensor model.layers.1.self_attn.v_proj.weight"),
        ({"rope_freqs.weight": (np.ones(3, np.float32), Kind.F32)}, "a divisor for each pair"),
        ({"rope_freqs.weight": (np.zeros(4, np.float32), Kind.F32)}, "unsupported divisors"),
        (
            {"blk.0.attn_v.weight": (np.full((16, 34), 255, np.uint8), Kind.Q8_0)},
            "a scale that is not finite",
        ),
    ],
)
def test_tensors_that_cannot_be_used(file, tmp_path, tensors, words):
    assert words in refusal_of(rewritten(file, tmp_path / "a.gguf", tensors=tensors))


def test_a_big_endian_file(file, tmp_path):
    swapped = rewritten(file, tmp_path / "a.gguf", endianess=gguf.GGUFEndian.BIG)
    assert "is big-endian" in refusal_of(swapped)


def header(tensors, keys, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest


NAME = struct.pack("<Q", 1) + b"k"


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "it ends within its header"),
        (b"version https://git-lfs", "is not a GGUF file"),
        (b"GGUF" + struct.pack("<I", 1), "unsupported GGUF version 1"),
        (header(2**63, 0), f"claims to have {2**63} tensors"),
        (header(0, 2**63), f"claims to have {2**63} keys"),
        (header(0, 1, struct.pack("<Q", 2**63)), "an impossible length"),
        (header(0, 1, NAME + struct.pack("<IIQ", 9, 8, 2**40)), "items in an array"),
        (header(0, 1, NAME + struct.pack("<IIQ", 9, 9, 1)), "a value of type 9"),
        (header(0, 1, struct.pack("<Q", 1) + b"\xff"), "not UTF-8"),
        (header(1, 0, NAME + struct.pack("<I", 2**31)), "dimensions in a tensor"),
        (header(1, 0, NAME + struct.pack("<IQQIQ", 2, 2**62, 2**62, 0, 0)), "ends before 'k'"),
        (header(1, 0, NAME + struct.pack("<IQIQ", 1, 33, 8, 0)), "cannot be Q8_0"),
        (header(1, 0, NAME + struct.pack("<IQIQ", 1, 32, 999, 0)), "tensor type number 999"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_hostile_header(tmp_path, data, words):
    (path := tmp_path / "a.gguf").write_bytes(data)
    assert words in refusal_of(path)


@pytest.mark.parametrize("kept", [100, 5000, -100])
def test_a_truncated_file(file, tmp_path, kept):
    (path := tmp_path / "a.gguf").write_bytes(file.read_bytes()[:kept])
    assert "is truncated or damaged" in refusal_of(path)


def test_a_split_needs_its_first_part_named_and_all_of_them_there(file, tmp_path):
    rewritten(file, tmp_path / "a.gguf", split_max_tensors=20)
    first, second = sorted(tmp_path.glob("a-*.gguf"))
    assert f"is a later part; give {first}" in refusal_of(second)
    second.unlink()
    assert f"cannot read {second}" in refusal_of(first)


def test_a_file_that_is_not_there_or_has_a_revision(file):
    with pytest.raises(SetupError, match=r"there is no file models/a\.gguf"):
        fetch_description("models/a.gguf", None)
    with pytest.raises(SetupError, match="cannot have a revision"):
        fetch_description(str(file), "main")


def test_the_cache_is_mended_and_must_be_writable(file, monkeypatch):
    config = described(file) / "config.json"
    written = config.read_bytes()
    config.write_text("{}")
    assert (described(file) / "config.json").read_bytes() == written
    monkeypatch.setenv("PARTYWALL_CACHE", str(config))
    with pytest.raises(SetupError, match="set PARTYWALL_CACHE"):
        described(file)


def test_damage_anywhere_in_a_header_loads_or_is_refused(file, tmp_path, long):
    small = quantised(file, "Q8_0")
    reader = gguf.GGUFReader(small)
    # The vocabulary is most of a header, and the least varied part.
    starts = [field.offset for field in reader.fields.values()]
    starts += [tensor.field.offset for tensor in reader.tensors]
    refusals = []
    for seed in range(1000 if long else 30):
        draw = random.Random(seed)
        data = bytearray(small.read_bytes())
        data[draw.choice(starts) + draw.randrange(64)] = draw.choice([0, 1, 9, 0x7F, 0xFF])
        (path := tmp_path / "a.gguf").write_bytes(data)
        try:
            load_all_of(path)
        except SetupError as error:
            refusals.append(str(error))
    assert len(refusals) > 10
    assert [text for text in refusals if len(text.splitlines()) > 1] == []
