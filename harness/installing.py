"""Runs the scripts of install/, each of which puts one program under .peers/."""

import os
import subprocess
from pathlib import Path

PEERS = Path(os.environ.get("PARTYWALL_PEERS", Path(__file__).parents[1] / ".peers"))


def installed(name):
    subprocess.run([Path(__file__).parent / "install" / f"{name}.sh"], check=True)
    return PEERS / name
