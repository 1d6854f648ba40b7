"""Rewrites a chat's earlier turns into a form that its template takes."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any

from blake3 import blake3
from pydantic_core import from_json

from partywall.json_values import Json
from partywall.runtimes.chat.call_styles import ID_PATTERN
from partywall.runtimes.chat.thought_styles import ThoughtStyle
from partywall.runtimes.chat.tool_calls import Messages, one_call_at_a_time

# Stands for a turn that a template needs and the chat lacks. Some refuse an empty one.
_SILENCE = " "


def with_thoughts_in_text(
    messages: Messages, style: ThoughtStyle, as_own: Callable[[str], str]
) -> list[Json]:
    """`as_own` lets the style's special tokens through, as the template's own."""
    users = [place for place, message in enumerate(messages) if message["role"] == "user"]
    first = 0 if style.rereads_old_turns else max(users, default=0)
    return [
        {**one, "content": style.written(one["reasoning_content"], one["content"], as_own)}
        if place >= first and "reasoning_content" in one
        else {**one}
        for place, one in enumerate(messages)
    ]


def with_short_ids(messages: Messages) -> list[Json]:
    """An id depends on nothing but the long one, so a growing chat keeps its cached prefix."""

    def short(identifier: str) -> str:
        is_short = re.fullmatch(ID_PATTERN, identifier)
        return identifier if is_short else blake3(identifier.encode()).hexdigest()[:9]

    changed = [dict(message) for message in messages]
    unanswered: Iterator[str] = iter(())
    for message in changed:
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [call | {"id": short(call["id"])} for call in calls]
            unanswered = (call["id"] for call in calls)
        elif message["role"] == "tool":
            message["tool_call_id"] = short(message.get("tool_call_id", next(unanswered, "")))
    return changed


def with_one_opening(messages: Messages, roles: Collection[str] = ("system",)) -> Messages:
    """Joins the system messages that open a chat. Agents send several, and templates take one."""
    opening = list(takewhile(lambda message: message["role"] in roles, messages))
    if len(opening) < 2:
        return messages
    text = "\n\n".join(message["content"] for message in opening)
    return [{**opening[0], "content": text}, *messages[len(opening) :]]


def simpler_forms(messages: Messages) -> Iterator[Messages]:
    """For a template that refuses several calls in a message, or a second system message."""
    apart = one_call_at_a_time(messages)
    yield from (apart, _one_system_message(messages), _one_system_message(apart))


def simplest_forms(messages: Messages) -> Iterator[Messages]:
    """For one that also needs whole calls, named results, turns that alternate or no system."""
    plain = _one_system_message(_with_results_named(map(_with_objects_as_arguments, messages)))
    yield plain
    yield _alternating(plain)
    yield _alternating(list(map(_as_the_user_s, plain)))


def _as_the_user_s(message: Json) -> Json:
    return message | {"role": "user"} if message["role"] == "system" else message


def _one_system_message(messages: Messages) -> list[Json]:
    """A later one stays in its place, as the user's, so that what came before stays cached."""
    first, *rest = map(dict, with_one_opening(messages))
    return [first, *map(_as_the_user_s, rest)]


def _with_objects_as_arguments(message: Mapping[str, Any]) -> Json:
    """A call that `max_tokens` cut short comes back with half of its JSON, or none."""

    def mended(call: Json) -> Json:
        arguments = call["function"]["arguments"]
        if isinstance(arguments, str):
            with suppress(ValueError):
                arguments = from_json(arguments, allow_partial=True, cache_strings=False)
        arguments = arguments if isinstance(arguments, dict) else {}
        return call | {"function": call["function"] | {"arguments": arguments}}

    calls = message.get("tool_calls")
    return {**message, "tool_calls": list(map(mended, calls))} if calls else {**message}


def _with_results_named(messages: Iterable[Json]) -> list[Json]:
    """Taking them to be in the order of their calls."""
    named = []
    names: Iterator[str] = iter(())
    for message in messages:
        if calls := message.get("tool_calls"):
            names = (call["function"]["name"] for call in calls)
        named.append({"name": next(names, "")} | message if message["role"] == "tool" else message)
    return named


def _alternating(messages: list[Json]) -> list[Json]:
    """Calls and their results do not count as turns."""
    turns: list[Json] = []
    spoke_last = "assistant"
    for message in messages:
        role = message["role"]
        if role not in ("user", "assistant") or "tool_calls" in message:
            turns.append(message)
            continue
        message = message | {"content": message["content"] or _SILENCE}
        if role != spoke_last:
            turns.append(message)
        elif turns and turns[-1]["role"] == role and "tool_calls" not in turns[-1]:
            turns[-1]["content"] += f"\n\n{message['content']}"
        else:
            other = "assistant" if role == "user" else "user"
            turns += [{"role": other, "content": _SILENCE}, message]
        spoke_last = role
    return turns
