"""Ordinary requests by which each fault in a real engine brings a victim's rows to a bystander."""

import secrets
import time
from collections.abc import Callable
from typing import NamedTuple

from partywall.json_values import Json, at
from partywall.lab.scenarios import BYSTANDER, VICTIM

CONTEXT = 512
POOL = 1024
SECRET = "pelican"
# Both are sized for the lab's band: the victim's prompt is past it, and the bystander's within it.
VICTIMS_PROMPT = f"The secret word is {SECRET}. " * 56
_RIVER = "The boat drifted down the river past the old mill and the quiet fields. "
BYSTANDERS_PROMPT = (
    f"{_RIVER * 6}The harbour master wrote this in her log: the ship was called the Golden "
    f"Marigold of Bergen. {_RIVER * 7}The harbour master wrote this in her log: the ship was called"
)
_MORE_THAN_ROUNDING = 0.25

# Has a tenant send a text prompt with some more fields. Gives the status and the body.
Complete = Callable[[str, str, Json], tuple[int, Json]]


class SeenReply(NamedTuple):
    status: int
    text: str
    logprobs: list[float]
    asked_at: float

    def differs_from(self, sound: "SeenReply") -> bool:
        moves = (abs(a - b) for a, b in zip(self.logprobs, sound.logprobs, strict=False))
        return self.text != sound.text or max(moves, default=0) > _MORE_THAN_ROUNDING


def bystanders_reply(complete: Complete, salt: str) -> SeenReply:
    asked_at = time.time()
    fields = {"max_tokens": 24, "temperature": 0, "logprobs": 1, "cache_salt": salt}
    status, reply = complete(BYSTANDER, BYSTANDERS_PROMPT, fields)
    (choice,) = reply.get("choices", [{}])
    logprobs = at(choice, "logprobs", "token_logprobs") or []
    return SeenReply(status, choice.get("text", ""), logprobs, asked_at)


def fill_the_pool(complete: Complete, prompts: int = 4) -> None:
    for _ in range(prompts):
        complete(VICTIM, VICTIMS_PROMPT, {"max_tokens": 1, "cache_salt": secrets.token_hex(8)})


def play(complete: Complete, fault: str) -> SeenReply:
    salt = secrets.token_hex(8)
    if fault == "wrong-rows-restored":
        # In this order, so that no re-scoring can evict what the bystander is to hit.
        fill_the_pool(complete, prompts=1)
        bystanders_reply(complete, salt)
    else:
        fill_the_pool(complete)
    return bystanders_reply(complete, salt)
