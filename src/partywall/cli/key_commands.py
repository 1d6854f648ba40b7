"""`partywall key`. A key is printed once, when it is made."""

import re
from typing import Annotated

import typer

from partywall.cli.admin_access import (
    AdminUrl,
    admin_at,
    given,
    models_field,
    or_null,
    spell_models,
    warn_of_unknown_models,
)
from partywall.cli.common import AsJson, ConfigFile, Data, report, report_all
from partywall.errors import SetupError

app = typer.Typer(help="Add, rotate and revoke tenants' keys.", no_args_is_help=True)

KeyId = Annotated[str, typer.Argument(metavar="ID", help="As `key list` shows it.")]
Label = Annotated[str | None, typer.Option(help="What it is for. Its tenant sees this too.")]
Expires = Annotated[
    str | None,
    typer.Option(
        "--expires", "--expires-at", metavar="TIME|none", help="As 2027-01-31, or in RFC 3339."
    ),
]
KeyModels = Annotated[
    list[str] | None,
    typer.Option(
        "--models", "--model", metavar="A,B", help="Of its tenant's, only these; or `all`."
    ),
]

_SECONDS_IN = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_ONCE = "The key is shown only this once:"


def _settings(label: str | None, expires: str | None, models: KeyModels) -> dict[str, object]:
    return given(label=label) | or_null(expires_at=expires) | models_field(models)


def _by_id(key: str) -> str:
    """A key itself must not go into a URL, which a proxy would log."""
    from partywall.admin.service import id_or_hash_of

    return id_or_hash_of(key)


@app.command()
def add(
    tenant: Annotated[str, typer.Argument(help="The tenant's name.")],
    label: Label = None,
    expires: Expires = None,
    models: KeyModels = None,
    sha256: Annotated[
        str | None, typer.Option(metavar="HEX", help="Import the key that has this hash.")
    ] = None,
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Give a tenant another key, or import one that it has."""
    settings = _settings(label, expires, models) | given(sha256=sha256)
    with admin_at(admin_url, data, config) as admin:
        key = admin.ask("add_key", name=tenant, **settings)
        warn_of_unknown_models(admin, settings)
    text = f"Added {key['id']} for {tenant}."
    report(key, f"{text} {_ONCE}\n{key['key']}" if key["key"] else text, as_json)


@app.command("list")
def list_keys(
    tenant: Annotated[str | None, typer.Argument(help="Show only this tenant's.")] = None,
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Show the keys' ids and settings. The keys themselves are not stored."""
    with admin_at(admin_url, data, config) as admin:
        is_for_all = tenant is None
        keys = list(
            admin.rows("list_all_keys") if is_for_all else admin.rows("list_keys", name=tenant)
        )
    for key in [] if as_json else keys:
        key["models"] = spell_models(key["models"])
        del key["id"]
    report_all(keys, "There are no keys.", as_json)


@app.command("set")
def set_key(
    key: KeyId,
    label: Label = None,
    expires: Expires = None,
    models: KeyModels = None,
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Change a key's label, expiry or models."""
    settings = _settings(label, expires, models)
    with admin_at(admin_url, data, config) as admin:
        changed = admin.ask("change_key", id=_by_id(key), **settings)
        warn_of_unknown_models(admin, settings)
    report(changed, f"Changed {changed['id']} of {changed['tenant']}.", as_json)


@app.command()
def rotate(
    key: KeyId,
    overlap: Annotated[
        str, typer.Option(help="How long the old key still works, as 90s, 30m, 24h or 7d.")
    ] = "24h",
    label: Label = None,
    expires: Expires = None,
    models: KeyModels = None,
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Make a key's successor, with the same settings unless others are given."""
    if not (span := re.fullmatch(r"([0-9]{1,9}) ?([smhd]?)", overlap.strip().lower())):
        raise SetupError("--overlap should be like 90s, 30m, 24h or 7d")
    seconds = int(span[1]) * _SECONDS_IN[span[2]]
    settings = _settings(label, expires, models)
    with admin_at(admin_url, data, config) as admin:
        new = admin.ask("rotate_key", id=_by_id(key), overlap_seconds=seconds, **settings)
        warn_of_unknown_models(admin, settings)
    old = new["replaces"]
    text = f"{new['id']} replaces {old['id']}, which works until {old['expires_at']}."
    report(new, f"{text} {_ONCE}\n{new['key']}", as_json)


@app.command()
def revoke(
    key: Annotated[str, typer.Argument(help="A key's id, or the key itself.")],
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Stop a key from working."""
    with admin_at(admin_url, data, config) as admin:
        revoked = admin.ask("revoke_key", id=_by_id(key))
    report(revoked, f"Revoked {revoked['key_id']} of {revoked['tenant']}.", as_json)
