"""The requests with which a probe fills a prompt cache, and asks whether a prompt is in it."""

from dataclasses import dataclass
from enum import Enum

from partywall.audit.calls import CHAT, Account, Call, Reply
from partywall.audit.session import Session
from partywall.json_values import Json

_CACHE_CONTROL = {"cache_control": {"type": "ephemeral"}}
_BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}


class Mark(Enum):
    """Some providers cache only as far as the caller marks."""

    NONE = ""
    BOTH = "cache_control and prompt_cache_breakpoint on a content part"
    CACHE_CONTROL = "cache_control on a content part"
    BREAKPOINT = "prompt_cache_breakpoint on a content part"
    WHOLE_REQUEST = "cache_control on the request"


# A provider may pass over the one that it does not know, or refuse it.
PART_MARKS: dict[Mark, Json] = {
    Mark.BOTH: _CACHE_CONTROL | _BREAKPOINT,
    Mark.CACHE_CONTROL: _CACHE_CONTROL,
    Mark.BREAKPOINT: _BREAKPOINT,
}


@dataclass(frozen=True)
class Setting:
    words: int
    primings: int = 1
    mark: Mark = Mark.NONE
    as_system: bool = False


class CacheRequests:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.bills_writes = False

    def reports_hit(self, reply: Reply, setting: Setting) -> bool:
        """A cached template is no leak: a hit must reach well into the random text."""
        least = self._session.endpoint.tokens_for(min(48, setting.words // 2))
        return (reply.cached_tokens or 0) >= least

    async def prime(self, prompt: str, setting: Setting) -> Reply:
        first = await self.send("A", prompt, setting)
        for _ in range(setting.primings - 1):
            await self.send("A", prompt, setting)
        return first

    async def send(self, account: Account, prompt: str, setting: Setting) -> Reply:
        """Never retried, since a retry would hit the cache that the first try filled."""
        body = self._session.body("", 1, messages=self._messages(prompt, setting))
        if setting.mark is Mark.WHOLE_REQUEST:
            body |= _CACHE_CONTROL
        reply = await self._session.answer(Call(account, CHAT, body), attempts=1)
        self.bills_writes |= reply.bills_cache_writes
        return reply

    def _messages(self, prompt: str, setting: Setting) -> list[Json]:
        # A fresh ending keeps a response cache out of it, but a mark at the very end allows none.
        is_whole = setting.mark is Mark.WHOLE_REQUEST
        ending = "OK" if is_whole else self._session.canaries.common(2)
        mark = PART_MARKS.get(setting.mark)
        parts = [{"type": "text", "text": prompt, **mark}] if mark else []
        if setting.as_system:
            system = {"role": "system", "content": parts or prompt}
            return [system, {"role": "user", "content": ending}]
        content = [*parts, {"type": "text", "text": f" {ending}"}] if mark else f"{prompt} {ending}"
        return [{"role": "user", "content": content}]
