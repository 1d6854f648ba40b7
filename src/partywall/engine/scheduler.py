"""Chooses the tokens of each step, runs it, and hands out the logits.

A plain state machine, with no threads or I/O. There are no prefill and decode phases: each
lease's written length catches up with its sequence, under a budget of tokens a step. The scheduler
only proposes; the lease and the native side check.
"""

from collections import deque
from dataclasses import dataclass

from partywall.engine.model import Model, Work
from partywall.engine.roster import Roster
from partywall.engine.sequence import Failure, Sequence, Update
from partywall.engine.shares import Shares
from partywall.isolation.errors import IsolationError
from partywall.isolation.lease import Lease
from partywall.isolation.pool import PagePool

# However many light tenants there are, heavy ones get their tokens this often.
_STEPS_UNTIL_A_TURN = 4


@dataclass(frozen=True)
class Limits:
    step_tokens: int = 288
    # What one tenant gets of a step before the next has its turn.
    turn_tokens: int = 48
    # What all of them get of a step, who have had far more than another tenant lately.
    heavy_tokens: int = 24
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
        self.stalled = False  # whether the last step found nothing that could run
        self._limits = limits
        self._shares = Shares(pool.clock)
        self._steps = 0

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
        self._steps, self.stalled = self._steps + 1, not work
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
        for (sequence, lease, count), (_, rows) in zip(batch, work, strict=True):
            lease.commit()
            if not sequence.is_probe:
                self._shares.add(sequence.domain.tenant, count)
            if rows:
                updates.append(update := sequence.absorb(logits[:rows]))
                logits = logits[rows:]
                if update.is_last:
                    self.roster.remove(sequence)
        return updates

    def _plan(self) -> dict[Sequence, int]:
        """One token for each sequence that needs just one; then tenants take turns at the rest."""
        counts = {
            sequence: 1
            for sequence, lease in self.roster.running()
            if lease.length - lease.written == 1 and not sequence.waits_for_its_grammar
        }
        tenants = list(self.roster.lines)
        heavy = list(filter(self._shares.is_heavy, tenants))
        light = [tenant for tenant in tenants if tenant not in heavy]
        budget = max(1, self._limits.step_tokens - len(counts))
        # A step cannot be interrupted, so only short ones keep a light tenant's wait short.
        if not self._take_turns(light, counts, budget) or self._steps % _STEPS_UNTIL_A_TURN == 0:
            self._take_turns(heavy, counts, min(budget, self._limits.heavy_tokens))
        return counts

    def _take_turns(self, tenants: list[str], counts: dict[Sequence, int], budget: int) -> bool:
        """Returns whether any had a use for its turn."""
        rows_left, turns, offered = self._limits.scored_rows, deque(tenants), budget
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
        return budget < offered

    def _next_behind(
        self, tenant: str, counts: dict[Sequence, int]
    ) -> tuple[Sequence, Lease] | None:
        """The tenant's oldest sequence with tokens left. A new one starts only when none has."""
        for sequence, lease in self.roster.lines[tenant].running.items():
            behind = lease.written + counts.get(sequence, 0) < lease.length
            if behind and not sequence.waits_for_its_grammar:
                return sequence, lease
        if admitted := self.roster.admit(tenant):
            # It may have been preempted since this step counted it.
            counts.pop(admitted[0], None)
            if admitted[0].waits_for_its_grammar:
                return None
        return admitted
