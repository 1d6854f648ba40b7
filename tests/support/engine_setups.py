"""What lets a CPU run more of a real engine's modes. Each is an `alter` for `lab_engine`."""

import os
from pathlib import Path

import harness

# Triton's interpreter runs the GPU kernels that have no CPU version, once masks are booleans.
INTERPRETED = """
from triton.runtime import interpreter
class Forgiving:
    sound = interpreter._interpreter
    def __getattr__(self, name): return getattr(self.sound, name)
    def load(self, at, mask, *more): return self.sound.load(at, mask.astype(bool), *more)
    def store(self, at, values, mask): return self.sound.store(at, values, mask.astype(bool))
interpreter._interpreter = Forgiving()
"""
ALWAYS_ABSORBED = """
from sglang.srt.models.deepseek_common import attention_backend_handler as handlers
absorbed = handlers.AttnForwardMethod.MLA
handlers.AttentionBackendRegistry.register("torch_native", lambda *_: absorbed)
"""


def interpreted(folder):
    (folder / "sitecustomize.py").write_text(INTERPRETED)
    return {"TRITON_INTERPRET": "1"}


def two_ranks(folder):
    cores = sorted(os.sched_getaffinity(0))
    return {"VLLM_CPU_OMP_THREADS_BIND": f"{cores[0]}|{cores[-1]}"}


def absorbed(folder):
    """SGLang's plain PyTorch attention can run MLA only on its latents."""
    with (folder / "partywall_lab/faults_in_sglang.py").open("a") as plugin:
        plugin.write(ALWAYS_ABSORBED)


def with_drafts(folder):
    source = Path(harness.__file__).with_name("sglang_drafts_on_cpu.py")
    (folder / "partywall_lab" / source.name).symlink_to(source)
    with (folder / "partywall_lab/faults_in_sglang.py").open("a") as plugin:
        plugin.write(f"from . import {source.stem}\n")
    return interpreted(folder)
