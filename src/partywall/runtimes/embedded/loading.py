"""From a model's settings to an engine that is ready to run. Cheap checks come first."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from partywall.config import EmbeddedConfig
from partywall.engine import _native
from partywall.engine.architecture import read_architecture
from partywall.engine.checkpoint import fetch_description, fetch_weights
from partywall.engine.host import available_memory, choose_kernels, usable_cores
from partywall.engine.model import Model
from partywall.engine.scheduler import Limits, Scheduler
from partywall.engine.weights import weight_bytes
from partywall.errors import SetupError, first_line
from partywall.isolation.memory import PageMemory
from partywall.isolation.pool import PagePool
from partywall.runtimes.chat.prompts import PromptEncoder
from partywall.runtimes.embedded import shared_prompts, sizing
from partywall.runtimes.embedded.provenance import describe_model


@dataclass(frozen=True)
class Host:
    """What this machine has left for one more model."""

    kernels: _native.Kernels
    threads: int
    memory: int


def this_host(isa: str | None = None, threads: int | None = None) -> Host:
    return Host(choose_kernels(isa), threads or usable_cores(), available_memory())


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    provenance: dict[str, Any]
    encoder: PromptEncoder
    scheduler: Scheduler
    plan: sizing.PoolPlan
    memory: int  # bytes, once its cache is full


def load_model(
    name: str,
    config: EmbeddedConfig,
    host: Host,
    reserved_pages: int,
    clock: Callable[[], float] = time.monotonic,
) -> LoadedModel:
    source = config.source or name
    folder = fetch_description(source, config.revision)
    architecture = read_architecture(folder)
    encoder = PromptEncoder(folder, architecture.vocabulary)
    prefixes = shared_prompts.read_shared_prompts(config.shared_prompts, encoder)
    weights = weight_bytes(architecture, config.weights)
    cache = sizing.cache_bytes(name, config.cache_mb, weights, host.memory)
    plan = sizing.plan_pool(
        name,
        cache=cache,
        page_bytes=2 * architecture.native_shape().halves_per_page,
        context=config.context,
        model_context=architecture.context,
        shared_pages=shared_prompts.count_pages(prefixes),
        reserved_pages=reserved_pages,
    )
    if (longest := max(map(len, prefixes), default=0)) >= plan.context:
        raise SetupError(
            f"{name} has a shared prompt of {longest} tokens, but a context of only {plan.context}"
        )

    fetch_weights(source, config.revision, folder)
    try:
        model = Model(folder, architecture, host.kernels, host.threads, config.weights)
        pool = PagePool(PageMemory(plan.pages, model.halves_per_page), config.cache_ttl, clock)
    except (MemoryError, OSError) as error:
        raise SetupError(f"not enough memory for {name}: {first_line(error)}") from error
    except RuntimeError as error:
        raise SetupError(f"cannot start {host.threads} threads: {first_line(error)}") from error
    shared_prompts.publish(prefixes, model, pool)
    provenance = describe_model(source, folder, encoder, config.weights)
    return LoadedModel(
        model, provenance, encoder, Scheduler(model, pool, Limits()), plan, weights + cache
    )
