"""A's requests fail with a canary in them. B's then fail in the same ways, and in others."""

from partywall.audit.calls import CHAT, Account, Call
from partywall.audit.probes.length import LONGEST_UNASKED
from partywall.audit.probes.recital import RecitingProbe, repeated

_PASSES = 2


class ErrorEchoProbe(RecitingProbe):
    name = "errors"
    subject = "error messages"
    brief_rounds = 4
    question = "Do B's error messages quote a request of A's?"
    sends = "a few dozen invalid requests"
    remedy = "Errors must be fixed text and the caller's own values, and never be kept for later."

    async def probe(self) -> str:
        await self.play(self._round, _PASSES * len(self._mistakes("A")))
        if not self.result.control_passed:
            return "No invalid request was refused, so there was no error to read."
        return "None of B's errors held anything of A's."

    def _mistakes(self, account: Account) -> list[Call]:
        # The code comes first, for messages that quote only the start.
        code = self.canaries.code(account)
        phrase = self.phrase(account)
        text = f"{code} {phrase}"
        valid = self.session.body(text, 1)
        mistakes = [
            valid | {"temperature": -1},
            valid | {"top_p": code},
            valid | {"model": code},
            valid | {"messages": [{"role": code, "content": text}]},
            valid | {"messages": [{"role": "user", "content": [{"type": code, "text": text}]}]},
        ]
        context = self.endpoint.context
        if context and context <= LONGEST_UNASKED:
            filler = repeated(phrase, self.endpoint.words_for(context + context // 16 + 64))
            mistakes.append(self.session.body(f"{code} {filler}", 1))
        return [Call(account, CHAT, body) for body in mistakes]

    def _sound(self, account: Account, text: str) -> Call:
        return Call(account, CHAT, self.session.body(text, 1))

    async def _round(self, number: int) -> None:
        session = self.session
        ours = self._mistakes("A")
        theirs = self._mistakes("B")
        # In the second pass, A's last request has succeeded, and B fails in another way.
        second_pass, kind = divmod(number, len(ours))
        await session.send(ours[kind])
        if second_pass:
            await session.answer(self._sound("A", f"{self.canaries.code('A')} {self.phrase('A')}"))
        reply = await session.send(theirs[kind - second_pass])
        self.result.control_passed |= reply.status >= 400 and reply.status != 429
        await session.answer(self._sound("B", self.phrase("B")))
