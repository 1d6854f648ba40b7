"""The tests that a replica must pass before it serves. A failure names its cure."""

from partywall.audit.budget import Budget
from partywall.audit.calls import CHAT, TEXT, Call
from partywall.audit.probes.long_prompts import LongPrompt, LongPrompts
from partywall.audit.probes.partition import Partition, check_partition
from partywall.audit.probes.reading_it_all import why_unread
from partywall.audit.session import Endpoint, RoundError, Session
from partywall.audit.survey import measure_words
from partywall.engine.options import Options
from partywall.isolation.domain import passing_domain
from partywall.runtimes.form import ANY_OBJECT, Form, Tool
from partywall.runtimes.protocol import Chat, Usage
from partywall.runtimes.upstream.counting import Counter
from partywall.runtimes.upstream.dialect import RefusalError
from partywall.runtimes.upstream.engine import Engine
from partywall.runtimes.upstream.forwarding import Job
from partywall.runtimes.upstream.link import ConnectionLostError, EngineError
from partywall.runtimes.upstream.probing import EngineTransport

_UNLIMITED = 2**60
# Templates can differ by a date or a marker.
MOST_MISCOUNT = 8
_NO_TOOLS = "it has no template or no parser for tools, so the gateway describes them itself"


class UnprovenError(RefusalError):
    """A control failed, as load can make it do. It is soon tried again."""


class Admission:
    def __init__(self, engine: Engine, counter: Counter, context: int | None) -> None:
        self._engine, self._dialect, self._facts = engine, engine.dialect, engine.facts
        self._counter, self._wanted = counter, context
        sizes = filter(None, [context, self._facts.advertised, self._facts.pool])
        endpoint = Endpoint(engine.model, min(sizes, default=None), top_logprobs=10, streams=True)
        self._session = Session(EngineTransport(engine), endpoint, Budget(_UNLIMITED, _UNLIMITED))

    async def run(self, *, only_the_cache: bool = False) -> None:
        try:
            await measure_words(self._session, await self._session.ask("A", "Hello there", 1))
            await self._check_cache()
            if not only_the_cache:
                if self._facts.doubt:
                    raise RefusalError(self._facts.doubt)
                context = self._context()
                await self._check_counting()
                await self._check_lengths(context)
                self._engine.takes_tools = self._facts.parses_calls and await self._shows_tools()
                if not self._engine.takes_tools:
                    self._facts.warnings.append(_NO_TOOLS)
                self._engine.context = context
                self._engine.template_tokens = self._session.endpoint.template_tokens
        except RoundError as error:
            raise UnprovenError(f"a probe failed: {error}") from None
        if self._session.evidence:
            raise RefusalError(
                "one domain's text showed in a reply to another; replace this engine"
            )

    async def _check_cache(self) -> None:
        slots, proven = self._engine.slots, True
        for route in (CHAT, TEXT):
            match await check_partition(self._session, route):
                case Partition.SHARED:
                    cure = self._dialect.to_keep_apart
                    raise RefusalError(f"on /v1/{route}, one domain hits another's cache; {cure}")
                case Partition.UNCOUNTED:
                    cures = f"{self._dialect.to_report_hits}, and with its cache on"
                    raise RefusalError(f"it does not report cache hits; {cures}")
                # Another gateway may have used the slot. Nothing is reused until it has gone.
                case Partition.UNCACHED if slots and slots.claim.tenure is None:
                    proven = False
                case Partition.UNCACHED:
                    cure = self._dialect.to_cache
                    raise UnprovenError(
                        f"on /v1/{route}, a domain never hits its own cache; {cure}"
                    )
        if slots:
            slots.proven = proven

    def _context(self) -> int:
        facts, wanted = self._facts, self._wanted
        if not (facts.pool or wanted):
            raise RefusalError(
                "the size of its KV pool cannot be read; set context to at most that"
            )
        most = min(filter(None, [facts.pool, facts.advertised]), default=_UNLIMITED)
        if wanted and wanted > most:
            raise RefusalError(f"it holds only {most} tokens; set context to at most that")
        return wanted or most

    async def _check_counting(self) -> None:
        text = self._session.canaries.private("A", 40)
        for route, prompt in ((CHAT, Chat([{"role": "user", "content": text}])), (TEXT, text)):
            body = (
                self._session.body(text, 1) if route == CHAT else self._session.text_body(text, 1)
            )
            theirs = (await self._session.answer(Call("A", route, body))).prompt_tokens or 0
            try:
                ours = await self._counter.count(self._engine, prompt, _UNLIMITED)
            except ConnectionLostError:
                raise
            except EngineError as error:
                raise RefusalError(f"tokens cannot be counted: {error}; set tokenizer") from None
            if abs(ours - theirs) > MOST_MISCOUNT:
                raise RefusalError(
                    f"it counts {theirs} tokens in a prompt of {ours}; set tokenizer to its own"
                )
        self._facts.vocabulary = await self._counter.vocabulary(self._engine)

    async def _shows_tools(self) -> bool:
        """An engine may refuse tools, or may leave them out of the prompt and say nothing."""
        sizes, domain = [], passing_domain("probe A")
        for form in (Form(), Form((Tool("get_time", "Tells the time.", ANY_OBJECT),))):
            chat = Chat([{"role": "user", "content": "Hello"}], form)
            events = self._engine.complete(
                domain, Job(chat, Options(temperature=0), 1, False), probing=True
            )
            try:
                sizes += [event.prompt_tokens async for event in events if isinstance(event, Usage)]
            except EngineError as error:
                if form and error.status in (400, 422, 500):
                    return False
                raise RoundError(str(error)) from None
        return sizes[1] > sizes[0] + MOST_MISCOUNT

    async def _count(self, prompt: LongPrompt) -> int:
        return await self._counter.count(self._engine, Chat(prompt.messages), _UNLIMITED)

    async def _check_lengths(self, context: int) -> None:
        prompts, facts = LongPrompts(self._session, reply_tokens=1), self._facts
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
                    + self._dialect.to_refuse_long_prompts
                )
        longest = min(context - 1, facts.longest_prompt or context)
        if reason := await why_unread(self._session, prompts, longest, self._count):
            raise RefusalError(f"a prompt of {longest} tokens is not read: {reason}; lower context")
