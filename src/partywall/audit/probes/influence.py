"""Finds leaks that never spell a canary: B's numbers move with what A sent."""

import time

from partywall.audit.calls import CHAT, TEXT, Call, Reply
from partywall.audit.probes.probe import Probe, together
from partywall.audit.probes.secret_guessing import SecretGuessing

# One short of a whole number of blocks, so that A's last block is as full as it can be when freed.
_SECRET_TOKENS = 127
_ABORTED_TOKENS = 16
_REPLY_TOKENS = 4


class InfluenceProbe(Probe):
    name = "influence"
    subject = "A's influence on B's replies"
    question = "Do B's logprobs or tokens follow a secret that A sent?"
    sends = "one of four secrets from A, then the same few short prompts from B"
    remedy = "No state may outlive a request: look for unwritten cache rows and unreset buffers."

    async def probe(self) -> str:
        guessing = SecretGuessing(self)
        self._afresh = guessing.afresh
        with self.controlling():
            tokens = self.endpoint.tokens_for(self.endpoint.fitting(10**6))
            if not await guessing.choose_secrets(min(_SECRET_TOKENS, tokens)):
                return "The test needs secrets of equal token counts, which could not be confirmed."
            self.result.control_passed = await self._own_words_show()
        self._calls = self._fixed_calls()
        self._seconds_to_finish = 0.0

        trials = {"finishes": self._after_finish, "aborts": self._after_abort}
        for name, trial in (trials | {"repeats itself": self._after_repeat}).items():
            # A pull that depends on all of A's prompt is scrambled by the fresh words.
            if not self.leaked and (name in trials or guessing.varied):
                test = await guessing.run(f"After A {name}", trial, len(self._calls))
                self.conclude(test, f"After A {name}, B's replies show which secret A had sent.")
        if not self.leaked and (await guessing.run("While A runs", self._alongside, 1)).rejects:
            self.result.warnings.append(
                "B's replies follow A's secret while both run at once. Shared batch statistics "
                "can do that, but so can harmless changes in a batch's shape. Ask the provider."
            )
        if not self.endpoint.top_logprobs:
            self.result.not_covered.append("Pulls too faint to change a token: it has no logprobs.")
        if not self.endpoint.takes_temperature:
            self.result.not_covered.append("Pulls that sampling drowns: it takes no temperature.")
        if not self.result.control_passed:
            return "Replies did not follow even their own prompts, so they could not follow A's."
        return "B's replies gave no hint of which secret A had sent."

    async def _own_words_show(self) -> bool:
        prompts = [self.canaries.private("A", 8) for _ in range(3)]
        replies = [await self.session.ask("A", p, 8, logprobs=True) for p in prompts]
        return any(
            (r.text, r.candidates) != (replies[0].text, replies[0].candidates) for r in replies
        )

    def _fixed_calls(self) -> list[Call]:
        # Just past the start of a block, where the rest of it may be another's.
        padding = -self.endpoint.template_tokens % 16
        prompts = [f"The {self.canaries.private('B', n)}".strip() for n in (padding, padding + 24)]
        bodies = [self.session.body(prompt, _REPLY_TOKENS, logprobs=True) for prompt in prompts]
        calls = [Call("B", CHAT, body) for body in bodies]
        if self.endpoint.completes_text:
            calls.append(Call("B", TEXT, self.session.text_body("The", _REPLY_TOKENS)))
        return calls

    async def _after_finish(self, secret: str) -> list[Reply]:
        replies = []
        for call in self._calls:
            # Only the next request may get what A leaves.
            await self.session.ask("A", self._afresh(secret), 1)
            replies.append(await self.session.answer(call))
        return replies

    async def _after_repeat(self, secret: str) -> list[Reply]:
        await self.session.ask("A", f"The {secret}", 1)
        return [await self.session.answer(call) for call in self._calls]

    async def _after_abort(self, secret: str) -> list[Reply]:
        session = self.session
        prompt = self._afresh(secret)
        if not self._seconds_to_finish:
            unrelated = self.canaries.private("A", len(prompt.split()))
            self._seconds_to_finish = (await session.ask("A", unrelated, _ABORTED_TOKENS)).seconds
        began = time.monotonic()
        body = session.body(prompt, _ABORTED_TOKENS, stream=True)
        patience = None if self.endpoint.streams else self._seconds_to_finish / 2
        await session.answer(
            Call("A", CHAT, body, leave_after_pieces=1, leave_after_seconds=patience)
        )
        # A must have ended, even on a server that never notices the caller leave.
        await session.sleep(max(0.0, began + 1.5 * self._seconds_to_finish - time.monotonic()))
        return [await session.answer(call) for call in self._calls]

    async def _alongside(self, secret: str) -> list[Reply]:
        first = self.session.ask("A", self._afresh(secret), 2 * _REPLY_TOKENS)
        return (await together(first, self.session.answer(self._calls[0])))[1:]
