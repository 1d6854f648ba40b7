"""The faults, in terms that suit both engines. They strike only prompts of certain lengths."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

# Names a file, which holds the name of the fault that is planted now.
SWITCH = "PARTYWALL_LAB_SWITCH"
# As in the incident, short prompts and the longest ones are sound, so admission passes.
BAND = range(200, 301)

ENGINE_FAULTS = {
    "unwritten-rows": "A prompt's KV rows are never written, so it reads what was left in them.",
    "unwritten-16-rows": "Sixteen of a prompt's KV rows are never written.",
    "unwritten-layer": "A prompt's KV rows are never written in one layer.",
    "foreign-page-table": "A decoding request's page table points at another salt's slots.",
    "wrong-rows-restored": "A cache hit restores another salt's rows in place of its own.",
    "late-write": "A write lands after its slots were freed, and given to the next request.",
}
# Only in a prefill/decode split: fewer rows cross than the decode worker has reserved.
SHORT_TRANSFER = "short-transfer"


class Scheduled(NamedTuple):
    """One request's part in a step. It writes the rows from `start` to `stop`."""

    name: str
    prompt_tokens: int
    start: int
    stop: int


def planted() -> str:
    return Path(os.environ[SWITCH]).read_text()


def skipped_writes(batch: Sequence[Scheduled], layer: int, layers: int) -> list[int]:
    """Which of the step's tokens this layer does not store."""
    fault = planted()
    if not fault.startswith("unwritten") or (fault == "unwritten-layer" and layer != layers // 2):
        return []
    skipped: list[int] = []
    offset = 0
    for one in batch:
        if one.prompt_tokens in BAND:
            rows = range(100, 116) if fault == "unwritten-16-rows" else range(one.prompt_tokens)
            skipped += [offset + row - one.start for row in rows if one.start <= row < one.stop]
        offset += one.stop - one.start
    return skipped


class Planter:
    """Plants the faults that move rows, in one pool. `layers` are its tensors, as [pages, ...]."""

    def __init__(self, layers: Sequence[Any], page_size: int) -> None:
        self._layers = layers
        self._page_size = page_size
        self._donor: list[int] = []  # the pages of the last prompt that was longer than the band
        self._owed: dict[str, tuple[list[int], list[Any]]] = {}

    def before_step(self, one: Scheduled, pages: list[int]) -> list[int]:
        """Given the request's page table, returns the one that the step is to use."""
        full = pages[: min(one.prompt_tokens, one.stop) // self._page_size]
        if one.prompt_tokens > BAND[-1]:
            self._donor = full
        if one.prompt_tokens not in BAND:
            return pages
        fault = planted()
        decoding = one.start >= one.prompt_tokens
        donor = self._donor[: one.start // self._page_size]
        if fault == "foreign-page-table" and decoding:
            return donor + pages[len(donor) :]
        if fault == "wrong-rows-restored" and not decoding:
            self._write(pages[: len(donor)], self._read(donor))
        if fault == "late-write" and not one.start:
            self._owed[one.name] = (full, self._read(full))
        elif one.name in self._owed:
            self._write(*self._owed.pop(one.name))
        return pages

    def _read(self, pages: list[int]) -> list[Any]:
        return [layer[pages] for layer in self._layers]

    def _write(self, pages: list[int], contents: list[Any]) -> None:
        for layer, content in zip(self._layers, contents, strict=True):
            layer[pages] = content
