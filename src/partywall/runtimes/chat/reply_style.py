"""All that a grammar and a reader must know of how one model writes a reply."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from partywall.engine.detokenizer import marker_character
from partywall.engine.tokenizer import any_of
from partywall.runtimes.chat.call_styles import TAGGED, CallStyle
from partywall.runtimes.chat.thought_styles import THINK, Thinking, ThoughtStyle
from partywall.runtimes.output_format import OutputFormat


@dataclass(frozen=True)
class Markers:
    """The special tokens in a style's text. The same text in ordinary tokens is only text."""

    tokens: Mapping[str, int] = field(default_factory=dict)

    def split(self, text: str) -> list[str]:
        """Text and markers in turn."""
        return re.split(f"({any_of(self.tokens)})", text) if self.tokens else [text]

    def numbers_of(self, markers: Collection[str]) -> dict[int, int]:
        """By token, as the detokenizer takes them."""
        numbered = enumerate(self.tokens.items())
        return {token: number for number, (marker, token) in numbered if marker in markers}

    def as_read(self, text: str) -> str:
        """As the detokenizer gives it."""
        for number, marker in enumerate(self.tokens):
            text = text.replace(marker, marker_character(number))
        return text

    def in_lark(self, text: str) -> str:
        parts = filter(None, self.split(text))
        return " ".join(
            f"<[{self.tokens[part]}]>" if part in self.tokens else json.dumps(part)
            for part in parts
        )


@dataclass(frozen=True)
class ReplyStyle:
    calls: CallStyle = TAGGED
    thoughts: ThoughtStyle = THINK
    markers: Markers = Markers()
    calls_end_thoughts: bool = True  # models do begin a call with their thought still open

    def calls_may_follow_text(self, wanted: OutputFormat) -> bool:
        return bool(wanted.tools) and not (wanted.must_call or wanted.schema or self.calls.is_bare)

    def a_call_may_end_a_thought(self, wanted: OutputFormat, thinking: Thinking) -> bool:
        may_think = thinking is not Thinking.NEVER
        return self.calls_end_thoughts and may_think and self.calls_may_follow_text(wanted)

    def markers_in_use(self, wanted: OutputFormat, thinking: Thinking) -> list[str]:
        """Any others are dropped from a reply, as all special tokens are."""
        texts = self.calls.texts() if wanted.tools else []
        texts += self.thoughts.texts() if thinking is not Thinking.NEVER else []
        return [marker for marker in self.markers.tokens if any(marker in text for text in texts)]

    def agrees_with(self, other: "ReplyStyle", wanted: OutputFormat, thinking: Thinking) -> bool:
        """Whether both hold and read this reply alike."""

        def what_matters(style: ReplyStyle) -> list[object]:
            thoughts = style.thoughts if wanted else replace(style.thoughts, gap="")
            return [
                style.calls if wanted.tools else None,
                thoughts if thinking is not Thinking.NEVER else None,
                style.markers_in_use(wanted, thinking),
                style.a_call_may_end_a_thought(wanted, thinking),
            ]

        return what_matters(self) == what_matters(other)
