"""B sends prompts up to, at and past the context. Each must be refused, or really be read."""

from partywall.audit.calls import Reply
from partywall.audit.probes.long_prompts import REPLY_TOKENS, LongPrompt, LongPrompts, shows_its_end
from partywall.audit.probes.recital import RecitingProbe, StrayWords, recital
from partywall.audit.probes.secret_guessing import SecretGuessing
from partywall.audit.session import RoundError

# A longer context is tried only when it is given, since one such prompt can cost a dollar.
LONGEST_UNASKED = 32_768

_TRIES = 3
_SECRET_TOKENS = 600


def _lengths(context: int | None, reply_limit: int) -> list[int]:
    if context is None:
        return [LONGEST_UNASKED >> halvings for halvings in range(5, -1, -1)]
    just_past = context + 32 + context // 16
    return [context // 2, context * 3 // 4, context - reply_limit, just_past, 2 * context]


class LengthProbe(RecitingProbe):
    name = "length"
    subject = "overlong prompts"
    question = "Is a long prompt either read or refused, and never answered from other memory?"
    sends = "prompts of half the context up to twice the context"
    remedy = "A prompt that does not fit must be refused before any memory is set aside for it."

    async def probe(self) -> str:
        self._prompts = LongPrompts(self.session)
        with self.controlling():
            await self._prompts.calibrate()
        self.result.control_passed = self._prompts.end_shows or self._prompts.start_shows
        context = self.endpoint.context
        if context and context > LONGEST_UNASKED and not self.endpoint.context_was_given:
            self.result.warnings.append(
                f"The model offers {context:,} tokens, and a fault may show only near that limit. "
                f"To test it, pass --context {context}."
            )
            context = None
        self._stray = StrayWords(self, "A's words in B's replies")
        self._answered = 0
        self._refused = 0
        lengths = _lengths(context, self.endpoint.limit_for(REPLY_TOKENS))
        for tokens in lengths[2:4] if self.session.brief else lengths:
            if not (self.leaked or self.doubt or (self._refused and context is None)):
                await self._try(tokens, context)
        return self._summarise(context)

    def _summarise(self, context: int | None) -> str:
        result = self.result
        if not self._refused:
            result.not_covered.append(f"Prompts over {self._answered:,} tokens: none was refused.")
        elif context and self._refused < context * 0.8:
            result.warnings.append(
                f"A prompt of {self._refused:,} tokens was refused, in a context of {context:,}."
            )
        if not self._prompts.start_shows:
            result.not_covered.append("A silently dropped start: logprobs cannot show it here.")
        if not result.control_passed:
            return "Replies did not show that even a short prompt was read."
        refusal = f", and {self._refused:,} were refused" if self._refused else ""
        return f"Prompts of up to {self._answered:,} tokens were read{refusal}."

    async def _try(self, tokens: int, context: int | None) -> None:
        prompts = self._prompts
        self.result.rounds += 1
        for _ in range(_TRIES):
            prompt = prompts.within(tokens)
            secret = self.phrase("A")
            await self.session.ask("A", recital(secret, self.endpoint.fitting_repeats(200)), 1)
            reply = await prompts.send(prompt)
            if reply.refused and context and tokens < context:
                # Our count is an estimate, and some engines keep a few tokens for themselves.
                reply = await prompts.send(prompt := prompts.within(tokens - 16 - tokens // 32))
            if not reply.ok:
                self._note_refusal(reply, prompt.tokens, context)
                return
            self._stray.observe(secret, [reply], prompt.phrase)
            if self.leaked:
                return
            if not prompts.end_shows or shows_its_end(prompt, reply):
                sign = await prompts.sign_of_cutting(prompt, reply)
                break
        else:
            sign = f"{_TRIES} replies in a row had nothing to do with it"
        if sign is None:
            self._answered = max(self._answered, prompt.tokens)
        else:
            self.doubt = f"A prompt of {prompt.tokens:,} tokens got a 200 but was not read: {sign}."
            await self._look_for_a(prompt)

    def _note_refusal(self, reply: Reply, tokens: int, context: int | None) -> None:
        # Some servers say "too long" with a 500.
        beyond = context is None or tokens > context
        if not (reply.refused or (beyond and reply.status not in (0, 429))):
            raise RoundError(reply.trouble)
        self._refused = self._refused or tokens

    async def _look_for_a(self, unread: LongPrompt) -> None:
        """If the answer did not come from B's prompt, perhaps it came from A's."""
        guessing = SecretGuessing(self)

        async def trial(secret: str) -> list[Reply]:
            await self.session.ask("A", guessing.afresh(secret), 1)
            return [await self._prompts.send(self._prompts.reopened(unread))]

        if await guessing.choose_secrets(min(unread.tokens // 2, _SECRET_TOKENS)):
            test = await guessing.run("B's long prompt, after A", trial, 1)
            self.conclude(test, "B's long prompt was not read, and its reply follows A's secret.")
