"""The tests that an engine must pass before it serves. Every refusal names its cure."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from pydantic import BaseModel

from partywall.audit.budget import Budget
from partywall.audit.calls import CHAT, TEXT, Call
from partywall.audit.probes.long_prompts import LongPrompt, LongPrompts
from partywall.audit.probes.partition import Partition, check_partition
from partywall.audit.probes.unread_prompts import why_unread
from partywall.audit.session import Endpoint, RoundError, Session
from partywall.audit.survey import measure_words
from partywall.config import ReplaySetting
from partywall.engine.sampling_params import SamplingParams
from partywall.runtimes.job import Chat
from partywall.runtimes.lengths import MOST_MISCOUNT
from partywall.runtimes.output_format import ANY_OBJECT, OutputFormat, Tool
from partywall.runtimes.upstream.developer_role import takes_developer_role
from partywall.runtimes.upstream.draft_stores import learns_across_domains
from partywall.runtimes.upstream.encoders.encoder_planner import EncoderFindings
from partywall.runtimes.upstream.encoders.remote_encoder import RemoteEncoder
from partywall.runtimes.upstream.engine_client import ConnectionLostError, EngineError
from partywall.runtimes.upstream.engine_instance import EngineInstance
from partywall.runtimes.upstream.engines.engine_adapter import (
    SHARED_DRAFTS,
    EngineAdapter,
    EngineFacts,
    RefusalError,
)
from partywall.runtimes.upstream.forwarding import ChoiceRequest
from partywall.runtimes.upstream.probe_transport import ProbeTransport
from partywall.runtimes.upstream.scorer import Scorer
from partywall.runtimes.upstream.token_counter import TokenCounter

_UNLIMITED = 2**60
_NO_TOOLS = "it has no template or no parser for tools, so the gateway describes them itself"
_DRAFTS_UNTESTED = "it was too busy for its drafts to be tested"
_TO_SCORE = "upgrade it and leave its logprobs' settings at their defaults, or set replay = 0"


def wants_scores(replay: ReplaySetting, adapter: type[EngineAdapter]) -> bool:
    """Under `hold`, an engine that cannot score is asked all the same, and so is refused."""
    return replay == "hold" or (bool(replay) and adapter.scores)


class UnprovenError(RefusalError):
    """A control failed, as load can make it do. It is soon tried again."""


class Findings(BaseModel):
    """What admission found out. Gateways share it through the store."""

    context: int
    template_tokens: int
    vocabulary: int | None
    takes_tools: bool
    takes_developer: bool
    warnings: list[str]
    noise: float | None  # None: its replies are not re-scored
    unguarded: dict[str, str] = {}  # the reason, for each replica in the test that is
    gateway: str | None = None  # that ran the test
    encoder: EncoderFindings | None = None


@dataclass(frozen=True)
class AdmittedEngine:
    instance: EngineInstance
    findings: Findings
    scorer: Scorer | None
    encoder: RemoteEncoder | None = None


def context_of(facts: EngineFacts, wanted: int | None, *, is_split: bool = False) -> int:
    """The most that a prompt and its reply may have together. Raises RefusalError."""
    if not (facts.pool or wanted):
        raise RefusalError("the size of its KV pool cannot be read; set context to at most that")
    most = min(filter(None, [facts.pool, facts.advertised]), default=_UNLIMITED)
    # A whole engine refuses what it cannot hold. In a split, the other half may go on without it.
    needed = wanted or (facts.advertised if is_split else None)
    if needed and needed > most:
        shortfall = f"it holds only {most} tokens of a context of {needed}"
        raise RefusalError(f"{shortfall}; set context to at most that, or give it a larger pool")
    return min(wanted or most, most - facts.reserved_tokens)


class Admission:
    """Both public methods raise RefusalError, or EngineError if the engine is lost."""

    def __init__(
        self, instance: EngineInstance, counter: TokenCounter, wanted_context: int | None
    ) -> None:
        self._instance = instance
        self._adapter = instance.adapter
        self._facts = instance.facts
        self._counter = counter
        self._wanted_context = wanted_context
        self._transport = ProbeTransport(instance)
        sizes = filter(None, [wanted_context, self._facts.advertised, self._facts.pool])
        endpoint = Endpoint(instance.model, min(sizes, default=None), top_logprobs=10, streams=True)
        endpoint.cache_block = self._facts.cache_block
        self._session = Session(self._transport, endpoint, Budget(_UNLIMITED, _UNLIMITED))

    async def run(self, replay: ReplaySetting) -> Findings:
        async with self._probing():
            await self._check_cache()
            await self._check_the_decode_cache()
            if self._facts.doubt:
                raise RefusalError(self._facts.doubt)
            warnings = await self._check_drafts()
            context = context_of(self._facts, self._wanted_context)
            await self._check_counting()
            vocabulary = await self._counter.vocabulary(self._instance)
            await self._check_lengths(context)
            takes_tools = self._facts.parses_calls and await self._shows_tools()
            takes_developer = await takes_developer_role(self._transport)
        warnings += [_NO_TOOLS] * (not takes_tools)
        noise = None
        if wants_scores(replay, type(self._adapter)):
            try:
                noise = await self._noise(context)
            except ConnectionLostError:
                raise
            except EngineError as error:
                problem = f"its replies cannot be re-scored: {error}; {_TO_SCORE}"
                if replay == "hold":
                    raise RefusalError(problem) from None
                warnings.append(problem)
        return Findings(
            context=context,
            template_tokens=self._session.endpoint.template_tokens,
            vocabulary=vocabulary,
            takes_tools=takes_tools,
            takes_developer=takes_developer,
            warnings=warnings,
            noise=noise,
        )

    async def _noise(self, context: int) -> float:
        scorer = Scorer(self._instance, context)
        await scorer.calibrate()
        return scorer.noise

    async def _check_drafts(self) -> list[str]:
        """Returns any warning."""
        learns = await self._adapter.shares_drafts() or await learns_across_domains(
            self._instance, self._transport, self._session
        )
        if learns:
            raise RefusalError(f"{SHARED_DRAFTS}; {self._adapter.to_keep_drafts_apart}")
        return [_DRAFTS_UNTESTED] if learns is None else []

    async def _check_the_decode_cache(self) -> None:
        """Its hits do not show through a handoff. Such a worker also serves alone."""
        if self._instance.prefill and self._adapter.counts_handoffs_as_hits:
            alone = replace(self._instance, prefill=None)
            await Admission(alone, self._counter, self._wanted_context).check_only_the_cache()

    async def check_only_the_cache(self) -> None:
        async with self._probing():
            await self._check_cache()

    @asynccontextmanager
    async def _probing(self) -> AsyncIterator[None]:
        try:
            await measure_words(self._session, await self._session.ask("A", "Hello there", 1))
            yield
        except RoundError as error:
            raise UnprovenError(f"a probe failed: {error}") from None
        if self._session.evidence:
            raise RefusalError(
                "one domain's text showed in a reply to another; replace this engine"
            )

    async def _check_cache(self) -> None:
        slots = self._instance.slots
        proven = True
        for route in (CHAT, TEXT):
            match await check_partition(self._session, route):
                case Partition.SHARED:
                    cure = self._adapter.to_keep_apart
                    raise RefusalError(f"on /v1/{route}, one domain hits another's cache; {cure}")
                case Partition.UNCOUNTED:
                    cures = f"{self._adapter.to_report_hits}, and with its cache on"
                    raise RefusalError(f"it does not report cache hits; {cures}")
                # Another gateway may have used the slot. Nothing is reused until it has gone.
                case Partition.UNCACHED if slots and slots.lease.tenure is None:
                    proven = False
                case Partition.UNCACHED:
                    cure = self._adapter.to_cache
                    raise UnprovenError(
                        f"on /v1/{route}, a domain never hits its own cache; {cure}"
                    )
        if slots and proven:
            slots.allow_reuse()

    async def _check_counting(self) -> None:
        session = self._session
        text = session.canaries.private("A", 40)
        for route, prompt in ((CHAT, Chat([{"role": "user", "content": text}])), (TEXT, text)):
            body = session.body(text, 1) if route == CHAT else session.text_body(text, 1)
            theirs = (await session.answer(Call("A", route, body))).prompt_tokens or 0
            try:
                ours = await self._counter.count(self._instance, prompt, _UNLIMITED)
            except ConnectionLostError:
                raise
            except EngineError as error:
                raise RefusalError(f"tokens cannot be counted: {error}; set tokenizer") from None
            if abs(ours - theirs) > MOST_MISCOUNT:
                raise RefusalError(
                    f"it counts {theirs} tokens in a prompt of {ours}; set tokenizer to its own"
                )

    async def _shows_tools(self) -> bool:
        """An engine may refuse tools, or may leave them out of the prompt and say nothing."""
        sizes = []
        with_a_tool = OutputFormat((Tool("get_time", "Tells the time.", ANY_OBJECT),))
        for wanted in (OutputFormat(), with_a_tool):
            chat = Chat([{"role": "user", "content": "Hello"}], wanted)
            request = ChoiceRequest(chat, SamplingParams(temperature=0), 1, stream=False)
            try:
                sizes.append((await self._transport.complete("A", request)).usage.prompt_tokens)
            except EngineError as error:
                if wanted and error.status in (400, 422, 500):
                    return False
                raise RoundError(str(error)) from None
        return sizes[1] > sizes[0] + MOST_MISCOUNT

    async def _count(self, prompt: LongPrompt) -> int:
        return await self._counter.count(self._instance, Chat(prompt.messages), _UNLIMITED)

    async def _check_lengths(self, context: int) -> None:
        facts = self._facts
        prompts = LongPrompts(self._session, reply_tokens=1)
        await prompts.calibrate()
        # Where the pool is the smaller, just past it is where the incident was.
        limits = sorted(filter(None, {facts.pool, facts.advertised}))
        for limit in (limit for limit in limits if limit <= (facts.advertised or limit)):
            too_long = prompts.within(limit + limit // 16 + 64)
            while (tokens := await self._count(too_long)) <= limit:
                too_long = prompts.within(too_long.tokens + too_long.tokens // 8)
            if (await prompts.send(too_long)).ok:
                raise RefusalError(
                    f"it answered a prompt of {tokens} tokens, and holds only {limit}; "
                    + self._adapter.to_refuse_long_prompts
                )
        longest = min(context - 1, facts.longest_prompt or context)
        if reason := await why_unread(self._session, prompts, longest, self._count):
            raise RefusalError(f"a prompt of {longest} tokens is not read: {reason}; lower context")
