"""What `/v1/guard` tells a gateway."""

from types import SimpleNamespace as Fields

import pytest

from partywall_guard.in_sglang.sglang_stores import partition_stores
from partywall_guard.in_vllm.vllm_stores import shared_stores
from partywall_guard.routes import as_metrics, summarise
from partywall_guard.step import Span
from partywall_guard.tally import Tally

WORKER = {"pools": ["paged"], "uncovered": None, "counters": {"steps": 1}}


def answer(rank, shared=()):
    return Tally().report(rank, [WORKER], shared)


def test_schedulers_are_in_the_order_of_their_ranks_whichever_answers_first():
    report = summarise([answer(2), answer(0), answer(1)])
    assert [one["rank"] for one in report["schedulers"]] == [0, 1, 2]
    assert (report["uncovered"], report["shared"]) == ([], [])


def test_a_rank_with_no_guard_keeps_its_place():
    report = summarise([None, answer(2), answer(0)])
    covered = [one["workers"][0]["uncovered"] is None for one in report["schedulers"]]
    assert covered == [True, False, True]
    assert "has no guard" in report["uncovered"][0]
    assert "partywall_guard_covered 0" in as_metrics(report)


def test_a_store_that_any_rank_shares_is_named_once():
    report = summarise([answer(0), answer(1, ["drafts"]), answer(2, ["drafts"])])
    assert report["shared"] == ["drafts"]
    assert "partywall_guard_shared_stores 1" in as_metrics(report)


def test_rows_that_never_arrived_are_a_kind_of_their_own():
    tally = Tally()
    tally.add("one", "bounds", Span(1, 0, 9, arrives=True), 9)
    tally.add("two", "bounds", Span(1, 0, 9), 9)
    tally.add("three", "ownership", Span(1, 0, 9, arrives=True), 9)
    counts = tally.report(0, [])["violations"]
    assert counts == {"transfer": 1, "bounds": 1, "ownership": 1, "seal": 0, "unchecked": 0}


class OutlinesBackend:
    def get_request_grammar_key(self, key):
        return key


@pytest.mark.parametrize(
    ("ngram", "backend", "cure"),
    [
        (False, None, None),
        (True, None, "--speculative-algorithm"),
        (False, OutlinesBackend(), "--grammar-backend xgrammar"),
        (False, "one whose hook has moved", "--grammar-backend none"),
    ],
)
def test_what_sglang_still_shares_is_named_with_its_cure(ngram, backend, cure):
    grammars = Fields(grammar_backend=backend, process_req_with_grammar=print)
    scheduler = Fields(spec_algorithm=Fields(is_ngram=lambda: ngram), grammar_manager=grammars)
    assert [cure in store for store in partition_stores(scheduler)] == [True] * bool(cure)


@pytest.mark.parametrize(
    ("method", "kept", "picked", "cure"),
    [
        ("ngram", 10000, None, None),
        ("suffix", 0, None, None),
        ("suffix", 10000, None, '"suffix_decoding_max_cached_requests": 0'),
        ("mtp", 10000, OutlinesBackend(), "--structured-outputs-config.backend"),
    ],
)
def test_what_vllm_still_shares_is_named_with_its_cure(method, kept, picked, cure):
    drafts = Fields(method=method, suffix_decoding_max_cached_requests=kept)
    config = Fields(speculative_config=drafts, structured_outputs_config=Fields(backend="auto"))
    core = Fields(vllm_config=config, structured_output_manager=Fields(backend=picked))
    assert [cure in store for store in shared_stores(core)] == [True] * bool(cure)
