"""`partywall evidence`. Checking needs only the file, and exits with 1 only if it was altered."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from partywall.cli.admin_access import AdminUrl, admin_at, given, print_document
from partywall.cli.common import AsJson, ConfigFile, Data, MonthOption, report
from partywall.cli.trusted_keys import TrustedKeys, describe_signer, read_trusted_keys
from partywall.files import NotTextError, read_text
from partywall.json_values import Json

app = typer.Typer(help="Export and check a tenant's signed month.", no_args_is_help=True)

_MOST_LISTED = 20


@app.command()
def export(
    tenant: Annotated[str, typer.Argument(help="The tenant's name.")],
    month: MonthOption = None,
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
) -> None:
    """Print the file that the tenant can also get for itself."""
    with admin_at(admin_url, data, config) as admin:
        print_document(admin.document("evidence", name=tenant, **given(month=month)))


@app.command()
def verify(
    file: Annotated[Path, typer.Argument(help="From /v1/account/evidence.")],
    key: TrustedKeys = None,
    as_json: AsJson = False,
) -> None:
    """Check its signature, and sum it up. The exit status is 0 if intact, and 1 if altered."""
    from partywall.evidence_file import altered, check_evidence

    keys = read_trusted_keys(key)
    try:
        result = check_evidence(read_text(file), keys)
    except NotTextError:
        result = altered("it is not text")
    if not result["intact"]:
        report(result, f"ALTERED: {result['cause']}.", as_json)
        raise typer.Exit(1)
    # With no trusted key, anyone may have written it, and a terminal obeys control characters.
    report(result, "\n".join(ascii(line)[1:-1] for line in _summary(result)), as_json)


def _summary(result: Json) -> Iterator[str]:
    yield "Intact: the evidence of {tenant} for {month}, as of {issued}.".format_map(result)
    yield describe_signer(result["key"], is_trusted=result["key_is_trusted"])
    yield f"Requests: {result['requests']}. Their protection: {_counts(result['protection'])}."
    yield f"Replies that were computed again: {_counts(result['replays'])}."
    yield f"Gaps in the checks: {len(result['gaps']) or 'none'}."
    for gap in result["gaps"][:_MOST_LISTED]:
        place = f", on {gap['model']}" if "model" in gap else ""
        yield f"  {gap.get('from')} to {gap.get('until')}{place}: {gap.get('cause')}."
    yield f"Incidents: {len(result['incidents']) or 'none'}."
    for one in result["incidents"][:_MOST_LISTED]:
        told = "a notice" if one.get("notices") else "no notice"
        yield f"  {one.get('id')}, in {one.get('model') or 'the gateway'}, with {told}."


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items()) or "none"
