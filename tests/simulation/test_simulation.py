"""Seeded schedules of faults. The failure's message has the seeds, for `play` to repeat."""

import logging
from collections import Counter
from contextlib import nullcontext, suppress

import pytest

from partywall.audit import survey
from partywall.audit.session import RoundError
from partywall.errors import RequestError
from partywall.gateway.recorder import Recorder
from partywall.store.journal import Journal
from tests.simulation.world import simulator


@pytest.fixture
def play(tmp_path):
    logging.disable()
    with simulator(tmp_path) as one_seed:
        yield one_seed
    logging.disable(logging.NOTSET)


def test_no_schedule_goes_wrong(play, long):
    seen = Counter()
    wrong = {}
    for seed in range(10_000 if long else 40):
        result = play(seed)
        seen += result.events
        wrong |= dict.fromkeys(result.wrongs, seed)
    print(dict(seen))
    assert wrong == {}
    assert {"found by partition", "found by violation", "found by operator"} <= seen.keys()
    assert seen["answered"] > 500


def test_a_seed_gives_the_same_ledger_each_time(play):
    heads = [play(seed).head for seed in (1, 2, 3) * 2]
    assert (heads[:3], len(set(heads))) == (heads[3:], 3)


async def guess_the_template(session, short, sound=survey.measure_words):
    try:
        await sound(session, short)
    except RoundError:
        session.endpoint.template_tokens = 48
        session.endpoint.counts_tokens = True


async def answer_regardless(*arguments, sound=Recorder.record_outcome):
    with suppress(RequestError):
        await sound(*arguments)


def only_its_own_batches(journal, writer, batch, sound=Journal._commit_as):
    if writer is journal._writer:
        sound(journal, writer, batch)


_RECORDER = "partywall.gateway.recorder.Recorder"
_MODEL = "partywall.lifecycle.served_model.ServedModel"
PLANTED = {
    "a healthy model was quarantined": {"partywall.audit.survey.measure_words": guess_the_template},
    "a prompt was sent after a quarantine": {
        f"{_MODEL}.until_quarantined": lambda *_: nullcontext(),
        f"{_MODEL}.require_active_for": lambda *_: None,
    },
    "an exposed tenant was left out": {
        "partywall.admin.exposure._LedgerReading._note_builds": lambda *_: None
    },
    "a request was charged other than once": {
        "partywall.store.batches.BatchWriter.is_new": lambda *_: True
    },
    "an answer was not charged in full": {f"{_RECORDER}.record_outcome": answer_regardless},
    "an error was charged": {f"{_RECORDER}.record_withheld": lambda *_: None},
    "a request was never settled": {
        "partywall.store.journal.Journal._commit_as": only_its_own_batches
    },
}

# These are rare, so the search starts where it last ended.
FIRST_SEEDS = {
    "a healthy model was quarantined": 20,
    "a prompt was sent after a quarantine": 19,
    "an answer was not charged in full": 100,
    "a request was never settled": 12,
}


@pytest.mark.parametrize("wrong", PLANTED)
def test_each_promise_can_be_seen_to_fail(play, wrong, monkeypatch):
    for place, fault in PLANTED[wrong].items():
        monkeypatch.setattr(place, fault)
    assert any(wrong in play(seed).wrongs for seed in range(FIRST_SEEDS.get(wrong, 0), 3000))
