"""Scheduler chooses the tokens of each step, runs it, and hands each sequence its logits.

It is a plain state machine, with no threads or I/O. There are no prefill and decode phases: each
lease's written length catches up with its sequence, under a budget of tokens for each step.

The scheduler only proposes. The lease and the back end check the pages, and a sequence checks its
logits, so a mistake here can cost speed or stop the model, but cannot leak.
"""

from collections import deque
from dataclasses import dataclass
from itertools import islice

from partywall.engine.model_runner import ModelRunner
from partywall.engine.page_budget import LONGEST_CHUNK
from partywall.engine.recent_load import RecentLoad
from partywall.engine.running_batch import RunningBatch
from partywall.engine.sequence import Failure, Sequence, SequenceOutput
from partywall.isolation.lease import Lease
from partywall.isolation.violations import IsolationError

# However many light tenants there are, heavy ones get their tokens this often.
_STEPS_UNTIL_A_TURN = 4
_SEQUENCES_WEIGHED = 128


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    """The sizes that shape a step. They change speed and fairness, and never a result."""

    step_tokens: int = LONGEST_CHUNK
    # What one tenant gets of a step before the next has its turn.
    turn_tokens: int = 48
    # What heavy tenants get of a step between them, as do probes. RecentLoad says who is heavy.
    heavy_tokens: int = 24
    running: int = 64  # sequences
    # A row of logits is as wide as the vocabulary, so scoring a prompt takes few at a time.
    scored_rows: int = 64


class StepError(Exception):
    """A step failed, and its sequences are gone. The scheduler can go on."""

    def __init__(self, outputs: list[SequenceOutput]) -> None:
        self.outputs = outputs


class Scheduler:
    """Shares each step's budget of tokens among the running sequences."""

    def __init__(self, runner: ModelRunner, batch: RunningBatch, config: SchedulerConfig) -> None:
        self.batch = batch
        self.pool = batch.pool
        self._runner = runner
        self._speculator = batch.speculator
        self._config = config
        self._recent_load = RecentLoad(self.pool.clock)
        self._steps = 0

    @property
    def idle(self) -> bool:
        return not self.batch.queue

    def step(self) -> list[SequenceOutput] | None:
        """Returns None if nothing could run, as when every sequence waits for its grammar.

        Raises StepError; or IsolationError, after which nothing here can be trusted.
        """
        self.batch.begin_step()
        counts = self._plan()
        drafts = self._add_drafts(counts)
        self.batch.prepare(counts)
        self._steps += 1
        scheduled = [(one, lease) for one, lease in self.batch.running() if one in counts]
        if not scheduled:
            return None
        chunks = [lease.chunk(counts[one], one.wanted_from) for one, lease in scheduled]
        try:
            results = self._runner.step(self.pool.memory, chunks)
        except IsolationError:
            raise
        except Exception as error:
            failed = [sequence for sequence, _ in scheduled]
            self.batch.remove(*failed)
            raise StepError([SequenceOutput(s, failure=Failure.STEP) for s in failed]) from error

        outputs: list[SequenceOutput] = []
        for (sequence, lease), logits in zip(scheduled, results, strict=True):
            before = lease.written
            outputs += sequence.absorb(logits, drafts or ()) if logits else []
            if drafts:
                self._runner.roll_back(self.pool.memory, lease, before + len(outputs))
            lease.commit()
            if drafts is not None and self._speculator:
                self._speculator.learn(accepted=len(outputs) - 1)
            if not sequence.is_probe:
                self._recent_load.add(sequence.domain.tenant, lease.written - before)
            if sequence.finished:
                self.batch.remove(sequence)
        return outputs

    def wipe_all(self) -> None:
        """Without the pools' records, for when those cannot be trusted."""
        self.pool.memory.wipe_all()
        if self._speculator and self._speculator.model:
            self._speculator.model.memory.wipe_all()

    def _add_drafts(self, counts: dict[Sequence, int]) -> list[int] | None:
        """None unless the step is for one sequence alone, which is decoding."""
        if self._speculator is None:
            return None
        for sequence in counts:
            if not sequence.is_probe:
                self._speculator.notice(sequence.domain.tenant)
        if (alone := self.batch.alone()) is None:
            return None
        sequence, lease = alone
        if (
            sequence not in counts
            or not sequence.prompt_length <= lease.written == lease.length - 1
        ):
            return None
        drafts = self._speculator.draft(sequence, lease)
        counts[sequence] += len(drafts)
        return drafts

    def _plan(self) -> dict[Sequence, int]:
        """One token for each sequence that needs just one; then tenants take turns at the rest."""
        tenants = self.batch.queue.tenants()
        found = self._recent_load.heavy_among({one: self._backlog_of(one) for one in tenants})
        heavy = [tenant for tenant in tenants if tenant in found]
        probing = [tenant for tenant in self._giving_way(tenants) if tenant not in found]
        light = [tenant for tenant in tenants if tenant not in found and tenant not in probing]
        counts = {sequence: 1 for tenant in light for sequence in self._decoding(tenant)}
        # A heavy tenant is sure of only one. Its other choices share what heavy tenants get.
        counts |= {sequence: 1 for tenant in heavy for sequence in self._decoding(tenant)[:1]}
        budget = max(1, self._config.step_tokens - len(counts))
        # A step cannot be interrupted, so only short ones keep a light tenant's wait short.
        few = min(budget, self._config.heavy_tokens)
        shared = self._share_out(budget, light, counts)
        if shared == counts or self._steps % _STEPS_UNTIL_A_TURN == 0:
            shared = self._share_out(few, heavy, shared)
        # In every step, and apart from the heavy, so that no flood can starve the sentinel.
        return self._share_out(few, probing, shared)

    def _giving_way(self, tenants: list[str]) -> list[str]:
        """The sentinel's tenants, while a customer could be kept waiting by their long steps."""
        probing = [one for one in tenants if self.batch.queue.line_of(one)[0].is_probe]
        customer_is_about = len(probing) < len(tenants) or self._recent_load.anyone_is_about
        return probing if customer_is_about else []

    def _backlog_of(self, tenant: str) -> int:
        """The tokens that it has yet to have read, counting at least a turn for each sequence."""
        leases = self.batch.running_of(tenant).values()
        waiting = islice(self.batch.queue.line_of(tenant), len(leases), _SEQUENCES_WEIGHED)
        unread = [lease.length - lease.written for lease in leases]
        unread += [len(sequence.tokens) for sequence in waiting]
        return sum(max(tokens, self._config.turn_tokens) for tokens in unread)

    def _decoding(self, tenant: str) -> list[Sequence]:
        return [
            sequence
            for sequence, lease in self.batch.running_of(tenant).items()
            if lease.length - lease.written == 1 and not sequence.waits_for_its_grammar
        ]

    def _share_out(
        self, budget: int, tenants: list[str], planned: dict[Sequence, int]
    ) -> dict[Sequence, int]:
        """What is planned so far, with up to `budget` more tokens for these tenants."""
        counts = dict(planned)
        rows_left = self._config.scored_rows
        turns = deque(tenants)
        while turns and budget > 0 and rows_left > 0:
            tenant = turns.popleft()
            if (behind := self._first_behind(tenant, counts)) is None:
                # A new one starts only when no other has tokens left.
                if (behind := self.batch.admit(tenant)) is None:
                    continue
                # It may have been preempted since this step counted it.
                counts.pop(behind[0], None)
            sequence, lease = behind
            if sequence.waits_for_its_grammar:
                continue
            start = lease.written + counts.get(sequence, 0)
            first_row = max(start, sequence.wanted_from)
            end = min(
                lease.length, start + min(budget, self._config.turn_tokens), first_row + rows_left
            )
            counts[sequence] = end - lease.written
            budget -= end - start
            rows_left -= max(0, end - first_row)
            self.batch.queue.end_turn(tenant)
            turns.append(tenant)
        return counts

    def _first_behind(
        self, tenant: str, counts: dict[Sequence, int]
    ) -> tuple[Sequence, Lease] | None:
        """The tenant's oldest running sequence that has tokens left, beyond those planned."""
        for sequence, lease in self.batch.running_of(tenant).items():
            behind = lease.written + counts.get(sequence, 0) < lease.length
            if behind and not sequence.waits_for_its_grammar:
                return sequence, lease
        return None
