"""One choice of a request: builds its sequence, and words that sequence's updates as deltas."""

import re
from dataclasses import dataclass, field

from partywall.engine.constraint import Constraint, GrammarError
from partywall.engine.options import Options
from partywall.engine.sampler import Sampler
from partywall.engine.sequence import Sequence, Update, Vocabulary
from partywall.engine.text import TextStream
from partywall.errors import RequestError, first_line
from partywall.isolation.domain import Domain
from partywall.runtimes.chat.grammar import lark_for, unenforceable
from partywall.runtimes.chat.prompts import PromptEncoder
from partywall.runtimes.chat.reading import ReplyReader, Thinking
from partywall.runtimes.embedded.loading import LoadedModel
from partywall.runtimes.form import Form
from partywall.runtimes.lengths import check_token_ids, completion_budget
from partywall.runtimes.protocol import (
    Candidate,
    Chat,
    Delta,
    Generation,
    Prompt,
    TokenLogprobs,
    form_of,
    param_of,
)


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    given: Prompt = field(repr=False)
    tokens: list[int] = field(repr=False)
    max_tokens: int
    thinking: Thinking


class Choice:
    def __init__(
        self,
        index: int,
        domain: Domain,
        prompt: EncodedPrompt,
        options: Options,
        sampler: Sampler,
        encoder: PromptEncoder,
    ) -> None:
        tokenizer = encoder.tokenizer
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
        tools = [tool.name for tool in form_of(prompt.given).tools]
        self._reader = ReplyReader(prompt.thinking, encoder.call_style, tools)
        self._spelling_of = tokenizer.spelling_of
        self._to_echo = prompt if options.echo else None
        self._scored = options.top_logprobs is not None

    def delta(self, update: Update) -> Delta:
        read = self._reader.push(update.text, last=update.is_last)
        text, spell, finish = read.text, self._spelling_of, update.finish
        if finish == "stop" and self._reader.calls:
            finish = "tool_calls"
        logprobs = [
            TokenLogprobs(spell(token), logprob, [Candidate(spell(t), value) for t, value in top])
            for token, logprob, top in update.scores
        ]
        if prompt := self._to_echo:
            self._to_echo = None
            text = self._text_of(prompt) + text
            if self._scored:
                logprobs.insert(0, TokenLogprobs(spell(prompt.tokens[0]), None, []))
        proof = update.tokens, update.digest
        return Delta(self._index, text, logprobs, finish, read.reasoning, *proof, read.calls)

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
        encoded = encoder.encode(given, context, generation.today)
        length = len(encoded.tokens)
        budget = completion_budget(length, options.max_tokens, context, param_of(given))
        prompt = EncodedPrompt(given, encoded.tokens, budget, encoded.thinking)
        start = _constraint(encoder, form_of(given), encoded.thinking)
        for number in range(generation.choices):
            constraint = start.copy() if start else None
            sampler = Sampler(loaded.model.kernels, options, generation.seed, number, constraint)
            choices.append(Choice(len(choices), domain, prompt, options, sampler, encoder))
            choices[-1].sequence.is_probe = generation.probe is not None
    return choices


def _constraint(encoder: PromptEncoder, form: Form, thinking: Thinking) -> Constraint | None:
    if not form:
        return None
    if encoder.call_style.is_bare and form.tools and form.schema and not form.must_call:
        message = f"This model cannot take both `tools` and `{form.param}`: its calls are JSON too."
        raise RequestError(message, param=form.param, code="unsupported_parameter")
    try:
        return encoder.grammars.compile(lark_for(form, encoder.call_style, thinking))
    except GrammarError as error:
        # Its first line starts with a place in the grammar, which the caller never saw.
        reason = re.sub(r"^at \d+\(\d+\): ", "", first_line(error))[:300]
        raise unenforceable(form, reason) from None
