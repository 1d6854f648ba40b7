"""The guard in vLLM. Only the scheduler knows salts, and only the workers have the cache.

So the scheduler sends a plan with each step, and a worker sends the verdict back with its tokens.
"""

import sys
from collections.abc import Callable
from typing import Any

from partywall_guard.hooks import explain_inaction, require_version, wrap
from partywall_guard.in_vllm.guarded_worker import GuardedWorker
from partywall_guard.in_vllm.planner import Planner
from partywall_guard.in_vllm.vllm_stores import partition_grammars, shared_stores
from partywall_guard.routes import Report, add_routes
from partywall_guard.tally import Tally
from partywall_guard.worker_guard import uncovered_worker


def install() -> None:
    """The plugin's entry point, which every process calls. An exception would stop the engine."""
    try:
        import vllm
        from vllm.v1.engine.core import EngineCore
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        EngineCore.partywall_guard = _report
        # An endpoint plugin would load only if VLLM_PLUGINS named it.
        if launcher := sys.modules.get("vllm.entrypoints.launchers.app"):
            wrap(launcher, "register_api_routers", _with_routes)
        require_version("vLLM", vllm.__version__, "0.32")
        from vllm.v1.core.sched.scheduler import Scheduler

        partition_grammars()
        wrap(Scheduler, "__init__", _with_a_planner)
        wrap(WorkerWrapperBase, "initialize_from_config", _with_the_guard)
    except Exception as error:
        explain_inaction(error)


def _with_routes(register: Callable[..., None], args: Any, app: Any, *more: Any) -> None:
    async def ask() -> list[Report | None]:
        # collective_rpc would give only the first data-parallel engine's answer.
        engines = app.state.engine_client.engine_core
        return list(await engines.call_utility_all_async("partywall_guard"))

    register(args, app, *more)
    add_routes(app, ask)


def _with_a_planner(construct: Callable[..., None], it: Any, *args: Any, **kwargs: Any) -> None:
    construct(it, *args, **kwargs)
    tally = Tally()
    try:
        Planner(it, tally)
        it.partywall_tally = tally
    except Exception as error:
        explain_inaction(error)


def _with_the_guard(initialize: Callable[..., None], wrapper: Any, configs: Any) -> None:
    initialize(wrapper, configs)
    try:
        wrapper.worker.partywall_guard = GuardedWorker(wrapper.worker).guard.report
    except Exception as error:
        report = uncovered_worker(explain_inaction(error))
        wrapper.worker.partywall_guard = lambda: report


def _report(core: Any) -> Report | None:
    tally: Tally | None = getattr(core.scheduler, "partywall_tally", None)
    if tally is None:
        return None
    rank = core.vllm_config.parallel_config.data_parallel_index
    return tally.report(rank, core.collective_rpc("partywall_guard"), shared_stores(core))
