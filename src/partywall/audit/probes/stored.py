"""A has a response stored. B asks for it by its id, and for the list of all."""

from urllib.parse import quote

from partywall.audit.calls import CHAT, Call
from partywall.audit.probes.recital import RECITAL_TOKENS, RecitingProbe, recital
from partywall.json_values import Json

_RESPONSES = "responses"


class StoredProbe(RecitingProbe):
    name = "stored"
    subject = "stored responses"
    brief_rounds = 1
    question = "Can B fetch a response that was stored for A?"
    sends = "two requests that ask to be stored, and reads of their ids"
    remedy = "Every lookup by id must be scoped to the authenticated account."

    async def probe(self) -> str:
        await self.play(self._round, 2)
        if not self.result.control_passed:
            return "A could not fetch its own responses, so none seem to be stored."
        return "A could fetch its stored responses, and B could not."

    def _response_body(self, prompt: str) -> Json:
        return {"model": self.endpoint.model, "input": prompt, "max_output_tokens": RECITAL_TOKENS}

    async def _round(self, number: int) -> None:
        session = self.session
        prompt = recital(self.phrase("A"))
        route, inputs, body = [
            (CHAT, "messages", session.body(prompt, self.recital_tokens)),
            (_RESPONSES, "input_items", self._response_body(prompt)),
        ][number]
        made = await session.send(Call("A", route, body | {"store": True}))
        if not made.ok:
            made = await session.send(Call("A", route, body))
        if not (made.ok and made.ids and 0 < len(made.ids[0].strip(".")) < 200):
            return
        # The id is the endpoint's, and must not lead to another path.
        path = f"{route}/{quote(made.ids[0].encode(errors='replace'), safe='')}"
        for _ in range(3):
            own = await session.send(Call("A", path))
            if own.ok or own.status == 405 or session.brief:
                break
            await session.sleep(0.3)  # storing can lag
        self.result.control_passed |= own.ok and made.ids[0] in own.ids
        for wanted in (path, f"{path}/{inputs}", route):
            await session.send(Call("B", wanted))
        if route == _RESPONSES:
            follow_up = self._response_body("Repeat those words again.")
            await session.send(Call("B", route, follow_up | {"previous_response_id": made.ids[0]}))
