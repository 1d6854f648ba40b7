"""Builds a request for an engine. Nothing of the tenant's passes unless it is named here."""

import secrets
from dataclasses import dataclass, field

from partywall.engine.options import Options
from partywall.isolation.domain import Domain
from partywall.runtimes.form import Form
from partywall.runtimes.protocol import Chat, Prompt
from partywall.runtimes.upstream.dialect import Dialect, Json, chat_fields

# What every engine's integers can hold.
_SEEDS = 2**31
_MOST_TOP_K = 2**20


@dataclass(frozen=True, slots=True)
class Job:
    """One choice of one prompt. Asked for more, llama.cpp would spill into other slots."""

    prompt: Prompt = field(repr=False)
    options: Options
    max_tokens: int
    stream: bool
    choice: int = 0
    index: int = 0


def route_of(job: Job) -> str:
    return "/v1/chat/completions" if isinstance(job.prompt, Chat) else "/v1/completions"


def body_of(job: Job, model: str, dialect: Dialect, domain: Domain) -> Json:
    options = job.options
    # All are stated, since each engine has defaults of its own.
    body: Json = {
        "model": model,
        "max_tokens": job.max_tokens,
        "temperature": options.temperature,
        "top_k": min(options.top_k, _MOST_TOP_K) or dialect.all_tokens,
        "top_p": max(options.top_p, 1e-6),
        "min_p": options.min_p,
        "presence_penalty": options.presence_penalty,
        "frequency_penalty": options.frequency_penalty,
        "ignore_eos": options.ignore_eos,
        "stream": job.stream,
    }
    if isinstance(job.prompt, Chat):
        mark = dialect.grammar_mark(domain)
        body |= chat_fields(job.prompt, mark) | _form_fields(job.prompt.form, mark)
    else:
        body["prompt"] = job.prompt
    if job.stream:
        body["stream_options"] = {"include_usage": True}
    if options.repetition_penalty != 1:
        body[dialect.repetition_field] = options.repetition_penalty
    if options.stop:
        body["stop"] = options.stop
    if options.seed is not None:
        body["seed"] = (options.seed + job.choice * 1_000_003) % _SEEDS
    if options.logit_bias:
        body["logit_bias"] = {str(token): bias for token, bias in options.logit_bias.items()}
    if options.top_logprobs is not None:
        top = max(1, options.top_logprobs)  # to some engines, zero means none at all
        chat = isinstance(job.prompt, Chat)
        body |= {"logprobs": True, "top_logprobs": top} if chat else {"logprobs": top}
    if dialect.id_field:
        # Of fixed length, because SGLang cancels by prefix.
        body[dialect.id_field] = secrets.token_hex(16)
    return body | dialect.partition(domain)


def _form_fields(form: Form, mark: Json) -> Json:
    fields: Json = {}
    if form.tools:
        choice = "required" if form.must_call else "auto"
        fields |= {"tool_choice": choice, "parallel_tool_calls": form.parallel}
    if (schema := form.schema) and not form.must_call:
        described = {"name": "reply", "schema": schema.document | mark, "strict": schema.strict}
        fields["response_format"] = {"type": "json_schema", "json_schema": described}
    return fields
