"""`partywall verify`. It exits with 1 only for a mismatch, and never for an error."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from partywall.cli.common import AsJson, ConfigFile, Data, report
from partywall.cli.trusted_keys import TrustedKeys, describe_signer, read_trusted_keys
from partywall.errors import SetupError, describe_without_content
from partywall.files import read_text
from partywall.times import timestamp

if TYPE_CHECKING:
    from partywall.receipt_check import ReceiptVerdict
    from partywall.receipt_replay import Replayed

_RESULTS = {"embed": "the vectors", "rank": "the scores"}


def verify(
    file: Annotated[
        Path, typer.Argument(help='The request; or alone, {"request": ..., "response": ...}.')
    ],
    response: Annotated[
        Path | None, typer.Argument(help="The response as it came: JSON, or a stream's text.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="A copy of the model, if the receipt's source is not here.")
    ] = None,
    key: TrustedKeys = None,
    data: Data = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Check a response's signature, and recompute it to show that only its request shaped it.

    The exit status is 0 for a match, 1 for a mismatch, and 2 if it could not be checked.
    """
    from partywall.config import read_config
    from partywall.receipt_check import check_receipt
    from partywall.runtimes.embedded.loading import this_host

    read_config(config)
    keys = read_trusted_keys(key)
    try:
        record = json.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{file} is not valid JSON: {error}") from error
    if response:
        record = {"request": record, "response": read_text(response)}
    try:
        verdict = check_receipt(record, this_host(os.environ.get("PARTYWALL_ISA")), model, keys)
        lines = [ascii(line)[1:-1] for line in _in_plain_words(verdict)]  # it may quote a forgery
    except SetupError:
        raise
    except Exception as error:  # left alone, it would exit with the status that means a mismatch
        raise SetupError(
            f"{file} could not be checked: {describe_without_content(error)}"
        ) from None
    report(verdict.to_json(), "\n".join(lines), as_json)
    raise typer.Exit(0 if verdict.matches else 1)


def _in_plain_words(verdict: "ReceiptVerdict") -> Iterator[str]:
    if not verdict.matches:
        yield f"MISMATCH: {'; '.join(verdict.differences)}."
        return
    if replayed := verdict.replayed:
        results = _RESULTS.get(verdict.task)
        made = results or f"all {replayed.tokens} tokens"
        yield f"Match: {made} follow from the request and the model alone."
        is_signed = bool(verdict.signed and not verdict.was_joined)
        compared = results or "the logits, the tokens, all that was said"
        yield from _what_was_recomputed(replayed, compared, is_signed=is_signed)
    else:
        yield "Match: the request and the response are the ones that were signed."
        yield f"Not recomputed: {verdict.why_not_replayed}."
        yield "So this shows what the signer states, and not that nothing else shaped the reply."
    if (signed := verdict.signed) is None:
        yield "It is not signed, so nothing ties it to an operator, a tenant or a model's name."
        return
    yield (
        f"Signature checked: {signed['model']} answered {signed['tenant']} at "
        f"{timestamp(signed['time'])}, with the protection `{signed['protection']}`."
    )
    yield describe_signer(signed["key"], is_trusted=signed["key_is_trusted"])
    if verdict.was_joined:
        yield "Its chunks were joined, so the signature was checked for the request alone."


def _what_was_recomputed(replayed: "Replayed", compared: str, *, is_signed: bool) -> Iterator[str]:
    weights = replayed.weights or {}
    revision = f" at {weights['revision']}" if weights["revision"] else ""
    yield (
        f"Recomputed with {weights['source']}{revision}, in {weights['weights']}, "
        f"whose BLAKE3 is {weights['blake3']}."
    )
    others = ", ".join(sorted({re.split(r"[.\[]", place)[0] for place in replayed.fields}))
    yield f"Compared: {compared}, and {others or 'nothing else'}."
    if unchecked := [*([] if is_signed else ["ids", "times", "cached_tokens"]), *replayed.added]:
        yield f"Not compared: {', '.join(unchecked)}."
