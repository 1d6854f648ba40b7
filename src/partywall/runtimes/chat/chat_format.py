"""Finds out how a chat template shows tools and reasoning, mostly by rendering examples."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from partywall.engine.chat_template import ChatTemplate
from partywall.engine.tokenizer import Tokenizer
from partywall.errors import RequestError
from partywall.json_values import Json
from partywall.runtimes.chat import call_styles
from partywall.runtimes.chat.call_styles import BARE, ID, NAME, TAGGED, CallStyle
from partywall.runtimes.chat.reply_style import Markers, ReplyStyle
from partywall.runtimes.chat.thought_styles import THINK, THOUGHT_STYLES, ThoughtStyle

_NAME = "find_quince"
_ID = "a1b2c3d4e"
_WORDS = "Ripe by October."  # in whichever place is being tested
_QUESTION = {"role": "user", "content": "Hello"}
_PARAMETERS = {"type": "object", "properties": {"sort": {"type": "string", "description": "Any."}}}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": _NAME, "description": "Finds.", "parameters": _PARAMETERS},
    }
]
_FUNCTION = {"name": _NAME, "arguments": {"sort": "Vranja"}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": _ID, "type": "function", "function": _FUNCTION}],
}
_RESULT = {"role": "tool", "tool_call_id": _ID, "content": "Found."}


@dataclass(frozen=True)
class ChatFormat:
    """A template, and what must be done around it."""

    template: ChatTemplate
    style: ReplyStyle
    thinks: bool
    knows_developer: bool
    knows_tools: bool  # or else they are described in the system message
    # What a template has no place for goes in the assistant's text, as the model wrote it.
    drops_calls: bool = False
    drops_thoughts: bool = False
    result_role: str = "tool"


def first_format_of(template: ChatTemplate) -> ChatFormat:
    """By its source alone. Receipts up to the third format were made with no more than this."""
    source = template.source
    calls = None
    if "<tool_call>" in source:
        calls = TAGGED
    elif "tool_calls" in source and '"parameters"' in source:
        calls = BARE
    return ChatFormat(
        template,
        ReplyStyle(calls or TAGGED, calls_end_thoughts=False),
        thinks=THINK.opens in source,
        knows_developer=_reads_developer_messages(template),
        knows_tools=calls is not None,
    )


def format_of(template: ChatTemplate, tokenizer: Tokenizer) -> ChatFormat:
    found = first_format_of(template)
    example = _rendered(template, [_QUESTION, _CALL, _RESULT], tools=_TOOLS)
    drops_calls = bool(example) and "Vranja" not in example
    if drops_calls:
        own = [one for one in call_styles.STYLES_BY_TAG if one.tags[0] in template.source]
    else:
        own = [one for one in call_styles.STYLES_BY_EXAMPLE if _is_in(example, one)]
    calls = own[0] if own else found.style.calls
    thoughts = _thought_style(template)
    texts = calls.texts() + (thoughts.texts() if thoughts else [])
    markers = Markers(
        {tokenizer.spelling_of(t).decode(): t for t in sorted(tokenizer.special_tokens_in(texts))}
    )
    return replace(
        found,
        style=ReplyStyle(calls, thoughts or THINK, markers),
        thinks=thoughts is not None,
        knows_tools=found.knows_tools or bool(own),
        drops_calls=drops_calls,
        drops_thoughts=thoughts is not None and _drops_thoughts(template, thoughts),
        result_role=_result_role(template) if drops_calls else "tool",
    )


def examples_from(template: ChatTemplate) -> str:
    """What it writes around each role."""
    answer = {"role": "assistant", "content": "Yes."}
    turns = [_QUESTION, answer, _QUESTION]
    chats = [
        turns,
        *([{"role": role, "content": "Be."}, *turns] for role in ("system", "developer")),
    ]
    texts = [_rendered(template, chat, effort=one) for chat in chats for one in ("none", "high")]
    return "\n".join([*texts, _rendered(template, [_QUESTION, _CALL, _RESULT], tools=_TOOLS)])


def _rendered(template: ChatTemplate, messages: list[Json], **options: Any) -> str:
    with suppress(RequestError):
        return template.render(messages, **options)
    return ""


def _is_in(example: str, style: CallStyle) -> bool:
    arguments = [style.arguments.example("sort", "Vranja")]
    ways = map("".join, product(style.starts, style.heads, arguments, style.endings))
    return any(way.replace(NAME, _NAME).replace(ID, _ID) in example for way in ways)


def _thought_style(template: ChatTemplate) -> ThoughtStyle | None:
    for style in THOUGHT_STYLES:
        if all(
            sign in template.source
            for sign in (style.opens, style.answer_opens + style.answer_ends)
        ):
            # One that can turn thinking off does so with an empty thought, which shows the gap.
            _, ends, gap = _rendered(template, [_QUESTION], effort="none").rpartition(style.ends)
            return replace(style, gap=gap) if ends and not gap.strip("\n") else style
    return None


def _drops_thoughts(template: ChatTemplate, style: ThoughtStyle) -> bool:
    """One that takes a thought out of the assistant's text too wants none there."""
    apart = _CALL | {"reasoning_content": _WORDS, "reasoning": _WORDS}
    within = _CALL | {"content": style.written(_WORDS, "")}
    shown = [
        _WORDS in _rendered(template, [_QUESTION, one, _RESULT], tools=_TOOLS)
        for one in (apart, within)
    ]
    return shown == [False, True]


def _result_role(template: ChatTemplate) -> str:
    for role in ("tool", "tool_response"):
        if _WORDS in _rendered(template, [_QUESTION, _CALL, {"role": role, "content": _WORDS}]):
            return role
    return "user"


def _reads_developer_messages(template: ChatTemplate) -> bool:
    """One that prints any role it is given does not count: its model never saw this one."""
    if not re.search("""["']developer["']""", template.source):
        return False
    return _WORDS in _rendered(template, [{"role": "developer", "content": _WORDS}, _QUESTION])
