"""Reads a reply as it is written, and sorts it into reasoning, text and calls of tools.

How the text is cut into pieces never changes the result. The grammar has already made each call
well formed, so fixed markers are enough to find its ends.
"""

import enum
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from partywall.engine.detokenizer import split_at
from partywall.runtimes.chat.tool_calls import CallStyle
from partywall.runtimes.events import ToolCall

THOUGHT_OPENS = "<think>"
THOUGHT_ENDS = "</think>"

_PUNCTUATION = re.compile(r'\\.?|["{}]', re.DOTALL)


class Thinking(enum.Enum):
    NEVER = enum.auto()
    MAYBE = enum.auto()  # if the reply opens with a thought
    BEGUN = enum.auto()  # the template has opened it


@dataclass(slots=True)
class ReplyParts:
    reasoning: str = field(default="", repr=False)
    text: str = field(default="", repr=False)
    calls: list[ToolCall] = field(default_factory=list, repr=False)


class ReplyReader:
    """Each state takes what it can of the unread text, and returns whether the state changed."""

    def __init__(self, thinking: Thinking, style: CallStyle, tools: Iterable[str]) -> None:
        self.calls = 0  # that are whole
        self._style = style
        self._names = {style.head(name): name for name in tools}
        self._unread = ""
        self._last = False
        self._depth = 0  # of braces, in a bare call's arguments
        self._is_in_a_string = False
        self._skips_newlines = thinking is Thinking.BEGUN
        self._answer = self._before_a_bare_call if style.is_bare else self._in_text
        self._state: Callable[[ReplyParts], bool] = {
            Thinking.NEVER: self._answer,
            Thinking.MAYBE: self._before_a_thought,
            Thinking.BEGUN: self._in_a_thought,
        }[thinking]

    def push(self, text: str, *, last: bool) -> ReplyParts:
        self._unread = self._unread + text
        self._last = last
        result = ReplyParts()
        while True:
            if self._skips_newlines:
                self._unread = self._unread.lstrip("\n")
                self._skips_newlines = not self._unread
            if not (self._unread and self._state(result)):
                return result

    def _take_until(self, markers: Iterable[str]) -> tuple[str, str]:
        before, marker, self._unread = split_at(self._unread, list(markers))
        if self._last and not marker:
            before = before + self._unread
            self._unread = ""
        return before, marker

    def _take_opening(self, markers: Iterable[str]) -> str | None:
        """The marker that the text opens with, or "" for none. None if it is too soon to tell."""
        for marker in markers:
            if self._unread.startswith(marker):
                self._unread = self._unread.removeprefix(marker)
                return marker
            if marker.startswith(self._unread) and not self._last:
                return None
        return ""

    def _before_a_thought(self, result: ReplyParts) -> bool:
        if (marker := self._take_opening([THOUGHT_OPENS])) is None:
            return False
        self._state = self._in_a_thought if marker else self._answer
        self._skips_newlines = bool(marker)
        return True

    def _in_a_thought(self, result: ReplyParts) -> bool:
        thought, marker = self._take_until([THOUGHT_ENDS, f"\n{THOUGHT_ENDS}"])
        result.reasoning += thought
        if marker:
            self._state = self._answer
            self._skips_newlines = True
        return bool(marker)

    def _before_a_bare_call(self, result: ReplyParts) -> bool:
        if (head := self._take_opening(self._names)) is None:
            return False
        if head:
            self._begin_call(head, result)
        else:
            self._state = self._in_text
            self._names = {}
        return True

    def _in_text(self, result: ReplyParts) -> bool:
        text, head = self._take_until(self._names)
        if not self.calls:  # between calls there are only separators
            result.text += text
        if head:
            self._begin_call(head, result)
        return bool(head)

    def _begin_call(self, head: str, result: ReplyParts) -> None:
        result.calls.append(ToolCall(self.calls, self._names[head], ""))
        self._state = self._in_a_bare_call if self._style.is_bare else self._in_a_tagged_call

    def _in_a_tagged_call(self, result: ReplyParts) -> bool:
        # JSON has no raw newline, so the ending cannot be part of the arguments.
        arguments, ending = self._take_until([self._style.ending])
        if arguments:
            result.calls.append(ToolCall(self.calls, "", arguments))
        if ending:
            self.calls = self.calls + 1
            self._state = self._in_text
        return bool(ending)

    def _in_a_bare_call(self, result: ReplyParts) -> bool:
        """With no tag to end it, it ends at the brace that has no partner in its arguments."""
        end = len(self._unread)
        for found in _PUNCTUATION.finditer(self._unread):
            if found[0] == '"':
                self._is_in_a_string = not self._is_in_a_string
            elif found[0] in "{}" and not self._is_in_a_string:
                self._depth += 1 if found[0] == "{" else -1
            if self._depth < 0 or (found[0] == "\\" and not self._last):  # half of an escape waits
                end = found.start()
                break
        if end:
            result.calls.append(ToolCall(self.calls, "", self._unread[:end]))
        self._unread = self._unread[end:]
        if self._depth >= 0:
            return False
        self._depth = 0
        self.calls = self.calls + 1
        self._state = self._in_text
        return True
