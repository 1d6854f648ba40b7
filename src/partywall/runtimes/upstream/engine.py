"""One run of one engine: the only path by which a prompt, a tenant's or a probe's, reaches it."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, nullcontext
from dataclasses import dataclass

from partywall.isolation.domain import Domain
from partywall.runtimes.protocol import Event
from partywall.runtimes.upstream.dialect import Dialect, Facts
from partywall.runtimes.upstream.forwarding import Job, body_of, route_of
from partywall.runtimes.upstream.rebuilding import rebuild
from partywall.runtimes.upstream.slots import Seat, Slots


@dataclass
class Engine:
    dialect: Dialect
    identity: str | None
    model: str
    facts: Facts
    slots: Slots | None
    # Found by admission.
    context: int = 0
    template_tokens: int = 0
    takes_tools: bool = False

    async def complete(
        self, domain: Domain, job: Job, *, probing: bool = False
    ) -> AsyncGenerator[Event, None]:
        seating = self.slots.seat(domain, probing=probing) if self.slots else nullcontext(Seat({}))
        async with seating as seat:
            body = body_of(job, self.model, self.dialect, domain)
            documents = self.dialect.link.documents(route_of(job), body | seat.fields)
            async with aclosing(rebuild(documents, job)) as events:
                async for event in events:
                    seat.began = True
                    yield event
