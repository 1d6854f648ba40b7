"""Sequence owns one choice of one request: its tokens so far, and what it makes of logits.

Its tokens depend on its prompt, its sampling parameters and its own logits, and on nothing else.
"""

import enum
import time
from collections import abc
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from partywall.engine.detokenizer import Detokenizer
from partywall.engine.sampler import Sampler, TokenScore
from partywall.engine.sampling_params import FinishReason, SamplingParams
from partywall.engine.structured_output import GrammarError
from partywall.isolation.domain import Domain
from partywall.isolation.logits import Logits


class Failure(enum.Enum):
    """Why a sequence ended without finishing."""

    NOT_FINITE = enum.auto()  # its own logits
    GRAMMAR = enum.auto()  # its grammar reached a limit
    STEP = enum.auto()  # the step that it was part of failed
    UNREAD = enum.auto()  # its caller fell too far behind
    HALTED = enum.auto()  # the engine serves no more


@dataclass(frozen=True, slots=True)
class SequenceOutput:
    """What one step added to one sequence."""

    sequence: "Sequence"
    text: str = field(default="", repr=False)
    scores: list[TokenScore] = field(default_factory=list, repr=False)
    tokens: list[int] = field(default_factory=list, repr=False)
    digest: bytes = field(default=b"", repr=False)  # of all its logits so far
    finish: FinishReason | None = None
    failure: Failure | None = None
    stop: str = field(default="", repr=False)  # the stop string that ended it

    @property
    def is_last(self) -> bool:
        return self.finish is not None or self.failure is not None


@dataclass(frozen=True, slots=True)
class Vocabulary:
    """The little that a sequence needs of the tokenizer."""

    bytes_of: Callable[[int], bytes]
    end_tokens: frozenset[int]  # for this request


class Sequence:
    """A prompt and the reply that grows from it. It holds no pages: its lease does."""

    def __init__(
        self,
        domain: Domain,
        prompt: list[int],
        max_tokens: int,
        sampling: SamplingParams,
        sampler: Sampler,
        vocabulary: Vocabulary,
        detokenizer: Detokenizer,
        *,
        is_probe: bool = False,
    ) -> None:
        self.domain = domain
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.cached_tokens: int | None = None  # known once it is first admitted
        self.first_admitted = 0.0  # by the monotonic clock
        self.finished = False
        self.is_probe = is_probe  # the sentinel's: it gives way, and makes no customer look heavy
        self.grammar = sampler.grammar
        self._scored = sampling.top_logprobs is not None
        # The first position whose logits it has yet to see. The cache may supply only earlier ones.
        self.wanted_from = 0 if sampling.echo and self._scored else len(prompt) - 1
        self._end = len(prompt) + max_tokens
        self._end_tokens = vocabulary.end_tokens
        self._first_to_stop = len(prompt) + sampling.min_tokens + 1
        self._bytes_of = vocabulary.bytes_of
        self._sampler = sampler
        self._detokenizer = detokenizer
        self._logits_hash = blake3()

    @property
    def waits_for_its_grammar(self) -> bool:
        return self.grammar is not None and not (self.grammar.ready or self.finished)

    def note_cache_hit(self, tokens: int) -> None:
        """Only the first counts: after a preemption it hits its own pages."""
        if self.cached_tokens is None:
            self.cached_tokens = tokens
            self.first_admitted = time.monotonic()

    @property
    def tokens_left(self) -> int:
        return self._end - len(self.tokens)

    def guess(self, draft_logits: NDArray[np.float32], ahead: int) -> int:
        """What it might pick so many tokens from now. This changes nothing."""
        return self._sampler.guess(draft_logits, len(self.tokens) + ahead)

    def absorb(self, logits: Logits, drafts: abc.Sequence[int] = ()) -> list[SequenceOutput]:
        """Raises IsolationError unless the logits were computed from its tokens and the drafts.

        A draft's row counts only if the draft is the token that was picked, so the outputs are
        those that as many steps would have given.
        """
        if not drafts:
            return [self.absorb_rows(logits.read(self.domain, self.tokens, self.wanted_from))]
        rows = logits.read(self.domain, [*self.tokens, *drafts], self.wanted_from)
        outputs = [self.absorb_rows(rows[:1])]
        for draft, row in zip(drafts, rows[1:], strict=True):
            if self.finished or self.tokens[-1] != draft:
                break
            outputs.append(self.absorb_rows(row[None]))
        return outputs

    def absorb_rows(self, rows: NDArray[np.float32]) -> SequenceOutput:
        """Takes the rows from `wanted_from` on. Only replay, which feeds in a claim, calls this."""
        scores = []
        tokens = []
        try:
            for row in rows:
                self.wanted_from += 1
                if self.wanted_from < self.prompt_length:
                    scores.append(self._sampler.score(row, self.tokens[self.wanted_from]))
                elif len(self.tokens) < self._end:
                    token = self._sampler.pick(row, len(self.tokens))
                    self.tokens.append(token)
                    tokens.append(token)
                    if self._scored and token not in self._end_tokens:
                        scores.append(self._sampler.score(row, token))
        except (ValueError, GrammarError) as error:
            self.finished = True
            failure = Failure.GRAMMAR if isinstance(error, GrammarError) else Failure.NOT_FINITE
            return SequenceOutput(self, failure=failure)
        text, finish = self._spell(tokens) if self.wanted_from >= self.prompt_length else ("", None)
        self.finished = finish is not None
        digest = self._logits_hash.update(rows.data.cast("B")).digest()
        return SequenceOutput(
            self, text, scores, tokens, digest, finish, stop=self._detokenizer.stopped
        )

    def _spell(self, tokens: list[int]) -> tuple[str, FinishReason | None]:
        """The text that the new tokens settle, and whether the reply ends with them."""
        spoken = [token for token in tokens if token not in self._end_tokens]
        ended = len(spoken) < len(tokens)
        full = len(self.tokens) == self._end
        piece = b"".join(map(self._bytes_of, tokens if self._detokenizer.keeps_stop else spoken))
        may_stop = len(self.tokens) >= self._first_to_stop
        text = self._detokenizer.push(piece, last=ended or full, may_stop=may_stop)
        if ended or self._detokenizer.stopped:
            return text, "stop"
        return text, "length" if full else None
