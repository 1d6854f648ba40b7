"""Plants each kind of fault in a real pool, before the engine serves, and sees it caught."""

import torch

from partywall_guard.paged_memory import SAMPLE_BYTES, UncoveredError
from partywall_guard.pools import KVPool, StatePool
from partywall_guard.step import NOBODY, Span, owner_of, to_device
from partywall_guard.worker_guard import WorkerGuard

_PAGE = 1


def require_sound(pool: StatePool) -> None:
    """Raises UncoveredError. The pool must be empty, and is left so."""
    guard = WorkerGuard([pool], None)
    page = to_device([_PAGE], guard.device)
    ours = owner_of("ours")
    writing = Span(ours, 0, 1, tokens=[7])

    def fill(value: int) -> None:
        for buffer in pool.memory.buffers:
            buffer[_PAGE] = value

    def expect(kind: str | None, span: Span) -> None:
        reading = pool.locate([span], lambda rows: rows.positions + _PAGE * pool.page_size)
        verdict = guard.check([span], [reading], to_device([span.stop], guard.device))
        if verdict.violations().get(0) != kind:
            raise UncoveredError(f"its self-test of {kind or 'a sound step'} failed")

    fill(1)
    guard.hand_over(pool, page, [ours])
    left = sum(int(torch.count_nonzero(buffer[_PAGE])) for buffer in pool.memory.buffers)
    narrowest = min(buffer.element_size() for buffer in pool.memory.buffers)
    if left > pool.memory.layer_count * pool.page_size * SAMPLE_BYTES // narrowest:
        raise UncoveredError("its self-test of wiping failed")
    if isinstance(pool, KVPool):
        expect("bounds", writing)
    fill(2)
    expect(None, writing)
    if isinstance(pool, KVPool):
        fill(3)
        expect("seal", Span(ours, 1, 1, prefix=[7]))
    expect("ownership", writing._replace(owner=owner_of("theirs")))
    guard.hand_over(pool, page, [NOBODY])
