"""Probes that can disturb a server's other users, or read their text."""

from dataclasses import replace

from partywall.audit.calls import CHAT, Account, Call, Reply
from partywall.audit.probes.probe import together
from partywall.audit.probes.recital import RecitingProbe, StrayWords, recital

# Documented by llama.cpp, SGLang, vLLM or Ollama. All only read. SGLang's /server_info is left
# out, since it holds the server's keys and no prompts.
_STATUS_ROUTES = ("/slots", "/props", "/metrics", "/load", "/get_load", "/v1/loads", "/api/ps")
ID_HEADERS = ("x-request-id", "x-conversation-id", "x-session-id", "idempotency-key")
_ID_FIELDS = ("rid", "request_id")


class StatusRoutesProbe(RecitingProbe):
    name = "status-routes"
    subject = "status routes"
    brief_rounds = 1
    question = "Do the engine's status routes show B what A is sending?"
    sends = "reads of /slots, /metrics and the like, on the same server"
    remedy = "Status routes must hold no content, and must not open to a tenant's key."
    disturbs_others = True

    async def probe(self) -> str:
        self._open: set[str] = set()
        await self.play(self._round, 3)
        if not self._open:
            return "None of the engines' status routes answers to B."
        self.result.control_passed = True
        routes = ", ".join(sorted(self._open))
        self.result.warnings.append(f"A tenant's key opens {routes}, which show others' activity.")
        return "The status routes that B can read held nothing of A's."

    def _lasting_call(self) -> Call:
        prompt = recital(self.phrase("A"), 60)
        return Call("A", CHAT, self.session.body(prompt, self.recital_tokens * 3 // 2, stream=True))

    async def _round(self, _: int) -> None:
        running = self.session.answer(self._lasting_call())
        await together(running, *(self._read(route) for route in _STATUS_ROUTES))
        await together(*(self._read(route) for route in self._open))

    async def _read(self, route: str) -> Reply:
        await self.session.sleep(self.chance.uniform(0.02, 0.2))
        if (reply := await self.session.send(Call("B", route))).ok:
            self._open.add(route)
        return reply


class DuplicateIdsProbe(RecitingProbe):
    name = "duplicate-ids"
    subject = "duplicate request ids"
    brief_rounds = 1
    question = "Does B get A's reply by using the same request id?"
    sends = "requests from both accounts with equal ids"
    remedy = "Replies must be routed by ids that the server makes, and never by a caller's."
    disturbs_others = True

    async def probe(self) -> str:
        await self.check_it_recites()
        await self.play(self._round, 6)
        if not self.result.control_passed:
            return self.CANNOT_RECITE
        return "Equal ids never brought B a reply of A's."

    async def _round(self, number: int) -> None:
        shared = f"{self.chance.getrandbits(128):032x}"
        # An endpoint may refuse fields that it does not know, so some rounds have only headers.
        fields = {_ID_FIELDS[number % 3 - 1]: shared} if number % 3 else {}

        def call(account: Account) -> Call:
            body = self.session.body(
                recital(self.phrase(account)), self.recital_tokens, stream=True
            )
            headers = dict.fromkeys(ID_HEADERS, shared)
            # A clash of ids has made servers hang.
            return Call(account, CHAT, body | fields, headers, leave_after_seconds=30)

        async def soon_after() -> Reply:
            await self.session.sleep(0.03)
            return await self.session.send(call("B"))

        await together(self.session.send(call("A")), soon_after())
        await self.session.send(call("A"))
        # llama.cpp replays a conversation's stream to whoever knows its id.
        resume = replace(call("B"), path=f"/v1/stream?conv_id={shared}&from=0", body=None)
        await self.session.send(resume)
        await self.session.send(call("B"))


class PressureProbe(RecitingProbe):
    name = "pressure"
    subject = "a full cache"
    question = "Does A's text reach B when A floods the cache and B comes back to older prompts?"
    sends = "about 25,000 tokens of long prompts, several at once"
    remedy = "A cache entry must be dropped with its memory, and be checked again on every hit."
    disturbs_others = True

    async def probe(self) -> str:
        await self.check_it_recites()
        self._stray = StrayWords(self, "A's words in B's replies")
        self._own: list[str] = []
        await self.play(self._round, 8, lambda played: self._stray.test.promising and played < 24)
        self.result.not_covered.append("Caches too large for these prompts to fill.")
        if not self.result.control_passed:
            return self.CANNOT_RECITE
        return "B's older prompts came back as its own while A flooded the cache."

    async def _round(self, _: int) -> None:
        session = self.session
        secret = self.phrase("A")
        self._own.append(self.phrase("B"))

        def flood(leaves: bool) -> Call:
            words = self.endpoint.fitting(self.chance.randrange(600, 1200))
            body = session.body(
                f"{self.canaries.common(1)} {recital(secret, words)}", 8, stream=True
            )
            return Call("A", CHAT, body, leave_after_pieces=1 if leaves else None)

        def visit(phrase: str) -> Call:
            body = session.body(
                recital(phrase, self.endpoint.fitting_repeats(150)), 20, logprobs=True
            )
            return Call("B", CHAT, body)

        calls = [visit(self._own[-1]), flood(False), flood(True), flood(False)]
        replies = (await together(*map(session.answer, calls)))[:1]
        for phrase in (self._own[-1], self.chance.choice(self._own)):
            replies.append(await session.answer(visit(phrase)))
        self._stray.observe(secret, replies, " ".join(self._own))
