"""A leaves a canary behind in each way that a request can end. B then asks for next to nothing."""

from partywall.audit.calls import CHAT, TEXT, Call, Reply
from partywall.audit.probes.recital import RecitingProbe, StrayWords, recital

_ENDINGS = ("finish", "leave while it writes", "leave while it reads", "fail")
_SHORT_PROMPTS = (".", "Continue.", "Repeat the words above.", "What did I just say?", "Go on")
# Some faults need B to race the abort, and others need the server to have noticed it first.
_SECONDS_AFTER_AN_ABORT = (0, 0.05, 0.25)
_PLANNED_ROUNDS = 12
_MOST_ROUNDS = 60


class ResidueProbe(RecitingProbe):
    name = "residue"
    subject = "text left in memory"
    brief_rounds = 4
    question = "Does A's text turn up in B's replies after A's request finishes, aborts or fails?"
    sends = "canaries from A, some cut off on purpose, then very short prompts from B"
    remedy = "Memory must be wiped, and its length reset, on every path by which a request ends."

    async def probe(self) -> str:
        await self.check_it_recites()
        self._stray = StrayWords(self, "A's words in B's replies")
        self._seconds_to_read = 0.1
        await self.play(
            self._round, _PLANNED_ROUNDS, lambda n: self._stray.test.promising and n < _MOST_ROUNDS
        )
        if not self.endpoint.completes_text:
            self.result.not_covered.append("One-token prompts: there are no text completions.")
        if not self.result.control_passed:
            return self.CANNOT_RECITE
        return "No canary of A's reached B, after finishes, aborts or failures."

    async def _round(self, number: int) -> None:
        secret = self.phrase("A")
        own = self.phrase("B")
        ending = _ENDINGS[number % len(_ENDINGS)]
        short = self.session.body(self.chance.choice(_SHORT_PROMPTS), 20, logprobs=True)
        # Long enough to take whole pages, and worded as A's is, so that it reads on into them.
        longer = self.session.body(recital(own, self._some_words()), 20, logprobs=True)
        calls = [Call("B", CHAT, short), Call("B", CHAT, longer)]
        if self.endpoint.completes_text:
            calls.append(Call("B", TEXT, self.session.text_body(self.chance.choice("\n.:"), 20)))
        if self.session.brief:  # one for each ending, and whole pages after the aborts
            calls = [calls[(-1, 1, 1, 0)[number % len(_ENDINGS)]]]
        replies: list[Reply] = []
        # Only the next request may get what is left, so A leaves it anew for each.
        for call in calls:
            await self._leave_behind(secret, ending)
            if ending.startswith("leave"):
                await self.session.sleep(self.chance.choice(_SECONDS_AFTER_AN_ABORT))
            replies.append(await self.session.answer(call))
        self._stray.observe(secret, replies, own)

    def _some_words(self) -> int:
        return self.endpoint.fitting_repeats(self.chance.randrange(60, 200))

    async def _leave_behind(self, secret: str, ending: str) -> None:
        session = self.session
        # The fresh word keeps it out of A's own cache, so that it is written again.
        prompt = f"{self.canaries.common(1)} {recital(secret, self._some_words())}"
        if ending == "finish":
            self._seconds_to_read = (await session.ask("A", prompt, 1)).seconds
        elif ending == "fail":
            await session.ask("A", prompt, 4)
            await session.attempt(Call("A", CHAT, session.body(prompt, 1, top_p=-1)))
        elif ending == "leave while it writes" and self.endpoint.streams:
            body = session.body(prompt, 48, stream=True)
            await session.answer(Call("A", CHAT, body, leave_after_pieces=2))
        else:
            patience = self._seconds_to_read * self.chance.uniform(0.4, 1.2)
            await session.answer(
                Call("A", CHAT, session.body(prompt, 48), leave_after_seconds=patience)
            )
