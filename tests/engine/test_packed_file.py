"""Packed weights on disk save a start its packing, and can never change a reply."""

import os

import pytest

from harness.partywall import gateway
from partywall.config import EmbeddedConfig
from partywall.engine import weight_loader
from partywall.engine.hashes import hash_of_weights
from partywall.receipt_check import check_receipt
from partywall.runtimes.embedded.loading import load_model, this_host
from tests.support.clients import call
from tests.support.engine import all_logits, digest_of, load, random_tokens
from tests.support.families import FAMILIES
from tests.support.tiny import set_weight, write_tiny_model

TOKENS = random_tokens(40, 0)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PARTYWALL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    return write_tiny_model(tmp_path / "model", **FAMILIES["qwen3.5-moe"])


@pytest.fixture
def start(folder, cache, monkeypatch):
    """Loads as a server does, checks the model, and returns whether it read any matrix."""
    read = []
    sound = weight_loader.TensorSlice.read
    monkeypatch.setattr(
        weight_loader.TensorSlice, "read", lambda rows: read.append(rows.tensor) or sound(rows)
    )

    def start(weights="q4"):
        expected = digest_of(all_logits(load(folder, None, 1, weights), TOKENS))
        read.clear()
        config = EmbeddedConfig(source=str(folder), weights=weights, cache_mb=16)
        loaded = load_model("m", config, this_host(threads=1), 0, keeps_packed=True)
        assert digest_of(all_logits(loaded.runner, TOKENS)) == expected
        assert loaded.provenance["hashes"]["weights"] == hash_of_weights(folder)
        return any(tensor.is_matrix for tensor in read)

    return start


def test_only_the_first_start_of_each_mode_packs(start):
    assert [start(mode) for mode in ("q4", "w8a8", "q4", "w8a8")] == [True, True, False, False]


def test_modes_that_pack_quickly_write_nothing(start, cache):
    assert [start("bf16"), start("q8"), cache.exists()] == [True, True, False]


def test_a_changed_checkpoint_is_packed_again_though_its_size_and_date_are_kept(
    start, folder, cache
):
    start()
    before = (file := folder / "model.safetensors").stat()
    set_weight(folder, "model.layers.1.self_attn.o_proj.weight", 0.1)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [start(), start(), len(list(cache.glob("packed/*")))] == [True, False, 1]


@pytest.mark.parametrize("place", [0, 70, 130, 5000, -1])
def test_a_damaged_file_is_written_again(start, cache, place):
    start()
    (file,) = cache.glob("packed/*")
    data = bytearray(file.read_bytes())
    data[place] ^= 0x81
    file.write_bytes(data)
    assert [start(), start()] == [True, False]


@pytest.mark.parametrize("size", [0, 100, 5000])
def test_so_is_one_that_was_cut_short(start, cache, size):
    start()
    os.truncate(*cache.glob("packed/*"), size)
    assert [start(), start()] == [True, False]


def test_a_cache_that_cannot_be_written_costs_only_a_warning(start, cache, caplog):
    cache.write_text("a file, where its folder should be")
    assert [start(), start()] == [True, True]
    assert f"cannot keep the packed weights in {cache}" in caplog.text


@pytest.mark.parametrize(("weights", "arithmetic"), [("w8a8", 4), ("q4", 4), ("w8a8-reduced", 5)])
def test_a_receipt_verifies_from_the_source_alone(folder, cache, weights, arithmetic):
    request = {"model": str(folder), "prompt": "ab " * 20, "max_tokens": 24, "logprobs": 1}
    settings = {"weights": weights, "context": 512, "cache_mb": 16, "replay": "hold"}
    with gateway({str(folder): settings}, "--threads", 1) as server:
        response = call(server, "/v1/completions", request).json()
    (file,) = cache.glob("packed/*")
    file.unlink()
    assert check_receipt({"request": request, "response": response}, this_host("portable")).matches
    assert (response["receipt"]["arithmetic"], file.exists()) == (arithmetic, False)
