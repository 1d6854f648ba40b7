"""Lets the audit's probes reach one engine, as two domains that belong to no tenant."""

import time

from partywall.audit.calls import Call, Reply
from partywall.engine.sampling_params import SamplingParams
from partywall.isolation.domain import passing_domain
from partywall.runtimes.events import Delta, join_deltas
from partywall.runtimes.job import Chat
from partywall.runtimes.upstream.engine_client import ConnectionLostError, EngineError
from partywall.runtimes.upstream.engine_instance import ChoiceEnd, EngineInstance
from partywall.runtimes.upstream.forwarding import ChoiceRequest


class ProbeTransport:
    def __init__(self, instance: EngineInstance) -> None:
        self._instance = instance
        # No tenant's name has a space.
        self._domains = {account: passing_domain(f"probe {account}") for account in "AB"}

    async def send(self, call: Call) -> Reply:
        body = call.body or {}
        prompt = Chat(body["messages"]) if "messages" in body else body["prompt"]
        sampling = SamplingParams(temperature=0, top_logprobs=body.get("top_logprobs"))
        request = ChoiceRequest(prompt, sampling, body["max_tokens"], body.get("stream", False))
        began = time.perf_counter()
        try:
            _, whole, usage, _ = await self.complete(call.account, request)
        except ConnectionLostError:
            raise
        except EngineError as error:
            return Reply(error.status or 502, time.perf_counter() - began, failure=str(error))
        candidates = [
            {spelling.decode(errors="replace"): logprob for spelling, logprob in token.top}
            for token in whole.logprobs
        ]
        return Reply(
            status=200,
            seconds=time.perf_counter() - began,
            text=whole.reasoning + whole.text,
            candidates=candidates,
            choices=1,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
        )

    async def complete(self, account: str, request: ChoiceRequest) -> ChoiceEnd:
        """With the whole reply as its rest."""
        stream = self._instance.complete(self._domains[account], request, probing=True)
        *streamed, end = [piece async for piece in stream]
        assert isinstance(end, ChoiceEnd)
        deltas = [piece for piece in streamed if isinstance(piece, Delta)]
        return end._replace(rest=join_deltas([*deltas, end.rest]))
