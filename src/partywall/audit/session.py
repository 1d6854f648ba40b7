"""Session is the probes' only way to the endpoint: it budgets each call and searches each reply."""

import asyncio
import hashlib
import json
import math
import random
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from partywall.audit.budget import Budget, Pace
from partywall.audit.calls import CHAT, TEXT, Account, Call, Reply, Transport
from partywall.audit.canaries import Canaries
from partywall.audit.results import Evidence
from partywall.json_values import Json

_ATTEMPTS = 3
# Random enough that two replies cannot share it by chance, as they can a counter or a time.
_UNIQUE_ID = re.compile(r"(?=[0-9a-z-]*[a-z][0-9a-z-]*[0-9])[0-9a-z-]{24,}$", re.IGNORECASE)


class RoundError(Exception):
    """A request that a round needed has failed. The message is in our own words."""


class RefusedError(RoundError):
    """The endpoint understood the request and said no, so sending it again would not help."""


@dataclass
class Endpoint:
    """What the endpoint takes and tells, as the survey found it."""

    model: str
    context: int | None = None
    context_was_given: bool = False
    limit_field: str = "max_tokens"
    least_reply: int = 1  # the smallest limit that it takes
    takes_temperature: bool = True
    top_logprobs: int = 0
    streams: bool = False
    streams_usage: bool = False
    completes_text: bool = False
    counts_tokens: bool = False
    ids_are_unique: bool = False
    template_tokens: int = 100
    tokens_per_word: float = 3.0  # until it is measured, a bound
    caches_short_prompts: bool = False  # known only of one's own engine
    cache_block: int | None = None  # in tokens, if the engine states it
    cached_length: int | None = None  # the fewest tokens with which an account hit its own cache

    def note_own_hit(self, words: int) -> None:
        tokens = self.tokens_for(words)
        self.cached_length = min(tokens, self.cached_length or tokens)

    def words_for(self, tokens: int) -> int:
        return max(1, int((tokens - self.template_tokens) / self.tokens_per_word))

    def tokens_for(self, words: int) -> int:
        return self.template_tokens + math.ceil(words * self.tokens_per_word)

    def fitting(self, words: int) -> int:
        """As many of these words as leave room for an instruction and a reply."""
        return min(words, self.words_for(self.context - 96)) if self.context else words

    def fitting_repeats(self, words: int) -> int:
        """The same for one phrase said over and over, whose words may all be long ones."""
        return max(1, self.fitting(2 * words) // 2)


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
        body[endpoint.limit_field] = max(tokens, endpoint.least_reply)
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
            if reply.ok or reply.refused or reply.left_early or 300 <= reply.status < 400:
                break
            if attempt < attempts:
                await self.sleep(0.1 * attempt)
        return reply

    async def send(self, call: Call) -> Reply:
        await self._pace.wait()
        prompt, reserved = self._cost(call.body)
        self.budget.reserve(reserved)
        reply = await self._transport.send(call)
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
