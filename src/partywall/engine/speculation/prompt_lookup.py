"""PromptLookup guesses that a sequence will go on as it did when it last ended like this.

The longer the match, the likelier that is: after m tokens, the chance is m / (m + doubt). With no
match of two tokens it follows a hunch, such as that a quotation goes on after an edit. The doubt,
and how often each kind of hunch is right, are learned from every token of the reply, whether or
not a draft was sent. So it costs no step to learn that a reply quotes nothing.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

_SHORTEST_MATCH = 2
_LONGEST_SEARCH = 32
_FIRST_DOUBT = 4.0
# Of what has been learned, after each guess.
_KEPT = 0.97
# In tokens. An edit may add the first number of them to a quotation, and leave out the second.
_LONGEST_INSERTION = 16
_LONGEST_DELETION = 8
_SHORTEST_QUOTATION = 4


class Guess(NamedTuple):
    """A drafted token, and the chance that it is right if all before it are."""

    token: int
    chance: float


@dataclass
class _Hunch:
    """One way to guess without a match, and how it has done."""

    hits: float
    tries: float = 1

    def learn(self, hit: bool) -> None:
        self.hits = _KEPT * self.hits + hit
        self.tries = _KEPT * self.tries + 1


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
        self._hunch: _Hunch | None = None  # what the next guess rests on, if not on a match
        self._replaced = _Hunch(0.3)
        self._resumed = _Hunch(0.5)
        self._seen_before = _Hunch(0.2)
        # Where the latest quotation broke off, in its source, and how many tokens ago.
        self._break = 0
        self._since_the_break = sys.maxsize
        self._search()

    def add(self, token: int) -> None:
        hit = self._matched > 0 and self._tokens[self._next] == token
        self._since_the_break += 1
        if self._hunch:
            self._hunch.learn(hit)
        elif self._matched:
            self._exposure = _KEPT * self._exposure + 1 / (self._matched + self._doubt)
            self._misses = _KEPT * self._misses + (not hit)
            if not hit and self._matched >= _SHORTEST_QUOTATION:
                self._break = self._next
                self._since_the_break = 0
        self._tokens.append(token)
        self._text += _character(token)
        if hit and self._hunch is not self._seen_before:
            self._follow(self._next + 1, self._matched + 1)
        else:
            self._search()

    def guesses(self) -> Iterator[Guess]:
        """Without end, if there are any: a match that reaches the present repeats itself."""
        period = len(self._tokens) - self._next
        doubt = self._doubt
        for ahead in range(sys.maxsize if self._matched else 0):
            matched = self._matched + ahead
            hunch = None if ahead else self._hunch
            chance = hunch.hits / hunch.tries if hunch else matched / (matched + doubt)
            yield Guess(self._tokens[self._next + ahead % period], chance)

    @property
    def _doubt(self) -> float:
        # As if one miss had been seen at the first doubt.
        return (self._misses + 1) / (self._exposure + 1 / _FIRST_DOUBT)

    def _search(self) -> None:
        """Finds the latest of the longest earlier matches, or else has a hunch."""
        self._follow(0, 0)
        end = len(self._text) - 1
        for length in range(1, min(_LONGEST_SEARCH, end) + 1):
            if (start := self._text.rfind(self._text[-length:], 0, end)) < 0:
                break
            end = start + length
            self._follow(end, length, self._seen_before if length < _SHORTEST_MATCH else None)
        if self._matched < _SHORTEST_MATCH and self._since_the_break <= _LONGEST_INSERTION:
            self._go_on_quoting()

    def _go_on_quoting(self) -> None:
        end = min(self._break + _LONGEST_DELETION, len(self._text) - 1)
        if (found := self._text.find(self._text[-1], self._break, end)) >= 0:
            self._follow(found + 1, _SHORTEST_QUOTATION, self._resumed)
        elif self._since_the_break == 0:
            self._follow(self._break + 1, _SHORTEST_QUOTATION, self._replaced)

    def _follow(self, position: int, matched: int, hunch: _Hunch | None = None) -> None:
        self._next = position
        self._matched = matched
        self._hunch = hunch


def _character(token: int) -> str:
    return chr(token % sys.maxunicode)
