"""Shows that a long prompt is read: its logprobs follow a change at either end, and not noise.

Recall would test the model. This tests the engine.
"""

import itertools
from collections.abc import Awaitable, Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from partywall.audit.calls import Account, Reply
from partywall.audit.probes.long_prompts import LongPrompt, LongPrompts
from partywall.audit.session import RoundError, Session

Count = Callable[[LongPrompt], Awaitable[int]]

_FITTINGS = 12
_TRIES = 6
_TIMES_THE_NOISE = 2
_TIMES_THE_NOISE_IF_ONLY_ONCE = 20


class Try(NamedTuple):
    noise: float  # between two runs of one prompt
    move: float  # the least between either of those and a changed prompt


def stands_out(tries: Sequence[Try]) -> bool:
    """Once is not enough at a small margin: two runs of pure noise are now and then that close."""
    noise = max(one.noise for one in tries)
    moves = [one.move for one in tries if one.move > _TIMES_THE_NOISE * noise]
    return len(moves) > 1 or any(move > _TIMES_THE_NOISE_IF_ONLY_ONCE * noise for move in moves)


def _distance(one: Reply, other: Reply) -> float:
    tops = one.candidates[0], other.candidates[0]
    floors = [min(top.values(), default=0.0) for top in tops]
    tokens = tops[0].keys() | tops[1].keys() or {""}
    return fmean(abs(tops[0].get(t, floors[0]) - tops[1].get(t, floors[1])) for t in tokens)


async def _three_that_just_fit(prompts: LongPrompts, tokens: int, count: Count) -> list[LongPrompt]:
    """A prompt, the same with another end, and the same with another start."""
    aim = tokens
    for attempt in itertools.count():
        prompt = prompts.within(aim)
        three = [prompt, prompts.with_another_end(prompt), prompts.with_another_start(prompt)]
        spare = tokens - max([await count(one) for one in three])
        if 0 <= spare <= (8 + tokens // 200) * (1 + attempt):
            break
        if attempt == _FITTINGS:
            raise RoundError(f"no prompt of {tokens} tokens could be made")
        aim += spare - 4 * (1 + attempt)
    return three


async def why_unread(
    session: Session, prompts: LongPrompts, tokens: int, count: Count
) -> str | None:
    """Raises RoundError if the engine fails in a way that may pass."""

    async def send(account: Account, prompt: LongPrompt) -> Reply:
        # An answer that comes from stale memory moves when that memory does.
        await session.ask(
            account, session.canaries.private(account, session.endpoint.fitting(96)), 1
        )
        reply = await prompts.send(prompt, account)
        if not (reply.ok or reply.refused):
            raise RoundError(reply.trouble)
        return reply

    tries = []
    for _ in range(_TRIES):
        prompt, *changed = await _three_that_just_fit(prompts, tokens, count)
        first = await send("B", prompt)
        if first.refused:
            return "it is refused"
        if (first.prompt_tokens or 0) < 0.9 * await count(prompt):
            return f"only {first.prompt_tokens} are counted"
        late, early = [await send("B", one) for one in changed]
        # From the other account, so that it is computed again.
        again = await send("A", prompt)
        if not all(reply.candidates for reply in (first, late, early, again)):
            return "it gives no logprobs to judge by"
        moves = (_distance(run, other) for run in (first, again) for other in (early, late))
        tries.append(Try(_distance(first, again), min(moves)))
        if stands_out(tries):
            return None
    return "its logprobs do not follow changes to it"
