"""Runs the scripts of install/, each of which puts one program under .peers/."""

import os
import subprocess
from pathlib import Path

PEERS = Path(os.environ.get("PARTYWALL_PEERS", Path(__file__).parents[1] / ".peers"))


def installed(name):
    subprocess.run([Path(__file__).parent / "install" / f"{name}.sh"], check=True)
    return PEERS / name


def made_once(path, write):
    """`write` is given another name, so that nobody sees half a file or folder."""
    if not path.exists():
        partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
        write(partial)
        partial.rename(path)
    return path
