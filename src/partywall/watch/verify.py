"""Checks a saved response against its receipt. It needs the weights, and no server."""

import datetime
import json
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from partywall.audit.reading import at
from partywall.config import EmbeddedConfig
from partywall.engine import _native
from partywall.engine.constraint import GrammarError, grammar_version
from partywall.engine.options import Weights
from partywall.errors import RequestError, SetupError
from partywall.gateway.bodies import parse_body
from partywall.gateway.fields import Body
from partywall.isolation.domain import passing_domain
from partywall.runtimes.embedded.choice import make_choices
from partywall.runtimes.embedded.loading import Host, LoadedModel, load_model
from partywall.runtimes.embedded.provenance import RECEIPT_FORMAT, make_receipt
from partywall.runtimes.embedded.recompute import Recomputed, recompute
from partywall.runtimes.form import Json
from partywall.runtimes.protocol import Delta, Generation, Usage
from partywall.watch.claims import Api, Claims, api_of


class _Receipt(BaseModel):
    format: int
    arithmetic: int
    source: Annotated[str, Field(min_length=1, pattern=r"^[^\x00-\x1f]*$")]
    revision: Annotated[str, Field(pattern=r"^\w+$")] | None
    weights: Weights
    hashes: dict[str, str]
    grammar: str | None = None
    seed: int
    date: datetime.date
    output_token_ids: list[list[int]]
    digest: str


@dataclass(frozen=True)
class Verdict:
    differences: list[str]
    tokens: int

    @property
    def matches(self) -> bool:
        return not self.differences

    def to_json(self) -> Json:
        return {"match": self.matches, "differences": self.differences}


def verify(record: Any, host: Host, source: str | None = None) -> Verdict:
    """Raises SetupError when something that it needs is lacking. That is never a mismatch."""
    if not (isinstance(at(record, "request"), dict) and at(record, "response")):
        raise SetupError('the file should be {"request": {...}, "response": {...}}')
    parts = _parts_of(record["response"])
    api = api_of(record["request"])
    receipt, body = _receipt_in(parts), _body_of(record["request"], api.words.body_type)
    verdict = _compare(_load(receipt, host, source), receipt, body, api, api.claims_in(parts))
    if not verdict.matches and receipt.grammar not in (None, grammar_version()):
        raise SetupError("it differs under this version of llguidance; install the receipt's")
    return verdict


def _compare(
    loaded: LoadedModel, receipt: _Receipt, body: Body, api: Api, stated: Claims
) -> Verdict:
    claimed = {
        i: Delta(i, "", [], "stop", tokens=t) for i, t in enumerate(receipt.output_token_ids)
    }
    try:
        generation = replace(body.generation(), drawn_seed=receipt.seed, today=receipt.date)
        result = _run(loaded, generation, claimed)
    except GrammarError:
        raise SetupError("the request's schema is too complex to follow here") from None
    except RequestError as error:
        return Verdict([f"the model refuses the request: {error}"], 0)

    deltas = list(result.choices.values())
    outputs = [list(delta.tokens) for delta in deltas]
    ours = make_receipt({}, generation, outputs, [delta.digest for delta in deltas])
    usage = Usage(result.prompt_tokens, sum(map(len, outputs)), 0)
    whole = len(deltas) == len(generation.prompts) * generation.choices
    expected = (
        api.claims_in([api.words("", body, generation).whole(deltas, usage)]) if whole else None
    )
    checks = {
        "the logits": ours["digest"] == receipt.digest,
        "the tokens": outputs == receipt.output_token_ids,
        "the choices": expected is not None and expected.said == stated.said,
        "the token counts": stated.counts <= {(usage.prompt_tokens, usage.completion_tokens)},
    }
    differences = [f"{name} differ" for name, holds in checks.items() if not holds]
    return Verdict(differences, usage.completion_tokens)


def _run(loaded: LoadedModel, generation: Generation, claimed: dict[int, Delta]) -> Recomputed:
    choices = make_choices(loaded, passing_domain(""), generation)
    steps = recompute(loaded, generation, choices, claimed)
    try:
        while True:
            next(steps)
    except StopIteration as end:
        result: Recomputed = end.value
    return result


def _parts_of(response: Any) -> list[Any]:
    """A response whole, or a stream: as a list of its chunks, or as its text."""
    if not isinstance(response, str):
        return response if isinstance(response, list) else [response]
    events = [line[5:].strip() for line in response.split("\n") if line.startswith("data:")]
    try:
        return [json.loads(event) for event in events or [response] if event != "[DONE]"]
    except (ValueError, RecursionError) as error:
        raise SetupError(f"the response is neither JSON nor a stream of it: {error}") from error


def _receipt_in(parts: list[Any]) -> _Receipt:
    stated = at(parts[-1], "receipt") if parts else None
    if not isinstance(stated, dict):
        raise SetupError("the response has no receipt; only finished, embedded responses have one")
    for name, ours in (("format", RECEIPT_FORMAT), ("arithmetic", _native.ARITHMETIC_VERSION)):
        if stated.get(name, ours) != ours:
            raise SetupError(
                f"the receipt's {name} is not version {ours}; use a Partywall that has it"
            )
    try:
        return _Receipt.model_validate(stated)
    except ValidationError as error:
        problem = error.errors()[0]
        raise SetupError(
            f"the receipt's {problem['loc'][0]} is unusable: {problem['msg']}"
        ) from error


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
    return loaded
