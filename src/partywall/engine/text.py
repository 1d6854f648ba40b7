"""Turns one choice's bytes into text that is safe to send: whole characters, and no stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stops: Sequence[str], *, drop_first_space: bool = False) -> None:
        self.stopped = False
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._drop_space = drop_first_space

    def push(self, piece: bytes, *, last: bool = False) -> str:
        """The text that `piece` settles. What may yet become a stop string is held back."""
        if piece and self._drop_space:
            piece, self._drop_space = piece.removeprefix(b" "), False
        text = self._held + self._decoder.decode(piece, last)
        # The match that ends first wins, so that the way text is cut into tokens cannot matter.
        matches = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            self.stopped = True
            return text[: min(matches)[1]]
        starts = [] if last else [_start_of_partial(text, stop) for stop in self._stops]
        settled = min(starts, default=len(text))
        self._held = text[settled:]
        return text[:settled]


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of `text` that is also a beginning of `stop` starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
