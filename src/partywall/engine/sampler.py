"""Sampler turns rows of logits into one choice's tokens. All of its state ends with that choice."""

import hashlib
import struct
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from partywall.engine import _native
from partywall.engine.sampling_params import SamplingParams
from partywall.engine.structured_output import FORBIDDEN, GrammarMatcher


class TokenScore(NamedTuple):
    """A token's logprob and its best rivals', before any bias, penalty or temperature."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


class TokenBans(NamedTuple):
    """The tokens that a request forbids, for a while or after certain others."""

    early: Collection[int] = ()  # until the reply has `min_tokens`
    words: Sequence[list[int]] = ()  # each one's last token may not follow its others


def draw(seed: int, choice: int, position: int) -> int:
    """64 random bits. Being a function of the position, they do not depend on the batch."""
    counter = struct.pack("<QQQ", seed % 2**64, choice, position)
    return int.from_bytes(hashlib.blake2b(counter, digest_size=8).digest(), "little")


class Sampler:
    """Picks and scores tokens. Its methods raise ValueError if a logit is not finite."""

    def __init__(
        self,
        kernels: _native.Kernels,
        sampling: SamplingParams,
        seed: int,
        choice: int,
        grammar: GrammarMatcher | None = None,
        bans: TokenBans | None = None,
    ) -> None:
        self._bans = bans
        self._reply: list[int] = []
        self.grammar = grammar
        self._kernels = kernels
        self._sampling = sampling
        self._seed = seed
        self._choice = choice
        self._picked: Counter[int] = Counter()

    def pick(self, logits: NDArray[np.float32], position: int) -> int:
        """May raise GrammarError."""
        logits = self._adjusted(logits)
        if self._bans is not None:
            logits = logits + self._forbidden(self._bans, len(logits))
        token = self.guess(self.grammar.applied_to(logits) if self.grammar else logits, position)
        self._picked[token] += 1
        self._reply.append(token)
        if self.grammar:
            self.grammar.take(token)
        return token

    def guess(self, logits: NDArray[np.float32], position: int) -> int:
        """Only draws. With a draft model's logits, the same draw often gives the same token."""
        sampling = self._sampling
        return self._kernels.pick_token(
            logits,
            sampling.temperature,
            min(sampling.top_k, len(logits)),
            sampling.top_p,
            sampling.min_p,
            draw(self._seed, self._choice, position),
        )

    def score(self, logits: NDArray[np.float32], token: int) -> TokenScore:
        partition = self._kernels.log_partition(logits)
        best = _native.best_tokens(logits, self._sampling.top_logprobs or 0)
        top = [(other, float(logits[other]) - partition) for other in best]
        return TokenScore(token, float(logits[token]) - partition, top)

    def _forbidden(self, bans: TokenBans, size: int) -> NDArray[np.float32]:
        allowed = list(self._sampling.allowed_token_ids)
        mask = np.full(size, FORBIDDEN if allowed else 0, np.float32)
        mask[allowed] = 0
        reply = self._reply
        banned = [last for *start, last in bans.words if not start or reply[-len(start) :] == start]
        banned += bans.early if len(reply) < self._sampling.min_tokens else []
        mask[[token for token in banned if token < size]] = FORBIDDEN
        return mask

    def _adjusted(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        sampling = self._sampling
        penalised = sampling.presence_penalty or sampling.frequency_penalty
        if not (penalised or sampling.logit_bias or sampling.repetition_penalty != 1):
            return logits
        logits = logits.copy()
        repeats = logits[list(self._picked)]
        penalty = np.float32(sampling.repetition_penalty)
        logits[list(self._picked)] = np.where(repeats > 0, repeats / penalty, repeats * penalty)
        logits[list(sampling.logit_bias)] += np.array(
            list(sampling.logit_bias.values()), np.float32
        )
        if penalised:
            counts = np.array(list(self._picked.values()), np.float64)
            penalties = counts * sampling.frequency_penalty + sampling.presence_penalty
            logits[list(self._picked)] -= penalties.astype(np.float32)
        return logits
