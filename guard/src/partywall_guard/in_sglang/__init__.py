"""The guard in SGLang, where each rank is one process that has both scheduler and model."""

import sys
from collections.abc import Callable
from typing import Any

from partywall_guard.hooks import explain_inaction, require_version, wrap
from partywall_guard.in_sglang.guarded_scheduler import GuardedScheduler
from partywall_guard.in_sglang.sglang_stores import partition_stores
from partywall_guard.routes import Report, add_routes
from partywall_guard.tally import Tally
from partywall_guard.worker_guard import uncovered_worker

_KEY = "partywall_guard"


def install() -> None:
    """The plugin's entry point, which every process of the engine calls."""
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

    wrap(TokenizerManager, "__init__", _with_routes)
    wrap(Scheduler, "run_event_loop", _with_the_guard)


def _with_routes(construct: Callable[..., None], manager: Any, *args: Any, **kwargs: Any) -> None:
    async def ask() -> list[Report | None]:
        return [state.get(_KEY) for state in await manager.get_internal_state()]

    construct(manager, *args, **kwargs)
    if server := sys.modules.get("sglang.srt.entrypoints.http_server"):
        add_routes(server.app, ask)


def _with_the_guard(run: Callable[[Any], None], scheduler: Any) -> None:
    import sglang
    from sglang.srt.distributed.communication_op import control_request_all_gather_object
    from sglang.srt.runtime_context import get_parallel

    def with_the_report(get_state: Callable[[Any], Any], request: Any) -> Any:
        reply = get_state(request)
        own = guarded.guard.report() if guarded else uncovered_worker(reason)
        # With data-parallel attention, every rank's workers take part in the gathering.
        everyone = control_request_all_gather_object((rank, own))
        workers = [worker for its_rank, worker in everyone if its_rank == rank]
        reply.internal_state[_KEY] = tally.report(rank, workers, shared)
        return reply

    tally = Tally()
    rank = get_parallel().dp_rank or 0
    guarded = None
    shared: list[str] = []
    try:
        require_version("SGLang", sglang.__version__, "1.0")
        shared = partition_stores(scheduler)
        guarded = GuardedScheduler(scheduler, tally)
    except Exception as error:
        reason = explain_inaction(error)
    wrap(scheduler.internal_state, "get_internal_state", with_the_report)
    run(scheduler)
