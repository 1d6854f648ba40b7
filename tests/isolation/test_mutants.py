"""Removes one safeguard from a copy of the source, and requires the tests that guard it to fail.

Each mutant has a control: the very same tests must pass on the same copy, before it is changed.
"""

import os
import re
import signal
import subprocess

import pytest

from tests.support.engine import ROOT
from tests.support.marks import briefly_only
from tests.support.mutants import Mutant, stale_among
from tests.support.source_copy import SourceCopy

MACHINE = "test_state_machine.py::test_every_response_equals_its_solo_run"
LAYERS = "test_layers.py::test_"
POOL = "test_pool.py::test_"
SIDE = "test_side_pages.py::test_"
DRAFTS = "test_drafts.py::test_"
PAGES_CPP = "engine/native/pages.cpp"


def with_side_pages(test):
    return [f"{SIDE}{test}[{kind}]" for kind in ("window", "recurrent")]


MUTANTS = {
    "wiping": Mutant(
        "isolation/memory.py",
        "self.wipe(page)",
        "pass",
        [
            f"{LAYERS}wiping_alone_hides_the_last_owner[PageMemory-1]",
            MACHINE,
            f"{SIDE}they_are_wiped_with_their_pages[recurrent-purge]",
        ],
    ),
    "wiping scratch": Mutant(
        "isolation/memory.py",
        "self.scratch[:size] = 0",
        "pass",
        [f"{LAYERS}scratch_is_zero_after_a_step", MACHINE],
    ),
    "owner check": Mutant(
        PAGES_CPP,
        "check_owner(table, segment, index, claim);",
        "",
        [
            f"{LAYERS}ownership_alone_refuses_another_domains_live_pages",
            MACHINE,
            *with_side_pages("another_domains_side_pages_are_refused"),
        ],
    ),
    "length check": Mutant(
        PAGES_CPP,
        "check_length(table, length, index, page);",
        "",
        [
            f"{LAYERS}bounds_alone_refuse_rows_that_were_never_written",
            MACHINE,
            *with_side_pages("side_pages_that_were_never_written_are_refused"),
        ],
    ),
    "incarnations": Mutant(
        "isolation/memory.py",
        "self.incarnations[page] += 1",
        "pass",
        [f"{LAYERS}a_window_is_dead_once_its_page_was_freed"],
    ),
    "the logits' domain": Mutant(
        "isolation/logits.py",
        "domain.owner != self._window.owner",
        "False",
        [f"{LAYERS}logits_that_are_handed_to_the_wrong_sequence_are_refused[tenant]"],
    ),
    "the logits' tokens": Mutant(
        "isolation/logits.py",
        "context != self._window.context",
        "False",
        [f"{LAYERS}logits_that_are_handed_to_the_wrong_sequence_are_refused[request]"],
    ),
    "a domain for each tenant": Mutant(
        "isolation/domain.py",
        "Domain(tenant, bytes([digest[0] | 0x80]) + digest[1:])",
        "Domain('a', b'the same')",
        [f"{POOL}only_the_same_domain_hits", MACHINE],
    ),
    "a domain for each end user": Mutant(
        "isolation/domain.py",
        "if user is not None:",
        "if False:",
        [f"{POOL}end_users_and_salts_never_meet"],
    ),
    "keeping nothing": Mutant(
        "isolation/prefix_tree.py",
        "not domain.keeps",
        "False",
        [f"{POOL}a_passing_domain_leaves_nothing"],
    ),
    "the parent in an edge": Mutant(
        "isolation/prefix_tree.py",
        "return parent,",
        "return None,",
        [f"{POOL}the_same_tokens_after_another_prefix_miss"],
    ),
    "caching only full pages": Mutant(
        "isolation/lease.py",
        "self._full_pages < self.written // PAGE_TOKENS",
        "self._full_pages < pages_for(self.written)",
        [f"{POOL}an_unwritten_page_is_never_cached"],
    ),
    "whole side pages": Mutant(
        PAGES_CPP,
        "!rows_below(segment.start, index) &&",
        "",
        [f"{SIDE}a_step_from_a_page_border_needs_the_side_pages_before_it[recurrent]"],
    ),
    "starting recurrent state from zeros": Mutant(
        "engine/native/layers/gated_delta_net.cpp",
        "std::fill_n(state, floats, 0.0f);",
        "",
        [f"{SIDE}a_new_sequence_reads_nothing_of_what_its_memory_held[recurrent]"],
    ),
    "holding a shared prompt's side pages": Mutant(
        "isolation/side_pages.py",
        "self._tree.domain == PUBLIC",
        "False",
        with_side_pages("no_side_page_of_a_shared_prompt_is_ever_idle"),
    ),
    "checkpoints that ignore the load": Mutant(
        "isolation/side_pages.py",
        "kept := self._is_kept(index, checkpoints)",
        "kept := True",
        [f"{SIDE}where_a_step_ends_never_shows_in_a_hit"],
    ),
    "wiping rejected drafts": Mutant(
        "engine/native/model.cpp",
        "layer->wipe(kernels, token);",
        "{}",
        [
            f"{DRAFTS}it_leaves_memory_as_if_the_drafts_had_never_run[bf16-glm]",
            f"{DRAFTS}it_leaves_memory_as_if_the_drafts_had_never_run[w8a8-gemma4]",
        ],
    ),
    "passing over unwritten values in integer attention": Mutant(
        "engine/native/kernels/integer_attention.hpp",
        "select(weight > 0.0f, weight * scale, Floats{})",
        "weight * scale",
        [f"{LAYERS}what_a_page_held_before_has_no_say_in_integer_attention[65535]"],
    ),
    "rolling back only private pages": Mutant(
        "isolation/lease.py",
        "page.edge or page.holders > 1",
        "False",
        [f"{DRAFTS}a_cached_page_is_never_rolled_back"],
    ),
    "drafting only for a tenant that is alone": Mutant(
        "engine/speculation/speculator.py",
        "known.began >= others_seen + SECONDS_ALONE",
        "True",
        [f"{DRAFTS}no_step_that_another_tenant_could_time_has_drafts"],
    ),
    "wiping the draft model's pages": Mutant(
        "engine/running_batch.py",
        "self.speculator.forget(sequence)",
        "pass",
        [f"{DRAFTS}a_draft_model_keeps_nothing[finished]"],
    ),
    "releasing pages": Mutant(
        "engine/running_batch.py", ".pop(sequence).release()", ".pop(sequence)", [MACHINE]
    ),
}
# These need no compiling, which takes a minute.
BRIEF = ["wiping", "a domain for each tenant", "the logits' domain"]


def test_each_still_fits_the_source():
    assert stale_among(MUTANTS) == []


def results_in(copy, tests, *, compiled):
    """PASSED or FAILED for each. A test that could not even start has neither."""
    if compiled:
        copy.build()
    command = [*copy.python, "-m", "pytest", "-qrpf", "--tb=no", "-p", "no:cacheprovider"]
    # With --maxfail, the state machine does not spend minutes on shrinking its example.
    command += ["--maxfail", "99", *(f"tests/isolation/{test}" for test in tests)]
    result = subprocess.run(
        command, env=os.environ | copy.env, cwd=ROOT, capture_output=True, text=True, check=False
    )
    if result.returncode == -signal.SIGSEGV and len(tests) == 1:  # as a check of bounds prevents
        return dict.fromkeys(tests, "FAILED")
    found = re.findall(r"^(PASSED|FAILED) tests/isolation/(\S+)", result.stdout, re.MULTILINE)
    assert found, result.stdout + result.stderr
    return {test: outcome for outcome, test in found}


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    return SourceCopy(tmp_path_factory.mktemp("mutant"))


@pytest.fixture(scope="module")
def controls(copy, long):
    names = MUTANTS if long else BRIEF
    tests = {test for name in names for test in MUTANTS[name].tests}
    return results_in(copy, tests, compiled=long)


@pytest.mark.parametrize("safeguard", briefly_only(BRIEF, of=MUTANTS))
def test_its_tests_pass_with_it_and_fail_without(copy, controls, safeguard, long):
    mutant = MUTANTS[safeguard]
    assert [controls.get(test) for test in mutant.tests] == ["PASSED"] * len(mutant.tests)
    with mutant.planted_in(copy):
        results = results_in(copy, mutant.tests, compiled=long)
    assert results == dict.fromkeys(mutant.tests, "FAILED")
