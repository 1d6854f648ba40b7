"""From a model's settings to an engine that is ready to run. Cheap checks come first."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from partywall.config import EmbeddedConfig
from partywall.engine import _native
from partywall.engine.checkpoint import fetch_description, fetch_weights
from partywall.engine.cpu_backend import CpuBackend
from partywall.engine.families import read_model_spec
from partywall.engine.host import available_memory, choose_kernels, usable_cores
from partywall.engine.model_runner import ModelRunner
from partywall.engine.packing import for_mode, weight_bytes
from partywall.engine.running_batch import RunningBatch
from partywall.engine.scheduler import Scheduler, SchedulerConfig
from partywall.engine.speculation.speculator import Speculator
from partywall.engine.weight_loader import quantised_types, with_stored_head
from partywall.errors import SetupError, first_line
from partywall.isolation.memory import PageMemory
from partywall.isolation.pool import PagePool
from partywall.runtimes.chat.prompts import PromptEncoder
from partywall.runtimes.embedded import shared_prompts, sizing
from partywall.runtimes.embedded.draft_loading import plan_draft
from partywall.runtimes.embedded.provenance import RECEIPT_FORMAT, describe_model


@dataclass(frozen=True)
class Host:
    """What this machine has left for one more model."""

    kernels: _native.Kernels | None  # None: the engine was not built
    threads: int
    memory: int

    def require_kernels(self) -> _native.Kernels:
        return self.kernels or choose_kernels(None)


def this_host(isa: str | None = None, threads: int | None = None) -> Host:
    kernels = choose_kernels(isa) if _native.supported_kernels() else None
    return Host(kernels, threads or usable_cores(), available_memory())


@dataclass(frozen=True)
class LoadedModel:
    runner: ModelRunner
    kernels: _native.Kernels
    provenance: dict[str, Any]
    encoder: PromptEncoder
    scheduler: Scheduler
    plan: sizing.PoolPlan
    memory: int  # bytes, once its cache is full
    receipt_format: int = RECEIPT_FORMAT  # `verify` has it read requests as an earlier one did


def load_model(
    name: str,
    config: EmbeddedConfig,
    host: Host,
    reserved_pages: int,
    clock: Callable[[], float] = time.monotonic,
    folder: Path | None = None,
    as_first_read: bool = False,
    keeps_packed: bool = False,
) -> LoadedModel:
    """`folder` has its description, if that is fetched. Only a server sets `keeps_packed`."""
    kernels = host.require_kernels()
    source = config.source or name
    folder = folder or fetch_description(source, config.revision)
    spec = for_mode(read_model_spec(folder, as_first_read=as_first_read), config.weights)
    encoder = PromptEncoder(folder, spec.vocabulary)
    prefixes = shared_prompts.read_shared_prompts(config.shared_prompts, encoder)
    draft = plan_draft(name, spec, folder, config.draft) if config.draft else None
    for_the_draft = draft.memory if draft else 0
    types = quantised_types(folder, spec)
    weights = weight_bytes(spec, config.weights, types) + for_the_draft
    narrower = {mode: weight_bytes(spec, mode) + for_the_draft for mode in ("w8a8", "q4")}
    cache = sizing.cache_bytes(name, config.cache_mb, weights, host.memory, narrower)
    plan = sizing.plan_pool(
        name,
        cache=cache,
        layout=spec.layout,
        context=config.context,
        model_context=spec.context,
        shared_pages=shared_prompts.count_pages(prefixes, spec.layout),
        reserved_pages=reserved_pages,
    )
    if (longest := max(map(len, prefixes), default=0)) >= plan.context:
        raise SetupError(
            f"{name} has a shared prompt of {longest} tokens, but a context of only {plan.context}"
        )

    fetch_weights(source, folder)
    if not as_first_read:
        spec = with_stored_head(folder, spec)
        weights = weight_bytes(spec, config.weights, types) + for_the_draft
    try:
        backend = CpuBackend(
            folder, spec, kernels, host.threads, config.weights, keeps_packed=keeps_packed
        )
        pool = PagePool(PageMemory(plan.pages, spec.layout), config.cache_ttl, clock)
        draft_model = draft.load(kernels, host.threads) if draft else None
    except (MemoryError, OSError) as error:
        raise SetupError(f"not enough memory for {name}: {first_line(error)}") from error
    except RuntimeError as error:
        raise SetupError(f"cannot start {host.threads} threads: {first_line(error)}") from error
    runner = ModelRunner(spec, backend)
    shared_prompts.publish(prefixes, runner, pool)
    provenance = describe_model(source, folder, spec, encoder, config.weights, backend.weights_hash)
    limits = SchedulerConfig()
    speculates = config.speculation and not spec.layout.recurrent
    speculator = Speculator(clock, spec.vocabulary, draft_model) if speculates else None
    scheduler = Scheduler(runner, RunningBatch(pool, limits.running, speculator), limits)
    return LoadedModel(runner, kernels, provenance, encoder, scheduler, plan, weights + cache)
