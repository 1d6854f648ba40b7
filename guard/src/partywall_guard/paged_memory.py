"""An engine's cache tensors, as the guard touches them: it wipes pages, and samples rows.

A row is one token's keys and values in one layer. Its *sample* is eight of its bytes, as one
integer. A wiped row has MARK there, so a row that no kernel has written is told from one that a
kernel has filled with zeros.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

SAMPLE_BYTES = 8
# Tiny and finite in every float format, since kernels multiply masked rows by zero.
MARK = 0x0B0307050D020906

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class UncoveredError(Exception):
    """The guard cannot keep its promise here. The message says why, for the operator."""


def as_integers(tensor: Tensor) -> Tensor:
    """The same bits. Indexing works on these, whatever the cache's own type."""
    return tensor.view(_INTEGERS[tensor.element_size()])


class LayerView(NamedTuple):
    """Where one layer's rows are sampled."""

    pages: Tensor  # [pages, ...]
    offsets: Tensor  # [page size, elements in a sample], in elements from a page's first one

    @classmethod
    def token_major(cls, pages: Tensor) -> "LayerView":
        """For [pages, page size, ..., features]. The sample is a row's last features."""
        width = SAMPLE_BYTES // pages.element_size()
        last = sum((n - 1) * s for n, s in zip(pages.shape[2:], pages.stride()[2:], strict=True))
        rows = torch.arange(pages.shape[1])[:, None] * pages.stride(1)
        return cls(pages, rows + last + torch.arange(1 - width, 1) * pages.stride(-1))


class _Layout:
    """Layers whose samples lie alike. Those in one allocation are read in one operation."""

    def __init__(self, layers: Sequence[LayerView]) -> None:
        pages, offsets = layers[0]
        starts = torch.tensor([layer.pages.storage_offset() for layer in layers])
        width = offsets.shape[1]
        whole = (offsets == offsets[:, :1] + torch.arange(width)).all()
        places = torch.cat([offsets[:, 0], starts, torch.tensor([pages.stride(0)])])
        # Where a sample is one aligned word, it is read as that.
        unit = width if whole and not (places % width).any() else 1
        dtype = _INTEGERS[pages.element_size() * unit]
        self._stride = pages.stride(0) // unit
        self._offsets = (offsets[:, ::unit] // unit).to(pages.device)
        self._mark = torch.tensor([MARK]).view(dtype).to(pages.device)
        self.layers: list[Tensor] = []  # each one's allocation, flat, from its first page on
        sharing = defaultdict(list)
        for layer, start in zip(layers, (starts // unit).tolist(), strict=True):
            storage = layer.pages.untyped_storage()
            flat = torch.empty(0, dtype=dtype, device=pages.device).set_(storage)
            self.layers.append(flat[start:])
            sharing[storage.data_ptr()].append(start)
        # The last layer's allocation, if all the others are in it too.
        self._shared = flat if len(sharing) == 1 else None
        self._starts = (starts // unit).to(pages.device)[:, None, None]

    def locate(self, pages: Tensor, rows: Tensor) -> Tensor:
        return (pages * self._stride)[:, None] + self._offsets[rows]

    def read_all(self, places: Tensor) -> Tensor:
        if self._shared is not None:
            return self._shared.take(places + self._starts).view(torch.int64)[..., 0]
        return torch.stack([layer.take(places) for layer in self.layers]).view(torch.int64)[..., 0]

    def mark(self, pages: Tensor) -> None:
        places = (pages * self._stride)[:, None, None] + self._offsets
        marks = self._mark.expand(places.shape).contiguous()
        for layer in self.layers:
            layer.put_(places, marks)


class PagedMemory:
    """`buffers` are all that a page holds, each as [pages, ...]. `layers` lie within them."""

    def __init__(self, buffers: Sequence[Tensor], layers: Sequence[LayerView] = ()) -> None:
        self.buffers = [as_integers(buffer) for buffer in buffers]
        self.device = buffers[0].device
        self.pages = min(len(buffer) for buffer in buffers)
        alike = defaultdict(list)
        for layer in layers:
            key = (layer.pages.stride(0), layer.pages.element_size(), str(layer.offsets.tolist()))
            alike[key].append(layer)
        self._layouts = [_Layout(group) for group in alike.values()]
        self._layers = [(layout, flat) for layout in self._layouts for flat in layout.layers]
        self.layer_count = len(self._layers)

    def zero(self, pages: Tensor) -> None:
        """Their rows then count as written."""
        for buffer in self.buffers:
            buffer.index_fill_(0, pages, 0)

    def wipe(self, pages: Tensor) -> None:
        self.zero(pages)
        for layout in self._layouts:
            layout.mark(pages)

    def samples(self, pages: Tensor, rows: Tensor) -> Tensor:
        """[layers, rows], where each row is given by its page and its place in that."""
        return torch.cat([one.read_all(one.locate(pages, rows)) for one in self._layouts])

    def samples_in(self, layer: int, pages: Tensor, rows: Tensor) -> Tensor:
        layout, flat = self._layers[layer]
        return flat.take(layout.locate(pages, rows)).view(torch.int64)[:, 0]
