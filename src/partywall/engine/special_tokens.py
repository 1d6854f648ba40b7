"""Hides special tokens' text in what a caller wrote, so that only the template's own count."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from partywall.engine.tokenizer import any_of

# Noncharacters, which are meant for such private uses.
_MARK = "\ufdd0"
_OWN = "\ufdd2"
_ESCAPE = re.compile(f"{_MARK}([0-9]+){_MARK}")
_OWN_TOKEN = re.compile(f"{_OWN}([0-9]+){_OWN}")


class SpecialTokenEscaper:
    """Swaps such text for marks while the chat template runs, and back for the tokenizer."""

    def __init__(self, special_texts: Sequence[str]) -> None:
        self.special_texts = special_texts
        self._texts = [_MARK, _OWN, *special_texts]
        self._numbers = {text: number for number, text in enumerate(self._texts)}
        self._hide = self.hider([_MARK, *special_texts])
        self.as_own = self.hider(special_texts, _OWN)

    def hider(self, texts: Iterable[str], mark: str = _MARK) -> Callable[[str], str]:
        pattern = re.compile(any_of(texts))
        return lambda text: pattern.sub(
            lambda found: f"{mark}{self._numbers[found[0]]}{mark}", text
        )

    def hide(self, value: Any) -> Any:
        return _in_every_string(value, self._hide)

    def restore(self, text: str, escape: re.Pattern[str] = _ESCAPE) -> str:
        return escape.sub(self._restored, text)

    def _restored(self, escape: re.Match[str]) -> str:
        # A template that cuts text apart can leave marks that pair up differently.
        known = len(escape[1]) < 9 and int(escape[1]) < len(self._texts)
        return self._texts[int(escape[1])] if known else escape[0]

    @staticmethod
    def shows_in(text: str) -> bool:
        return _MARK in text


class TemplateMarks:
    """Tells a template's special tokens, which `as_own` has marked, from all others.

    Hiding a caller's beforehand is not enough. A template may join the caller's pieces into one, as
    by taking `/think` out of `<|im_/thinkend|>`, or by writing a key between `<` and `>`.
    """

    def __init__(self, escaper: SpecialTokenEscaper, examples: str) -> None:
        """`examples` are prompts from the marked template, and from no caller's text."""
        self._escaper = escaper
        # Such as `'<|' + role + '|>'`. These cannot be marked, so a caller's are hidden beforehand.
        assembled = {text for text in escaper.special_texts if text in examples}
        self._hide_before = escaper.hider([_MARK, _OWN, *assembled])
        self._hide_after = escaper.hider(set(escaper.special_texts) - assembled)

    def hide(self, value: Any) -> Any:
        return _in_every_string(value, self._hide_before)

    def settled(self, text: str) -> str:
        """With the template's special tokens spelt out, and any others escaped."""
        return self._escaper.restore(self._hide_after(text), _OWN_TOKEN)


def _in_every_string(value: Any, change: Callable[[str], str]) -> Any:
    """Of a JSON value, keys too."""
    match value:
        case str():
            return change(value)
        case dict():
            return {change(key): _in_every_string(item, change) for key, item in value.items()}
        case list() | tuple():
            return [_in_every_string(item, change) for item in value]
    return value
