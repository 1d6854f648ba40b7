"""The base of a runtime that stands in front of another."""

from collections.abc import Mapping

from partywall.runtimes.protocol import CachePolicy, Runtime, State, Status


class Wrapper:
    """Passes on everything but `generate`, which a subclass supplies."""

    inner: Runtime

    @property
    def state(self) -> State:
        return self.inner.state

    @property
    def context(self) -> int:
        return self.inner.context

    def status(self) -> Status:
        return self.inner.status()

    async def start(self) -> None:
        await self.inner.start()

    def set_tenants(self, tenants: Mapping[str, CachePolicy]) -> None:
        self.inner.set_tenants(tenants)

    def wipe(self) -> None:
        self.inner.wipe()

    async def close(self) -> None:
        await self.inner.close()
