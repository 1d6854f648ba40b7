"""PagePool owns every page's life: granted to a lease, cached in a tree, wiped and freed.

A page is free, or is held by leases, or is idle in its domain's tree. A lease lets go of its last
page first, so an idle page is always evicted before its parent. Lease is the only client of the
methods that take or return a Page.
"""

from collections.abc import Callable, Mapping

from partywall.isolation.accounts import PageAccounts
from partywall.isolation.domain import PUBLIC, Domain
from partywall.isolation.memory import PageMemory
from partywall.isolation.prefix_tree import Edge, Page, PrefixTree
from partywall.isolation.violations import IsolationError, PoolFullError


class PagePool:
    def __init__(self, memory: PageMemory, lifetime: float, clock: Callable[[], float]) -> None:
        self.memory = memory
        self.accounts = PageAccounts(memory.free_pages)
        self._lifetime = lifetime
        self.clock = clock
        self._trees: dict[Domain, PrefixTree] = {}
        self._ended_eras: set[bytes] = set()

    def set_reserves(self, pages_by_tenant: Mapping[str, int]) -> None:
        self.accounts.set_reserves(pages_by_tenant)
        self._evict_to_fit()

    def expire(self) -> None:
        for page in self.accounts.idle_since_before(self.clock() - self._lifetime):
            self._evict(page)

    def purge(self, tenant: str) -> None:
        """Wipe a tenant's cache now, and the pages of its running requests as they end."""
        for domain in [domain for domain in self._trees if domain.tenant == tenant]:
            self._trees.pop(domain).close()
        for page in self.accounts.idle_pages(tenant):
            self._evict(page)

    def end_era(self, era: bytes) -> None:
        """A request from before a purge may not have begun yet. It must leave nothing either."""
        self._ended_eras.add(era)

    def tenants_by_page(self) -> list[str | None]:
        """For display: it may be called from another thread, and be a moment out of date."""
        tenants = {domain.owner: domain.tenant for domain in list(self._trees)}
        return [tenants.get(owner) for owner in self.memory.owners.tolist()]

    def open_tree(self, domain: Domain) -> PrefixTree:
        tree = self._trees.setdefault(domain, PrefixTree(domain))
        if domain.era in self._ended_eras:
            tree.close()
        tree.users += 1
        return tree

    def leave_tree(self, tree: PrefixTree) -> None:
        tree.users -= 1
        if not tree.users and self._trees.get(tree.domain) is tree:
            del self._trees[tree.domain]

    def find(self, tree: PrefixTree, edge: Edge) -> Page | None:
        public = self._trees.get(PUBLIC)
        return (public and public.find(edge)) or tree.find(edge)

    def require_room(self, tree: PrefixTree, pages: int) -> None:
        if pages and not self.accounts.can_lease(tree.domain.tenant, pages):
            raise PoolFullError

    def allocate(self, tree: PrefixTree) -> Page:
        with self.accounts.changing(tree.domain.tenant) as account:
            account.leased += 1
        tree.users += 1
        self._evict_to_fit()
        index = self.memory.allocate(tree.domain.owner)
        return Page(index, int(self.memory.incarnations[index]), tree)

    def hold(self, page: Page, domain: Domain) -> None:
        if page.tree.domain not in (domain, PUBLIC):
            raise IsolationError("ownership: a lease was offered another domain's page")
        page.holders += 1
        if page.holders == 1:
            with self.accounts.changing(page.tree.domain.tenant) as account:
                del account.idle[page]
                account.leased += 1

    def let_go(self, page: Page) -> None:
        page.holders -= 1
        if page.holders:
            return
        with self.accounts.changing(page.tree.domain.tenant) as account:
            account.leased -= 1
            account.idle[page] = self.clock()
        if page.edge is None:
            self._evict(page)

    def _evict_to_fit(self) -> None:
        while page := self.accounts.next_to_evict():
            self._evict(page)

    def _evict(self, page: Page) -> None:
        page.tree.remove(page)
        self.memory.free(page.index, page.tree.domain.owner)
        with self.accounts.changing(page.tree.domain.tenant) as account:
            del account.idle[page]
        self.leave_tree(page.tree)
