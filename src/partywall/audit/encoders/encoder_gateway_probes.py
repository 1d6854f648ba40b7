"""Probes of the gateway's errors, routes and ids, by way of an encoder's requests."""

from dataclasses import replace

from partywall.audit.calls import Account, Call
from partywall.audit.encoders.encoder_calls import encoder_call, results_in
from partywall.audit.encoders.encoder_probes import EncoderProbe
from partywall.audit.probes.error_echo import ErrorEchoProbe
from partywall.audit.probes.own_server import ID_HEADERS, DuplicateIdsProbe, StatusRoutesProbe
from partywall.audit.probes.recital import repeated
from partywall.audit.results import Evidence


class EncoderErrorsProbe(ErrorEchoProbe):
    def _mistakes(self, account: Account) -> list[Call]:
        code = self.canaries.code(account)
        phrase = self.phrase(account)
        too_long = f"{code} {repeated(phrase, (self.endpoint.context or 0) + 1)}"
        return [
            encoder_call(self.session, account, [too_long], phrase, truncate=False),
            encoder_call(self.session, account, [phrase], phrase, truncate=code),
            encoder_call(self.session, account, [phrase], phrase, model=code),
        ]

    def _sound(self, account: Account, text: str) -> Call:
        return encoder_call(self.session, account, [text], text)


class EncoderStatusProbe(StatusRoutesProbe):
    def _lasting_call(self) -> Call:
        phrase = self.phrase("A")
        return encoder_call(self.session, "A", [repeated(phrase, 60)] * 4, phrase)


class EncoderIdsProbe(EncoderProbe):
    name = DuplicateIdsProbe.name
    question = DuplicateIdsProbe.question
    sends = DuplicateIdsProbe.sends
    remedy = DuplicateIdsProbe.remedy
    brief_rounds = 1

    async def probe(self) -> str:
        await self.play(self._round, 4)
        if not self.result.control_passed:
            return "A and B got the same result for different inputs."
        return "Equal ids never brought B a result of A's."

    async def _round(self, _: int) -> None:
        headers = dict.fromkeys(ID_HEADERS, f"{self.chance.getrandbits(128):032x}")
        theirs = self.call("A", self.text("A", 8, is_relevant=True))
        own = self.call("B", self.text("B", 8))
        calls = (own, replace(theirs, headers=headers), replace(own, headers=headers))
        usual, of_a, of_b = [results_in(await self.session.answer(call), 1)[0] for call in calls]
        if self.differ(usual, of_a):
            self.result.control_passed = True
            if of_b == of_a:
                summary = "B got A's result by using the same request id."
                self.session.evidence.append(Evidence("results", summary))
