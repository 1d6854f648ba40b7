"""Roster owns the lists of who waits and who runs, and every running sequence's lease.

It decides who gets pages and a place in the batch when there are not enough. A sequence stops
running only through `_stop`, whether it finished, failed, was cancelled or was preempted.
"""

from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from partywall.engine.sequence import Sequence
from partywall.isolation.errors import PoolFullError
from partywall.isolation.lease import Lease
from partywall.isolation.memory import pages_for
from partywall.isolation.pool import PagePool

# A tenant's only running sequence makes this many tokens before it gives way to a newcomer.
_TOKENS_IN_A_TURN = 64


@dataclass(slots=True)
class Line:
    """One tenant's sequences, oldest first."""

    running: dict[Sequence, Lease] = field(default_factory=dict)
    waiting: deque[Sequence] = field(default_factory=deque)


class Roster:
    def __init__(self, pool: PagePool, most_running: int) -> None:
        # The tenant that was served longest ago comes first.
        self.lines: OrderedDict[str, Line] = OrderedDict()
        self._pool = pool
        self._free_places = most_running
        # While a tenant waits for pages, those who have borrowed as many may not start more.
        self._bar: int | None = None

    def running(self) -> Iterator[tuple[Sequence, Lease]]:
        for line in self.lines.values():
            yield from line.running.items()

    def add(self, *sequences: Sequence) -> None:
        for sequence in sequences:
            self.lines.setdefault(sequence.domain.tenant, Line()).waiting.append(sequence)

    def remove(self, *sequences: Sequence) -> None:
        """A sequence that has already left is passed over."""
        for sequence in sequences:
            line = self.lines.get(sequence.domain.tenant, Line())
            if sequence in line.running:
                self._stop(line, sequence)
            elif sequence in line.waiting:
                line.waiting.remove(sequence)
            if not line.running and not line.waiting:
                self.lines.pop(sequence.domain.tenant, None)

    def begin_step(self) -> None:
        """Find room for the token that each running sequence last made."""
        self._bar = None
        for sequence, lease in list(self.running()):
            line = self.lines[sequence.domain.tenant]
            while sequence in line.running and lease.length < len(sequence.tokens):
                try:
                    lease.extend(sequence.tokens[lease.length :])
                except PoolFullError:
                    self._preempt(self._largest_borrower(or_else=sequence.domain.tenant))

    def admit(self, tenant: str) -> tuple[Sequence, Lease] | None:
        """Start the tenant's next sequence, if that is possible and fair."""
        line = self.lines[tenant]
        if not line.waiting or not self._has_place(line):
            return None
        sequence = line.waiting[0]
        borrowed = self._pool.accounts.leased_beyond_reserve(tenant)
        wanted = borrowed + pages_for(len(sequence.tokens))
        if self._bar is not None and wanted > 0 and max(0, borrowed) >= self._bar:
            return None
        if (lease := self._lease(sequence, wanted)) is None:
            self._bar = max(0, borrowed)
            return None
        if not self._free_places:
            self._preempt(self._longest_line())
        self._free_places -= 1
        line.running[line.waiting.popleft()] = lease
        sequence.admitted_at = len(sequence.tokens)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = lease.written
        return sequence, lease

    def _has_place(self, line: Line) -> bool:
        if self._free_places:
            return True
        return len(self.lines[self._longest_line()].running) > len(line.running) + 1

    def _lease(self, sequence: Sequence, wanted: int) -> Lease | None:
        tenant = sequence.domain.tenant
        while True:
            try:
                return Lease(self._pool, sequence.domain, sequence.tokens, sequence.wanted_from)
            except PoolFullError:
                victim = self._largest_borrower(or_else=tenant)
                if victim == tenant or not self._should_give_way(victim, wanted):
                    return None
                self._preempt(victim)

    def _should_give_way(self, tenant: str, wanted: int) -> bool:
        oldest, *others = self.lines[tenant].running
        had_a_turn = others or len(oldest.tokens) - oldest.admitted_at >= _TOKENS_IN_A_TURN
        # The factor keeps two tenants of like size from taking turns to preempt.
        return bool(had_a_turn) and self._borrowed(tenant) >= 2 * wanted

    def _borrowed(self, tenant: str) -> int:
        return self._pool.accounts.leased_beyond_reserve(tenant)

    def _largest_borrower(self, or_else: str) -> str:
        borrowers = (t for t, line in self.lines.items() if line.running and self._borrowed(t) > 0)
        return max(borrowers, key=self._borrowed, default=or_else)

    def _longest_line(self) -> str:
        return max(self.lines, key=lambda tenant: len(self.lines[tenant].running))

    def _preempt(self, tenant: str) -> None:
        """The tenant's newest goes back to wait. Its full pages stay cached while there is room."""
        line = self.lines[tenant]
        sequence = next(reversed(line.running))
        self._stop(line, sequence)
        line.waiting.appendleft(sequence)

    def _stop(self, line: Line, sequence: Sequence) -> None:
        self._free_places += 1
        line.running.pop(sequence).release()
