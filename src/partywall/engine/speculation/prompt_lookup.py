"""PromptLookup guesses that a sequence will go on as it did when it last ended like this.

The longer the match, the likelier that is: after m tokens, the chance is m / (m + doubt). The
doubt is learned from every token of the reply, whether or not a draft was sent, so it costs no
step to learn that a reply quotes nothing.
"""

import sys
from collections.abc import Iterator
from typing import NamedTuple

_SHORTEST_MATCH = 2
_LONGEST_SEARCH = 32
_FIRST_DOUBT = 4.0
# Of what has been learned, after each guess.
_KEPT = 0.97


class Guess(NamedTuple):
    """A drafted token, and the chance that it is right if all before it are."""

    token: int
    chance: float


class PromptLookup:
    """For one sequence, over its prompt and its reply."""

    def __init__(self, prompt: list[int]) -> None:
        self._tokens = list(prompt)
        # A character for each token, so that `str.rfind` does the searching.
        self._text = "".join(map(_character, prompt))
        self._next = 0  # the position that follows the match
        self._matched = 0
        self._misses = 0.0
        self._exposure = 0.0
        self._search()

    def add(self, token: int) -> None:
        hit = self._matched > 0 and self._tokens[self._next] == token
        if self._matched:
            self._exposure = _KEPT * self._exposure + 1 / (self._matched + self._doubt)
            self._misses = _KEPT * self._misses + (not hit)
        self._tokens.append(token)
        self._text += _character(token)
        if hit:
            self._next += 1
            self._matched += 1
        else:
            self._search()

    def guesses(self) -> Iterator[Guess]:
        """Without end, if there are any: a match that reaches the present repeats itself."""
        period = len(self._tokens) - self._next
        doubt = self._doubt
        for ahead in range(sys.maxsize if self._matched else 0):
            matched = self._matched + ahead
            yield Guess(self._tokens[self._next + ahead % period], matched / (matched + doubt))

    @property
    def _doubt(self) -> float:
        # As if one miss had been seen at the first doubt.
        return (self._misses + 1) / (self._exposure + 1 / _FIRST_DOUBT)

    def _search(self) -> None:
        """Finds the latest of the longest earlier matches."""
        self._matched = 0
        end = len(self._text) - 1
        for length in range(_SHORTEST_MATCH, min(_LONGEST_SEARCH, end) + 1):
            if (start := self._text.rfind(self._text[-length:], 0, end)) < 0:
                return
            end = start + length
            self._next = end
            self._matched = length


def _character(token: int) -> str:
    return chr(token % sys.maxunicode)
