"""Planner hooks vLLM's scheduler. It says whose each step's rows are, and obeys the verdicts."""

from collections.abc import Callable
from typing import Any, NamedTuple

from partywall_guard.hooks import wrap
from partywall_guard.step import Span, is_drill, owner_of
from partywall_guard.tally import UNCHECKED, Tally


class Arrival(NamedTuple):
    """Rows that a connector says that it has loaded."""

    span: Span
    blocks: tuple[list[int], ...]  # the request's, in each cache group


class StepPlan(NamedTuple):
    spans: dict[str, Span]  # by request id
    fresh: dict[int, tuple[int, int]]  # by newly allocated block: its cache group, and its owner
    arrivals: list[Arrival]
    starts_loads: bool  # a connector is about to fill some of the fresh blocks


class Planner:
    def __init__(self, scheduler: Any, tally: Tally) -> None:
        self._scheduler = scheduler
        self._tally = tally
        self._cache = scheduler.kv_cache_manager
        self._allocated: set[int] = set()
        self._fresh: dict[int, tuple[int, int]] = {}
        self._arrivals: list[Arrival] = []
        self._starts_loads = False
        self._workers_check = False
        wrap(self._cache.block_pool, "get_new_blocks", self._get_new_blocks)
        wrap(self._cache, "allocate_slots", self._allocate_slots)
        wrap(scheduler, "_update_waiting_for_remote_kv", self._note_an_arrival)
        wrap(scheduler, "_update_after_schedule", self._add_the_plan)
        wrap(scheduler, "update_from_output", self._update_from_output)

    def _get_new_blocks(self, allocate: Callable[[int], Any], count: int) -> Any:
        blocks = allocate(count)
        self._allocated.update(block.block_id for block in blocks)
        return blocks

    def _allocate_slots(
        self, allocate: Callable[..., Any], request: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._allocated.clear()
        result = allocate(request, *args, **kwargs)
        if result is not None and kwargs.get("num_external_computed_tokens"):
            local = request.num_computed_tokens + kwargs["num_new_computed_tokens"]
            request.partywall_loads_from = local
            self._starts_loads = True
        if self._allocated:
            owner = owner_of(request.cache_salt)
            for group, blocks in enumerate(self._cache.get_block_ids(request.request_id)):
                self._fresh |= dict.fromkeys(self._allocated.intersection(blocks), (group, owner))
        return result

    def _note_an_arrival(self, admit: Callable[[Any], None], request: Any) -> None:
        """Its blocks enter the prefix cache now, so they are sealed now, scheduled or not."""
        start = request.partywall_loads_from
        stop = request.num_computed_tokens  # less than was promised, if the load has failed
        if start < stop:
            tokens = request.all_token_ids
            owner = owner_of(request.cache_salt)
            span = Span(owner, start, stop, tokens[start:stop], tokens[:start], arrives=True)
            self._arrivals.append(Arrival(span, self._cache.get_block_ids(request.request_id)))
            request.partywall_has_arrived = True
        admit(request)

    def _add_the_plan(self, advance: Callable[[Any], None], step: Any) -> None:
        starting = {new.req_id for new in step.scheduled_new_reqs}
        starting |= step.scheduled_cached_reqs.resumed_req_ids
        spans = {}
        for name, count in step.num_scheduled_tokens.items():
            request = self._scheduler.requests[name]
            start = request.num_computed_tokens
            speculates = self._scheduler.num_spec_tokens and name not in starting
            spans[name] = Span(
                owner=owner_of(request.cache_salt),
                start=start,
                stop=start + count,
                tokens=request.all_token_ids[start : start + count],
                prefix=request.all_token_ids[:start] if name in starting else (),
                drill=is_drill(request.cache_salt),
                slack=request.num_output_placeholders if speculates else 0,
            )
        step.partywall_plan = StepPlan(spans, self._fresh, self._arrivals, self._starts_loads)
        self._fresh = {}
        self._arrivals = []
        self._starts_loads = False
        advance(step)

    def _update_from_output(self, update: Callable[..., Any], step: Any, output: Any) -> Any:
        from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason

        spans = step.partywall_plan.spans if step.num_scheduled_tokens else {}
        violations: dict[str, str] | None = getattr(output, "partywall_violations", None)
        self._workers_check |= violations is not None
        if violations is None:
            violations = dict.fromkeys(spans, UNCHECKED) if self._workers_check else {}
        failed = [one for name in violations for one in self._fail(name, violations[name], spans)]
        by_client = update(step, output)
        # Finishing a request tells its client nothing.
        for request in failed:
            error = EngineCoreOutput(request.request_id, [], finish_reason=FinishReason.ERROR)
            by_client.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(error)
        return by_client

    def _fail(self, name: str, kind: str, spans: dict[str, Span]) -> list[Any]:
        """Returns the request, unless it had ended. A finished request's token is dropped."""
        from vllm.v1.request import RequestStatus

        request = self._scheduler.requests.get(name)
        prompt_tokens = getattr(request, "num_prompt_tokens", spans[name].stop)
        # Rows that did not arrive were left unsealed, so the first step that reads them fails.
        arrives = bool(spans[name].prefix) and hasattr(request, "partywall_has_arrived")
        self._tally.add(name, kind, spans[name]._replace(arrives=arrives), prompt_tokens)
        if request is None or request.is_finished():
            return []
        # Blocks enter the prefix cache when they are scheduled, before they are computed.
        self._cache.evict_blocks(set().union(*self._cache.get_block_ids(name)))
        return list(self._scheduler.finish_requests(name, RequestStatus.FINISHED_ERROR))
