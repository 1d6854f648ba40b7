"""Checks a saved response against its receipt. It needs the weights, and no server."""

import datetime
import json
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from partywall.audit.reading import at, items
from partywall.config import EmbeddedConfig
from partywall.engine import _native
from partywall.errors import RequestError, SetupError
from partywall.gateway.bodies import parse_body
from partywall.gateway.openai.requests import ChatBody, CompletionBody, TextBody
from partywall.gateway.openai.wording import ChatWording, Json, TextWording
from partywall.runtimes.embedded.loading import Host, LoadedModel, load_model
from partywall.runtimes.embedded.provenance import RECEIPT_FORMAT, make_receipt
from partywall.runtimes.embedded.recompute import Recomputed, recompute
from partywall.runtimes.protocol import Delta, Generation, Usage

_MESSAGE_TEXTS = ("content", "reasoning_content", "refusal")


class _Receipt(BaseModel):
    format: int
    arithmetic: int
    source: Annotated[str, Field(min_length=1, pattern=r"^[^\x00-\x1f]*$")]
    revision: Annotated[str, Field(pattern=r"^\w+$")] | None
    weights: Literal["bf16"]
    hashes: dict[str, str]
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


def verify(record: Any, host: Host, source: str | None = None) -> Verdict:
    """Raises SetupError when something that it needs is lacking. That is never a mismatch."""
    if not (isinstance(at(record, "request"), dict) and at(record, "response")):
        raise SetupError('the file should be {"request": {...}, "response": {...}}')
    parts = _parts_of(record["response"])
    receipt, body = _receipt_in(parts), _body_of(record["request"])
    loaded = _load(receipt, host, source)
    claimed = {
        i: Delta(i, "", [], "stop", tokens=t) for i, t in enumerate(receipt.output_token_ids)
    }
    try:
        generation = replace(body.generation(), drawn_seed=receipt.seed, today=receipt.date)
        result = _run(loaded, generation, claimed)
    except RequestError as error:
        return Verdict([f"the model refuses the request: {error}"], 0)

    deltas = list(result.choices.values())
    outputs = [list(delta.tokens) for delta in deltas]
    ours = make_receipt({}, generation, outputs, [delta.digest for delta in deltas])
    usage = Usage(result.prompt_tokens, sum(map(len, outputs)), 0)
    words = ChatWording if isinstance(body, ChatBody) else TextWording
    expected = words("", body.model, logprobs=generation.options.top_logprobs is not None)
    checks = {
        "the logits": ours["digest"] == receipt.digest,
        "the tokens": outputs == receipt.output_token_ids,
        "the choices": len(deltas) == len(generation.prompts) * generation.choices
        and _choices_in([expected.whole(deltas, usage)]) == _choices_in(parts),
        "the token counts": _counts_in(parts) <= {(usage.prompt_tokens, usage.completion_tokens)},
    }
    differences = [f"{name} differ" for name, holds in checks.items() if not holds]
    return Verdict(differences, usage.completion_tokens)


def _run(loaded: LoadedModel, generation: Generation, claimed: dict[int, Delta]) -> Recomputed:
    steps = recompute(loaded, generation, claimed)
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


def _body_of(request: Json) -> CompletionBody:
    try:
        return parse_body(request, ChatBody if "messages" in request else TextBody)
    except RequestError as error:
        raise SetupError(f"the request is not as it was sent: {error}") from error


def _load(receipt: _Receipt, host: Host, source: str | None) -> LoadedModel:
    revision = None if source else receipt.revision
    config = EmbeddedConfig(source=source or receipt.source, revision=revision)
    try:
        loaded = load_model(config.source or "", config, host, reserved_pages=0)
    except SetupError as error:
        raise SetupError(f"{error}; name a copy of the model with --model") from error
    for name, ours in loaded.provenance["hashes"].items():
        if receipt.hashes.get(name) != ours:
            raise SetupError(f"the receipt does not name the {name} of {config.source}")
    return loaded


def _choices_in(parts: list[Any]) -> dict[str, Json]:
    """What each choice says, however it was cut into chunks."""
    choices: dict[str, Json] = {}
    for choice in (choice for part in parts for choice in items(at(part, "choices"))):
        said = choices.setdefault(repr(at(choice, "index")), {})
        message = at(choice, "message") or at(choice, "delta")
        pieces = {name: at(message, name) for name in (*_MESSAGE_TEXTS, "tool_calls")}
        pieces |= {name: at(choice, name) for name in ("text", "finish_reason")}
        if isinstance(logprobs := at(choice, "logprobs"), dict):
            pieces |= {f"logprobs.{name}": value for name, value in logprobs.items()}
        for name, piece in pieces.items():
            if piece:
                said.setdefault(name, []).extend(
                    piece if isinstance(piece, str | list) else [piece]
                )
    return choices


def _counts_in(parts: list[Any]) -> set[tuple[object, ...]]:
    usages = filter(None, (at(part, "usage") for part in parts))
    names = "prompt_tokens", "completion_tokens"
    return {tuple(n if type(n := at(u, name)) is int else None for name in names) for u in usages}
