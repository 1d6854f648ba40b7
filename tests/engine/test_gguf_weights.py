"""A GGUF file is the model that it was converted from."""

import gguf
import numpy as np
import pytest

from harness.gguf import gguf_of, llamacpp_tool, quantised
from harness.models import folder_of
from partywall.engine import weight_loader
from partywall.engine.arithmetic import arithmetic_version
from partywall.engine.families import read_model_spec
from partywall.engine.gguf.tensor_types import QUANTISED, TENSOR_TYPES, TYPE_NAMES
from partywall.engine.tokenizer import Tokenizer
from partywall.engine.weight_loader import find_slices, quantised_types
from tests.support.engine import all_logits, load, random_tokens
from tests.support.gguf_files import CHECKPOINTS, PROSE, converted, described

TOKENS = random_tokens(100, seed=0)


@pytest.fixture
def files(tmp_path_factory):
    return converted(tmp_path_factory.getbasetemp())


def logits_of(folder, tokens=TOKENS):
    return all_logits(load(folder, threads=1), tokens)


def slices_of(folder):
    return find_slices(folder, read_model_spec(folder))


@pytest.mark.parametrize("name", [name for name in CHECKPOINTS if name != "llama3"])
def test_it_has_the_very_logits_of_its_checkpoint(files, name):
    assert np.array_equal(logits_of(described(files[name])), logits_of(files[name].parent))


def test_llama_3s_rope_survives_to_the_precision_that_the_converter_kept(files):
    folders = (described(files["llama3"]), files["llama3"].parent)
    ours, original = (read_model_spec(folder).layers[0].rope.frequencies for folder in folders)
    assert ours == pytest.approx(original, rel=1e-6)
    assert np.abs(logits_of(folders[0]) - logits_of(folders[1])).max() < 0.01


def test_its_arithmetic_is_4_and_its_checkpoints_is_not(files):
    folders = (described(files["llama"]), files["llama"].parent)
    assert [arithmetic_version(read_model_spec(folder), "bf16") for folder in folders] == [4, 1]


def test_a_split_is_the_same_model(files, tmp_path):
    llamacpp_tool("llama-gguf-split", "--split-max-tensors", "8", files["llama"], tmp_path / "a")
    first = tmp_path / "a-00001-of-00003.gguf"
    assert np.array_equal(logits_of(described(first)), logits_of(files["llama"].parent))


def test_types_have_the_librarys_numbers_and_sizes():
    theirs = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
    assert TYPE_NAMES.items() <= theirs.items()
    for name, kind in TENSOR_TYPES.items():
        assert (kind.values, kind.size) == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]


@pytest.mark.parametrize("kind", sorted(QUANTISED))
def test_blocks_are_what_the_library_dequantises(files, kind):
    file = quantised(files["llama"], kind)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    (rows,) = (one for one in slices_of(described(file)) if "0.mlp.up_proj" in one.tensor.name)
    assert rows.file.number_format == kind
    stored = tensors[rows.file.name]
    expected = gguf.dequantize(stored.data, stored.tensor_type)

    codes, scales, offsets = blocks = rows.blocks()
    assert [(one.dtype, one.shape, one.flags.c_contiguous) for one in blocks] == [
        (np.int8, (96, 256), True),
        *[(np.float32, (96, 16), True)] * 2,
    ]
    middle = 2 ** (int(kind[1]) - 1)
    assert (max(codes.min(), 1 - middle), codes.max()) == (1 - middle, middle - 1)
    assert codes.min() >= -middle
    values = codes * scales.repeat(16, axis=1) + offsets.repeat(16, axis=1)
    assert np.abs(values - expected).max() <= 2**-23 * np.abs(expected).max()
    assert np.array_equal(rows.read(), values)


@pytest.mark.parametrize(
    ("name", "kind", "types", "error"),
    [
        ("llama", "Q4_K_M", {"Q4_K", "Q6_K", "Q5_0", "Q8_0"}, 0.1),
        ("llama", "Q4_0", {"Q4_0", "Q6_K"}, 0.1),
        ("llama", "BF16", set(), 0),
        ("llama", "F16", set(), 0),
        ("qwen3-moe", "Q8_0", {"Q8_0"}, 0.01),
    ],
)
def test_each_slice_is_near_the_same_rows_of_the_checkpoint(
    files, monkeypatch, name, kind, types, error
):
    monkeypatch.setattr(weight_loader, "_VALUES_PER_READ", 256 * 23)  # which cuts heads apart
    whole = files[name]
    folder = described(quantised(whole, kind))
    with_blocks = {}
    for ours, original in zip(slices_of(folder), slices_of(whole.parent), strict=True):
        values = original.read()
        assert np.linalg.norm(ours.read() - values) <= error * np.linalg.norm(values)
        assert original.blocks() is None
        if blocks := ours.blocks():
            assert np.array_equal(blocks.dequantised(), ours.read())
            with_blocks[ours.tensor.name] = ours.file.number_format
    assert quantised_types(folder, read_model_spec(folder)) == with_blocks
    assert set(with_blocks.values()) == types
    assert quantised_types(whole.parent, read_model_spec(whole.parent)) == {}


def test_a_rescaled_or_transposed_tensor_has_no_blocks(files):
    slices = slices_of(described(quantised(files["llama"], "Q8_0")))
    rows = next(one for one in slices if "q_proj" in one.tensor.name)
    transposed = rows.tensor.source._replace(transposed=True)
    for change in ({"times": 2}, {"stored": transposed}):
        changed = weight_loader.TensorSlice(rows.tensor._replace(**change), 0, 1, rows.file)
        assert changed.blocks() is None


@pytest.mark.long
def test_a_real_model_keeps_its_logits_in_bf16_and_stays_near_them_when_quantised():
    tokens = Tokenizer(folder_of()).encode(PROSE, add_special_tokens=False)[:256]
    original = logits_of(folder_of(), tokens)
    assert np.array_equal(logits_of(described(gguf_of()), tokens), original)
    for kind, least in [("Q8_0", 0.93), ("Q4_K_M", 0.8), ("Q4_0", 0.65)]:
        logits = logits_of(described(gguf_of(weights=kind.lower())), tokens)
        agreement = np.mean(logits.argmax(axis=1) == original.argmax(axis=1))
        print(f"{kind}: the same top token at {agreement:.0%} of positions")
        assert agreement > least
