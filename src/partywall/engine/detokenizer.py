"""Turns one choice's bytes into text that is safe to send: whole characters, and no stop string."""

import codecs
import re
from collections.abc import Callable, Collection, Mapping, Sequence

_MARKER = re.compile(b"\xff(.)", re.DOTALL)


def marker_character(number: int) -> str:
    """How a marker shows in a reply's text: as a lone surrogate, which no bytes decode to."""
    return chr(0xD800 + number)


def spelling_markers(
    bytes_of: Callable[[int], bytes], numbers: Mapping[int, int]
) -> Callable[[int], bytes]:
    """For a Detokenizer that `has_markers`: special tokens that a reply's reader must see."""

    def spell(token: int) -> bytes:
        if token in numbers:
            return bytes([0xFF, numbers[token]])
        return bytes_of(token).replace(b"\xff", b"\xfe")  # neither is ever part of UTF-8

    return spell


class Detokenizer:
    """Decodes a reply as it grows. How it is cut into tokens never changes the text."""

    def __init__(
        self,
        stops: Sequence[str],
        *,
        drop_first_space: bool = False,
        keeps_stop: bool = False,
        has_markers: bool = False,
    ) -> None:
        self.stopped = ""  # by this stop string
        self.keeps_stop = keeps_stop
        self._stops = stops
        self._has_markers = has_markers
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._drop_space = drop_first_space

    def push(self, piece: bytes, *, last: bool = False, may_stop: bool = True) -> str:
        """The text that `piece` settles. What may yet become a stop string is held back."""
        if piece and self._drop_space:
            piece = piece.removeprefix(b" ")
            self._drop_space = False
        text = self._held
        *marked, piece = _MARKER.split(piece) if self._has_markers else [piece]
        for before, (number,) in zip(marked[::2], marked[1::2], strict=True):
            text += self._decoder.decode(before, True) + marker_character(number)
        text += self._decoder.decode(piece, last)
        settled, stop, rest = split_at(text, self._stops if may_stop else ())
        self.stopped = stop
        self._held = rest
        return text if last and not stop else settled + stop * self.keeps_stop


def split_at(text: str, markers: Collection[str]) -> tuple[str, str, str]:
    """Around the first marker. With none, the last part is what may yet become one."""
    # The match that ends first wins, so that the way text is cut into tokens cannot matter.
    matches = [(at + len(marker), at) for marker in markers if (at := text.find(marker)) >= 0]
    if matches:
        end, start = min(matches)
    else:
        start = min((_start_of_partial(text, one) for one in markers), default=len(text))
        end = start
    return text[:start], text[start:end], text[end:]


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of `text` that is also a beginning of `stop` starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
