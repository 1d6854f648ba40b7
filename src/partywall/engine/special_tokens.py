"""Hides special tokens' text in what a caller wrote, so that only the template's own count."""

import re
from collections.abc import Sequence
from typing import Any

from partywall.engine.tokenizer import any_of

_MARK = "\ufdd0"  # a noncharacter, which is meant for such private uses
_ESCAPE = re.compile(f"{_MARK}([0-9]+){_MARK}")


class SpecialTokenEscaper:
    """Swaps such text for marks before the chat template runs, and back for the tokenizer."""

    def __init__(self, special_texts: Sequence[str]) -> None:
        self._texts = [_MARK, *special_texts]
        self._escapes = {text: f"{_MARK}{n}{_MARK}" for n, text in enumerate(self._texts)}
        self._pattern = re.compile(any_of(self._texts))

    def hide(self, value: Any) -> Any:
        """In every string of a JSON value, keys too."""
        match value:
            case str():
                return self._pattern.sub(lambda found: self._escapes[found[0]], value)
            case dict():
                return {self.hide(key): self.hide(item) for key, item in value.items()}
            case list() | tuple():
                return list(map(self.hide, value))
        return value

    def restore(self, text: str) -> str:
        return _ESCAPE.sub(self._restored, text)

    def _restored(self, escape: re.Match[str]) -> str:
        # A template that cuts text apart can leave marks that pair up differently.
        known = len(escape[1]) < 9 and int(escape[1]) < len(self._texts)
        return self._texts[int(escape[1])] if known else escape[0]

    @staticmethod
    def shows_in(text: str) -> bool:
        return _MARK in text
