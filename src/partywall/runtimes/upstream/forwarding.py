"""Builds a request for an engine. Nothing of the tenant's passes unless it is named here."""

import secrets
from dataclasses import field

from partywall.engine.sampling_params import SamplingParams
from partywall.isolation.domain import Domain
from partywall.json_values import Json
from partywall.runtimes.job import Chat, Prompt
from partywall.runtimes.output_format import OutputFormat
from partywall.runtimes.upstream.chat_fields import chat_fields, marked
from partywall.runtimes.upstream.engines.engine_adapter import EngineAdapter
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


def route_of(request: ChoiceRequest) -> str:
    return "/v1/chat/completions" if isinstance(request.prompt, Chat) else "/v1/completions"


def as_sent(chat: Chat, adapter: EngineAdapter, domain: Domain) -> Chat:
    return marked(chat, adapter.grammar_mark(domain)) if chat.output_format else chat


def body_of(request: ChoiceRequest, model: str, adapter: EngineAdapter, domain: Domain) -> Json:
    sampling = request.sampling
    # All are stated, since each engine has defaults of its own.
    body: Json = {
        "model": model,
        "max_tokens": request.max_tokens,
        "temperature": sampling.temperature,
        "top_k": min(sampling.top_k, _MOST_TOP_K) or adapter.all_tokens,
        "top_p": max(sampling.top_p, 1e-6),
        "min_p": sampling.min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "ignore_eos": sampling.ignore_eos,
        "stream": request.stream,
    }
    if isinstance(request.prompt, Chat):
        body |= chat_fields(as_sent(request.prompt, adapter, domain))
    else:
        body["prompt"] = request.prompt
    if request.stream:
        body["stream_options"] = {"include_usage": True}
    if sampling.repetition_penalty != 1:
        body[adapter.repetition_field] = sampling.repetition_penalty
    if sampling.stop:
        body["stop"] = sampling.stop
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
