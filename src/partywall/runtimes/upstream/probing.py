"""Lets the audit's probes reach one engine, as two domains that belong to no tenant."""

import time

from partywall.audit.calls import Call, Reply
from partywall.engine.options import Options
from partywall.isolation.domain import passing_domain
from partywall.runtimes.protocol import Chat, Delta
from partywall.runtimes.upstream.engine import Engine
from partywall.runtimes.upstream.forwarding import Job
from partywall.runtimes.upstream.link import ConnectionLostError, EngineError


class EngineTransport:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # No tenant's name has a space.
        self._domains = {a: passing_domain(f"probe {a}") for a in "AB"}

    async def send(self, call: Call) -> Reply:
        body, reply, began = call.body or {}, Reply(200, choices=1), time.perf_counter()
        prompt = Chat(body["messages"]) if "messages" in body else body["prompt"]
        options = Options(temperature=0, top_logprobs=body.get("top_logprobs"))
        job = Job(prompt, options, body["max_tokens"], body.get("stream", False))
        try:
            async for event in self._engine.complete(
                self._domains[call.account], job, probing=True
            ):
                if isinstance(event, Delta):
                    reply.text += event.reasoning + event.text
                    reply.candidates += (
                        {spelling.decode(errors="replace"): value for spelling, value in token.top}
                        for token in event.logprobs
                    )
                else:
                    reply.prompt_tokens, reply.cached_tokens = (
                        event.prompt_tokens,
                        event.cached_tokens,
                    )
        except ConnectionLostError:
            raise
        except EngineError as error:
            reply.status, reply.failure = error.status or 502, str(error)
        reply.seconds = time.perf_counter() - began
        return reply
