"""`partywall status`: what the console's overview says, for a terminal or a health check."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from partywall.cli.admin_access import AdminUrl, admin_key, gateways_meant
from partywall.cli.common import AsJson, Data, report
from partywall.json_values import Json


def status(
    data: Data = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Ask a gateway that reads this file.")
    ] = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Ask a running gateway what is wrong. If anything is, the exit status is 1."""
    from partywall.admin.clients import RemoteAdmin

    url = gateways_meant([admin_url] if admin_url else None, data, config)[0]
    with closing(RemoteAdmin(url, admin_key(data, or_from_the_folder=True))) as gateway:
        found = gateway.ask("status")
    report(found, _in_words(found), as_json)
    raise typer.Exit(0 if found["ok"] else 1)


def _in_words(found: Json) -> str:
    lines = [f"{found['gateway']}: {'nothing' if found['ok'] else 'something'} is wrong."]
    for one in found["problems"]:
        lines += ["", f"{one['level'].upper()}: {one['text']}", f"  {one['next']}"]
    hour = found["last_hour"]
    lines += ["", "In its last hour: {requests} requests, of which {failed} failed.".format(**hour)]
    if hour["median_ms"]:
        lines.append("Half took up to {median_ms} ms, and 95% up to {p95_ms}.".format(**hour))
    return "\n".join(lines)
