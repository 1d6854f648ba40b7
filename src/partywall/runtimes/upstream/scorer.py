"""Scorer has one engine score replies again, and knows how noisy that engine honestly is.

It also counts the replies that have been verified in each band of prompt lengths. All of that
belongs to one run of the engine.
"""

import asyncio
import math
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain
from statistics import fmean

from partywall.audit.canaries import WORDS
from partywall.engine.sampling_params import SamplingParams
from partywall.isolation.domain import Domain, passing_domain
from partywall.runtimes.events import Shape, Trace
from partywall.runtimes.job import Chat, Prompt
from partywall.runtimes.upstream.engine_client import EngineError
from partywall.runtimes.upstream.engine_instance import ChoiceEnd, EngineInstance
from partywall.runtimes.upstream.engines.engine_adapter import Scoring
from partywall.runtimes.upstream.forwarding import ChoiceRequest
from partywall.runtimes.upstream.score_distance import Position, distances, noise_of

# Enough that a reply's top five are nearly always there, unless a grammar chose them.
_CANDIDATES = 8
_BANDS_PER_DOUBLING = 4
_SHORTEST_BAND = 16
_MATCHES_TO_TRUST_A_BAND = 3
_REPLY_TOKENS = 24
_LONGEST_OWN_REPLY = 64
_CUE = 8
# Above this, a whole prompt of stale rows could pass for rounding.
_MOST_NOISE = 0.2
_QUESTIONS = (
    "Explain in a few sentences why the sea is salty.",
    "Write a Python function that adds up the numbers in a list.",
    "Tell me a short story about a lighthouse keeper.",
)
_chance = secrets.SystemRandom()


def band_of(tokens: int) -> int:
    return math.ceil(math.log2(max(tokens, _SHORTEST_BAND)) * _BANDS_PER_DOUBLING)


def _some_words() -> str:
    return " ".join(_chance.sample(WORDS, 60))


class Scorer:
    """Its methods raise EngineError."""

    def __init__(
        self,
        instance: EngineInstance,
        context: int,
        noise: float = 0.0,
        ready: Callable[[], EngineInstance] | None = None,
    ) -> None:
        """For half of a split, `ready` gives the instance with a partner that is serving now."""
        self.noise = noise  # or else 0, until it is calibrated
        self._shaped = instance.adapter.shapes_logprobs
        self._ready = ready or (lambda: instance)
        self._context = context
        self._longest = min(context - 1, (instance.facts.longest_prompt or context) - 1)
        self._words: list[int] = []
        self._matches: Counter[int] = Counter()

    async def calibrate(self) -> None:
        """Replies are generated side by side, and each is scored alone, so their batches differ."""
        words = _some_words()
        prompts: list[Prompt] = [Chat([{"role": "user", "content": one}]) for one in _QUESTIONS]
        prompts += [words, f"{words[:150]}. {words[:150]}. {words[:30]}", _QUESTIONS[0]]
        traces = await asyncio.gather(
            *(
                self._generate(passing_domain("probe"), prompt, _REPLY_TOKENS, temperature, stream)
                for prompt, temperature, stream in zip(
                    prompts, (0, 0.5) * 3, (True, False, False) * 2, strict=True
                )
            )
        )
        scores = [await self.score(trace) for trace in traces]
        found = list(map(self.distances, traces, scores))
        if not any(found) or max(fmean(one) for one in found if one) > _MOST_NOISE:
            raise EngineError("its scores are far from the logprobs that it generates")
        self.noise = noise_of([*chain(*found)], [*chain(*scores)])

    async def score(self, trace: Trace) -> list[Position]:
        """Under a salt of its own, so that it reads nothing that the reply left in the cache."""
        instance = self._ready()
        # A prefill worker scores alone, with no handoff that could share the reply's fault.
        instance = instance.prefill or instance
        adapter = instance.adapter
        # The last token is only predicted. A reply that fills the context loses a few more.
        stop = min(len(trace.prompt) + len(trace.reply) - 1, self._longest)
        tokens = [*trace.prompt, *trace.reply][: max(stop, len(trace.prompt))]
        top = adapter.most_candidates if trace.constrained else _CANDIDATES
        # The adapter scores the tokens that it is given. It has to be asked for the one after them.
        others = [trace.reply[len(tokens) - len(trace.prompt)], *trace.sampling.logit_bias]
        fields = adapter.partition(passing_domain("scoring"))
        scoring = Scoring(tokens, len(trace.prompt), top, others, fields)
        scored = await adapter.score(instance.model, scoring, instance.rank)
        if len(scored) != len(tokens) - len(trace.prompt) + 1:
            raise EngineError("it scored some other number of tokens")
        return scored

    def distances(self, trace: Trace, scored: Sequence[Position]) -> list[float]:
        return distances(trace, scored, shaped=self._shaped)

    async def imitate(self, shape: Shape) -> list[Trace]:
        """Generates replies of that shape from our own words. Each has to copy from its prompt."""
        length = max(1, min(shape.prompt_tokens, self._longest))
        wanted = min(max(shape.reply_tokens, _REPLY_TOKENS), _LONGEST_OWN_REPLY)
        reply_tokens = min(wanted, self._context - length)
        if not self._words:
            seed = await self._generate(passing_domain("probe"), _some_words(), 2, 0, False)
            self._words = seed.prompt[1:]
        text = _chance.choices(self._words, k=length)
        start = _chance.randrange(max(1, length - _CUE - reply_tokens))
        prompt = (text + text[start : start + _CUE])[-length:] if length > 4 * _CUE else text
        domain = passing_domain("probe")
        if shape.cached_tokens:
            await self._generate(domain, prompt[: shape.cached_tokens + 1], 1, 0, False)
        choices = range(min(shape.choices, 4))
        return await asyncio.gather(
            *(self._generate(domain, prompt, reply_tokens, 0, shape.stream) for _ in choices)
        )

    def trusts(self, shortest: int, longest: int) -> bool:
        """Whether enough replies have been verified in every band of these lengths."""
        bands = range(band_of(shortest), band_of(longest) + 1)
        return all(self._matches[band] >= _MATCHES_TO_TRUST_A_BAND for band in bands)

    def note_a_match(self, prompt_tokens: int) -> None:
        self._matches[band_of(prompt_tokens)] += 1

    async def _generate(
        self, domain: Domain, prompt: Prompt, tokens: int, temperature: float, stream: bool
    ) -> Trace:
        sampling = SamplingParams(temperature=temperature, ignore_eos=True)
        request = ChoiceRequest(prompt, sampling, tokens, stream, traced=True)
        *_, end = [piece async for piece in self._ready().complete(domain, request, probing=True)]
        assert isinstance(end, ChoiceEnd)
        if end.trace is None:
            raise EngineError("it does not give a reply's token ids and logprobs")
        return end.trace
