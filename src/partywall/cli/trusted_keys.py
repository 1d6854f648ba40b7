"""The operator's public keys, as a customer gives them to a check."""

from typing import Annotated

import typer

from partywall.errors import SetupError
from partywall.files import read_text, typed_path

TrustedKeys = Annotated[
    list[str] | None,
    typer.Option(
        "--key",
        metavar="KEY|FILE",
        help="The operator's public key, or a saved /.well-known/partywall.json. Repeatable.",
    ),
]


def read_trusted_keys(given: list[str] | None) -> list[str]:
    from partywall.signing import public_keys_in

    keys = []
    for one in given or []:
        is_a_file = not public_keys_in(one) or typed_path(one).is_file()
        found = public_keys_in(read_text(typed_path(one)) if is_a_file and one.strip() else one)
        if not found:
            raise SetupError("--key takes 64 hex digits, or a file that has such keys")
        keys += found
    return keys


def describe_signer(key: str, *, is_trusted: bool) -> str:
    if is_trusted:
        return f"It is signed by the key that you gave, {key}."
    return f"It is signed by {key}. Anyone can make a key: give the operator's with --key."
