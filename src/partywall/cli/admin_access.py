"""Where an administrative command works: on the store, or through a gateway's admin port."""

import getpass
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from partywall.cli.common import data_folder
from partywall.console.admin_addresses import urls_of_gateways
from partywall.errors import InvalidFieldError, SetupError
from partywall.files import read_text

if TYPE_CHECKING:
    from partywall.admin.clients import AdminClient
    from partywall.admin.operations.operation import Document

KEY_VARIABLE = "PARTYWALL_ADMIN_KEY"

AdminUrl = Annotated[
    str | None,
    typer.Option(
        "--admin-url",
        envvar="PARTYWALL_ADMIN_URL",
        metavar="URL",
        help=f"Work through this admin port, with the credential in {KEY_VARIABLE}.",
    ),
]
# Those whose option is not the field's own name.
_OPTIONS = {"expires_at": "--expires", "overlap_seconds": "--overlap", "name": "NAME", "id": "ID"}


@contextmanager
def admin_at(
    url: str | None, data: Path | None, config: Path | None, *, create: bool = False
) -> Iterator["AdminClient"]:
    from partywall.admin.clients import LocalAdmin, RemoteAdmin
    from partywall.admin.service import Actor, open_admin
    from partywall.config import read_config

    try:
        if url:
            _refuse_a_second_store(data, config)
            with closing(RemoteAdmin(url, admin_key(data))) as remote:
                yield remote
        else:
            actor = Actor(f"local:{_user()}")
            with open_admin(data_folder(data), read_config(config), actor, create=create) as admin:
                yield LocalAdmin(admin)
    except InvalidFieldError as error:
        option = _OPTIONS.get(error.field) or f"--{error.field.replace('_', '-')}"
        raise SetupError(f"{option}: {error.reason}") from None


def _refuse_a_second_store(data: Path | None, config: Path | None) -> None:
    """With a URL from the environment, the command might change another store than was meant."""
    for given, name in ((data, "data"), (config, "config")):
        if given and given != Path(os.environ.get(f"PARTYWALL_{name.upper()}", "")):
            raise SetupError(f"give --{name} or --admin-url (or PARTYWALL_ADMIN_URL), and not both")


def gateways_meant(urls: list[str] | None, data: Path | None, config: Path | None) -> list[str]:
    """For a command that only a running gateway can answer. Raises SetupError."""
    if urls and config:
        raise SetupError("give --admin-url or --config, and not both; a gateway reads its own file")
    return urls or urls_of_gateways(data_folder(data), config)


def admin_key(data: Path | None, *, or_from_the_folder: bool = False) -> str:
    """It is never an option, which any user of the machine could read."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not key and or_from_the_folder:
        return read_text(data_folder(data) / "admin.key").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise SetupError(f"--admin-url needs a credential's key in {KEY_VARIABLE}")
    return key


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return str(os.getuid())


def print_document(document: "Document") -> None:
    sys.stdout.writelines(document.pieces)
    for note in document.notes:
        print(f"partywall: {note}", file=sys.stderr)


def given(**fields: object) -> dict[str, object]:
    """Only those whose options were given."""
    return {name: value for name, value in fields.items() if value is not None}


def or_null(**fields: str | None) -> dict[str, object]:
    """The same, where the word `none` removes a setting."""
    return {name: None if text == "none" else text for name, text in given(**fields).items()}


def models_field(names: list[str] | None) -> dict[str, object]:
    if not names:
        return {}
    names = [name.strip() for one in names for name in one.split(",")]
    if not all(name and name.isprintable() for name in names):
        raise SetupError("--models takes names with commas between them, `all` or `none`")
    return {"models": None if names == ["all"] else [] if names == ["none"] else names}


def warn_of_unknown_models(admin: "AdminClient", settings: dict[str, object]) -> None:
    if isinstance(names := settings.get("models"), list):
        known = {model["name"] for model in admin.rows("list_models")}
        for name in (name for name in names if name not in known):
            print(f"partywall: warning: there is no model {name!r} at present", file=sys.stderr)


def spell_models(models: list[str] | None) -> str:
    return "all" if models is None else ",".join(models) or "none"
