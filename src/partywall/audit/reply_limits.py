"""Finds which limits on a reply an endpoint takes, and how much of one its reasoning uses up."""

from collections.abc import Awaitable, Callable
from itertools import product

from partywall.audit.calls import CHAT, Call, Reply
from partywall.audit.session import Session

_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens")
# A model that refuses 16 reasons first, at a length that varies, so the next is generous.
_LEAST_LIMITS = (1, 16, 2048, 16_384, 256)
_MOST_WITHOUT_REASONING = 16
_ANSWER_TOKENS = 32
_ROOMS = (0, 512, 4096, 16_384)


def _is_invalid(reply: Reply) -> bool:
    return reply.status in (400, 422)


async def find_dialect(session: Session, greet: Callable[[], Awaitable[Reply]]) -> Reply:
    """After the usual fields were refused. Returns the reply to the first others that are not."""
    endpoint = session.endpoint
    endpoint.takes_temperature = False
    limits = [n for n in _LEAST_LIMITS if n <= endpoint.longest_reply]
    for endpoint.least_reply, endpoint.limit_field in product(limits, _LIMIT_FIELDS):
        if not _is_invalid(reply := await greet()):
            break
    if reply.ok:
        endpoint.hides_reasoning = endpoint.least_reply > _MOST_WITHOUT_REASONING
        endpoint.takes_temperature = True
        endpoint.takes_temperature = not (await greet()).refused
    return reply


async def find_room_for_reasoning(session: Session) -> None:
    """For an endpoint whose shortest replies held no answer. If none ever does, it gets no room."""
    endpoint = session.endpoint
    was_refused = False
    for room in dict.fromkeys(min(room, endpoint.longest_reply) for room in _ROOMS):
        body = session.body(f"Repeat these words: {session.canaries.common(6)}", _ANSWER_TOKENS)
        body[endpoint.limit_field] = max(room, body[endpoint.limit_field])
        reply = await session.attempt(Call("A", CHAT, body))
        if reply.has_answer:
            if room:
                endpoint.hides_reasoning = True
                endpoint.reasoning_room = min(2 * room, endpoint.longest_reply)
            if was_refused:  # then any request may be, even one whose reply we do not read
                endpoint.least_reply = endpoint.reasoning_room
                endpoint.reasoning_room = 0
            return
        was_refused |= _is_invalid(reply)
