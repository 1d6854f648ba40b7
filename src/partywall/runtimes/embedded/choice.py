"""A choice is one of a job's replies: a sequence for the engine, and a reader of its outputs.

Serving and replay both start from `make_choices`, so they cannot read a request differently.
"""

from dataclasses import dataclass, field

from partywall.engine.detokenizer import Detokenizer, spelling_markers
from partywall.engine.sampler import Sampler, TokenBans
from partywall.engine.sampling_params import SamplingParams
from partywall.engine.sequence import Sequence, SequenceOutput, Vocabulary
from partywall.isolation.domain import Domain
from partywall.runtimes.chat.loosening import loosened
from partywall.runtimes.chat.prompts import EncodedPrompt, PromptEncoder
from partywall.runtimes.chat.reply_reader import ReplyReader
from partywall.runtimes.embedded.compiling import compile_grammar
from partywall.runtimes.embedded.loading import LoadedModel
from partywall.runtimes.embedded.provenance import SECOND_FORMAT
from partywall.runtimes.events import Candidate, Delta, TokenLogprobs
from partywall.runtimes.job import Chat, Generation, Prompt, output_format_of, param_of
from partywall.runtimes.lengths import (
    check_logprob_count,
    check_token_ids,
    completion_budget,
    token_ids_in,
)
from partywall.runtimes.output_format import OutputFormat


@dataclass(frozen=True, slots=True)
class _CheckedPrompt:
    given: Prompt = field(repr=False)
    encoded: EncodedPrompt
    max_tokens: int
    wanted: OutputFormat  # as loose as its grammar has it
    looseness: int


@dataclass(frozen=True, slots=True)
class _TokenRules:
    """What a request's words come to in tokens."""

    vocabulary: Vocabulary
    stops: dict[int, str] = field(repr=False)  # special tokens, whose text no reply shows
    bans: TokenBans | None = field(repr=False)


class Choice:
    def __init__(
        self,
        index: int,
        domain: Domain,
        prompt: _CheckedPrompt,
        sampling: SamplingParams,
        sampler: Sampler,
        encoder: PromptEncoder,
        rules: _TokenRules,
        is_probe: bool,
    ) -> None:
        tokenizer = encoder.tokenizer
        is_new_text = isinstance(prompt.given, Chat) and not prompt.given.is_continued
        encoded = prompt.encoded
        markers = encoded.style.markers.numbers_of(
            encoded.style.markers_in_use(prompt.wanted, encoded.thinking)
        )
        vocabulary = rules.vocabulary
        self._stops = rules.stops
        if markers:
            # A stop string cannot match a marker's text, since that is never spelt out.
            stops = tokenizer.special_tokens_in(sampling.stop)
            self._stops = self._stops | {token: stops[token] for token in stops.keys() & markers}
            spell = spelling_markers(vocabulary.bytes_of, markers)
            vocabulary = Vocabulary(spell, vocabulary.end_tokens.union(self._stops))
        detokenizer = Detokenizer(
            sampling.stop,
            drop_first_space=is_new_text and tokenizer.marks_start_with_space,
            keeps_stop=sampling.include_stop_str_in_output,
            has_markers=bool(markers),
        )
        self.looseness = prompt.looseness
        self.is_as_at_first = encoded.is_as_at_first
        self.sequence = Sequence(
            domain,
            prompt.encoded.tokens,
            prompt.max_tokens,
            sampling,
            sampler,
            vocabulary,
            detokenizer,
            is_probe=is_probe,
        )
        self._index = index
        self._reader = ReplyReader(
            encoded.style,
            encoded.thinking,
            prompt.wanted,
            shows_special=not sampling.skip_special_tokens,
        )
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
                logprobs.insert(0, TokenLogprobs(spell(prompt.encoded.tokens[0]), None, []))
        called = output.finish == "stop" and self._reader.calls
        return Delta(
            index=self._index,
            text=text,
            logprobs=logprobs,
            finish="tool_calls" if called else output.finish,
            reasoning=parts.reasoning,
            calls=parts.calls,
            token_count=len(output.tokens),
            stop=output.stop or "".join(self._stops.get(token, "") for token in output.tokens),
            looseness=self.looseness,
            tokens=output.tokens,
            digest=output.digest,
        )

    def _text_of(self, prompt: _CheckedPrompt) -> str:
        if isinstance(prompt.given, str):
            return prompt.given
        return b"".join(map(self._spelling_of, prompt.encoded.tokens)).decode(errors="replace")


def make_choices(
    loaded: LoadedModel,
    domain: Domain,
    generation: Generation,
    *,
    is_probe: bool = False,
    looseness: int | None = None,
) -> list[Choice]:
    """Raises RequestError, with nothing allocated. With no `looseness`, it finds the least."""
    encoder = loaded.encoder
    sampling = generation.sampling.filled_from(encoder.defaults)
    context = loaded.plan.context
    rules = _token_rules(loaded, sampling)
    compiled = None
    choices: list[Choice] = []
    echoed = 0
    for given in generation.prompts:
        encoded = encoder.encode(given, context, generation.today)
        length = len(encoded.tokens)
        budget = completion_budget(length, sampling, context, param_of(given))
        if sampling.echo and sampling.top_logprobs is not None:
            echoed += generation.n * length * (1 + sampling.top_logprobs)
            check_logprob_count(echoed)
        compiled = compiled or compile_grammar(
            loaded, generation.output_format, encoded.style, encoded.thinking, looseness
        )
        wanted = loosened(output_format_of(given), compiled.looseness)
        prompt = _CheckedPrompt(given, encoded, budget, wanted, compiled.looseness)
        for number in range(generation.n):
            grammar = compiled.start.copy() if compiled.start else None
            sampler = Sampler(
                loaded.kernels, sampling, generation.seed, number, grammar, rules.bans
            )
            index = len(choices)
            choices.append(
                Choice(index, domain, prompt, sampling, sampler, encoder, rules, is_probe)
            )
    return choices


def count_prompt_tokens(generation: Generation, choices: list[Choice]) -> int:
    """A prompt counts once for all its choices, unless each must read it anew to score it."""
    sampling = generation.sampling
    each_reads_it = sampling.echo and sampling.top_logprobs is not None
    counted = choices if each_reads_it else choices[:: generation.n]
    return sum(choice.sequence.prompt_length for choice in counted)


def _token_rules(loaded: LoadedModel, sampling: SamplingParams) -> _TokenRules:
    tokenizer = loaded.encoder.tokenizer
    for param, tokens in token_ids_in(sampling).items():
        check_token_ids(tokens, loaded.encoder.vocabulary, param)
    matches_special = loaded.receipt_format > SECOND_FORMAT and sampling.skip_special_tokens
    stops = tokenizer.special_tokens_in(sampling.stop if matches_special else ())
    ends = {
        *stops,
        *sampling.stop_token_ids,
        *(() if sampling.ignore_eos else tokenizer.end_tokens),
    }
    spell = tokenizer.bytes_of if sampling.skip_special_tokens else tokenizer.spelling_of
    # As in vLLM: a word at the start of a text, and after a space.
    words = (space + word.lstrip() for word in sampling.bad_words for space in ("", " "))
    bans = TokenBans(ends, list(filter(None, map(tokenizer.encode_within_text, words))))
    vocabulary = Vocabulary(spell, frozenset(ends))
    return _TokenRules(vocabulary, stops, bans if sampling.forbids_tokens else None)
