"""Computes an embedded model's response again from its receipt, and compares the two."""

import datetime
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from partywall.config import EmbeddedConfig
from partywall.engine.sampling_params import SamplingDefaults
from partywall.engine.structured_output import GrammarError, grammar_version
from partywall.errors import RequestError, SetupError
from partywall.gateway.apis.api_adapter import endpoint_for
from partywall.gateway.apis.claims import ResponseClaims
from partywall.gateway.apis.renderer import ResponseRenderer
from partywall.gateway.apis.request_body import RequestBody
from partywall.gateway.apis.validation import decode_json, parse_body
from partywall.isolation.domain import passing_domain
from partywall.json_values import Json
from partywall.runtimes.chat.loosening import LOOSEST
from partywall.runtimes.embedded.choice import make_choices
from partywall.runtimes.embedded.encoder_loading import LoadedEncoder, load_encoder
from partywall.runtimes.embedded.encoder_steps import (
    count_input_tokens,
    digest_of,
    encoder_deltas,
    encoder_inputs,
)
from partywall.runtimes.embedded.loading import Host, LoadedModel, load_model
from partywall.runtimes.embedded.provenance import (
    FIRST_FORMAT,
    RECEIPT_FORMAT,
    THIRD_FORMAT,
    as_first_format_read,
    hashes_used,
    make_receipt,
)
from partywall.runtimes.events import Delta, Usage
from partywall.runtimes.job import Generation
from partywall.verification.recompute import Recomputation
from partywall.verification.verifier import GeneratedReply
from partywall.weights_modes import WeightsMode

_MOST_NAMED = 20


class _ModelReceipt(BaseModel):
    format: int
    arithmetic: int
    source: Annotated[str, Field(min_length=1, pattern=r"^[^\x00-\x1f]*$")]
    revision: Annotated[str, Field(pattern=r"^\w+$")] | None
    weights: WeightsMode
    hashes: dict[str, str]
    context: Annotated[int, Field(ge=2)] | None = None
    digest: str


class _Receipt(_ModelReceipt):
    grammar: str | None = None
    defaults: SamplingDefaults = SamplingDefaults()
    looseness: Annotated[int, Field(ge=0, le=LOOSEST)] = 0
    seed: int
    date: datetime.date
    output_token_ids: list[list[int]]


SomeReceipt = TypeVar("SomeReceipt", bound=_ModelReceipt)
Loaded = TypeVar("Loaded", LoadedModel, LoadedEncoder)


class WeightsMissingError(SetupError):
    """The model that the receipt names cannot be loaded here."""


@dataclass(frozen=True)
class Replayed:
    differences: list[str]
    tokens: int = 0
    fields: Sequence[str] = ()  # that were compared, beside what the choices said
    added: Sequence[str] = ()  # fields that the server never sends, as a proxy may add
    weights: Json | None = None  # those that it was computed with


@dataclass(frozen=True)
class _SavedExchange:
    body: RequestBody
    renderer: type[ResponseRenderer[Any]]
    receipt: _Receipt
    stated: ResponseClaims
    is_in_chunks: bool


def replay_receipt(
    request: Json, parts: list[Any], is_in_chunks: bool, host: Host, source: str | None
) -> Replayed:
    """`parts` has a stream's chunks, or just the whole response. Raises SetupError."""
    endpoint = endpoint_for(request, parts[-1]["receipt"])
    receipt = _receipt_in(parts[-1]["receipt"], _Receipt)
    body = _body_of(request, endpoint.body)
    claims = endpoint.renderer.claims_in(parts)
    saved = _SavedExchange(body, endpoint.renderer, receipt, claims, is_in_chunks)
    # A recomputation has memory of its own, as much as it needs. So the cache is never written.
    load = partial(load_model, reserved_pages=0, as_first_read=receipt.arithmetic == 1)
    loaded = _load(load, receipt, host, source, context=2)
    encoder = loaded.encoder.as_at_first() if receipt.format <= THIRD_FORMAT else loaded.encoder
    loaded = replace(loaded, encoder=encoder, receipt_format=receipt.format)
    try:
        generation = replace(body.generation(), drawn_seed=receipt.seed, today=receipt.date)
        if receipt.hashes.get("template") != hashes_used({}, encoder, generation)["template"]:
            raise SetupError(
                f"the receipt does not name the template of {source or receipt.source}"
            )
        # The model's generation_config.json may have changed since, and early servers ignored it.
        generation = replace(generation, sampling=generation.sampling.filled_from(receipt.defaults))
        if receipt.format == FIRST_FORMAT:
            generation = as_first_format_read(generation)
        for context in _possible_contexts(loaded, receipt, generation):
            verdict = _compare(_with_context(loaded, context), generation, saved)
            if not verdict.differences:
                return replace(verdict, weights=_describe_weights(loaded))
    except GrammarError:
        raise SetupError("the request's schema is too complex to follow here") from None
    except (MemoryError, OSError):
        raise SetupError("this machine has too little memory to compute it again") from None
    except RequestError as error:
        verdict = Replayed([f"the model refuses the request: {error}"])
    if receipt.grammar not in (None, grammar_version()):
        raise SetupError("it differs under this version of llguidance; install the receipt's")
    return verdict


def replay_an_encoder(request: Json, parts: list[Any], host: Host, source: str | None) -> Replayed:
    """Each input is computed with no other beside it. Raises SetupError."""
    endpoint = endpoint_for(request, parts[-1]["receipt"])
    receipt = _receipt_in(parts[-1]["receipt"], _ModelReceipt)
    body = _body_of(request, endpoint.body)
    try:
        if (params := (generation := body.generation()).pooling) is None:
            raise SetupError("the receipt is an encoder's, and its API is not")
        loaded = _load(_load_an_encoder, receipt, host, source, context=receipt.context)
        inputs = encoder_inputs(loaded, generation)
        rows = [loaded.model.run([one], pooling=params.mode)[0] for one in inputs]
        deltas = encoder_deltas(loaded, params, rows)
    except RequestError as error:
        return Replayed([f"the model refuses the request: {error}"])
    usage = Usage(count_input_tokens(inputs))
    renderer = endpoint.renderer("", body, generation)
    ours = renderer.claims_in([renderer.whole(deltas, usage)])
    stated = renderer.claims_in(parts)
    if digest_of(deltas) != receipt.digest or ours.said != stated.said:
        return Replayed(["the results differ"])
    verdict = _compare_fields(ours, stated, list(ours.fields), usage.prompt_tokens)
    return replace(verdict, weights=_describe_weights(loaded))


def _load_an_encoder(name: str, config: EmbeddedConfig, host: Host) -> LoadedEncoder:
    if (loaded := load_encoder(name, config, host)) is None:
        raise SetupError(f"{name} is not an encoder")
    return loaded


def _possible_contexts(
    loaded: LoadedModel, receipt: _Receipt, generation: Generation
) -> Iterator[int]:
    """A reply with no limit of its own ends at the server's, which early receipts do not state."""
    most = loaded.runner.spec.context
    if receipt.context and receipt.context > most:
        raise SetupError(f"the receipt's context is more than the model has: {most} tokens")
    yield receipt.context or most
    if receipt.context is None and generation.sampling.max_tokens is None:
        choices = make_choices(_with_context(loaded, most), passing_domain(""), generation)
        pairs = zip(choices, receipt.output_token_ids, strict=False)
        if lengths := [choice.sequence.prompt_length + len(output) for choice, output in pairs]:
            yield min(most, max(lengths))


def _with_context(loaded: LoadedModel, context: int) -> LoadedModel:
    return replace(loaded, plan=replace(loaded.plan, context=context))


def _compare(loaded: LoadedModel, generation: Generation, saved: _SavedExchange) -> Replayed:
    receipt = saved.receipt
    reply = _recompute(loaded, generation, receipt)
    choices = list(reply.choices.values())
    outputs = [choice.tokens for choice in choices]
    digest = make_receipt({}, generation, outputs, [choice.digest for choice in choices])["digest"]
    usage = reply.usage or Usage()
    sampling = generation.sampling
    if receipt.context is None and sampling.echo and sampling.top_logprobs is not None:
        # Servers of that time counted a scored prompt once, and not for each choice.
        usage = replace(usage, prompt_tokens=usage.prompt_tokens // generation.n)
    ours = None
    if len(choices) == generation.choice_count and all(choice.finish for choice in choices):
        ours = _claims_of(choices, usage, generation, saved)
    checks = {
        "the logits": digest == receipt.digest,
        "the tokens": outputs == receipt.output_token_ids,
        "the choices": ours is not None and ours.said == saved.stated.said,
    }
    differences = [f"{name} differ" for name, holds in checks.items() if not holds]
    if differences or ours is None:
        return Replayed(differences, usage.completion_tokens)
    stated = saved.stated.fields
    # An SDK that joins a stream into one response has only what the stream had.
    was_joined = generation.stream and not saved.is_in_chunks
    fields = [place for place in ours.fields if place in stated or not was_joined]
    return _compare_fields(ours, saved.stated, fields, usage.completion_tokens)


def _compare_fields(
    ours: ResponseClaims, stated: ResponseClaims, places: list[str], tokens: int
) -> Replayed:
    wrong = [place for place in places if stated.fields.get(place) != ours.fields[place]]
    differences = ["the token counts differ"] if any("usage." in place for place in wrong) else []
    differences += [f"`{place}` differs" for place in wrong if "usage." not in place][:_MOST_NAMED]
    added = sorted(stated.fields.keys() - ours.fields.keys())[:_MOST_NAMED]
    return Replayed(differences, tokens, places, added)


def _claims_of(
    choices: list[Delta], usage: Usage, generation: Generation, saved: _SavedExchange
) -> ResponseClaims:
    renderer = saved.renderer("", saved.body, generation)
    if not saved.is_in_chunks:
        return renderer.claims_in([renderer.whole(choices, usage)])
    chunks = [chunk for choice in choices for chunk in renderer.chunks(choice)]
    return renderer.claims_in([*chunks, *renderer.last_chunks(usage)])


def _recompute(loaded: LoadedModel, generation: Generation, receipt: _Receipt) -> GeneratedReply:
    outputs = receipt.output_token_ids
    claimed = {i: Delta(i, finish="stop", tokens=tokens) for i, tokens in enumerate(outputs)}
    choices = make_choices(loaded, passing_domain(""), generation, looseness=receipt.looseness)
    again = Recomputation(loaded, generation, choices, claimed)
    for _ in again.steps():
        pass
    assert again.reply is not None
    return again.reply


def _describe_weights(loaded: LoadedModel | LoadedEncoder) -> Json:
    """As they were found here, and not as the receipt says."""
    found = loaded.provenance
    facts = {name: found[name] for name in ("source", "revision", "weights")}
    return facts | {"blake3": found["hashes"]["weights"]}


def _receipt_in(stated: Json, kind: type[SomeReceipt]) -> SomeReceipt:
    if stated.get("format") not in range(FIRST_FORMAT, RECEIPT_FORMAT):
        _require_version("format", stated.get("format", RECEIPT_FORMAT), RECEIPT_FORMAT)
    try:
        return kind.model_validate(stated)
    except ValidationError as error:
        problem = error.errors()[0]
        raise SetupError(
            f"the receipt's {problem['loc'][0]} is unusable: {problem['msg']}"
        ) from error


def _require_version(name: str, stated: object, ours: int) -> None:
    if stated != ours:
        raise SetupError(f"the receipt's {name} is not version {ours}; use a Partywall that has it")


def _body_of(request: Json, kind: type[RequestBody]) -> RequestBody:
    try:
        return parse_body(decode_json(json.dumps(request).encode()).usable, kind)
    except RequestError as error:
        raise SetupError(f"the request is not as it was sent: {error}") from error


def _load(
    load: Callable[[str, EmbeddedConfig, Host], Loaded],
    receipt: _ModelReceipt,
    host: Host,
    source: str | None,
    **settings: Any,
) -> Loaded:
    revision = None if source else receipt.revision
    config = EmbeddedConfig(
        source=source or receipt.source, revision=revision, weights=receipt.weights, **settings
    )
    try:
        host.require_kernels()
    except SetupError as error:
        raise WeightsMissingError(str(error)) from error
    try:
        loaded = load(config.source or "", config, host)
    except SetupError as error:
        raise WeightsMissingError(f"{error}; name a copy of the model with --model") from error
    for name, ours in loaded.provenance["hashes"].items():
        # Which template it must name depends on its request.
        if not name.endswith("template") and receipt.hashes.get(name) != ours:
            raise SetupError(f"the receipt does not name the {name} of {config.source}")
    _require_version("arithmetic", receipt.arithmetic, loaded.provenance["arithmetic"])
    return loaded
