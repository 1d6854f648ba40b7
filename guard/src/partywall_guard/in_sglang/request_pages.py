"""RequestPages finds requests' rows by SGLang's own page table, and hands their pages over."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from partywall_guard.in_sglang.sglang_pools import SglangPools
from partywall_guard.pools import PageTable, Reading, StatePool
from partywall_guard.step import Rows, Span, shortfalls, to_device
from partywall_guard.worker_guard import WorkerGuard


class RequestPages:
    """In each method, `table_rows` has each span's row of the page table."""

    def __init__(self, runner: Any, pools: SglangPools, guard: WorkerGuard) -> None:
        self._runner = runner
        self._pools = pools
        self._guard = guard

    def hand_over(self, spans: Sequence[Span], table_rows: Tensor, *, blank: bool = False) -> None:
        """Gives each span the pages that begin within it. `blank` rows count as written."""
        for pool in self._guard.pools:
            firsts = [(i, row) for i, span in enumerate(spans) for row in self._firsts(pool, span)]
            if firsts:
                rows = Rows(*to_device(firsts, self._guard.device).unbind(1))
                pages = pool.within_the_pool(self._table(pool, table_rows)(rows)) // pool.page_size
                self._guard.hand_over(pool, pages, [spans[index].owner for index, _ in firsts])
                if blank:
                    pool.memory.zero(pages)

    def readings(self, spans: Sequence[Span], table_rows: Tensor, lengths: Tensor) -> list[Reading]:
        back = shortfalls(spans, lengths)
        return [
            pool.locate(spans, self._table(pool, table_rows), back) for pool in self._guard.pools
        ]

    def _firsts(self, pool: StatePool, span: Span) -> range:
        if pool is self._pools.state:
            # Any other state is a copy of a checkpoint, and has that one's owner.
            return range(span.arrives or not span.start)
        return range(span.start + -span.start % pool.page_size, span.stop, pool.page_size)

    def _table(self, pool: StatePool, table_rows: Tensor) -> PageTable:
        tables = self._runner.req_to_token_pool

        def slots_of(rows: Rows) -> Tensor:
            if pool is self._pools.state:
                slots: Tensor = tables.get_mamba_indices(table_rows[rows.requests])
            else:
                slots = tables.req_to_token[table_rows[rows.requests], rows.positions]
            if pool is self._pools.window:
                slots = self._runner.token_to_kv_pool.translate_loc_from_full_to_swa(slots)
            return slots

        return slots_of
