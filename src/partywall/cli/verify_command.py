"""`partywall verify`. It exits with 1 only for a mismatch, and never for an error."""

import json
import os
import re
from pathlib import Path
from typing import Annotated

import typer

from partywall.cli.common import AsJson, ConfigFile, Data, report
from partywall.errors import SetupError, describe_without_content
from partywall.files import read_text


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
    data: Data = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Recompute a response, to show that nothing but its request shaped it.

    The exit status is 0 for a match, 1 for a mismatch, and 2 if it could not be checked.
    """
    from partywall.config import read_config
    from partywall.receipt_check import check_receipt
    from partywall.runtimes.embedded.loading import this_host

    read_config(config)
    try:
        record = json.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{file} is not valid JSON: {error}") from error
    if response:
        record = {"request": record, "response": read_text(response)}
    try:
        verdict = check_receipt(record, this_host(os.environ.get("PARTYWALL_ISA")), model)
    except SetupError:
        raise
    except Exception as error:  # left alone, it would exit with the status that means a mismatch
        raise SetupError(
            f"{file} could not be checked: {describe_without_content(error)}"
        ) from None
    others = ", ".join(sorted({re.split(r"[.\[]", place)[0] for place in verdict.fields}))
    text = (
        f"Match: all {verdict.tokens} tokens follow from the request and the model alone.\n"
        f"Compared: the logits, the tokens, all that was said, and {others or 'nothing else'}.\n"
        f"Not compared: {', '.join(['ids', 'times', 'cached_tokens', *map(ascii, verdict.added)])}."
    )
    if not verdict.matches:
        text = f"MISMATCH: {'; '.join(verdict.differences)}."
    report(verdict.to_json(), text, as_json)
    raise typer.Exit(0 if verdict.matches else 1)
