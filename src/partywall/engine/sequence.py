"""A sequence is one choice of one request: its tokens so far, and what it makes of logits."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field

from blake3 import blake3

from partywall.engine.constraint import GrammarError
from partywall.engine.model import Logits
from partywall.engine.options import FinishReason, Options
from partywall.engine.sampler import Sampler, Score
from partywall.engine.text import TextStream
from partywall.isolation.domain import Domain


class Failure(enum.Enum):
    NOT_FINITE = enum.auto()  # this sequence's own logits
    GRAMMAR = enum.auto()  # its grammar reached a limit
    STEP = enum.auto()  # the step that it was part of
    HALTED = enum.auto()  # the engine serves no more


@dataclass(slots=True)
class Update:
    sequence: "Sequence"
    text: str = field(default="", repr=False)
    scores: list[Score] = field(default_factory=list, repr=False)
    tokens: list[int] = field(default_factory=list, repr=False)
    digest: bytes = field(default=b"", repr=False)  # of all its logits so far
    finish: FinishReason | None = None
    failure: Failure | None = None

    @property
    def is_last(self) -> bool:
        return self.finish is not None or self.failure is not None


@dataclass(frozen=True, slots=True)
class Vocabulary:
    bytes_of: Callable[[int], bytes]
    end_tokens: frozenset[int]


class Sequence:
    def __init__(
        self,
        domain: Domain,
        prompt: list[int],
        max_tokens: int,
        options: Options,
        sampler: Sampler,
        vocabulary: Vocabulary,
        text: TextStream,
    ) -> None:
        self.domain = domain
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.cached_tokens: int | None = None  # known once it is first admitted
        self.finished = False
        self.is_probe = False
        self.admitted_at = 0  # its length when it last began to run
        self._scored = options.top_logprobs is not None
        # The first position whose logits it has yet to see. The cache can spare it only the rest.
        self.wanted_from = 0 if options.echo and self._scored else len(prompt) - 1
        self._end = len(prompt) + max_tokens
        self._end_tokens = frozenset() if options.ignore_eos else vocabulary.end_tokens
        self._bytes_of = vocabulary.bytes_of
        self._sampler = sampler
        self.constraint = sampler.constraint
        self._text = text
        self._logits_hash = blake3()

    @property
    def waits_for_its_grammar(self) -> bool:
        return self.constraint is not None and not (self.constraint.ready or self.finished)

    def absorb(self, rows: Logits) -> Update:
        """Take the logits of the positions from `wanted_from` on."""
        update = Update(self)
        try:
            for row in rows:
                self.wanted_from += 1
                if self.wanted_from < self.prompt_length:
                    update.scores.append(self._sampler.score(row, self.tokens[self.wanted_from]))
                else:
                    self._generate(row, update)
        except (ValueError, GrammarError) as error:
            self.finished = True
            grammar = isinstance(error, GrammarError)
            return Update(self, failure=Failure.GRAMMAR if grammar else Failure.NOT_FINITE)
        update.digest = self._logits_hash.update(rows.data.cast("B")).digest()
        return update

    def _generate(self, row: Logits, update: Update) -> None:
        piece = b""
        if len(self.tokens) < self._end:
            token = self._sampler.pick(row, len(self.tokens))
            self.tokens.append(token)
            update.tokens.append(token)
            if token in self._end_tokens:
                update.finish = "stop"
            else:
                piece = self._bytes_of(token)
                if self._scored:
                    update.scores.append(self._sampler.score(row, token))
        if update.finish is None and len(self.tokens) == self._end:
            update.finish = "length"
        update.text = self._text.push(piece, last=update.is_last)
        if self._text.stopped:
            update.finish = "stop"
        self.finished = update.is_last
