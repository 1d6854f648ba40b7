"""ReplyCursor lets a parser be written as if a reply were whole, while it is still arriving.

Each of its readings is a generator, which yields whenever it must wait for more text.
"""

from collections.abc import Callable, Collection, Generator
from typing import TypeVar

from partywall.engine.detokenizer import split_at

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Emit = Callable[[str], object]


def discard(text: str) -> None:
    pass


class ReplyCursor:
    def __init__(self) -> None:
        self.unread = ""
        self.is_last = False  # no more text will come

    def until(self, markers: Collection[str], emit: Emit = discard) -> Reading[str]:
        """Returns the first to come, and emits the text before it as soon as that is settled."""
        while True:
            before, marker, self.unread = split_at(self.unread, markers)
            if self.is_last and not marker:
                before += self.unread
                self.unread = ""
            if before:
                emit(before)
            if marker:
                return marker
            yield

    def opening(self, markers: Collection[str]) -> Reading[str]:
        """Takes the one that comes next, if any does."""
        while True:
            for marker in markers:
                if self.unread.startswith(marker):
                    self.unread = self.unread.removeprefix(marker)
                    return marker
            if self.is_last or not any(marker.startswith(self.unread) for marker in markers):
                return ""
            yield

    def peek(self) -> Reading[str]:
        while not self.unread:
            yield
        return self.unread[0]

    def take(self) -> Reading[str]:
        character = yield from self.peek()
        self.unread = self.unread[1:]
        return character

    def skip(self, characters: str) -> Reading[None]:
        while (yield from self.peek()) in characters:
            self.unread = self.unread.lstrip(characters)

    def put_back(self, text: str) -> None:
        self.unread = text + self.unread
