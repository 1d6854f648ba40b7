"""Which model a fault is planted in: the user's, if it fits, or the lab's own graft."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from harness.models import SMALL, folder_of
from partywall.engine.families import read_model_spec
from partywall.lab.fault_list import FAULTS
from partywall.lab.lab_model import misfit, source_for
from tests.support.clients import command, refusal
from tests.support.engine import all_logits, load
from tests.support.families import FAMILIES
from tests.support.marks import briefly
from tests.support.oracle import oracle
from tests.support.tiny import write_tiny_model

LAYER_FAULTS = {"stale-recurrent-state", "misrouted-experts"}
MOVE_POSITIONS = {"read-after-refusal", "uncleared-buffer", "unreset-state"}
SPOIL_FULL_ATTENTION = {"stale-page", "late-copy", "stale-block-table", "wrong-restore"}
REFUSED = {
    "granite": LAYER_FAULTS,
    "granite-moe": {"stale-recurrent-state"},
    "gemma3": LAYER_FAULTS | MOVE_POSITIONS,
    "mistral": LAYER_FAULTS | MOVE_POSITIONS | SPOIL_FULL_ATTENTION,
    "qwen3.5": {"misrouted-experts"} | MOVE_POSITIONS,
    "qwen3.5-moe": MOVE_POSITIONS,
}
TEXT = "The harbour master wrote in her log that the ship was called the Golden Marigold. " * 4


@pytest.mark.parametrize("family", REFUSED)
def test_which_faults_a_family_refuses(tmp_path, family):
    model = str(write_tiny_model(tmp_path / "model", **FAMILIES[family]))
    assert {name for name, fault in FAULTS.items() if misfit(fault(), model)} == REFUSED[family]


@pytest.mark.parametrize("words", briefly(["lab"], ["drill", "--fault"]), ids=" ".join)
def test_a_model_without_the_layer_is_refused_by_its_config(tiny_folder, tmp_path, words):
    shutil.copy(tiny_folder / "config.json", tmp_path)
    line = refusal(*words, "misrouted-experts", "--model", tmp_path)
    assert f"needs a model with a mixture of experts, and {tmp_path} is not one" in line


@pytest.mark.long
def test_a_drill_of_all_skips_the_faults_that_do_not_fit(tmp_path):
    model = write_tiny_model(tmp_path / "model", **FAMILIES["mistral"])
    # Its exit status is 1, since one fault shows only in a model that can repeat a canary.
    report = json.loads(command("drill", "--all", "--model", model, "--json").stdout)
    assert set(report["skipped"]) == REFUSED["mistral"]
    assert {fault["name"] for fault in report["faults"]} == set(FAULTS) - REFUSED["mistral"]


@pytest.mark.long
def test_the_graft_is_a_real_checkpoint_that_talks_as_its_stock_does(real_model):
    tokens = tokenizers.Tokenizer.from_file(str(folder_of() / "tokenizer.json")).encode(TEXT).ids
    with source_for(FAULTS["misrouted-experts"](), SMALL) as source:
        spec = read_model_spec(folder := Path(source))
        grafted = all_logits(load(folder), tokens)
        judged = oracle(folder, tokens).numpy()
    assert not folder.exists()
    assert all(FAULTS[name].need.is_met_by(spec) for name in LAYER_FAULTS)
    stock = all_logits(real_model, tokens)
    assert np.abs(grafted - judged).max() < 0.1
    assert np.mean(grafted.argmax(1) == stock.argmax(1)) > 0.9
