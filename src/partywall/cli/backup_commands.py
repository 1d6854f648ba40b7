"""`partywall backup` and `restore`. They need the data folder, since a backup holds its keys."""

from pathlib import Path
from typing import Annotated

import typer

from partywall.cli.common import AsJson, ConfigFile, Data, data_folder, report
from partywall.files import typed_path


def backup(
    file: Annotated[Path, typer.Argument(help="A new file. Keep it as secret as the data folder.")],
    data: Data = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Copy the store and the keys, as of one moment. Gateways may go on serving."""
    from partywall.admin.backups import back_up
    from partywall.config import read_config

    made = back_up(data_folder(data), read_config(config).database, typed_path(file))
    report(made, f"Wrote {made['file']}, with the ledger up to {made['head']}.", as_json)


def restore(
    file: Annotated[Path, typer.Argument(help="What `partywall backup` wrote.")],
    data: Data = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Restore a backup into an empty data folder, and the config's database if it names one."""
    from partywall.admin.backups import restore_from
    from partywall.config import read_config

    made = restore_from(typed_path(file), data_folder(data), read_config(config).database)
    ledger = f"is ALTERED: {made['cause']}" if made["cause"] else "verifies"
    report(made, f"Restored the backup of {made['taken']}. Its ledger {ledger}.", as_json)
    raise typer.Exit(1 if made["cause"] else 0)
