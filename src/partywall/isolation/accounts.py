"""PageAccounts counts each tenant's pages, and decides whose page is evicted.

A reserve is set aside whether or not it is used, so nobody else's load can cost a tenant a page
within it. Beyond its reserve a tenant borrows, and the largest borrower gives back first.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from partywall.isolation.prefix_tree import Page


@dataclass(slots=True)
class PageAccount:
    leased: int = 0
    # Cached pages that no lease holds, with the time since when; oldest first.
    idle: OrderedDict[Page, float] = field(default_factory=OrderedDict)

    @property
    def held(self) -> int:
        return self.leased + len(self.idle)


class PageAccounts:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._accounts: dict[str, PageAccount] = {}
        self._reserves: dict[str, int] = {}
        self._borrowed = 0
        self._borrowed_in_leases = 0
        self._lendable = capacity
        # Borrowers that have an idle page, by how many pages they have borrowed.
        self._evictable: dict[int, OrderedDict[str, None]] = {}

    def set_reserves(self, reserves: Mapping[str, int]) -> None:
        for tenant in self._accounts:
            self._count(tenant, -1)
        self._reserves = dict(reserves)
        self._lendable = self._capacity - sum(reserves.values())
        for tenant in self._accounts:
            self._count(tenant, +1)

    @contextmanager
    def changing(self, tenant: str) -> Iterator[PageAccount]:
        account = self._accounts.setdefault(tenant, PageAccount())
        self._count(tenant, -1)
        yield account
        self._count(tenant, +1)
        if not account.held:
            del self._accounts[tenant]

    def _count(self, tenant: str, sign: int) -> None:
        excess = self._excess(tenant)
        self._borrowed += sign * max(0, excess)
        self._borrowed_in_leases += sign * max(0, self.leased_beyond_reserve(tenant))
        if excess <= 0 or not self._accounts[tenant].idle:
            return
        if sign > 0:
            self._evictable.setdefault(excess, OrderedDict())[tenant] = None
        else:
            del self._evictable[excess][tenant]
            if not self._evictable[excess]:
                del self._evictable[excess]

    def _excess(self, tenant: str) -> int:
        return self._accounts[tenant].held - self._reserves.get(tenant, 0)

    def leased_beyond_reserve(self, tenant: str) -> int:
        account = self._accounts.get(tenant)
        return (account.leased if account else 0) - self._reserves.get(tenant, 0)

    def can_lease(self, tenant: str, pages: int) -> bool:
        """Whether evicting idle, borrowed pages can make room for this many more."""
        excess = self.leased_beyond_reserve(tenant)
        growth = max(0, excess + pages) - max(0, excess)
        return self._borrowed_in_leases + growth <= self._lendable

    def next_to_evict(self) -> Page | None:
        """While more is lent than can be: the oldest idle page of the largest borrower."""
        if self._borrowed <= self._lendable or not self._evictable:
            return None
        largest = next(iter(self._evictable[max(self._evictable)]))
        return next(iter(self._accounts[largest].idle))

    def idle_pages(self, tenant: str) -> list[Page]:
        return list(self._accounts.get(tenant, PageAccount()).idle)

    def idle_since_before(self, time: float) -> list[Page]:
        pages = []
        for account in self._accounts.values():
            for page, since in account.idle.items():
                if since > time:
                    break
                pages.append(page)
        return pages

    def held(self) -> dict[str, int]:
        return {tenant: account.held for tenant, account in self._accounts.items()}
