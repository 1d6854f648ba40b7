"""Checks a saved response against its receipt. It needs the weights, and no server.

Whatever keeps it from checking is a SetupError, and is never called a mismatch.
"""

import datetime
import json
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from partywall import sse
from partywall.config import EmbeddedConfig
from partywall.engine.arithmetic import WeightsMode
from partywall.engine.structured_output import GrammarError, grammar_version
from partywall.errors import RequestError, SetupError
from partywall.gateway.apis.api_adapter import endpoint_for
from partywall.gateway.apis.claims import ResponseClaims
from partywall.gateway.apis.fields import Body
from partywall.gateway.apis.renderer import ResponseRenderer
from partywall.gateway.apis.validation import parse_body
from partywall.isolation.domain import passing_domain
from partywall.json_values import Json, at
from partywall.runtimes.embedded.choice import make_choices
from partywall.runtimes.embedded.loading import Host, LoadedModel, load_model
from partywall.runtimes.embedded.provenance import RECEIPT_FORMAT, make_receipt
from partywall.runtimes.events import Delta, Usage
from partywall.runtimes.job import Generation
from partywall.verification.recompute import Recomputation
from partywall.verification.verifier import GeneratedReply


class _Receipt(BaseModel):
    format: int
    arithmetic: int
    source: Annotated[str, Field(min_length=1, pattern=r"^[^\x00-\x1f]*$")]
    revision: Annotated[str, Field(pattern=r"^\w+$")] | None
    weights: WeightsMode
    hashes: dict[str, str]
    grammar: str | None = None
    seed: int
    date: datetime.date
    output_token_ids: list[list[int]]
    digest: str


@dataclass(frozen=True)
class ReceiptVerdict:
    differences: list[str]
    tokens: int

    @property
    def matches(self) -> bool:
        return not self.differences

    def to_json(self) -> Json:
        return {"match": self.matches, "differences": self.differences}


def check_receipt(record: Any, host: Host, source: str | None = None) -> ReceiptVerdict:
    if not (isinstance(at(record, "request"), dict) and at(record, "response")):
        raise SetupError('the file should be {"request": {...}, "response": {...}}')
    parts = _parts_of(record["response"])
    endpoint = endpoint_for(record["request"])
    receipt = _receipt_in(parts)
    body = _body_of(record["request"], endpoint.body)
    loaded = _load(receipt, host, source)
    verdict = _compare(loaded, receipt, body, endpoint.renderer, endpoint.renderer.claims_in(parts))
    if not verdict.matches and receipt.grammar not in (None, grammar_version()):
        raise SetupError("it differs under this version of llguidance; install the receipt's")
    return verdict


def _compare(
    loaded: LoadedModel,
    receipt: _Receipt,
    body: Body,
    renderer: type[ResponseRenderer[Any]],
    stated: ResponseClaims,
) -> ReceiptVerdict:
    try:
        generation = replace(body.generation(), drawn_seed=receipt.seed, today=receipt.date)
        reply = _recompute(loaded, generation, receipt.output_token_ids)
    except GrammarError:
        raise SetupError("the request's schema is too complex to follow here") from None
    except RequestError as error:
        return ReceiptVerdict([f"the model refuses the request: {error}"], 0)

    choices = list(reply.choices.values())
    outputs = [choice.tokens for choice in choices]
    ours = make_receipt({}, generation, outputs, [choice.digest for choice in choices])
    usage = reply.usage or Usage()
    said = None
    if len(choices) == generation.choice_count:
        said = renderer.claims_in([renderer("", body, generation).whole(choices, usage)]).said
    checks = {
        "the logits": ours["digest"] == receipt.digest,
        "the tokens": outputs == receipt.output_token_ids,
        "the choices": said == stated.said,
        "the token counts": stated.counts <= {(usage.prompt_tokens, usage.completion_tokens)},
    }
    differences = [f"{name} differ" for name, holds in checks.items() if not holds]
    return ReceiptVerdict(differences, usage.completion_tokens)


def _recompute(
    loaded: LoadedModel, generation: Generation, outputs: list[list[int]]
) -> GeneratedReply:
    claimed = {i: Delta(i, finish="stop", tokens=tokens) for i, tokens in enumerate(outputs)}
    choices = make_choices(loaded, passing_domain(""), generation)
    again = Recomputation(loaded, generation, choices, claimed)
    for _ in again.steps():
        pass
    assert again.reply is not None
    return again.reply


def _parts_of(response: Any) -> list[Any]:
    """A response whole, or a stream: as a list of its chunks, or as its text."""
    if not isinstance(response, str):
        return response if isinstance(response, list) else [response]
    try:
        # Each of our events is one line, and the blank ones may have been lost in saving it.
        lines = [
            one for event in sse.events_in(f"{response}\n\n") for one in event.data.split("\n")
        ]
        return [json.loads(one) for one in lines or [response] if one.strip() != sse.END_OF_STREAM]
    except (ValueError, RecursionError) as error:
        raise SetupError(f"the response is neither JSON nor a stream of it: {error}") from error


def _receipt_in(parts: list[Any]) -> _Receipt:
    stated = at(parts[-1], "receipt") if parts else None
    if not isinstance(stated, dict):
        raise SetupError("the response has no receipt; only finished, embedded responses have one")
    _require_version("format", stated.get("format", RECEIPT_FORMAT), RECEIPT_FORMAT)
    try:
        return _Receipt.model_validate(stated)
    except ValidationError as error:
        problem = error.errors()[0]
        raise SetupError(
            f"the receipt's {problem['loc'][0]} is unusable: {problem['msg']}"
        ) from error


def _require_version(name: str, stated: object, ours: int) -> None:
    if stated != ours:
        raise SetupError(f"the receipt's {name} is not version {ours}; use a Partywall that has it")


def _body_of(request: Json, kind: type[Body]) -> Body:
    try:
        return parse_body(request, kind)
    except RequestError as error:
        raise SetupError(f"the request is not as it was sent: {error}") from error


def _load(receipt: _Receipt, host: Host, source: str | None) -> LoadedModel:
    revision = None if source else receipt.revision
    config = EmbeddedConfig(
        source=source or receipt.source, revision=revision, weights=receipt.weights
    )
    try:
        loaded = load_model(config.source or "", config, host, reserved_pages=0)
    except SetupError as error:
        raise SetupError(f"{error}; name a copy of the model with --model") from error
    for name, ours in loaded.provenance["hashes"].items():
        if receipt.hashes.get(name) != ours:
            raise SetupError(f"the receipt does not name the {name} of {config.source}")
    _require_version("arithmetic", receipt.arithmetic, loaded.provenance["arithmetic"])
    return loaded
