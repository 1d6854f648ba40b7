"""EngineInstance is one run of one engine, or of one rank of it, and any prefill worker before it.

`complete` is the only path by which any prompt, a tenant's or a probe's, is sent for completion.
So what admission tests is what tenants get.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

from partywall.isolation.domain import Domain
from partywall.json_values import Json
from partywall.runtimes.chat.loosening import loosened, loosest_for
from partywall.runtimes.events import Delta, Trace, Usage, join_deltas
from partywall.runtimes.upstream.engine_client import EngineError
from partywall.runtimes.upstream.engine_limits import may_be_about_a_schema
from partywall.runtimes.upstream.engines.engine_adapter import EngineAdapter, EngineFacts
from partywall.runtimes.upstream.forwarding import ChoiceRequest, body_of, route_of
from partywall.runtimes.upstream.handoff import Document, Handoff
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
    rank: int | None = None  # with data parallelism
    prefill: "EngineInstance | None" = None

    def documents(self, route: str, body: Json) -> AsyncGenerator[Document, None]:
        """From this engine alone."""
        return self.adapter.client.documents(route, body, self.rank)

    def complete(
        self, domain: Domain, request: ChoiceRequest, *, probing: bool = False
    ) -> AsyncGenerator[Delta | ChoiceEnd, None]:
        """Raises EngineError. Closing it hangs up on the engine."""
        wanted = request.described_tools or request.output_format
        complete = self._complete_loosely if wanted else self._complete
        return complete(domain, request, probing)

    async def _complete_loosely(
        self, domain: Domain, request: ChoiceRequest, probing: bool
    ) -> AsyncGenerator[Delta | ChoiceEnd, None]:
        """A schema that the engine refuses is loosened, unless it is strict."""
        wanted = request.described_tools or request.output_format
        loosest = loosest_for(wanted)
        # vLLM may accept what it then cannot compile, and says only that it failed.
        is_compiled = loosest and (wanted.schema or wanted.must_call)
        least = 1 if is_compiled and loosened(wanted, 1) != wanted else 0
        for looseness in range(least, loosest + 1):
            asked = request.loosened_to(looseness) if looseness else request
            has_begun = False
            try:
                async with aclosing(self._complete(domain, asked, probing)) as pieces:
                    async for piece in pieces:
                        has_begun = True
                        yield piece
                return
            except EngineError as error:
                if has_begun or looseness == loosest or not may_be_about_a_schema(error):
                    raise

    async def _complete(
        self, domain: Domain, request: ChoiceRequest, probing: bool
    ) -> AsyncGenerator[Delta | ChoiceEnd, None]:
        parser = ReplyParser(request)
        held = []
        async with self.slots.use(domain, probing=probing) if self.slots else nullcontext() as slot:
            body = body_of(request, self.model, self.adapter, domain)
            body |= slot.fields if slot else {}
            route = route_of(request)
            handoff = self.prefill and Handoff(self.prefill, self, route, request.prompt_tokens)
            documents = handoff.documents(body) if handoff else self.documents(route, body)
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
            usage = handoff.usage_of_both(usage) if handoff else usage
            if slot:
                slot.confirm()
        yield ChoiceEnd(request, join_deltas([*held, last]), usage, parser.trace(usage))


def paired(instance: EngineInstance, prefill: EngineInstance | None = None) -> EngineInstance:
    """The two can take only what both can."""
    if prefill is None:
        return instance
    both = (instance.facts, prefill.facts)
    facts = replace(
        instance.facts,
        advertised=min(filter(None, (one.advertised for one in both)), default=None),
        pool=min(filter(None, (one.pool for one in both)), default=None),
        longest_prompt=min(filter(None, (one.longest_prompt for one in both)), default=None),
        reserved_tokens=max(one.reserved_tokens for one in both),
        cache_block=prefill.facts.cache_block,
        doubt=instance.facts.doubt or prefill.facts.doubt,
    )
    return replace(instance, facts=facts, prefill=prefill)
