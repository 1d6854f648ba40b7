"""What this machine is, and the most that it can do."""

import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple


class Limits(NamedTuple):
    multiply_adds: float  # a second, in 16 bits
    byte_multiply_adds: float
    nibble_multiply_adds: float
    bandwidth: float  # bytes a second


def cpu_name():
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else "Unknown CPU"


def measure_limits(threads, avx2_only):
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "limits")
        source = Path(__file__).with_name("limits.cpp")
        flags = ["-std=c++20", "-O2", "-pthread", "-mavx2" if avx2_only else "-march=native"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", program], check=True)
        return Limits(*map(float, subprocess.check_output([program, str(threads)]).split()))
