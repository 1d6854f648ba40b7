"""`partywall drill`. It never touches the operator's own data or config."""

import json
import logging
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from partywall.cli.common import AsJson
from partywall.cli.lab_command import LAB_MODEL
from partywall.errors import SetupError

# So that a script can pass the same flags to every command.
_Untouched = Annotated[Path | None, typer.Option(help="Accepted, and neither read nor written.")]


def drill(
    fault: Annotated[
        str | None, typer.Option(help="One that `partywall lab` lists. Default: the first.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Each fault in turn.")] = False,
    model: Annotated[str, typer.Option(help="A hub id or a folder.")] = LAB_MODEL,
    data: _Untouched = None,
    config: _Untouched = None,
    as_json: AsJson = False,
) -> None:
    """Rehearse an incident on a throwaway server. Your own data and config are not touched."""
    from partywall.lab import drill
    from partywall.lab.fault_list import FAULTS, find_fault

    def say(text: str) -> None:
        print(text, file=sys.stderr if as_json else sys.stdout, flush=True)

    if every and fault:
        raise SetupError("give --fault or --all, and not both")
    faults = list(FAULTS.values()) if every else [find_fault(fault or next(iter(FAULTS)))]
    logging.disable()  # the narration says it all
    say(
        f"This drill replays {drill.REPLAY_SHARE:.0%} of responses. After the leak, the sentinel's "
        f"quick probes run for {drill.SENTINEL_SHARE:.0%} of the time. The defaults are 5% and 1%."
    )
    outcomes = [drill.drill(one(), model, say) for one in faults]
    caught = sum(outcome.caught for outcome in outcomes)
    say(f"\nCaught {caught} of {len(outcomes)}.")
    if as_json:
        shares = {"replay_share": drill.REPLAY_SHARE, "sentinel_share": drill.SENTINEL_SHARE}
        print(json.dumps({**shares, "faults": list(map(asdict, outcomes))}))
    raise typer.Exit(0 if caught == len(outcomes) else 1)
