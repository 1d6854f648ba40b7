"""Builds the native code outside the package."""

import subprocess
import sys
from pathlib import Path


def cmake(*arguments):
    program = Path(sys.executable).with_name("cmake")
    result = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
