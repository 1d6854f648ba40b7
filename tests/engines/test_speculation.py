"""Speculative decoding in the real engines, on small random models."""

import re
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness.peers import lab_engine
from partywall.lab.engine_scenarios import play
from tests.support.architectures import write_architecture
from tests.support.clients import call
from tests.support.engine_setups import (
    LOGS_LEFTOVER_DRAFTS,
    add_to_the_plugin,
    drafting_flags,
    with_drafts,
)
from tests.support.honest_traffic import send_honest_traffic
from tests.support.real_engines import caller_of, schedulers_of, violations_in

pytestmark = [pytest.mark.engines, pytest.mark.long]

# The branches of each tree of drafts, and more flags.
SETUPS = {
    ("sglang", "a chain, on pages"): (1, ["--page-size", 16]),
    ("sglang", "a tree"): (2, []),
    ("vllm", "in step"): (1, []),
    ("vllm", "a step ahead"): (1, ["--async-scheduling"]),
}


def speculating(engine, folder, branches, flags, guarded):
    def alter(plugins):
        add_to_the_plugin(plugins, LOGS_LEFTOVER_DRAFTS[engine])
        return with_drafts(engine, plugins)

    model = write_architecture(folder / "target", "dense")
    draft = write_architecture(folder / "draft", "dense", noise=0.01)
    flags = [*flags, *drafting_flags(engine, "draft model", draft, branches)]
    return lab_engine(engine, *flags, guarded=guarded, model=model, dtype="float32", alter=alter)


def leftovers_in(server):
    return set(re.findall(r"leftover drafts: (True|False)", server.output()))


def drafts_accepted_and_rejected(server):
    if server.runtime == "sglang":
        fields = {"max_new_tokens": 60, "temperature": 0, "ignore_eos": True}
        reply = call(server, "/generate", {"text": "Hello", "sampling_params": fields}).json()
        steps = reply["meta_info"]["spec_verify_ct"]
        return 59 - steps, 4 * steps - 59
    families = text_string_to_metric_families(call(server, "/metrics").text)
    counts = {sample.name: sample.value for family in families for sample in family.samples}
    accepted = counts["vllm:spec_decode_num_accepted_tokens_total"]
    drafted = counts["vllm:spec_decode_num_draft_tokens_total"]
    return accepted, drafted - accepted


@pytest.mark.parametrize(("engine", "setup"), SETUPS)
def test_drafts_raise_no_alarm_and_hide_no_fault(engine, setup, tmp_path):
    with speculating(engine, tmp_path, *SETUPS[engine, setup], guarded=True) as server:
        assert schedulers_of(server)[0]["workers"][0]["pools"] == ["paged+draft"]
        endings = send_honest_traffic(server, 16 if engine == "sglang" else 80)
        assert endings[200] > endings.total() / 2
        assert min(drafts_accepted_and_rejected(server)) > 0
        assert violations_in(server) == {}
        for fault in ("unwritten-16-rows", "foreign-page-table", "late-write"):
            before = Counter(violations_in(server)).total()
            server.plant(fault)
            assert play(caller_of(server), fault).status >= 500
            assert Counter(violations_in(server)).total() > before
        assert leftovers_in(server) == {"False"}


def test_without_the_guard_the_draft_pool_keeps_anothers_rows(name, tmp_path):
    with speculating(name, tmp_path, 1, [], guarded=False) as server:
        assert play(caller_of(server), "").status == 200
        assert "True" in leftovers_in(server)
