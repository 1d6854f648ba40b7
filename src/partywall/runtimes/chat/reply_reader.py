"""Reads a reply as it is written, and sorts it into reasoning, text and calls of tools.

How the text is cut into pieces never changes the result. The grammar has already made each call
well formed, so fixed markers are enough to find its ends.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from partywall.runtimes.chat.argument_reader import ArgumentReader
from partywall.runtimes.chat.call_styles import ID, NAME, XmlSyntax
from partywall.runtimes.chat.reply_cursor import Reading, ReplyCursor
from partywall.runtimes.chat.reply_style import ReplyStyle
from partywall.runtimes.chat.thought_styles import Thinking
from partywall.runtimes.events import ToolCall
from partywall.runtimes.output_format import OutputFormat, Tool


@dataclass(slots=True)
class ReplyParts:
    reasoning: str = field(default="", repr=False)
    text: str = field(default="", repr=False)
    calls: list[ToolCall] = field(default_factory=list, repr=False)


class _Head(NamedTuple):
    tool: Tool
    overread: str  # what showed where its name ends, and belongs to the rest of the call
    after_id: str


class ReplyReader:
    def __init__(
        self,
        style: ReplyStyle,
        thinking: Thinking,
        wanted: OutputFormat,
        *,
        shows_special: bool = False,
    ) -> None:
        self.calls = 0  # that are whole
        self._style = style
        self._wanted = wanted
        self._as_read = style.markers.as_read
        # For markers that stand where they mean nothing.
        self._strays = {ord(self._as_read(m)): m * shows_special for m in style.markers.tokens}
        self._tags = list(map(self._as_read, style.calls.tags))
        self._cursor = ReplyCursor()
        self._parts = ReplyParts()
        self._reading = self._read_reply(thinking)

    def push(self, text: str, *, last: bool) -> ReplyParts:
        self._cursor.unread += text
        self._cursor.is_last = last
        self._parts = ReplyParts()
        next(self._reading)
        return self._parts

    def _add_reasoning(self, text: str) -> None:
        self._parts.reasoning += text.translate(self._strays)

    def _add_text(self, text: str) -> None:
        self._parts.text += text.translate(self._strays)

    def _add_arguments(self, text: str) -> None:
        if text := text.translate(self._strays):
            self._parts.calls.append(ToolCall(self.calls, "", text))

    def _read_reply(self, thinking: Thinking) -> Reading[None]:
        """It never returns."""
        cursor = self._cursor
        thoughts = self._style.thoughts
        answer_ends = ""
        if thinking is Thinking.BEGUN or (
            thinking is Thinking.MAYBE
            and (yield from cursor.opening([self._as_read(thoughts.opens)]))
        ):
            yield from self._read_thought(thinking)
            if (yield from cursor.opening([self._as_read(thoughts.answer_opens)])):
                yield from cursor.skip(thoughts.padding)
                answer_ends = self._as_read(thoughts.answer_ends)
        head = yield from self._read_text(answer_ends)
        later_heads = self._heads_after([self._style.calls.between])
        while True:
            yield from self._read_call(head)
            head = later_heads[(yield from cursor.until(later_heads))]

    def _read_thought(self, thinking: Thinking) -> Reading[None]:
        cursor = self._cursor
        thoughts = self._style.thoughts
        ends = [self._as_read(thoughts.ends)]
        if self._style.a_call_may_end_a_thought(self._wanted, thinking):
            ends += self._tags
        yield from cursor.skip(thoughts.padding)
        end = yield from cursor.until([*ends, *(f"\n{one}" for one in ends)], self._add_reasoning)
        if end.removeprefix("\n") in self._tags:
            cursor.put_back(end)
        yield from cursor.skip(thoughts.padding)

    def _read_text(self, answer_ends: str) -> Reading[_Head]:
        """Up to the first call."""
        cursor = self._cursor
        heads = self._heads_after(self._style.calls.starts)
        markers = [answer_ends] if answer_ends else []
        if self._style.calls_may_follow_text(self._wanted):
            markers += self._tags
        found = yield from cursor.opening(heads)
        while not found:
            marker = yield from cursor.until(markers, self._add_text)
            if marker == answer_ends:
                yield from cursor.peek()  # it is only text, if more follows
                self._add_text(marker)
                continue
            cursor.put_back(marker)
            if not (found := (yield from cursor.opening(heads))):
                self._add_text((yield from cursor.take()))
        return heads[found]

    def _read_call(self, head: _Head) -> Reading[None]:
        self._parts.calls.append(ToolCall(self.calls, head.tool.name, ""))
        self._cursor.put_back(head.overread)
        if head.after_id:
            yield from self._cursor.until([head.after_id])
        reader = ArgumentReader(self._cursor, self._style, self._add_arguments)
        yield from reader.read(head.tool.parameters)
        self.calls += 1

    def _heads_after(self, starts: Sequence[str]) -> dict[str, _Head]:
        """By the text that tells each from all others."""
        calls = self._style.calls
        syntax = calls.arguments
        after_a_name = [syntax.key_opens, *calls.endings] if isinstance(syntax, XmlSyntax) else "{"
        heads: dict[str, _Head] = {}
        for head in calls.heads:
            head, _, after_id = self._as_read(head).partition(ID)
            for overread in map(self._as_read, after_a_name if head.endswith(NAME) else [""]):
                for start in map(self._as_read, starts):
                    heads |= {
                        start + head.replace(NAME, tool.name) + overread: _Head(
                            tool, overread, after_id
                        )
                        for tool in self._wanted.tools
                    }
        return heads
