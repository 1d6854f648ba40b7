"""`partywall lab`. Its server leaks on purpose, so it listens only on loopback."""

import shlex
import signal
import sys
from typing import Annotated

import typer

from partywall.cli.common import report_all
from partywall.errors import SetupError
from partywall.lab import LAB_MODEL


def lab(
    fault: Annotated[str | None, typer.Argument(help="Without one, they are listed.")] = None,
    model: Annotated[str, typer.Option(help="A hub id or a folder.")] = LAB_MODEL,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 0,
    admin_port: Annotated[int, typer.Option(min=0, max=65535, help="For its console.")] = 0,
) -> None:
    """Run a throwaway server on loopback that leaks on purpose, to try the audit on."""
    from partywall.lab.fault_list import FAULTS, find_fault
    from partywall.lab.lab_model import GRAFT_NOTICE, is_grafted
    from partywall.lab.lab_server import LabConsole, open_lab

    if fault is None:
        report_all(
            [{"fault": f.name, "what it does": f.summary} for f in FAULTS.values()], "", False
        )
        return
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    planted = find_fault(fault)()
    notice = f"\n{GRAFT_NOTICE}" if is_grafted(planted, model) else ""
    if port and port == admin_port:
        raise SetupError("--admin-port must differ from --port")
    console = LabConsole.at(admin_port)
    with open_lab(planted, model, port, console=console) as setup:
        command = ["partywall", "audit", "--base-url", setup.base_url, "--model", model]
        text = (
            f"This server leaks on purpose. {planted.summary}{notice}\n\n"
            f"  export PARTYWALL_KEY_A={setup.keys['victim']}\n"
            f"  export PARTYWALL_KEY_B={setup.keys['bystander']}\n"
            f"  {shlex.join(command)} --own-server\n\n{console}"
        )
        setup.server.run(lambda: print(text, flush=True))
