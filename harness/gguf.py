"""GGUF files, as llama.cpp's own converter and quantiser write them."""

import json
import subprocess
import sys
from pathlib import Path

from harness.installing import PEERS, installed, made_once
from harness.models import SMALL, folder_of

# The converter takes seconds to start, so one process runs it for all.
_CONVERT_EACH = """
import json, runpy, sys
folder, jobs = sys.argv[1], json.loads(sys.argv[2])
sys.path.insert(0, folder)
for job in jobs:
    sys.argv[1:] = job
    try:
        runpy.run_path(f"{folder}/convert_hf_to_gguf.py", run_name="__main__")
    except SystemExit as end:
        assert not end.code, job
"""


def convert(*jobs):
    """Each job is a checkpoint's folder, the file to write, and any of the converter's flags."""
    lines = [list(map(str, [folder, "--outfile", *rest])) for folder, *rest in jobs]
    _run(sys.executable, "-c", _CONVERT_EACH, installed("llamacpp-source"), json.dumps(lines))


def llamacpp_tool(name, *arguments):
    _run(installed("llamacpp") / "bin" / name, *arguments)


def quantised(whole, kind):
    """A file beside `whole`. `kind` is one of llama-quantize's, such as Q4_0 or Q4_K_M."""
    path = whole.with_name(f"{whole.stem.removesuffix('-bf16')}-{kind.lower()}.gguf")
    return made_once(path, lambda file: llamacpp_tool("llama-quantize", whole, file, kind))


def gguf_of(model=SMALL, weights="bf16"):
    """The same model, in llama.cpp's format."""
    name = f"{Path(model).name}-{weights}.gguf"
    path = (model if isinstance(model, Path) else PEERS) / name
    if weights not in ("f32", "bf16", "q8_0"):  # which is all that the converter writes
        return quantised(gguf_of(model), weights)
    return made_once(
        path, lambda file: convert((folder_of(str(model)), file, "--outtype", weights))
    )


def _run(*command):
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    assert result.returncode == 0, result.stderr[-4000:]
