"""Removes one of an encoder's safeguards from a copy of the source. Its tests must then fail."""

import os
import subprocess

import pytest

from tests.support.engine import ROOT
from tests.support.mutants import Mutant, stale_among
from tests.support.source_copy import SourceCopy

ENCODER = "engine/native/encoder/encoder.cpp"
BLOCK = "engine/native/encoder/encoder_block.cpp"
MODEL = "engine/pooling/encoder_model.py"
TOKENIZER = "engine/tokenizer.py"
NEIGHBOURS = "neighbours_cannot_change_a_result"
BOUNDS = "the_native_side_checks_bounds_before_it_writes"

MUTANTS = {
    "attention within an input": Mutant(
        BLOCK,
        "wanted - done)}, input}",
        "wanted - done)}, {0, step.rows()}}",
        [
            f"{NEIGHBOURS}[embed]",
            f"{NEIGHBOURS}[rank]",
            "an_input_that_overflows_spoils_only_its_own_result",
        ],
    ),
    "attention's end": Mutant(
        BLOCK,
        "queries.input.count - 1",
        "padded(queries.input.count) - 1",
        [f"{NEIGHBOURS}[embed]", "what_is_left_in_scratch_is_never_read[embed-nan]"],
    ),
    "pooling within an input": Mutant(
        ENCODER, "residual_from(kept.first)", "residual_from(0)", [f"{NEIGHBOURS}[embed]"]
    ),
    "overwriting padding": Mutant(
        "engine/native/step.hpp",
        "std::fill(values + count, values + padded(count), 0.0f);",
        "",
        ["what_is_left_in_scratch_is_never_read[embed-1000]"],
    ),
    "wiping scratch": Mutant(
        MODEL, "scratch.fill(0)", "pass", ["scratch_is_zero_after_a_call[embed]"]
    ),
    "the bound on ids": Mutant(ENCODER, "id < words_.outputs", "true", [f"{BOUNDS}[id-too-high]"]),
    "the bound on types": Mutant(
        ENCODER, "type < types_.outputs", "true", [f"{BOUNDS}[type-too-high]"]
    ),
    "the bound on positions": Mutant(
        ENCODER,
        "positions_.outputs - first_position()",
        "positions_.outputs",
        [f"{BOUNDS}[too-long]"],
    ),
    "the sum of lengths": Mutant(
        ENCODER, "first == rows", "true", [f"{BOUNDS}[lengths-too-short]"]
    ),
    "a type for each token": Mutant(
        MODEL,
        "len(tokens) != len(types)",
        "False",
        ["a_bad_input_is_refused_by_its_cause[uneven]"],
    ),
    "no cache of words": Mutant(
        TOKENIZER, " resize_cache(0)", " pass", ["the_tokenizers_cache_of_words_is_off[Unigram]"]
    ),
}


def summary(copy, tests):
    """Such as "2 passed"."""
    copy.build()
    command = [*copy.python, "-m", "pytest", "-q", "--tb=no", "-p", "no:cacheprovider"]
    command += [f"tests/engine/test_encoder_isolation.py::test_{test}" for test in tests]
    result = subprocess.run(
        command, env=os.environ | copy.env, cwd=ROOT, capture_output=True, text=True, check=False
    )
    return result.stdout.splitlines()[-1].partition(" in ")[0]


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    """As the control, the same tests pass on it before it is changed."""
    copy = SourceCopy(tmp_path_factory.mktemp("mutant"))
    tests = {test for mutant in MUTANTS.values() for test in mutant.tests}
    assert summary(copy, tests) == f"{len(tests)} passed"
    return copy


def test_each_still_fits_the_source():
    assert stale_among(MUTANTS) == []


@pytest.mark.long
@pytest.mark.parametrize("safeguard", MUTANTS)
def test_its_tests_fail_without_it(copy, safeguard):
    mutant = MUTANTS[safeguard]
    with mutant.planted_in(copy):
        assert summary(copy, mutant.tests) == f"{len(mutant.tests)} failed"
