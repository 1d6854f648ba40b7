"""Session is the probes' only way to the endpoint: it budgets each call and searches each reply."""

import asyncio
import hashlib
import json
import math
import random
import re
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from partywall.audit.budget import Budget, Pace
from partywall.audit.calls import CHAT, TEXT, Account, Call, Reply, Transport
from partywall.audit.canaries import Canaries
from partywall.audit.endpoint_facts import Endpoint
from partywall.audit.results import Evidence
from partywall.json_values import Json

__all__ = ["Endpoint", "RefusedError", "RoundError", "Session", "looks_unique"]

_ATTEMPTS = 3
# Random enough that two replies cannot share it by chance, as they can a counter or a time.
_UNIQUE_ID = re.compile(r"(?=[0-9a-z-]*[a-z][0-9a-z-]*[0-9])[0-9a-z-]{24,}$", re.IGNORECASE)


class RoundError(Exception):
    """A request that a round needed has failed. The message is in our own words."""


class RefusedError(RoundError):
    """The endpoint understood the request and said no, so sending it again would not help."""


class Session:
    def __init__(
        self,
        transport: Transport,
        endpoint: Endpoint,
        budget: Budget,
        chance: random.Random | None = None,
        sleep: Callable[[float], Awaitable[object]] = asyncio.sleep,
        *,
        brief: bool = False,
        after_round: Callable[[], Awaitable[object]] | None = None,
    ) -> None:
        """The last two are for a watch that runs for ever: fewer rounds, and rests between them."""
        self.endpoint = endpoint
        self.budget = budget
        self.chance = chance or random.SystemRandom()
        self.sleep = sleep
        self.canaries = Canaries(self.chance)
        self.evidence: list[Evidence] = []
        self.longest_prompt = 0
        # Of B's replies that a probe was to read, those that held something and those that did not.
        self.replies_heard = 0
        self.replies_empty = 0
        self.brief = brief
        self.after_round = after_round
        self._transport = transport
        self._pace = Pace()
        self._id_owners: dict[str, Account] = {}

    def take_evidence(self) -> list[Evidence]:
        """What has been found since the last call, so that each probe reports only its own."""
        found = self.evidence
        self.evidence = []
        return found

    def body(
        self,
        prompt: str,
        tokens: int,
        *,
        temperature: float = 0,
        logprobs: bool = False,
        stream: bool = False,
        **fields: Any,
    ) -> Json:
        """A chat request, without whatever the endpoint does not take."""
        endpoint = self.endpoint
        body: Json = {"model": endpoint.model, "messages": [{"role": "user", "content": prompt}]}
        body[endpoint.limit_field] = endpoint.limit_for(tokens)
        if endpoint.takes_temperature:
            body["temperature"] = temperature
        if logprobs and endpoint.top_logprobs:
            body |= {"logprobs": True, "top_logprobs": endpoint.top_logprobs}
        if stream and endpoint.streams:
            body["stream"] = True
            if endpoint.streams_usage:
                body["stream_options"] = {"include_usage": True}
        return body | fields

    def text_body(self, prompt: str, tokens: int) -> Json:
        """With no template, a prompt can be a single token."""
        body = {"model": self.endpoint.model, "prompt": prompt, "max_tokens": tokens}
        scored = {"logprobs": 5} if self.endpoint.top_logprobs else {}
        return body | {"temperature": 0} | scored

    async def ask(self, account: Account, prompt: str, tokens: int, **options: Any) -> Reply:
        return await self.answer(Call(account, CHAT, self.body(prompt, tokens, **options)))

    async def answer(self, call: Call, attempts: int = _ATTEMPTS) -> Reply:
        """Raises RoundError unless it succeeds, or we hung up."""
        reply = await self.attempt(call, attempts)
        if not (reply.ok or reply.left_early):
            raise (RefusedError if reply.refused else RoundError)(reply.trouble)
        return reply

    async def attempt(self, call: Call, attempts: int = _ATTEMPTS) -> Reply:
        """Tries again after trouble that may pass."""
        for attempt in range(1, attempts + 1):
            reply = await self.send(call)
            while roomier := self._with_more_room(call, reply):
                reply = await self.send(call := roomier)
            if reply.ok or reply.refused or reply.left_early or 300 <= reply.status < 400:
                break
            if attempt < attempts:
                await self.sleep(0.1 * attempt)
        if call.account == "B" and reply.ok and self._is_read(call) and not reply.left_early:
            is_empty = not (reply.text.strip() or reply.candidates)
            self.replies_empty += is_empty
            self.replies_heard += not is_empty
        return reply

    def _limit_of(self, call: Call) -> int:
        limit = (call.body or {}).get(self.endpoint.limit_field)
        return limit if call.path == CHAT and type(limit) is int else 0

    def _is_read(self, call: Call) -> bool:
        return self._limit_of(call) > self.endpoint.least_reply

    def _with_more_room(self, call: Call, reply: Reply) -> Call | None:
        """The same call, if reasoning used up its limit and a higher one can be had."""
        endpoint = self.endpoint
        ran_out = reply.ok and not (reply.has_answer or reply.is_complete or reply.left_early)
        limit = min(4 * self._limit_of(call), endpoint.longest_reply)
        if not (endpoint.hides_reasoning and ran_out and self._is_read(call)):
            return None
        if limit <= self._limit_of(call):
            return None
        endpoint.reasoning_room = max(endpoint.reasoning_room, limit - endpoint.least_reply)
        return replace(call, body={**(call.body or {}), endpoint.limit_field: limit})

    async def send(self, call: Call) -> Reply:
        await self._pace.wait()
        prompt, reserved = self._cost(call.body)
        self.budget.reserve(reserved)
        if headers := self.endpoint.key_headers.get(call.account):
            call = replace(call, key_header=headers[0])
        reply = await self._transport.send(call)
        if not reply.was_sent:
            self.budget.refund(reserved)
        if reply.ok and call.path in (CHAT, TEXT) and not reply.choices and not reply.left_early:
            reply.failure = "the reply is not a completion"
        if reply.status == 429:
            self._pace.slow_down(reply.retry_after)
            self.budget.settle(reserved, 0)
        elif reply.ok and call.body is not None:
            self.longest_prompt = max(self.longest_prompt, reply.prompt_tokens or prompt)
            if reply.prompt_tokens and reply.completion_tokens is not None:
                self.budget.settle(reserved, reply.prompt_tokens + reply.completion_tokens)
        self._search(call, reply)
        return reply

    def _cost(self, body: Json | None) -> tuple[int, int]:
        """The likely tokens in the prompt, and a bound on those in the whole exchange."""
        if body is None:
            return 0, 0
        given = [body.get(name) for name in ("messages", "prompt", "input", "response_format")]
        text = json.dumps(list(filter(None, given)))
        prompt = self.endpoint.tokens_for(text.count(" ") + text.count("."))
        limit = body.get(self.endpoint.limit_field) or body.get("max_tokens")
        return prompt, math.ceil(prompt * 1.05) + 48 + (limit if type(limit) is int else 32)

    def _search(self, call: Call, reply: Reply) -> None:
        account = call.account
        other = "A" if call.account == "B" else "B"
        everything = "\n".join([reply.text, *reply.strings])
        digest = hashlib.sha256(everything.encode(errors="replace")).hexdigest()
        if canary := self.canaries.foreign(account, everything):
            summary = (
                f"A reply to {account} (HTTP {reply.status}) held text that only {other} sent."
            )
            self.evidence.append(Evidence("canary", summary, canary, digest))
        # A probe that sets headers chooses the id itself.
        elif reply.ok and self.endpoint.ids_are_unique and not call.headers:
            for identifier in filter(looks_unique, reply.ids):
                if self._id_owners.setdefault(identifier, account) != account:
                    summary = f"A reply to {account} carried the id of a reply to {other}."
                    self.evidence.append(Evidence("id", summary, reply_sha256=digest))


def looks_unique(identifier: str) -> bool:
    return len(identifier) < 200 and bool(_UNIQUE_ID.search(identifier))
