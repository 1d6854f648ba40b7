"""How to start a real SGLang or vLLM on loopback, from an environment of its own."""

import os
import shutil
import subprocess
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from partywall.errors import SetupError
from partywall.lab.engine_plugin.planter import SWITCH

Engine = Literal["sglang", "vllm"]

_PLUGIN = "partywall_lab"
_GROUPS = {"sglang": "sglang.srt.plugins", "vllm": "vllm.general_plugins"}
# It is there only in a checkout.
_GUARD_SOURCE = Path(__file__).parents[3] / "guard"
_LOOPBACK_ONLY = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


class Launch(NamedTuple):
    command: list[str]
    env: dict[str, str]  # to add to this process's own


def launch_of(engine: Engine, python: Path, model: Path, name: str, *, gpu: bool = False) -> Launch:
    """All but the host and the port."""
    env = _LOOPBACK_ONLY | {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
    if engine == "sglang":
        flags = ["sglang.launch_server", "--model-path", str(model), "--sleep-on-idle"]
        flags += [] if gpu else ["--device", "cpu", "--attention-backend", "torch_native"]
    else:
        flags = ["vllm.entrypoints.cli.main", "serve", str(model)]
        if not gpu:
            cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
            env |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": cores}
        if not gpu and (openmp := python.parents[1] / "lib/libiomp5.so").exists():
            env["LD_PRELOAD"] = str(openmp)
    return Launch([str(python), "-m", *flags, "--served-model-name", name], env)


def flags_to_serve(engine: Engine, context: int, pool: int) -> list[str]:
    """For an engine that passes admission, has `pool` tokens of cache, and runs no graph."""
    if engine == "sglang":
        flags = f"--context-length {context} --max-total-tokens {pool}"
        return f"{flags} --disable-decode-cuda-graph --disable-prefill-cuda-graph".split()
    flags = f"--enable-prompt-tokens-details --max-model-len {context} --enforce-eager"
    return f"{flags} --block-size 64 --num-gpu-blocks-override {pool // 64}".split()


class EngineEnvironment(NamedTuple):
    has_gpu: bool
    has_guard: bool


def inspect_environment(engine: Engine, python: Path) -> EngineEnvironment:
    script = (
        f"from importlib.util import find_spec as has; import torch; assert has({engine!r}); "
        "print(torch.cuda.is_available(), bool(has('partywall_guard')))"
    )
    try:
        answer = subprocess.check_output([python, "-c", script], stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        cure = "give --engine-python the interpreter of an environment that has it"
        raise SetupError(f"{python} cannot run {engine}; {cure}") from None
    found = EngineEnvironment(*(word == b"True" for word in answer.split()[-2:]))
    if not (found.has_guard or _GUARD_SOURCE.exists()):
        raise SetupError(f"the guard is not installed; run `{python} -m pip install ./guard`")
    return found


def with_the_lab(engine: Engine, folder: Path, *, guarded: bool, has_guard: bool) -> dict[str, str]:
    """The variables that load the lab's plugin from `folder`. Write a fault's name to its switch.

    The engine's environment is not changed. If that lacks the guard, the checkout's is lent to it.
    """
    shutil.copytree(Path(__file__).with_name("engine_plugin"), folder / _PLUGIN)
    _declare(folder, _PLUGIN, {_GROUPS[engine]: {_PLUGIN: f"{_PLUGIN}.faults_in_{engine}:install"}})
    if guarded and not has_guard:
        shutil.copytree(_GUARD_SOURCE / "src", folder, dirs_exist_ok=True)
        project = tomllib.loads((_GUARD_SOURCE / "pyproject.toml").read_text())["project"]
        _declare(folder, "partywall_guard", project["entry-points"])
    (switch := folder / "switch").touch()
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
        f"{engine.upper()}_PLUGINS": f"{_PLUGIN},partywall_guard" if guarded else _PLUGIN,
        "VLLM_USE_V2_MODEL_RUNNER": "0",
        SWITCH: str(switch),
    }


def _declare(folder: Path, name: str, entry_points: Mapping[str, Mapping[str, str]]) -> None:
    (record := folder / f"{name}-0.dist-info").mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n")
    lines = []
    for group, points in entry_points.items():
        lines += [f"[{group}]", *(f"{point} = {target}" for point, target in points.items())]
    (record / "entry_points.txt").write_text("\n".join(lines))
