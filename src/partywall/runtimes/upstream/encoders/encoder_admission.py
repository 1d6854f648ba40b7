"""The tests that an engine must pass before it serves an encoder. Every refusal names its cure."""

from dataclasses import replace
from itertools import takewhile
from random import SystemRandom

from partywall.audit.canaries import Canaries
from partywall.audit.encoders import ENCODER_PROBES
from partywall.audit.results import ProbeResult
from partywall.engine.sampling_params import SamplingParams
from partywall.isolation.domain import passing_domain
from partywall.runtimes.job import Generation
from partywall.runtimes.lengths import MOST_MISCOUNT
from partywall.runtimes.pooling_limits import Frame
from partywall.runtimes.pooling_params import EncoderTask, PoolingParams, Truncation
from partywall.runtimes.upstream.admission import Findings, UnprovenError, context_of
from partywall.runtimes.upstream.encoders.encoder_planner import EncoderFindings
from partywall.runtimes.upstream.encoders.encoder_replies import EncodedBatch
from partywall.runtimes.upstream.encoders.encoder_transport import session_with
from partywall.runtimes.upstream.encoders.remote_encoder import EncoderLink, RemoteEncoder
from partywall.runtimes.upstream.engine_client import ConnectionLostError, EngineError
from partywall.runtimes.upstream.engines.engine_adapter import RefusalError

_QUERY = "What is the capital of France?"
_ANSWER = "Paris is the capital of France."
_TRIES_AT_THE_COUNTER = 8
_WORDS_TO_CACHE = 400


class EncoderAdmission:
    def __init__(self, link: EncoderLink, task: EncoderTask, wanted_context: int | None) -> None:
        self._link = link
        self._task = task
        self._wanted_context = wanted_context
        self._query = _QUERY if task == "rank" else None
        self._tokenize = link.tokenize_for("probe A")
        self._words = Canaries(SystemRandom()).common

    async def run(self) -> Findings:
        """Raises RefusalError, or EngineError if the engine is lost."""
        instance = self._link.instance
        context = context_of(instance.facts, self._wanted_context)
        vocabulary = instance.facts.vocabulary or await instance.adapter.vocabulary(instance.model)
        try:
            found = await self._measure()
        except ConnectionLostError:
            raise
        except EngineError as error:
            cure = self._link.dialect.to_serve
            raise UnprovenError(f"it does not {self._task}: {error}; {cure}") from None
        encoder = RemoteEncoder(self._link, found, context, vocabulary)
        for name in ("crosstalk", "influence"):
            await self._probe(encoder, name)
        await self._check_too_long()
        encoder = await self._with_the_context_it_takes(encoder)
        await self._probe(encoder, "length")
        await self._check_the_cache_counter(encoder)
        await self._probe(encoder, "shared-cache", needs_its_control=False)
        return Findings(
            context=encoder.context,
            template_tokens=0,
            vocabulary=vocabulary,
            takes_tools=False,
            takes_developer=False,
            warnings=[],
            noise=None,
            encoder=found,
        )

    async def _send(self, text: str) -> EncodedBatch:
        return await self._link.send(passing_domain("probe A"), self._query, [text])

    async def _measure(self) -> EncoderFindings:
        one, other = [await self._tokenize(text) for text in ("one", "other")]
        frame = Frame(_common_start(one, other), _common_start(one[::-1], other[::-1])[::-1])
        overheads = []
        rows = []
        for text in (_ANSWER, self._words(24), "Bananas"):
            parts = [await self._tokenize(part) for part in (self._query, text) if part]
            batch = await self._send(text)
            overheads.append(batch.tokens - sum(len(part) - sum(map(len, frame)) for part in parts))
            rows += batch.rows
        if min(overheads) < 0 or max(overheads) - min(overheads) > MOST_MISCOUNT:
            raise RefusalError("its count of an input is not the gateway's; check tokenizer")
        return EncoderFindings(
            dimensions=len(rows[0]),
            frame=frame,
            overhead=max(overheads),
            gives_logits=self._task == "rank" and not all(0 <= row[0] <= 1 for row in rows),
        )

    async def _probe(
        self, encoder: RemoteEncoder, name: str, *, needs_its_control: bool = True
    ) -> None:
        result = ProbeResult(name, "")
        await ENCODER_PROBES[name](session_with(encoder, self._task), result).run()
        cure = self._link.dialect.to_keep_apart
        summary = result.summary.removesuffix(".")
        if result.verdict == "leak":
            raise RefusalError(f"it fails the probe {name}: {summary}; {cure}, or replace it")
        if result.verdict == "inconclusive" or (needs_its_control and not result.control_passed):
            cure = "lower context" if name == "length" else "check its model and its pooling"
            raise UnprovenError(f"it does not pass the probe {name}: {summary}; {cure}")

    async def _check_too_long(self) -> None:
        if (limit := self._link.instance.facts.advertised) is None:
            return
        try:
            await self._send(self._words(limit + limit // 16 + 64))
        except ConnectionLostError:
            raise
        except EngineError:
            return
        cure = self._link.instance.adapter.to_refuse_long_prompts
        raise RefusalError(f"it answered an input of over the {limit} tokens that it holds; {cure}")

    async def _with_the_context_it_takes(self, encoder: RemoteEncoder) -> RemoteEncoder:
        """Some engines keep a token for the reply that an encoder never makes."""
        for context in (encoder.context, encoder.context - 1):
            try:
                await self._run_one(encoder, self._words(context), context)
                return replace(encoder, context=context)
            except ConnectionLostError:
                raise
            except EngineError as error:
                problem = f"it does not read an input of {encoder.context} tokens: {error}"
        raise RefusalError(f"{problem}; {self._link.dialect.to_take_the_context}")

    async def _check_the_cache_counter(self, encoder: RemoteEncoder) -> None:
        """The counter is for all callers, so one round in which it stands still is enough."""
        hits = self._link.dialect.cache_hits
        for _ in range(_TRIES_AT_THE_COUNTER):
            text = self._words(_WORDS_TO_CACHE)
            await self._run_one(encoder, text, encoder.context)
            before = await hits()
            await self._run_one(encoder, text, encoder.context)
            if await hits() == before:
                return
        raise UnprovenError(f"one domain hits another's cache; {self._link.dialect.to_keep_apart}")

    async def _run_one(self, encoder: RemoteEncoder, text: str, tokens: int) -> None:
        """In a domain of its own."""
        params = PoolingParams(self._task, query=self._query, truncation=Truncation(tokens))
        generation = Generation([text], 1, SamplingParams(max_tokens=0), pooling=params)
        domain = passing_domain("probe A")
        await encoder.run(domain, await encoder.plan(domain.tenant, generation), params)


def _common_start(one: list[int], other: list[int]) -> list[int]:
    pairs = zip(one, other, strict=False)
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
