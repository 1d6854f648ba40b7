"""The guard in SGLang, where each rank is one process that has both scheduler and model."""

import sys
from collections.abc import Callable
from typing import Any

from partywall_guard.hooks import explain_inaction, require_version, wrap
from partywall_guard.in_sglang.guarded_scheduler import GuardedScheduler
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

    def with_the_report(get_state: Callable[[Any], Any], request: Any) -> Any:
        reply = get_state(request)
        own = guarded.guard.report() if guarded else uncovered_worker(reason)
        reply.internal_state[_KEY] = tally.report(control_request_all_gather_object(own))
        return reply

    tally = Tally()
    guarded = None
    try:
        require_version("SGLang", sglang.__version__, "1.0")
        guarded = GuardedScheduler(scheduler, tally)
    except Exception as error:
        reason = explain_inaction(error)
    wrap(scheduler.internal_state, "get_internal_state", with_the_report)
    run(scheduler)
