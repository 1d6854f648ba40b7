"""llama.cpp, vLLM and SGLang on the CPU. Each is installed under .peers/ on first use."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from harness.models import SMALL, folder_of
from harness.processes import free_port, running

PEERS = Path(os.environ.get("PARTYWALL_PEERS", Path(__file__).parents[1] / ".peers"))
KEYS = ["key-of-a", "key-of-b"]
# As docs/deployment.md has them.
LLAMACPP_FLAGS = ["--cache-ram", 0, "--parallel", 2, "--ctx-size", 4096, "--no-kv-unified"]

_LOOPBACK_ONLY = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


def installed(name):
    subprocess.run([Path(__file__).parent / "install" / f"{name}.sh"], check=True)
    return PEERS / name


def partywall_at(commit):
    """The command, as an earlier commit built it."""
    subprocess.run([Path(__file__).parent / "install/partywall.sh", commit], check=True)
    return [PEERS / f"partywall-{commit}/venv/bin/python", "-m", "partywall"]


def gguf_of(model=SMALL, weights="bf16"):
    """The same model, in llama.cpp's format."""
    name = f"{Path(model).name}-{weights}.gguf"
    path = (model if isinstance(model, Path) else PEERS) / name
    if not path.exists():
        converter = installed("llamacpp-source") / "convert_hf_to_gguf.py"
        partial = path.with_suffix(f".{os.getpid()}.partial")
        command = [sys.executable, converter, folder_of(str(model)), "--outtype", weights]
        subprocess.run([*command, "--outfile", partial], check=True, capture_output=True)
        partial.rename(path)
    return path


@contextlib.contextmanager
def _engine(command, model, port=None, **options):
    port = port or free_port()
    with running([*command, "--host", "127.0.0.1", "--port", port], port, **options) as server:
        server.model = str(model)
        server.keys = KEYS
        yield server


def llamacpp(*flags, model=SMALL, build="llamacpp", weights="f32", port=None):
    """By default it is set up for tests: quick to install and to run, and no baseline for speed."""
    command = [installed(build) / "bin/llama-server", "--model", gguf_of(model, weights)]
    command += ["--alias", model]
    return _engine([*command, "--api-key", ",".join(KEYS), *flags], model, port)


def vllm(*flags, model=SMALL, port=None, dtype="bfloat16", eager=True, cache_gb=1):
    """By default it is set up for tests: it starts without compiling the model."""
    venv = installed("vllm") / "venv"
    command = [venv / "bin/vllm", "serve", folder_of(model), "--served-model-name", model]
    command += ["--dtype", dtype, *["--enforce-eager"] * eager, "--api-key", *KEYS]
    env = {
        **_LOOPBACK_ONLY,
        "PATH": f"{venv}/bin:{os.environ['PATH']}",
        "LD_PRELOAD": str(venv / "lib/libiomp5.so"),
        "VLLM_CPU_KVCACHE_SPACE": str(cache_gb),
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
    }
    return _engine([*command, *flags], model, port, env=env)


def sglang(*flags, model=SMALL, port=None):
    """It takes only one key, so it is given none, and accepts any."""
    venv = installed("sglang") / "venv"
    command = [venv / "bin/python", "-m", "sglang.launch_server", "--model-path", folder_of(model)]
    command += ["--served-model-name", model, "--device", "cpu", "--dtype", "bfloat16"]
    command += ["--attention-backend", "torch_native", "--disable-overlap-schedule"]
    command += ["--sleep-on-idle", "--max-total-tokens", "32768"]
    env = {**_LOOPBACK_ONLY, "PATH": f"{venv}/bin:{os.environ['PATH']}"}
    return _engine([*command, *flags], model, port, env=env)


def sglang_router(worker):
    command = [installed("sglang-router") / "venv/bin/python", "-m", "sglang_router.launch_router"]
    command += ["--worker-urls", worker.origin, "--policy", "round_robin"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    return _engine(command, worker.model, ready="/readiness")
