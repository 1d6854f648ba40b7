"""Speculator decides when to draft, and how much. All that it learns ends with its sequence.

A step with drafts takes longer by what the reply holds. So it drafts only for a sequence that has
the engine to itself, and only while no other tenant has lately been there to time it. A fuller
batch would gain little anyway, since it is bound by arithmetic and not by reading weights.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice

from partywall.engine.sequence import Sequence
from partywall.engine.speculation.draft_model import DraftModel
from partywall.engine.speculation.prompt_lookup import Guess, PromptLookup
from partywall.isolation.lease import Lease
from partywall.isolation.violations import PoolFullError

SECONDS_ALONE = 10
_MOST_DRAFTS = 23
# Costs are in plain steps. A draft must promise this much more speed than one of those.
_LEAST_GAIN = 1.1
_FIRST_ROW_COST = 0.2
# However slow rows have seemed, a sure draft is tried, so that the cost is measured again.
_MOST_ROW_COST = 0.6
_WEIGHT_OF_THE_LATEST = 0.3
_STEPS_BETWEEN_MEASURES = 32
# What a draft model may lose a sequence: at first, and then for each step.
_FIRST_CREDIT = 8.0
_CREDIT_FOR_A_STEP = 0.015


class _Drafting:
    """What is known of one sequence."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self.lookup = PromptLookup(sequence.tokens)
        self.length = len(sequence.tokens)
        self.steps = 0
        self.plain_seconds = 0.0
        self.row_cost = _FIRST_ROW_COST
        self.credit = _FIRST_CREDIT
        # The draft model's right guesses, and how many its confidence promised.
        self.right = 2.0
        self.promised = 2.0
        # Of the step under way.
        self.began = 0.0
        self.drafted = 0.0  # when the draft model had finished
        self.drafts: list[int] = []
        self.from_the_model: list[Guess] = []


class Speculator:
    """Adds drafts to a lone sequence's lease, and learns from how they did."""

    def __init__(
        self, clock: Callable[[], float], vocabulary: int, model: DraftModel | None
    ) -> None:
        self.model = model
        self._clock = clock
        self._vocabulary = vocabulary
        self._drafting: _Drafting | None = None
        self._tenant: str | None = None
        self._last_seen = -math.inf  # that tenant
        self._others_last_seen = -math.inf

    def notice(self, tenant: str) -> None:
        """Of each tenant in each step."""
        if tenant != self._tenant:
            self._tenant = tenant
            self._others_last_seen = self._last_seen
        self._last_seen = self._clock()

    def draft(self, sequence: Sequence, lease: Lease) -> list[int]:
        """For the engine's only sequence, about to decode. `learn` must follow its step."""
        known = self._catch_up(sequence)
        known.began = self._clock()
        known.drafts = []
        known.from_the_model = []
        is_theirs = sequence.domain.tenant == self._tenant
        others_seen = self._others_last_seen if is_theirs else self._last_seen
        measures_a_plain_step = known.steps % _STEPS_BETWEEN_MEASURES == 0
        known.steps += 1
        if known.began >= others_seen + SECONDS_ALONE and not measures_a_plain_step:
            most = min(_MOST_DRAFTS, sequence.tokens_left - 1)
            tokens = _worth_sending(islice(known.lookup.guesses(), most), known.row_cost)
            if not tokens and self.model and known.credit > 0:
                tokens = self._ask(self.model, known, most)
            with suppress(PoolFullError):
                lease.extend(tokens)
                known.drafts = tokens
        known.drafted = self._clock()
        return known.drafts

    def learn(self, accepted: int) -> None:
        if (known := self._drafting) is None:
            return
        now = self._clock()
        known.credit += _CREDIT_FOR_A_STEP
        if not known.drafts:
            known.plain_seconds = _blend(known.plain_seconds, now - known.drafted)
        elif known.plain_seconds:
            cost = ((now - known.drafted) / known.plain_seconds - 1) / len(known.drafts)
            known.row_cost = _blend(known.row_cost, min(_MOST_ROW_COST, max(0.01, cost)))
        if known.from_the_model:
            known.right += accepted
            known.promised += sum(guess.chance for guess in known.from_the_model[: accepted + 1])
            spent = (now - known.began) / known.plain_seconds if known.plain_seconds else 1
            known.credit = min(_FIRST_CREDIT, known.credit + 1 + accepted - spent)

    def forget(self, sequence: Sequence) -> None:
        if self._drafting and self._drafting.sequence is sequence:
            self._drafting = None
            if self.model:
                self.model.forget()

    def _catch_up(self, sequence: Sequence) -> _Drafting:
        # No other sequence can be alone until this one has stopped, and so been forgotten.
        known = self._drafting or _Drafting(sequence)
        self._drafting = known
        for token in sequence.tokens[known.length :]:
            known.lookup.add(token)
        known.length = len(sequence.tokens)
        return known

    def _ask(self, model: DraftModel, known: _Drafting, most: int) -> list[int]:
        """Until one more guess, with the step that it takes to make, is unlikely to pay."""
        all_right = 1.0
        for guess in islice(model.guesses(known.sequence), most):
            if guess.token >= self._vocabulary:
                break
            known.from_the_model.append(guess)
            all_right *= min(1, guess.chance * known.right / known.promised)
            if all_right < 2 * known.row_cost + _FIRST_ROW_COST:
                break
        return [guess.token for guess in known.from_the_model]


def _worth_sending(guesses: Iterable[Guess], row_cost: float) -> list[int]:
    """As many as promise the most tokens for their time."""
    tokens = []
    best = (_LEAST_GAIN, 0)
    all_right = 1.0
    expected = 1.0
    for token, chance in guesses:
        tokens.append(token)
        all_right *= chance
        expected += all_right
        best = max(best, (expected / (1 + row_cost * len(tokens)), len(tokens)))
    return tokens[: best[1]]


def _blend(estimate: float, latest: float) -> float:
    return estimate + _WEIGHT_OF_THE_LATEST * (latest - estimate) if estimate else latest
