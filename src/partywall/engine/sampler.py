"""Turns rows of logits into one choice's tokens. All of its state ends with that choice."""

import hashlib
import struct
from collections import Counter
from typing import NamedTuple

import numpy as np

from partywall.engine import _native
from partywall.engine.constraint import Constraint
from partywall.engine.model import Logits
from partywall.engine.options import Options


class Score(NamedTuple):
    """The model's own log-probabilities, before any bias, penalty or temperature."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


def draw(seed: int, choice: int, position: int) -> int:
    """64 random bits. Being a function of the position, they do not depend on the batch."""
    counter = struct.pack("<QQQ", seed % 2**64, choice, position)
    return int.from_bytes(hashlib.blake2b(counter, digest_size=8).digest(), "little")


class Sampler:
    """Both methods raise ValueError if a logit is not finite."""

    def __init__(
        self,
        kernels: _native.Kernels,
        options: Options,
        seed: int,
        choice: int,
        constraint: Constraint | None = None,
    ) -> None:
        self.constraint = constraint
        self._kernels = kernels
        self._options = options
        self._seed = seed
        self._choice = choice
        self._picked: Counter[int] = Counter()

    def pick(self, logits: Logits, position: int) -> int:
        """May raise GrammarError."""
        options, logits = self._options, self._adjusted(logits)
        token = self._kernels.pick_token(
            self.constraint.applied_to(logits) if self.constraint else logits,
            options.temperature,
            min(options.top_k, len(logits)),
            options.top_p,
            options.min_p,
            draw(self._seed, self._choice, position),
        )
        self._picked[token] += 1
        if self.constraint:
            self.constraint.take(token)
        return token

    def score(self, logits: Logits, token: int) -> Score:
        partition = self._kernels.log_partition(logits)
        best = _native.best_tokens(logits, self._options.top_logprobs or 0)
        top = [(other, float(logits[other]) - partition) for other in best]
        return Score(token, float(logits[token]) - partition, top)

    def _adjusted(self, logits: Logits) -> Logits:
        options = self._options
        penalised = options.presence_penalty or options.frequency_penalty
        if not (penalised or options.logit_bias or options.repetition_penalty != 1):
            return logits
        logits = logits.copy()
        repeats, penalty = logits[list(self._picked)], np.float32(options.repetition_penalty)
        logits[list(self._picked)] = np.where(repeats > 0, repeats / penalty, repeats * penalty)
        logits[list(options.logit_bias)] += np.array(list(options.logit_bias.values()), np.float32)
        if penalised:
            counts = np.array(list(self._picked.values()), np.float64)
            penalties = counts * options.frequency_penalty + options.presence_penalty
            logits[list(self._picked)] -= penalties.astype(np.float32)
        return logits
