"""Builds a request for an engine. Nothing of the tenant's passes unless it is named here."""

import secrets
from dataclasses import field, replace

from partywall.engine.sampling_params import SamplingParams
from partywall.isolation.domain import Domain
from partywall.json_values import Json
from partywall.runtimes.chat.loosening import loosened
from partywall.runtimes.job import Chat, Prompt, output_format_of
from partywall.runtimes.output_format import FREE_TEXT, OutputFormat
from partywall.runtimes.upstream.chat_fields import (
    marked,
    marked_format,
)
from partywall.runtimes.upstream.described_tools import list_of_calls
from partywall.runtimes.upstream.engines.engine_adapter import EXTRAS, EngineAdapter
from partywall.runtimes.upstream.score_distance import TOP
from partywall.values import immutable

# What every engine's integers can hold.
_SEEDS = 2**31
_MOST_TOP_K = 2**20


@immutable
class ChoiceRequest:
    """One choice of one prompt. Asked for more, llama.cpp would spill into other slots."""

    prompt: Prompt = field(repr=False)
    sampling: SamplingParams
    max_tokens: int
    stream: bool
    choice: int = 0  # among those of its prompt
    index: int = 0  # among all of its job's
    prompt_tokens: int = 0  # by the gateway's count
    # Tools that the prompt describes in words, whose calls must be read from the reply's text.
    described_tools: OutputFormat | None = None
    traced: bool = False  # for re-scoring
    text_format: OutputFormat = FREE_TEXT  # for a prompt that is not a chat
    looseness: int = 0

    @property
    def output_format(self) -> OutputFormat:
        """As the engine is asked for it."""
        return output_format_of(self.prompt) or self.text_format

    def loosened_to(self, looseness: int) -> "ChoiceRequest":
        described = self.described_tools
        wanted = loosened(self.output_format, looseness)
        if described and described.must_call:
            wanted = OutputFormat(schema=list_of_calls(loosened(described, looseness)))
        if isinstance(self.prompt, Chat):
            prompt = replace(self.prompt, output_format=wanted)
            return replace(self, prompt=prompt, looseness=looseness)
        return replace(self, text_format=wanted, looseness=looseness)


def route_of(request: ChoiceRequest) -> str:
    return "/v1/chat/completions" if isinstance(request.prompt, Chat) else "/v1/completions"


def as_sent(chat: Chat, adapter: EngineAdapter, domain: Domain) -> Chat:
    return marked(chat, adapter.grammar_mark(domain)) if chat.output_format else chat


def body_of(request: ChoiceRequest, model: str, adapter: EngineAdapter, domain: Domain) -> Json:
    sampling = request.sampling
    # Each engine has defaults of its own, so all are stated but those that it takes from the model.
    body: Json = {
        "model": model,
        "max_tokens": request.max_tokens,
        "temperature": sampling.temperature,
        "top_k": min(sampling.top_k, _MOST_TOP_K) or adapter.all_tokens,
        "top_p": max(sampling.top_p, 1e-6),
        "min_p": sampling.min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        adapter.repetition_field: sampling.repetition_penalty,
        "ignore_eos": sampling.ignore_eos,
        "stream": request.stream,
    }
    for name in sampling.unstated & adapter.own_defaults:
        del body[name]
    for name, theirs in adapter.extras.items():
        if (value := getattr(sampling, name)) != EXTRAS[name]:
            body[theirs] = value
    body |= _prompt_fields(request, adapter, domain)
    if request.stream:
        body["stream_options"] = {"include_usage": True}
    if sampling.stop:
        body |= {"stop": sampling.stop, **adapter.fields_for_stops(sampling)}
    if sampling.seed is not None:
        body["seed"] = (sampling.seed + request.choice * 1_000_003) % _SEEDS
    if sampling.logit_bias:
        body["logit_bias"] = {str(token): bias for token, bias in sampling.logit_bias.items()}
    chat = isinstance(request.prompt, Chat)
    if request.traced:
        body |= adapter.fields_for_token_ids(chat=chat)
    if sampling.top_logprobs is not None or request.traced:
        # To some engines, zero means none at all.
        top = max(TOP if request.traced else 1, sampling.top_logprobs or 0)
        body |= {"logprobs": True, "top_logprobs": top} if chat else {"logprobs": top}
    if adapter.id_field:
        # Of fixed length, because SGLang cancels by prefix.
        body[adapter.id_field] = secrets.token_hex(16)
    return body | adapter.own_fields | adapter.partition(domain)


def _prompt_fields(request: ChoiceRequest, adapter: EngineAdapter, domain: Domain) -> Json:
    prompt = request.prompt
    if wanted := request.output_format:
        wanted = marked_format(wanted, adapter.grammar_mark(domain))
        prompt = replace(prompt, output_format=wanted) if isinstance(prompt, Chat) else prompt
    fields = adapter.fields_for_pattern(wanted.pattern) if wanted.pattern else None
    if isinstance(prompt, Chat):
        return adapter.fields_for_chat(prompt) | (fields or {})
    return {"prompt": prompt} | adapter.fields_for_a_text_schema(wanted) | (fields or {})
