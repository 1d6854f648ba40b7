"""What lets a CPU run more of a real engine's modes. Each is an `alter` for `lab_engine`."""

import json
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
# DP attention pads each rank's batch, and its collectives are registered only for GPUs.
DP_ATTENTION = """
from sglang.srt.distributed import parallel_state as state
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
TorchNativeAttnBackend.get_cuda_graph_seq_len_fill_value = lambda _: 1
def direct(method):
    return lambda *tensors, group_name: getattr(state._groups[group_name](), method)(*tensors)
state.reg_all_gather_into_tensor = direct("_all_gather_into_tensor")
state.reg_reduce_scatter_tensor = direct("_reduce_scatter_tensor")
"""
# With drafts, vLLM's CPU kernel expands `top_k` into a copy, and the sampler then reads garbage.
EXPANDS_IN_PLACE = """
from vllm.v1.sample import rejection_sampler
def expand(values, ends, total, replace_from=0, replace_to=0):
    values = values.masked_fill(values == replace_from, replace_to)
    return values.repeat_interleave(ends.diff(prepend=ends.new_zeros(1)))
rejection_sampler.expand_batch_to_tokens = expand
"""
# In a step with no drafts, its CPU sampler takes the largest of no `top_k`s, and the engine dies.
TAKES_NO_DRAFTS = """
from vllm.v1.sample import rejection_sampler
limit = rejection_sampler.apply_top_k_top_p
rejection_sampler.apply_top_k_top_p = lambda rows, *by: limit(rows, *by) if len(rows) else rows
"""
# A later stage's input buffers are made in a warm-up, which vLLM skips on a CPU unless it compiles.
BUFFERS_BETWEEN_STAGES = """
from vllm.v1.worker.cpu_model_runner import CPUModelRunner
sound_load = CPUModelRunner.load_model
def load_model(runner, *args, **options):
    sound_load(runner, *args, **options)
    make = runner.model.make_empty_intermediate_tensors
    runner.intermediate_tensors = make(runner.max_num_tokens, runner.dtype, runner.device)
CPUModelRunner.load_model = load_model
"""
# vLLM's CPU kernel ignores which experts a rank has, and reads past the end of their weights.
ONLY_LOCAL_EXPERTS = """
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
sound_apply = CPUUnquantizedExperts.apply
def apply(experts, *, topk_weights, topk_ids, expert_map, **others):
    local = expert_map[topk_ids]
    chosen = {"topk_weights": topk_weights * (local >= 0), "topk_ids": local.clamp(min=0)}
    sound_apply(experts, expert_map=None, **chosen, **others)
CPUUnquantizedExperts.apply = apply
"""
LOGS_COMPILATIONS = """
import xgrammar
sound_compile = xgrammar.GrammarCompiler.compile_json_schema
def compile_json_schema(compiler, *args, **kwargs):
    print(f"compiling, with {compiler.get_cache_size_bytes()} bytes cached", flush=True)
    return sound_compile(compiler, *args, **kwargs)
xgrammar.GrammarCompiler.compile_json_schema = compile_json_schema
"""
# Each looks, just before the draft model runs, at rows that a request has but never wrote.
LOGS_LEFTOVER_DRAFTS = {
    "sglang": """
from sglang.srt.speculative.eagle_worker_v2 import EagleDraftWorker
sound_draft = EagleDraftWorker.draft
def draft(worker, batch, **options):
    last = [request.kv.kv_allocated_len - 1 for request in batch.reqs]
    slots = worker.req_to_token_pool.req_to_token[batch.req_pool_indices, last]
    rows = worker.draft_runner.token_to_kv_pool.k_buffer[0][slots]
    print(f"leftover drafts: {bool(rows.any())}", flush=True)
    return sound_draft(worker, batch, **options)
EagleDraftWorker.draft = draft
""",
    "vllm": """
from vllm.v1.worker.gpu_model_runner import GPUModelRunner
sound_propose = GPUModelRunner.propose_draft_token_ids
def propose(runner, step, *args):
    layers = runner.compilation_config.static_forward_context
    cache = layers[min(runner.drafter._draft_attn_layer_names)].kv_cache
    for new in step.scheduled_new_reqs:
        print(f"leftover drafts: {bool(cache[new.block_ids[0][-1]].any())}", flush=True)
    return sound_propose(runner, step, *args)
GPUModelRunner.propose_draft_token_ids = propose
""",
}


def add_to_the_plugin(folder, code):
    with (folder / "partywall_lab/__init__.py").open("a") as plugin:
        plugin.write(code)


def logging_compilations(folder):
    add_to_the_plugin(folder, LOGS_COMPILATIONS)


def interpreted(folder):
    (folder / "sitecustomize.py").write_text(INTERPRETED)
    return {"TRITON_INTERPRET": "1"}


def two_ranks(folder):
    cores = sorted(os.sched_getaffinity(0))
    binding = f"{cores[0]}|{cores[-1]}"
    return {"VLLM_CPU_OMP_THREADS_BIND": binding, "SGLANG_CPU_OMP_THREADS_BIND": binding}


def with_dp_attention(folder):
    add_to_the_plugin(folder, DP_ATTENTION)
    return interpreted(folder)


def absorbed(folder):
    """SGLang's plain PyTorch attention can run MLA only on its latents."""
    add_to_the_plugin(folder, ALWAYS_ABSORBED)


def with_drafts(engine, folder):
    if engine == "vllm":
        add_to_the_plugin(folder, EXPANDS_IN_PLACE + TAKES_NO_DRAFTS)
        return {}
    source = Path(harness.__file__).with_name("sglang_drafts_on_cpu.py")
    (folder / "partywall_lab" / source.name).symlink_to(source)
    add_to_the_plugin(folder, f"from . import {source.stem}\n")
    return interpreted(folder)


def drafting_flags(engine, method, draft, branches=1):
    """Three drafts deep. `method` is "eagle" or "draft model"."""
    if engine == "vllm":
        config = {"method": method.replace(" ", "_"), "model": str(draft)}
        return ["--speculative-config", json.dumps(config | {"num_speculative_tokens": 3})]
    settings = {
        "algorithm": {"eagle": "EAGLE", "draft model": "STANDALONE"}[method],
        "draft-model-path": draft,
        "num-steps": 3,
        "eagle-topk": branches,
        "num-draft-tokens": 3 * branches + 1,
    }
    return [f"--speculative-{name}={value}" for name, value in settings.items()]
