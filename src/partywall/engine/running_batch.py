"""RunningBatch owns every unfinished sequence, and the lease of each one that runs.

It decides who gets pages and a place in the batch when there are not enough. In a tenant's line,
the running sequences always come before the waiting ones. A sequence stops running only through
`_stop`, whether it finished, failed, was cancelled or was preempted.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from partywall.engine.page_budget import checkpoints_for, most_pages, most_side_pages
from partywall.engine.sequence import Sequence
from partywall.engine.speculation.speculator import Speculator
from partywall.fair_queue import FairQueue
from partywall.isolation.lease import Lease
from partywall.isolation.pool import PagePool
from partywall.isolation.violations import PoolFullError

# A tenant's only running sequence makes this many tokens before it gives way to a newcomer.
_TOKENS_IN_A_TURN = 64


class RunningBatch:
    """Admits and preempts sequences: vLLM's `waiting` and `running` queues, made fair."""

    def __init__(
        self, pool: PagePool, most_running: int, speculator: Speculator | None = None
    ) -> None:
        self.pool = pool
        self.speculator = speculator
        self._layout = pool.memory.layout
        self.queue = FairQueue[Sequence]()  # running or waiting
        self._leases: dict[str, dict[Sequence, Lease]] = {}  # by tenant, oldest first
        self._admitted_at: dict[Sequence, int] = {}  # its length when it last began to run
        self._free_places = most_running
        # While a tenant waits for pages, those who have borrowed as many may not start more.
        self._borrowing_limit: int | None = None

    def running(self) -> Iterator[tuple[Sequence, Lease]]:
        for leases in self._leases.values():
            yield from leases.items()

    def running_of(self, tenant: str) -> Mapping[Sequence, Lease]:
        return self._leases.get(tenant, {})

    def alone(self) -> tuple[Sequence, Lease] | None:
        """The running sequence, if there is no other, running or waiting."""
        tenants = self.queue.tenants()
        is_alone = len(tenants) == 1 and len(self.queue.line_of(tenants[0])) == 1
        return next(self.running(), None) if is_alone else None

    def add(self, *sequences: Sequence) -> None:
        for sequence in sequences:
            self.queue.append(sequence.domain.tenant, sequence)

    def remove(self, *sequences: Sequence) -> None:
        """A sequence that has already left is passed over."""
        for sequence in sequences:
            if sequence in self._admitted_at:
                self._stop(sequence)
            self.queue.remove(sequence.domain.tenant, sequence)

    def begin_step(self) -> None:
        """Finds room for the token that each running sequence last made."""
        self._borrowing_limit = None
        for sequence, lease in list(self.running()):
            if lease.length < len(sequence.tokens):
                self._find_room(sequence, partial(lease.extend, sequence.tokens[lease.length :]))

    def prepare(self, counts: Mapping[Sequence, int]) -> None:
        """Finds side pages for the tokens that a step will compute. That may preempt some."""
        for sequence, lease in list(self.running()):
            if sequence in counts and self._layout.side_pages:
                self._find_room(sequence, partial(lease.prepare, counts[sequence]))

    def _find_room(self, sequence: Sequence, take_pages: Callable[[], None]) -> None:
        while sequence in self._admitted_at:
            try:
                take_pages()
            except PoolFullError:
                self._preempt(self._largest_borrower(or_else=sequence.domain.tenant))
            else:
                return

    def admit(self, tenant: str) -> tuple[Sequence, Lease] | None:
        """Starts the tenant's next waiting sequence, if that is possible and fair."""
        line = self.queue.line_of(tenant)
        running = self._count_running(tenant)
        if running == len(line) or not self._has_place_for(tenant):
            return None
        sequence = line[running]
        borrowed = self._borrowed(tenant)
        wanted = borrowed + most_pages(self._layout, len(sequence.tokens))
        limit = self._borrowing_limit
        if limit is not None and wanted > 0 and max(0, borrowed) >= limit:
            return None
        if (lease := self._lease(sequence, wanted)) is None:
            self._borrowing_limit = max(0, borrowed)
            return None
        if not self._free_places:
            self._preempt(max(self._leases, key=self._count_running))
        self._free_places -= 1
        self._leases.setdefault(tenant, {})[sequence] = lease
        self._admitted_at[sequence] = len(sequence.tokens)
        lease.checkpoints = checkpoints_for(sequence.prompt_length, lease.matched)
        sequence.note_cache_hit(lease.written)
        return sequence, lease

    def _count_running(self, tenant: str) -> int:
        return len(self.running_of(tenant))

    def _has_place_for(self, tenant: str) -> bool:
        if self._free_places:
            return True
        return max(map(len, self._leases.values())) > self._count_running(tenant) + 1

    def _lease(self, sequence: Sequence, wanted: int) -> Lease | None:
        tenant = sequence.domain.tenant
        tokens = sequence.tokens
        side_room = most_side_pages(self._layout, len(tokens))
        while True:
            try:
                return Lease(self.pool, sequence.domain, tokens, sequence.wanted_from, side_room)
            except PoolFullError:
                victim = self._largest_borrower(or_else=tenant)
                if victim == tenant or not self._should_give_way(victim, wanted):
                    return None
                self._preempt(victim)

    def _should_give_way(self, tenant: str, wanted: int) -> bool:
        oldest, *others = self._leases[tenant]
        had_a_turn = others or len(oldest.tokens) - self._admitted_at[oldest] >= _TOKENS_IN_A_TURN
        # The factor keeps two tenants of like size from taking turns to preempt.
        return bool(had_a_turn) and self._borrowed(tenant) >= 2 * wanted

    def _borrowed(self, tenant: str) -> int:
        return self.pool.accounts.leased_beyond_reserve(tenant)

    def _largest_borrower(self, or_else: str) -> str:
        borrowers = (tenant for tenant in self._leases if self._borrowed(tenant) > 0)
        return max(borrowers, key=self._borrowed, default=or_else)

    def _preempt(self, tenant: str) -> None:
        """The tenant's newest goes back to wait. Its full pages stay cached while there is room."""
        self._stop(next(reversed(self._leases[tenant])))

    def _stop(self, sequence: Sequence) -> None:
        leases = self._leases[sequence.domain.tenant]
        leases.pop(sequence).release()
        if not leases:
            del self._leases[sequence.domain.tenant]
        if self.speculator:
            self.speculator.forget(sequence)
        del self._admitted_at[sequence]
        self._free_places += 1
