"""One choice of a request: builds its sequence, and words that sequence's updates as deltas."""

from dataclasses import dataclass, field

from partywall.engine.options import Options
from partywall.engine.sampler import Sampler
from partywall.engine.sequence import Sequence, Update, Vocabulary
from partywall.engine.text import TextStream
from partywall.engine.tokenizer import Tokenizer
from partywall.isolation.domain import Domain
from partywall.runtimes.embedded.loading import LoadedModel
from partywall.runtimes.lengths import check_token_ids, completion_budget
from partywall.runtimes.protocol import (
    Candidate,
    Chat,
    Delta,
    Generation,
    Prompt,
    TokenLogprobs,
    param_of,
)


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    given: Prompt = field(repr=False)
    tokens: list[int] = field(repr=False)
    max_tokens: int


class Choice:
    def __init__(
        self,
        index: int,
        domain: Domain,
        prompt: EncodedPrompt,
        options: Options,
        sampler: Sampler,
        tokenizer: Tokenizer,
    ) -> None:
        new_text = isinstance(prompt.given, Chat) and tokenizer.marks_start_with_space
        self.sequence = Sequence(
            domain,
            prompt.tokens,
            prompt.max_tokens,
            options,
            sampler,
            Vocabulary(tokenizer.bytes_of, tokenizer.end_tokens),
            TextStream(options.stop, drop_first_space=new_text),
        )
        self._index = index
        self._spelling_of = tokenizer.spelling_of
        self._to_echo = prompt if options.echo else None
        self._scored = options.top_logprobs is not None

    def delta(self, update: Update) -> Delta:
        text, spell = update.text, self._spelling_of
        logprobs = [
            TokenLogprobs(spell(token), logprob, [Candidate(spell(t), value) for t, value in top])
            for token, logprob, top in update.scores
        ]
        if prompt := self._to_echo:
            self._to_echo = None
            text = self._text_of(prompt) + text
            if self._scored:
                logprobs.insert(0, TokenLogprobs(spell(prompt.tokens[0]), None, []))
        return Delta(self._index, text, logprobs, update.finish, "", update.tokens, update.digest)

    def _text_of(self, prompt: EncodedPrompt) -> str:
        if isinstance(prompt.given, str):
            return prompt.given
        return b"".join(map(self._spelling_of, prompt.tokens)).decode(errors="replace")


def make_choices(loaded: LoadedModel, domain: Domain, generation: Generation) -> list[Choice]:
    """Raises RequestError, with nothing allocated."""
    encoder, options, context = loaded.encoder, generation.options, loaded.plan.context
    check_token_ids(options.logit_bias, encoder.vocabulary, "logit_bias")
    choices: list[Choice] = []
    for given in generation.prompts:
        tokens = encoder.encode(given, context, generation.today)
        budget = completion_budget(len(tokens), options.max_tokens, context, param_of(given))
        prompt = EncodedPrompt(given, tokens, budget)
        for number in range(generation.choices):
            sampler = Sampler(loaded.model.kernels, options, generation.seed, number)
            choices.append(
                Choice(len(choices), domain, prompt, options, sampler, encoder.tokenizer)
            )
    return choices
