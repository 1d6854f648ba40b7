"""Other engines on the CPU. Each is installed under .peers/ on first use."""

import contextlib
import json
import os
import re
import socket
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from harness.gguf import gguf_of
from harness.installing import PEERS, installed, made_once
from harness.models import SMALL, folder_of
from harness.processes import free_port, running
from partywall.lab.engine_launch import flags_to_serve, launch_of, with_the_lab
from partywall.lab.engine_plugin.planter import SWITCH
from partywall.lab.engine_scenarios import CONTEXT, POOL

KEYS = ["key-of-a", "key-of-b"]
# As docs/deployment.md has them.
LLAMACPP_FLAGS = ["--cache-ram", 0, "--parallel", 2, "--ctx-size", 4096, "--no-kv-unified"]
_NO_TELEMETRY = {"CI": "true", "NNCF_CI": "1"}


def quickest_dtype():
    """Many CPUs can only emulate bfloat16."""
    has_bf16 = re.search(r"\b(avx512_|amx_)?bf16\b", Path("/proc/cpuinfo").read_text())
    return "bfloat16" if has_bf16 else "float32"


def partywall_at(commit):
    """The command, as an earlier commit built it."""
    subprocess.run([Path(__file__).parent / "install/partywall.sh", commit], check=True)
    return [PEERS / f"partywall-{commit}/venv/bin/python", "-m", "partywall"]


def openvino_model_of(model, weights):
    """The same model, exported. Weights are "fp16", "int8" or "int4", which is symmetric."""

    def export(folder):
        command = [installed("openvino") / "venv/bin/optimum-cli", "export", "openvino"]
        command += ["--model", folder_of(model), "--task", "text-generation-with-past"]
        command += ["--weight-format", weights]
        command += ["--sym", "--group-size", "64"] * (weights == "int4")
        subprocess.run([*command, folder], check=True, env=os.environ | _NO_TELEMETRY)

    return made_once(PEERS / f"{Path(model).name}-{weights}-openvino", export)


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


def ik_llamacpp(*flags, model, weights):
    """It is given no key, and accepts any."""
    # It cannot take a port that is in TIME_WAIT, as `free_port` leaves one.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [installed("ik-llamacpp") / "bin/llama-server", "--model", gguf_of(model, weights)]
    return _engine([*command, *flags], model, port)


def openvino(model, weights, **properties):
    command = [python_of("openvino"), Path(__file__).with_name("openvino_server.py")]
    command += [openvino_model_of(model, weights), json.dumps(properties)]
    return _engine(command, model, env=_NO_TELEMETRY)


def openvino_logits(model, weights, rows, **properties):
    with tempfile.TemporaryDirectory() as folder:
        tokens, logits = Path(folder, "tokens.npy"), Path(folder, "logits.npy")
        np.save(tokens, rows)
        command = [python_of("openvino"), Path(__file__).with_name("openvino_logits.py")]
        command += [openvino_model_of(model, weights), json.dumps(properties), tokens, logits]
        subprocess.run(command, check=True, env=os.environ | _NO_TELEMETRY)
        return np.load(logits)


def python_of(engine):
    return installed(engine) / "venv/bin/python"


def _from_python(engine, flags, model, port, env):
    launch = launch_of(engine, python_of(engine), folder_of(str(model)), str(model))
    return _engine([*launch.command, *flags], model, port, env=launch.env | env)


def vllm(*flags, model=SMALL, port=None, dtype="bfloat16", eager=True, cache_gb=1, env=None):
    """By default it is set up for tests: it starts without compiling the model."""
    flags = ["--dtype", dtype, *["--enforce-eager"] * eager, "--api-key", *KEYS, *flags]
    env = {"VLLM_CPU_KVCACHE_SPACE": str(cache_gb), **(env or {})}
    return _from_python("vllm", flags, model, port, env)


def sglang(*flags, model=SMALL, port=None, dtype="bfloat16", overlap=False, env=None):
    """It takes only one key, so it is given none, and accepts any."""
    flags = ["--dtype", dtype, "--max-total-tokens", 32768, *flags]
    flags += [] if overlap else ["--disable-overlap-schedule"]
    return _from_python("sglang", flags, model, port, env or {})


def install_the_guard(engine, folder):
    """As a user would, but into a folder, so that the engine's environment stays as it was."""
    pip = [python_of(engine), "-m", "pip", "install", "--quiet", "--no-compile", "--target"]
    subprocess.run([*pip, folder, Path(__file__).parents[1] / "guard"], check=True)
    return Path(folder, "partywall_guard")


@contextlib.contextmanager
def lab_engine(engine, *flags, guarded, context=CONTEXT, pool=POOL, alter=None, **options):
    """With the lab's plugin: `.plant(fault)` plants a fault, and `.plant("")` mends it.

    `alter` is given the folder that leads the engine's path, and may return more variables.
    """
    options.setdefault("dtype", quickest_dtype())
    with tempfile.TemporaryDirectory() as folder:
        if guarded:
            install_the_guard(engine, folder)
        env = with_the_lab(engine, Path(folder), guarded=guarded, has_guard=True)
        env |= (alter and alter(Path(folder))) or {}
        start = {"sglang": sglang, "vllm": vllm}[engine]
        with start(*flags_to_serve(engine, context, pool), *flags, env=env, **options) as server:
            server.runtime = engine
            server.plant = Path(env[SWITCH]).write_text
            yield server


@contextlib.contextmanager
def lab_worker(engine, role, *flags, alter=None, **options):
    """One side of a split, as a `lab_engine`: `role` is "prefill" or "decode". KV goes by TCP."""
    port = free_port()
    if engine == "sglang":
        library = installed("mooncake")
        env = {"MC_FORCE_TCP": "1", "MOONCAKE_PROTOCOL": "tcp", "MC_TCP_BIND_ADDRESS": "127.0.0.1"}
        split = ["--disaggregation-mode", role, "--disaggregation-bootstrap-port", port]
        # The default keeps retracted requests in pinned memory, which needs CUDA.
        split += ["--disaggregation-decode-retraction-backup", "cpu_tensor"] * (role == "decode")
    else:
        library = installed("nixl")
        env = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo", "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port)}
        kv_role = {"prefill": "kv_producer", "decode": "kv_consumer"}[role]
        connector = {"kv_connector": "NixlConnector", "kv_role": kv_role, "kv_buffer_device": "cpu"}
        split = ["--kv-transfer-config", json.dumps(connector)]

    def with_the_library(folder):
        for part in library.iterdir():
            (folder / part.name).symlink_to(part)
        return env | ((alter and alter(folder)) or {})

    with lab_engine(engine, *split, *flags, alter=with_the_library, **options) as server:
        server.bootstrap_port = port
        yield server


def sglang_router(worker):
    command = [installed("sglang-router") / "venv/bin/python", "-m", "sglang_router.launch_router"]
    command += ["--worker-urls", worker.origin, "--policy", "round_robin"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    return _engine(command, worker.model, ready="/readiness")
