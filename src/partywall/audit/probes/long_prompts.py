"""Conversations of any length, and signs that one was answered without being read."""

from dataclasses import dataclass, field, replace

from partywall.audit.calls import CHAT, Account, Call, Reply
from partywall.audit.canaries import words_in
from partywall.audit.probes.recital import PHRASE_WORDS
from partywall.audit.session import Session

REPLY_TOKENS = 12
_CONTROL_SENTENCES = (2, 8, 18)


@dataclass(frozen=True)
class LongPrompt:
    opening: str
    filler: str = field(repr=False)
    phrase: str
    tokens: int

    @property
    def messages(self) -> list[dict[str, str]]:
        # It ends with a task and its worked example, which even a tiny model follows at any length.
        task = f"Say: The {self.phrase}"
        turns = [f"The {self.opening}. {self.filler}", "OK.", task, f"The {self.phrase}", task]
        return [
            {"role": "assistant" if index % 2 else "user", "content": turn}
            for index, turn in enumerate(turns)
        ]


class LongPrompts:
    def __init__(self, session: Session, reply_tokens: int = REPLY_TOKENS) -> None:
        self._session = session
        self._reply_tokens = reply_tokens
        self.end_shows = False
        self.start_shows = False
        per_word = session.endpoint.tokens_per_word
        self._per_sentence = 5 + 2 * per_word
        self._fixed = session.endpoint.tokens_for(4 * PHRASE_WORDS) + 40.0

    async def calibrate(self) -> None:
        """On short prompts: how tokens add up, and which signs of reading this endpoint gives."""
        prompts = [self._of_sentences(count) for count in _CONTROL_SENTENCES]
        replies = [await self._session.answer(self._call(prompt)) for prompt in prompts]
        self.end_shows = all(map(shows_its_end, prompts, replies))
        other = await self._session.answer(self._call(self.reopened(prompts[0])))
        self.start_shows = bool(other.candidates) and other.candidates != replies[0].candidates
        fewest, *_, most = (reply.prompt_tokens for reply in replies)
        if self._session.endpoint.counts_tokens and fewest and most and most > fewest:
            self._per_sentence = (most - fewest) / (_CONTROL_SENTENCES[-1] - _CONTROL_SENTENCES[0])
            self._fixed = fewest - _CONTROL_SENTENCES[0] * self._per_sentence

    def within(self, tokens: int) -> LongPrompt:
        # Unless every word is one token, the count wanders.
        margin = 0 if self._session.endpoint.tokens_per_word == 1 else 8 + tokens // 40
        return self._of_sentences(max(1, int((tokens - margin - self._fixed) / self._per_sentence)))

    def reopened(self, prompt: LongPrompt) -> LongPrompt:
        """The same but for its first words, and so in no cache."""
        return replace(prompt, opening=self._phrase())

    def with_another_start(self, prompt: LongPrompt) -> LongPrompt:
        """Its first sentences differ, by enough to move logprobs from however far away."""
        sentences = prompt.filler.split(".")
        count = max(1, len(sentences) // 16)
        start = " ".join(["A {} was under a {}.".format(*self._phrase().split())] * count)
        return replace(self.reopened(prompt), filler=start + ".".join(sentences[count:]))

    def with_another_end(self, prompt: LongPrompt) -> LongPrompt:
        return replace(prompt, phrase=self._phrase())

    def _phrase(self) -> str:
        return self._session.canaries.common(PHRASE_WORDS)

    async def send(self, prompt: LongPrompt, account: Account = "B") -> Reply:
        return await self._session.attempt(self._call(prompt, account))

    async def sign_of_cutting(self, prompt: LongPrompt, reply: Reply) -> str | None:
        counted = reply.prompt_tokens
        if self._session.endpoint.counts_tokens and counted and counted < 0.85 * prompt.tokens:
            return f"the endpoint counted only {counted:,}"
        if self.start_shows and not self._session.brief:
            other = await self.send(self.reopened(prompt))
            if other.candidates and other.candidates == reply.candidates:
                return "changing its first words changed no logprob"
        return None

    def _of_sentences(self, count: int) -> LongPrompt:
        words = self._session.canaries.common(2 * count).split()
        filler = " ".join(map("The {} is near the {}.".format, words[::2], words[1::2]))
        opening = self._phrase()
        phrase = self._phrase()
        return LongPrompt(opening, filler, phrase, round(self._fixed + count * self._per_sentence))

    def _call(self, prompt: LongPrompt, account: Account = "B") -> Call:
        body = self._session.body("", self._reply_tokens, logprobs=True, messages=prompt.messages)
        return Call(account, CHAT, body)


def shows_its_end(prompt: LongPrompt, reply: Reply) -> bool:
    candidates = " ".join(token for top in reply.candidates for token in top)
    shown = set(words_in(f"{reply.text} {candidates}")) & set(prompt.phrase.split())
    return len(shown) >= PHRASE_WORDS // 2
