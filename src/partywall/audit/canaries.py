"""Canaries makes the text that an audit sends, and recognises it in the wrong account's replies.

Every run of six private words is a canary of 60 bits, so any part of a prompt that leaks is seen.
"""

import random
import re
import string
from collections.abc import Iterator
from importlib.resources import files

from partywall.audit.calls import Account

# 1,024 harmless words, each one token in common tokenizers. Small models can copy words.
WORDS = files("partywall.audit").joinpath("words.txt").read_text().split()
RUN = 6

_KNOWN = frozenset(WORDS)
_LETTERS = re.compile("[a-z]+")
_CODE = re.compile("(?=(zq[a-z]{13}))")
# A body may be quoted inside another, with its escapes spelled out.
_ESCAPE = re.compile(r"\\+[nrt]|%20")


def words_in(text: str) -> list[str]:
    """Only those that the audit might have sent."""
    return [word for word in _LETTERS.findall(_ESCAPE.sub(" ", text).lower()) if word in _KNOWN]


def runs_of(words: list[str]) -> Iterator[str]:
    return (" ".join(words[start : start + RUN]) for start in range(len(words) - RUN + 1))


class Canaries:
    def __init__(self, chance: random.Random) -> None:
        self._chance = chance
        self._owners: dict[str, Account] = {}

    def common(self, count: int) -> str:
        """Words that both accounts may send."""
        return " ".join(self._chance.choices(WORDS, k=count))

    def private(self, account: Account, count: int) -> str:
        text = self.common(count)
        self._owners.update(dict.fromkeys(runs_of(text.split()), account))
        return text

    def code(self, account: Account) -> str:
        """A canary in one word, for field names and for messages that are cut short."""
        code = "zq" + "".join(self._chance.choices(string.ascii_lowercase, k=13))
        self._owners[code] = account
        return code

    def foreign(self, account: Account, text: str) -> str | None:
        """A canary in the text that the other account sent."""
        for canary in (*_CODE.findall(text.lower()), *runs_of(words_in(text))):
            if self._owners.get(canary, account) != account:
                return canary
        return None
