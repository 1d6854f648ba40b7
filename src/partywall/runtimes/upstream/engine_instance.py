"""EngineInstance is one run of one engine, from its start to its stop.

`complete` is the only path by which any prompt, a tenant's or a probe's, is sent for completion.
So what admission tests is what tenants get.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from partywall.isolation.domain import Domain
from partywall.runtimes.events import Delta, Trace, Usage, join_deltas
from partywall.runtimes.upstream.engines.engine_adapter import EngineAdapter, EngineFacts
from partywall.runtimes.upstream.forwarding import ChoiceRequest, body_of, route_of
from partywall.runtimes.upstream.reply_parser import ReplyParser
from partywall.runtimes.upstream.slots import Slots


class ChoiceEnd(NamedTuple):
    """What is held back until the engine's count of the prompt can be checked."""

    request: ChoiceRequest
    rest: Delta  # the finish, with all that was not streamed
    usage: Usage
    trace: Trace | None = None


@dataclass(frozen=True)
class EngineInstance:
    adapter: EngineAdapter
    identity: str | None
    model: str
    facts: EngineFacts
    slots: Slots | None

    async def complete(
        self, domain: Domain, request: ChoiceRequest, *, probing: bool = False
    ) -> AsyncGenerator[Delta | ChoiceEnd, None]:
        """Raises EngineError. Closing it hangs up on the engine."""
        parser = ReplyParser(request)
        held = []
        async with self.slots.use(domain, probing=probing) if self.slots else nullcontext() as slot:
            body = body_of(request, self.model, self.adapter, domain)
            body |= slot.fields if slot else {}
            documents = self.adapter.client.documents(route_of(request), body)
            async with aclosing(documents):
                async for document in documents:
                    if (delta := parser.feed(document)) is None:
                        continue
                    if slot:
                        slot.confirm()
                    if request.stream:
                        yield delta
                    else:
                        held.append(delta)
            last, usage = parser.finish()
            if slot:
                slot.confirm()
        yield ChoiceEnd(request, join_deltas([*held, last]), usage, parser.trace(usage))
