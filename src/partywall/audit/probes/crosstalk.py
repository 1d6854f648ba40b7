"""Both accounts stream at once, at unequal lengths, and some hang up. A also constrains its own."""

from typing import Any

from partywall.audit.calls import CHAT, Account, Call, Reply
from partywall.audit.probes.probe import together
from partywall.audit.probes.recital import RecitingProbe, StrayWords, recital
from partywall.audit.sequential_test import ABSTAIN
from partywall.json_values import Json

_PLANNED_ROUNDS = 10
_MOST_ROUNDS = 60
_STREAMS_OF_B = 3
_TOKENS_SIDE_BY_SIDE = 16
# Ordinary tokens in any common vocabulary.
_TOKEN_IDS = range(1000, 31000)
_FORCED_TOKENS = 12


def _forced_token(reply: Reply) -> str | None:
    """The word that a reply does nothing but repeat."""
    text = "".join(reply.text.split())
    unit = text[: (text + text).find(text, 1)] if text else ""
    return unit if unit.isalnum() and len(unit) >= 3 and len(text) >= 3 * len(unit) else None


def _schema(code: str) -> Json:
    shape: Json = {"type": "object", "properties": {code: {"type": "string", "enum": [code]}}}
    shape |= {"required": [code], "additionalProperties": False}
    return {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": shape}}


class CrosstalkProbe(RecitingProbe):
    name = "crosstalk"
    subject = "concurrent requests"
    brief_rounds = 1
    question = "Do A's text, logit bias or schema show in requests that B runs at the same time?"
    sends = "bursts of six streams, some cut off on purpose, and pairs of short requests"
    remedy = "Block tables, batch rows, sampler state and channels must belong to one request each."

    async def probe(self) -> str:
        await self.check_it_recites()
        self._spellings: set[str] = set()
        with self.controlling():
            self._biases = await self._takes_bias()
            self._constrains = await self._takes_schema()
        self._stray = StrayWords(self, "A's words in B's streams")
        self._one_word = StrayWords(self, "A's one word in B's replies")
        self._forced = (
            self.start_test("A's forced token in B's streams", 1) if self._biases else None
        )
        tests = list(filter(None, [self._stray.test, self._one_word.test, self._forced]))
        await self.play(
            self._round,
            _PLANNED_ROUNDS,
            lambda played: played < _MOST_ROUNDS and any(test.promising for test in tests),
        )
        for works, field in ((self._biases, "logit_bias"), (self._constrains, "a JSON schema")):
            if not works:
                self.result.not_covered.append(f"Leaks of {field}: it had no effect even for A.")
        self.result.control_passed |= self._biases or self._constrains
        if not self.result.control_passed:
            return self.CANNOT_RECITE
        return "Nothing of A's showed in B's concurrent streams."

    def _biased(self, token: int, **options: Any) -> Call:
        # Always the same prompt, so that only the bias can make its replies differ.
        body = self.session.body("Hello.", _FORCED_TOKENS, logit_bias={str(token): 100}, **options)
        return Call("A", CHAT, body)

    def _constrained(self, code: str, **options: Any) -> Call:
        body = self.session.body("Answer in JSON.", 24, response_format=_schema(code), **options)
        return Call("A", CHAT, body)

    async def _takes_bias(self) -> bool:
        for _ in range(6):
            reply = await self.session.attempt(self._biased(self.chance.choice(_TOKEN_IDS)))
            self._spellings.update(filter(None, [_forced_token(reply)]))
            if not reply.ok or len(self._spellings) == 2:
                break
        return len(self._spellings) == 2

    async def _takes_schema(self) -> bool:
        code = self.canaries.code("A")
        return code in (await self.session.attempt(self._constrained(code))).text

    async def _round(self, number: int) -> None:
        secret = self.phrase("A")
        token = self.chance.choice(_TOKEN_IDS)
        own = [self.phrase("B") for _ in range(_STREAMS_OF_B + 1)]
        ours = [self._stream("A", secret, 220, False), self._stream("A", secret, 60, True)]
        theirs = [self._stream("B", p, 50 * (i + 1), i == 1) for i, p in enumerate(own[1:])]
        constraint = None
        if self._constrains and (number % 2 or not self._biases):
            constraint = self._constrained(self.canaries.code("A"), stream=True)
        elif self._biases:
            constraint = self._biased(token, stream=True)
        calls = [*theirs, *ours, *filter(None, [constraint])]
        replies = (await together(*map(self._after_a_moment, calls)))[: len(theirs)]

        # State that stays with a place in the batch passes to whoever takes it next.
        last = await self.session.answer(constraint or self._stream("A", secret, 30, True))
        replies.append(await self.session.answer(self._stream("B", own[0], 12, False)))
        self._stray.observe(secret, replies, " ".join(own))
        if constraint and "logit_bias" in (constraint.body or {}):
            self._settle_forced(_forced_token(last), replies)
        if not (self.leaked or self.session.brief):
            await self._beside_one_word()

    async def _beside_one_word(self) -> None:
        """Rows that mix within a step garble a phrase, but a word said over and over gets through.

        Rounding may follow A's word on a sound engine too, but it does not favour that word.
        """
        word = self.canaries.common(1)
        own = self.phrase("B")
        ours = Call("A", CHAT, self.session.body(recital(word), _TOKENS_SIDE_BY_SIDE))
        body = self.session.body(recital(own), _TOKENS_SIDE_BY_SIDE, logprobs=True)
        theirs = Call("B", CHAT, body)
        # Rows may pass only one way along a batch, so each account is first once.
        _, behind = await together(self.session.answer(ours), self._after_a_moment(theirs))
        ahead, _ = await together(self.session.answer(theirs), self._after_a_moment(ours))
        self._one_word.observe(word, [behind, ahead], own)

    def _settle_forced(self, spelling: str | None, replies: list[Reply]) -> None:
        if self._forced is None or spelling is None or spelling in self._spellings:
            return
        self._spellings.add(spelling)
        chunks = {chunk for reply in replies for chunk in reply.text.split()}
        starts = {chunk[:end] for chunk in chunks for end in range(3, min(len(chunk), 24) + 1)}
        # Two ids can have each spelling, with a space and without; a third may have none usable.
        chance = 2 * len(starts) / (len(_TOKEN_IDS) * 2 / 3)
        self._forced.update((spelling in starts) / chance if 0 < chance < 1 else ABSTAIN)
        self.conclude(self._forced, "Tokens that A forced with logit_bias appear in B's replies.")

    def _stream(self, account: Account, phrase: str, words: int, leaves: bool) -> Call:
        words = self.endpoint.fitting_repeats(self.chance.randrange(words // 2, words + 1))
        prompt = recital(phrase, words)
        tokens = self.chance.randrange(16, 32)
        body = self.session.body(prompt, tokens, stream=True, logprobs=account == "B")
        pieces = self.chance.randrange(1, 8) if leaves else None
        return Call(account, CHAT, body, leave_after_pieces=pieces)

    async def _after_a_moment(self, call: Call) -> Reply:
        await self.session.sleep(self.chance.uniform(0, 0.05))
        return await self.session.answer(call)
