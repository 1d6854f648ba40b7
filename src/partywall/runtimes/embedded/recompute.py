"""Computes a response again from its request alone: in fresh memory, by prefill.

The claimed tokens are only fed in. What follows each of them is sampled anew, so a claim that is
wrong anywhere differs from what comes out.
"""

from collections.abc import Generator, Mapping
from dataclasses import dataclass

from partywall.engine.constraint import GrammarError
from partywall.engine.model import Work
from partywall.engine.sequence import Failure
from partywall.isolation.domain import derive_domain
from partywall.isolation.lease import Lease
from partywall.isolation.memory import PageMemory, pages_for
from partywall.isolation.pool import PagePool
from partywall.runtimes.embedded.choice import Choice
from partywall.runtimes.embedded.loading import LoadedModel
from partywall.runtimes.protocol import Delta, Generation, join_deltas

_ALONE = derive_domain("", b"", None)
# Serving waits for at most one chunk.
_CHUNK_TOKENS = 48


@dataclass(frozen=True)
class Recomputed:
    choices: dict[int, Delta]  # each one whole
    prompt_tokens: int


def recompute(
    loaded: LoadedModel, generation: Generation, choices: list[Choice], claimed: Mapping[int, Delta]
) -> Generator[None, None, Recomputed]:
    """Given fresh choices: as far as each claimed one goes, pausing after each chunk.

    Raises GrammarError if a grammar reaches a limit. Unlike the arithmetic, those limits are not
    known to fall in the same place each time, so that says nothing of the claim.
    """
    prompt_tokens = sum(choice.sequence.prompt_length for choice in choices[:: generation.choices])
    inputs = {i: _inputs(loaded, c, claimed[i]) for i, c in enumerate(choices) if i in claimed}
    pages = pages_for(max(map(len, inputs.values()), default=0)) + 1
    pool = PagePool(PageMemory(pages, loaded.model.halves_per_page), 1, lambda: 0)
    results = {}
    for index, tokens in inputs.items():
        choice, deltas = choices[index], []
        # Choices of one request may share their prompt's pages.
        lease = Lease(pool, _ALONE, tokens, choice.sequence.wanted_from)
        while lease.written < lease.length and not choice.sequence.finished:
            count = min(_CHUNK_TOKENS, lease.length - lease.written)
            rows = max(0, lease.written + count - choice.sequence.wanted_from)
            logits = loaded.model.step(pool.memory, [Work(lease.window(count), rows)])
            lease.commit()
            for row in range(rows):
                if choice.sequence.waits_for_its_grammar:
                    yield
                if not choice.sequence.finished:
                    update = choice.sequence.absorb(logits[row : row + 1])
                    if update.failure is Failure.GRAMMAR:
                        raise GrammarError
                    deltas.append(choice.delta(update))
            yield
        lease.release()
        if deltas:
            results[index] = join_deltas(deltas)
    pool.purge(_ALONE.tenant)
    return Recomputed(results, prompt_tokens)


def _inputs(loaded: LoadedModel, choice: Choice, claim: Delta) -> list[int]:
    prompt = choice.sequence.tokens
    if not claim.tokens and not claim.finish:  # it was cut off while its prompt was being scored
        return prompt[: max(0, len(claim.logprobs) - 1)]
    fed = [token % loaded.encoder.vocabulary for token in claim.tokens[:-1]]
    return [*prompt, *fed][: loaded.plan.context]
