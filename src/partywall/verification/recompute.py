"""Recomputation makes a reply again from its generation alone: in fresh memory, by prefill.

The claimed tokens are only fed in. What follows each of them is sampled anew, so a claim that is
wrong anywhere differs from what comes out.
"""

from collections.abc import Generator, Iterator, Mapping

from partywall.engine.page_budget import checkpoints_for, most_pages
from partywall.engine.sequence import Failure
from partywall.engine.structured_output import GrammarError
from partywall.isolation.domain import derive_domain
from partywall.isolation.lease import Lease
from partywall.isolation.memory import PageMemory
from partywall.isolation.pool import PagePool
from partywall.runtimes.embedded.choice import Choice, count_prompt_tokens
from partywall.runtimes.embedded.loading import LoadedModel
from partywall.runtimes.events import Delta, Usage, join_by_choice
from partywall.runtimes.job import Generation
from partywall.verification.verifier import GeneratedReply

_ALONE = derive_domain("", b"", None)
# Serving waits for at most one chunk.
_CHUNK_TOKENS = 48


class Recomputation:
    def __init__(
        self,
        loaded: LoadedModel,
        generation: Generation,
        choices: list[Choice],
        claimed: Mapping[int, Delta],
    ) -> None:
        """Given fresh choices, it goes as far as each claimed one does."""
        self.reply: GeneratedReply | None = None  # until `steps` has run to its end
        self._loaded = loaded
        self._prompt_tokens = count_prompt_tokens(generation, choices)
        self._inputs = {
            choice: self._tokens_to_feed(choice, claimed[index])
            for index, choice in enumerate(choices)
            if index in claimed
        }

    @property
    def longest(self) -> int:
        """The tokens that its memory must hold."""
        return max(map(len, self._inputs.values()), default=0)

    def steps(self) -> Iterator[None]:
        """Pauses after each chunk.

        Raises GrammarError if a grammar reaches a limit. Unlike the arithmetic, those limits are
        not known to fall in the same place each time, so that says nothing of the claim.
        """
        layout = self._loaded.runner.spec.layout
        # Choices of one request may share their prompt's pages.
        pool = PagePool(PageMemory(most_pages(layout, self.longest) + 1, layout), 1, lambda: 0)
        deltas: list[Delta] = []
        for choice, tokens in self._inputs.items():
            deltas += yield from self._run_choice(pool, choice, tokens)
        pool.purge(_ALONE.tenant)
        usage = Usage(
            prompt_tokens=self._prompt_tokens,
            completion_tokens=sum(delta.token_count for delta in deltas),
            reasoning_tokens=sum(delta.token_count for delta in deltas if delta.reasoning),
        )
        self.reply = GeneratedReply(join_by_choice(deltas), usage)

    def _run_choice(
        self, pool: PagePool, choice: Choice, tokens: list[int]
    ) -> Generator[None, None, list[Delta]]:
        sequence = choice.sequence
        lease = Lease(pool, _ALONE, tokens, sequence.wanted_from)
        if len(self._inputs) > 1:
            lease.checkpoints = checkpoints_for(sequence.prompt_length, lease.matched)
        deltas = []
        while lease.written < lease.length and not sequence.finished:
            count = min(_CHUNK_TOKENS, lease.length - lease.written)
            chunk = lease.chunk(count, sequence.wanted_from)
            (logits,) = self._loaded.runner.step(pool.memory, [chunk])
            lease.commit()
            for row in logits.read(_ALONE, tokens, lease.written - len(logits)):
                if sequence.waits_for_its_grammar:
                    yield
                if not sequence.finished:
                    output = sequence.absorb_rows(row[None])
                    if output.failure is Failure.GRAMMAR:
                        raise GrammarError
                    deltas.append(choice.delta(output))
            yield
        lease.release()
        return deltas

    def _tokens_to_feed(self, choice: Choice, claim: Delta) -> list[int]:
        prompt = choice.sequence.tokens
        if not claim.tokens and not claim.finish:  # cut off while its prompt was being scored
            return prompt[: max(0, len(claim.logprobs) - 1)]
        fed = [token % self._loaded.encoder.vocabulary for token in claim.tokens[:-1]]
        return [*prompt, *fed][: self._loaded.plan.context]
