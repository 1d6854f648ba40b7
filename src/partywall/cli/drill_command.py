"""`partywall drill`. It never touches the operator's own data or config."""

import json
import logging
import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from partywall.cli.common import AsJson
from partywall.errors import SetupError
from partywall.json_values import Json
from partywall.lab import LAB_MODEL

if TYPE_CHECKING:
    from partywall.lab.drill import Audience

_Engine = Literal["sglang", "vllm"]
# So that a script can pass the same flags to every command.
_Untouched = Annotated[Path | None, typer.Option(help="Accepted, and neither read nor written.")]


def drill(
    fault: Annotated[
        str | None, typer.Option(help="One that `partywall lab` lists. Default: the first.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Each fault that fits the model.")] = False,
    model: Annotated[str, typer.Option(help="A hub id or a folder.")] = LAB_MODEL,
    engine: Annotated[
        _Engine | None,
        typer.Option(help="Plant the fault in this real engine, without and then with the guard."),
    ] = None,
    engine_python: Annotated[
        Path | None,
        typer.Option(help="The interpreter of an environment that has it. Default: this one."),
    ] = None,
    console: Annotated[
        bool, typer.Option("--console", help="Show it in the console, and wait at each stage.")
    ] = False,
    admin_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="The console's. Default: a free one.")
    ] = None,
    data: _Untouched = None,
    config: _Untouched = None,
    as_json: AsJson = False,
) -> None:
    """Rehearse an incident on a throwaway server. Your own data and config are not touched."""
    from partywall.lab.drill import Audience
    from partywall.lab.lab_server import LabConsole

    def say(text: str) -> None:
        print(text, file=sys.stderr if as_json else sys.stdout, flush=True)

    def pause(text: str) -> None:
        say(f"  >> {text} Press Enter to go on.")
        sys.stdin.readline()

    if admin_port is not None and not console:
        raise SetupError("--admin-port needs --console")
    if every and fault:
        raise SetupError("give --fault or --all, and not both")
    if engine_python and not engine:
        raise SetupError("--engine-python needs --engine sglang or --engine vllm")
    logging.disable()  # the narration says it all
    # An engine is in a process group of its own, so it must be ended on the way out.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    audience = Audience(say)
    if console:
        audience = Audience(say, LabConsole.at(admin_port or 0), pause)
        say(str(audience.console))
    if engine:
        python = engine_python or Path(sys.executable)
        report = _on_a_real_engine(engine, python, fault, every, model, audience)
    else:
        report = _on_the_embedded_engine(fault, every, model, audience)
    caught = sum(outcome["caught"] for outcome in report["faults"])
    say(f"\nCaught {caught} of {len(report['faults'])}.")
    if as_json:
        print(json.dumps(report))
    raise typer.Exit(0 if caught == len(report["faults"]) else 1)


def _on_the_embedded_engine(
    fault: str | None, every: bool, model: str, audience: "Audience"
) -> Json:
    from partywall.lab import drill
    from partywall.lab.fault_list import FAULTS, find_fault
    from partywall.lab.lab_model import misfit, require_a_fit

    say = audience.say
    if every:
        skipped = {name: why for name, kind in FAULTS.items() if (why := misfit(kind(), model))}
        faults = [kind() for name, kind in FAULTS.items() if name not in skipped]
    else:
        skipped = {}
        faults = [find_fault(fault or next(iter(FAULTS)))()]
        require_a_fit(faults[0], model)
    say(
        f"This drill replays {drill.REPLAY_SHARE:.0%} of responses. After the leak, the sentinel's "
        f"quick probes run for {drill.SENTINEL_SHARE:.0%} of the time. The defaults are 5% and 1%."
    )
    for why in skipped.values():
        say(f"Skipped: {why}.")
    shares = {"replay_share": drill.REPLAY_SHARE, "sentinel_share": drill.SENTINEL_SHARE}
    outcomes = [asdict(drill.drill(one, model, audience)) for one in faults]
    return {**shares, "faults": outcomes, "skipped": list(skipped)}


def _on_a_real_engine(
    engine: _Engine, python: Path, fault: str | None, every: bool, model: str, audience: "Audience"
) -> Json:
    from partywall.lab.engine_drill import EngineDrill
    from partywall.lab.engine_plugin.planter import ENGINE_FAULTS

    if fault and fault not in ENGINE_FAULTS:
        raise SetupError(f"with --engine, the fault can be {', '.join(ENGINE_FAULTS)}")
    faults = list(ENGINE_FAULTS) if every else [fault or next(iter(ENGINE_FAULTS))]
    outcomes = EngineDrill(engine, python, model, audience).run(faults)
    return {"engine": engine, "faults": list(map(asdict, outcomes))}
