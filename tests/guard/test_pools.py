"""The guard's checks, on tensors laid out as the engines lay theirs."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from partywall_guard import paged_memory, pools, self_test
from partywall_guard.paged_memory import LayerView, PagedMemory, UncoveredError
from partywall_guard.pools import KVPool, StatePool
from partywall_guard.self_test import require_sound
from partywall_guard.step import Span, owner_of, shortfalls
from partywall_guard.worker_guard import WorkerGuard

LAYERS, PAGES, PAGE = 3, 8, 4
A, B = owner_of("a"), owner_of("b")
LAYOUTS = {
    "a tensor for each layer": lambda: [torch.zeros(PAGES, PAGE, 2, 8) for _ in range(LAYERS)],
    "one tensor": lambda: list(torch.zeros(LAYERS, PAGES, PAGE, 2, 8, dtype=torch.bfloat16)),
    "heads first": lambda: list(torch.zeros(LAYERS, PAGES, 2, PAGE, 8).half().transpose(2, 3)),
    "blocks first": lambda: list(torch.zeros(PAGES, LAYERS, PAGE, 1, 9).half().transpose(0, 1)),
    "features apart": lambda: list(torch.zeros(LAYERS, PAGES, 8, PAGE).bfloat16().transpose(2, 3)),
    "eight bits": lambda: list(torch.zeros(LAYERS, PAGES, PAGE, 16, dtype=torch.float8_e4m3fn)),
}


class Engine:
    """Keeps a pool, and writes noise to it where a kernel would write keys and values."""

    def __init__(self, layout="one tensor", window=None, ranks=None):
        torch.manual_seed(0)
        self.layers = LAYOUTS[layout]()
        paged = PagedMemory(self.layers, [LayerView.token_major(layer) for layer in self.layers])
        self.pool = KVPool("paged", paged, PAGE, window=window)
        self.guard = WorkerGuard([self.pool], ranks)

    def give(self, owner, *pages):
        self.guard.hand_over(self.pool, torch.tensor(pages), [owner] * len(pages))

    def write(self, page, row, layers=range(LAYERS), scale=1):
        for layer in (self.layers[number] for number in layers):
            layer[page, row] = (torch.randn(layer.shape[2:]) * scale).to(layer.dtype)

    def step(self, *requests, skip=(), scale=1, lengths=None):
        """Each request is a span and its pages. `skip` has pairs of a layer and a position."""
        spans = [span for span, _ in requests]
        table = torch.tensor([[*pages, *[0] * PAGES][:PAGES] for _, pages in requests])
        lengths = torch.tensor(lengths or [span.stop for span in spans])
        back = shortfalls(spans, lengths)
        for (span, pages), by in zip(
            requests, [0] * len(spans) if back is None else back, strict=True
        ):
            for at in range(span.start - by, span.stop - by):
                layers = [layer for layer in range(LAYERS) if (layer, at) not in skip]
                self.write(pages[at // PAGE], at % PAGE, layers, scale)

        def slots(rows):
            return table[rows.requests, rows.positions // PAGE] * PAGE + rows.positions % PAGE

        self.verdict = self.guard.check(spans, [self.pool.locate(spans, slots, back)], lengths)
        return self.verdict.violations()


@pytest.fixture(params=LAYOUTS)
def engine(request):
    """A has written six rows to pages 1 and 2. B has been given pages 3 and 4."""
    engine = Engine(request.param)
    engine.give(A, 1, 2)
    engine.give(B, 3, 4)
    assert engine.step((Span(A, 0, 6, tokens=range(6)), [1, 2])) == {}
    return engine


def test_sound_steps_pass(engine):
    assert engine.step((Span(A, 6, 7), [1, 2]), (Span(B, 0, 5), [3, 4])) == {}
    engine.give(A, 5)
    assert engine.step((Span(A, 4, 6, prefix=[0, 1, 2, 3]), [1, 5]), (Span(B, 5, 6), [3, 4])) == {}


def test_a_page_is_wiped_before_it_changes_hands(engine):
    before = [layer[1].float().clone() for layer in engine.layers]
    engine.give(B, 1)
    for layer, held in zip(engine.layers, before, strict=True):
        assert held.abs().max() > 1
        assert layer[1].float().abs().max() < 0.03  # zeros, and the marks


@pytest.mark.parametrize("layer", range(LAYERS))
def test_one_unwritten_row_in_one_layer_fails_only_its_request(engine, layer):
    batch = [(Span(A, 6, 7), [1, 2]), (Span(B, 0, 6), [3, 4])]
    assert engine.step(*batch, skip=[(layer, 4)]) == {1: "bounds"}


def test_a_row_of_zeros_has_been_written(engine):
    assert engine.step((Span(B, 0, 6), [3, 4]), scale=0) == {}


@pytest.mark.parametrize("page", [1, 0, 7, PAGES, -1])
def test_a_page_table_may_point_only_at_the_owners_pages(engine, page):
    assert engine.step((Span(B, 0, 4), [3])) == {}
    assert engine.step((Span(B, 4, 5), [page, 4])) == {0: "ownership"}


def test_a_request_cannot_skip_rows_or_read_past_them(engine):
    assert engine.step((Span(B, 3, 4), [3])) == {0: "bounds"}
    assert engine.step((Span(A, 6, 7), [1, 2]), lengths=[8]) == {0: "bounds"}


def test_a_hit_must_be_on_the_same_tokens_in_the_same_place(engine):
    engine.give(A, 5, 6)
    assert engine.step((Span(A, 4, 5, prefix=[0, 1, 9, 3]), [1, 5])) == {0: "bounds"}
    assert engine.step((Span(A, 8, 9), [1, 1, 6])) == {0: "bounds"}


@pytest.mark.parametrize("layer", range(LAYERS))
def test_a_hit_is_checked_in_every_layer(engine, layer):
    engine.give(A, 5)
    engine.write(1, 2, [layer])
    assert engine.step((Span(A, 4, 5, prefix=range(4)), [1, 5])) == {0: "seal"}


def test_a_late_write_fails_the_next_step(engine):
    engine.write(2, 0)
    assert engine.step((Span(A, 6, 7), [1, 2])) == {0: "seal"}


@pytest.mark.parametrize("layer", range(LAYERS))
def test_a_late_write_to_one_layer_is_found_when_its_turn_comes(engine, layer):
    engine.give(A, 5)
    engine.write(1, 0, [layer])
    assert {0: "seal"} in [
        engine.step((Span(A, i, i + 1), [1, 2, 5])) for i in range(6, 6 + LAYERS)
    ]


def test_nobody_reads_what_a_failed_request_wrote(engine):
    assert engine.step((Span(B, 0, 2), [1])) == {0: "ownership"}
    assert engine.step((Span(A, 6, 7), [1, 2])) == {0: "bounds"}


def test_a_copy_keeps_its_owner_and_its_seals(engine):
    engine.give(A, 5)
    for layer in engine.layers:
        layer[5] = layer[3] = layer[1]
    engine.pool.note_copies(torch.tensor([1, 1]), torch.tensor([5, 3]))
    batch = [(Span(A, 2, 3, prefix=[0, 1]), [5]), (Span(B, 2, 3, prefix=[0, 1]), [3])]
    assert engine.step(*batch) == {1: "ownership"}


def test_a_drill_fails(engine):
    assert engine.step((Span(B, 0, 2, drill=True), [3])) == {0: "ownership"}


def test_only_the_window_must_be_owned():
    engine = Engine(window=4)
    engine.give(A, 1, 2, 3)
    assert engine.step((Span(A, 0, 8), [1, 2, 3])) == {}
    engine.give(B, 1)
    assert engine.step((Span(A, 8, 9), [1, 2, 3])) == {}
    assert engine.step((Span(A, 7, 8), [1, 2, 3])) == {0: "ownership"}


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("accepted", [1, 2, 3])
def test_a_step_of_drafts_is_checked_where_the_device_has_put_it(window, accepted):
    """The host takes it that all three of the last step's rows were accepted."""
    engine = Engine(window=window)
    engine.give(A, 1, 2, 5, 6)
    engine.give(B, 3)
    pages = [1, 2, 5, 6]
    assert engine.step((Span(A, 0, 6), pages)) == engine.step((Span(A, 6, 9), pages)) == {}
    hoped = Span(A, 9, 12, slack=2)
    length = 9 + accepted
    assert engine.step((hoped, pages), lengths=[length], skip=[(1, length - 1)]) == {0: "bounds"}
    assert engine.step((hoped, pages), (Span(B, 0, 2), [3]), lengths=[length, 2]) == {}
    assert engine.step((hoped, [1, 3, 5, 6]), lengths=[length]) == {0: "ownership"}


@pytest.mark.parametrize("length", [5, 9])
def test_a_length_must_be_within_its_slack(engine, length):
    assert engine.step((Span(A, 6, 8, slack=2), [1, 2]), lengths=[length]) == {0: "bounds"}


def test_an_accepted_draft_may_move_but_not_to_another_owner(engine):
    def move(source, target):
        for layer in engine.layers:
            layer[divmod(target, PAGE)] = layer[divmod(source, PAGE)].clone()
        engine.pool.note_moves(torch.tensor([source]), torch.tensor([target]))

    assert engine.step((Span(B, 0, 2), [3])) == {}
    move(9, 8)
    assert engine.step((Span(A, 5, 6), [1, 2])) == {}
    move(9, 12)
    assert engine.step((Span(B, 2, 3), [3])) == {0: "bounds"}


@pytest.mark.parametrize("missing", range(7))
def test_every_reserved_row_must_arrive(missing, monkeypatch):
    monkeypatch.setattr(pools, "_ROWS_AT_ONCE", 3)
    engine = Engine()
    arrival = Span(A, 0, 7, tokens=range(7), arrives=True)
    engine.give(A, 1, 2)
    assert engine.step((arrival, [1, 2])) == engine.step((Span(A, 7, 8), [1, 2])) == {}
    engine.give(A, 1, 2)
    assert engine.step((arrival, [1, 2]), skip=[(2, missing)]) == {0: "bounds"}
    assert engine.step((Span(A, 7, 8), [1, 2])) == {0: "bounds"}


def test_only_the_window_must_arrive():
    engine = Engine(window=4)
    arrival = Span(A, 0, 8, tokens=range(8), arrives=True)
    engine.give(A, 2, 3)
    assert engine.step((arrival, [0, 2]), skip=[(0, 4)]) == {0: "bounds"}
    assert engine.step((arrival, [0, 2])) == engine.step((Span(A, 8, 9), [0, 2, 3])) == {}


def test_a_fault_on_another_rank_fails_the_request_here():
    class Ranks:
        world_size = 2

        def all_reduce(self, faults):
            return faults + torch.tensor([[0.0], [0], [1]])

    engine = Engine(ranks=Ranks())
    engine.give(A, 1)
    assert engine.step((Span(A, 0, 2), [1])) == {0: "seal"}


def test_recurrent_state_is_wiped_and_owned():
    states = torch.ones(LAYERS, PAGES, 5)
    pool = StatePool("state", PagedMemory([states.transpose(0, 1)]), page_size=1)
    guard = WorkerGuard([pool], None)

    def step(owner, slot):
        spans = [Span(owner, 5, 6)]
        reading = pool.locate(spans, lambda rows: torch.full_like(rows.positions, slot))
        return guard.check(spans, [reading], torch.tensor([6])).violations()

    guard.hand_over(pool, torch.tensor([1, 2]), [A, B])
    assert states.sum((0, 2)).tolist()[:4] == [15, 0, 0, 15]
    assert step(A, 1) == step(B, 2) == {}
    pool.note_copies(torch.tensor([1]), torch.tensor([2]))
    assert step(B, 2) == {0: "ownership"}


def test_a_step_never_waits_for_the_device(engine):
    """These operations have results, or sizes, that the host could know only by waiting."""
    used = set()

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            name = operation.name().removeprefix("aten::").split(".")[0]
            masks = name.startswith("index") and isinstance(args[1], list)
            by_mask = masks and any(i is not None and i.dtype == torch.bool for i in args[1])
            unsized = name == "repeat_interleave" and "output_size" not in (kwargs or {})
            used.add("nonzero" if by_mask or unsized else name)
            return operation(*args, **kwargs or {})

    spans = [Span(A, 4, 5, prefix=range(4)), Span(B, 0, 1, slack=1)]
    lengths = torch.tensor([5, 1])
    with Recording():
        engine.give(B, 5)
        reading = engine.pool.locate(
            spans, lambda rows: rows.positions + PAGE, shortfalls(spans, lengths)
        )
        engine.guard.check(spans, [reading], lengths)
        engine.pool.note_moves(torch.tensor([5]), torch.tensor([4]))
    assert "take" in used
    assert not used & {"nonzero", "_local_scalar_dense", "masked_select", "unique", "equal"}


BREAKAGES = {
    "wiping": (paged_memory.PagedMemory, "wipe", lambda self, pages: None),
    "bounds": (paged_memory._Layout, "mark", lambda self, pages: None),
    "seal": (pools, "_seal", lambda samples: torch.zeros_like(samples, dtype=torch.int16)),
    "ownership": (self_test, "owner_of", lambda salt: 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("check", BREAKAGES)
def test_a_broken_guard_fails_its_self_test(layout, check, monkeypatch):
    require_sound(Engine(layout).pool)
    monkeypatch.setattr(*BREAKAGES[check])
    with pytest.raises(UncoveredError, match=f"self-test of {check} failed"):
        require_sound(Engine(layout).pool)
