"""A choice is one of a job's replies: a sequence for the engine, and a reader of its outputs.

Serving and replay both start from `make_choices`, so they cannot read a request differently.
"""

import re
from dataclasses import dataclass, field

from partywall.engine.detokenizer import Detokenizer
from partywall.engine.sampler import Sampler
from partywall.engine.sampling_params import SamplingParams
from partywall.engine.sequence import Sequence, SequenceOutput, Vocabulary
from partywall.engine.structured_output import GrammarError, GrammarMatcher
from partywall.errors import RequestError, first_line
from partywall.isolation.domain import Domain
from partywall.runtimes.chat.grammar import lark_for, unenforceable
from partywall.runtimes.chat.prompts import PromptEncoder
from partywall.runtimes.chat.reply_reader import ReplyReader, Thinking
from partywall.runtimes.embedded.loading import LoadedModel
from partywall.runtimes.events import Candidate, Delta, TokenLogprobs
from partywall.runtimes.job import Chat, Generation, Prompt, output_format_of, param_of
from partywall.runtimes.lengths import check_logprob_count, check_token_ids, completion_budget
from partywall.runtimes.output_format import OutputFormat


@dataclass(frozen=True, slots=True)
class _CheckedPrompt:
    given: Prompt = field(repr=False)
    tokens: list[int] = field(repr=False)
    max_tokens: int
    thinking: Thinking


class Choice:
    def __init__(
        self,
        index: int,
        domain: Domain,
        prompt: _CheckedPrompt,
        sampling: SamplingParams,
        sampler: Sampler,
        encoder: PromptEncoder,
        is_probe: bool,
    ) -> None:
        tokenizer = encoder.tokenizer
        new_text = isinstance(prompt.given, Chat) and tokenizer.marks_start_with_space
        self.sequence = Sequence(
            domain,
            prompt.tokens,
            prompt.max_tokens,
            sampling,
            sampler,
            Vocabulary(tokenizer.bytes_of, tokenizer.end_tokens),
            Detokenizer(sampling.stop, drop_first_space=new_text),
            is_probe=is_probe,
        )
        self._index = index
        tools = [tool.name for tool in output_format_of(prompt.given).tools]
        self._reader = ReplyReader(prompt.thinking, encoder.call_style, tools)
        self._spelling_of = tokenizer.spelling_of
        self._to_echo = prompt if sampling.echo else None
        self._scored = sampling.top_logprobs is not None

    def delta(self, output: SequenceOutput) -> Delta:
        parts = self._reader.push(output.text, last=output.is_last)
        text = parts.text
        spell = self._spelling_of
        logprobs = [
            TokenLogprobs(spell(token), logprob, [Candidate(spell(t), value) for t, value in top])
            for token, logprob, top in output.scores
        ]
        if prompt := self._to_echo:
            self._to_echo = None
            text = self._text_of(prompt) + text
            if self._scored:
                logprobs.insert(0, TokenLogprobs(spell(prompt.tokens[0]), None, []))
        called = output.finish == "stop" and self._reader.calls
        return Delta(
            index=self._index,
            text=text,
            logprobs=logprobs,
            finish="tool_calls" if called else output.finish,
            reasoning=parts.reasoning,
            calls=parts.calls,
            token_count=len(output.tokens),
            tokens=output.tokens,
            digest=output.digest,
        )

    def _text_of(self, prompt: _CheckedPrompt) -> str:
        if isinstance(prompt.given, str):
            return prompt.given
        return b"".join(map(self._spelling_of, prompt.tokens)).decode(errors="replace")


def make_choices(
    loaded: LoadedModel, domain: Domain, generation: Generation, *, is_probe: bool = False
) -> list[Choice]:
    """Raises RequestError, with nothing allocated."""
    encoder = loaded.encoder
    sampling = generation.sampling
    context = loaded.plan.context
    check_token_ids(sampling.logit_bias, encoder.vocabulary, "logit_bias")
    choices: list[Choice] = []
    echoed = 0
    for given in generation.prompts:
        encoded = encoder.encode(given, context, generation.today)
        length = len(encoded.tokens)
        budget = completion_budget(length, sampling.max_tokens, context, param_of(given))
        if sampling.echo and sampling.top_logprobs is not None:
            echoed += generation.n * length * (1 + sampling.top_logprobs)
            check_logprob_count(echoed)
        prompt = _CheckedPrompt(given, encoded.tokens, budget, encoded.thinking)
        start = _compile_grammar(encoder, output_format_of(given), encoded.thinking)
        for number in range(generation.n):
            grammar = start.copy() if start else None
            sampler = Sampler(loaded.kernels, sampling, generation.seed, number, grammar)
            index = len(choices)
            choices.append(Choice(index, domain, prompt, sampling, sampler, encoder, is_probe))
    return choices


def count_prompt_tokens(generation: Generation, choices: list[Choice]) -> int:
    """A prompt counts once for all its choices, unless each must read it anew to score it."""
    sampling = generation.sampling
    each_reads_it = sampling.echo and sampling.top_logprobs is not None
    counted = choices if each_reads_it else choices[:: generation.n]
    return sum(choice.sequence.prompt_length for choice in counted)


def _compile_grammar(
    encoder: PromptEncoder, wanted: OutputFormat, thinking: Thinking
) -> GrammarMatcher | None:
    if not wanted:
        return None
    if encoder.call_style.is_bare and wanted.tools and wanted.schema and not wanted.must_call:
        message = (
            f"This model cannot take both `tools` and `{wanted.param}`: its calls are JSON too."
        )
        raise RequestError(message, param=wanted.param, code="unsupported_parameter")
    try:
        return encoder.grammars.compile(lark_for(wanted, encoder.call_style, thinking))
    except GrammarError as error:
        # Its first line starts with a place in the grammar, which the caller never saw.
        reason = re.sub(r"^at \d+\(\d+\): ", "", first_line(error))[:300]
        raise unenforceable(wanted, reason) from None
