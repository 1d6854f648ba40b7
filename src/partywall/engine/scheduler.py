"""Chooses the tokens of each step, runs it, and hands out the logits.

A plain state machine, with no threads, clock or I/O. There are no prefill and decode phases: each
lease's written length catches up with its sequence, under a budget of tokens a step. The scheduler
only proposes; the lease and the native side check.
"""

from collections import deque
from dataclasses import dataclass

from partywall.engine.model import Model, Work
from partywall.engine.roster import Roster
from partywall.engine.sequence import Failure, Sequence, Update
from partywall.isolation.errors import IsolationError
from partywall.isolation.lease import Lease
from partywall.isolation.pool import PagePool


@dataclass(frozen=True)
class Limits:
    step_tokens: int = 288
    # What one tenant gets of a step before the next has its turn.
    turn_tokens: int = 48
    running: int = 64
    # A row of logits is as wide as the vocabulary, so scoring a prompt takes few at a time.
    scored_rows: int = 64


class StepError(Exception):
    """A step failed, and its sequences are gone. The scheduler can go on."""

    def __init__(self, updates: list[Update]) -> None:
        self.updates = updates


class Scheduler:
    def __init__(self, model: Model, pool: PagePool, limits: Limits) -> None:
        self.model = model
        self.pool = pool
        self.roster = Roster(pool, limits.running)
        self._limits = limits

    @property
    def idle(self) -> bool:
        return not self.roster.lines

    def step(self) -> list[Update]:
        """Raises StepError, or IsolationError, after which nothing here can be trusted."""
        self.roster.begin_step()
        counts = self._plan()
        batch = [(s, lease, counts[s]) for s, lease in self.roster.running() if s in counts]
        work = [
            Work(lease.window(count), max(0, lease.written + count - sequence.wanted_from))
            for sequence, lease, count in batch
        ]
        if not work:
            return []
        try:
            logits = self.model.step(self.pool.memory, work)
        except IsolationError:
            raise
        except Exception as error:
            failed = [sequence for sequence, _, _ in batch]
            self.roster.remove(*failed)
            raise StepError([Update(s, failure=Failure.STEP) for s in failed]) from error

        updates = []
        for (sequence, lease, _), (_, rows) in zip(batch, work, strict=True):
            lease.commit()
            if rows:
                updates.append(update := sequence.absorb(logits[:rows]))
                logits = logits[rows:]
                if update.is_last:
                    self.roster.remove(sequence)
        return updates

    def _plan(self) -> dict[Sequence, int]:
        """One token for each sequence that needs just one; then tenants take turns at the rest."""
        counts = {s: 1 for s, lease in self.roster.running() if lease.length - lease.written == 1}
        budget = max(1, self._limits.step_tokens - len(counts))
        rows_left = self._limits.scored_rows
        turns = deque(self.roster.lines)
        while turns and budget > 0 and rows_left > 0:
            tenant = turns.popleft()
            if (behind := self._next_behind(tenant, counts)) is None:
                continue
            sequence, lease = behind
            start = lease.written + counts.get(sequence, 0)
            first_row = max(start, sequence.wanted_from)
            end = min(
                lease.length, start + min(budget, self._limits.turn_tokens), first_row + rows_left
            )
            counts[sequence] = end - lease.written
            budget -= end - start
            rows_left -= max(0, end - first_row)
            self.roster.lines.move_to_end(tenant)
            turns.append(tenant)
        return counts

    def _next_behind(
        self, tenant: str, counts: dict[Sequence, int]
    ) -> tuple[Sequence, Lease] | None:
        """The tenant's oldest sequence with tokens left. A new one starts only when none has."""
        for sequence, lease in self.roster.lines[tenant].running.items():
            if lease.written + counts.get(sequence, 0) < lease.length:
                return sequence, lease
        if admitted := self.roster.admit(tenant):
            # It may have been preempted since this step counted it.
            counts.pop(admitted[0], None)
        return admitted
