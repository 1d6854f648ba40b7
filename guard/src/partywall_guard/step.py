"""What one forward pass is meant to do, on the host and then on the device."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

NOBODY = 0
# A request under such a salt is checked as if it were someone else's, so it must fail. That shows
# a gateway that the whole guard works, and it is not counted as a violation.
DRILL_SALT = "partywall-guard-drill-"


def owner_of(salt: str | None) -> int:
    """Never NOBODY. Requests with no salt share an owner, as they share the engine's cache."""
    digest = hashlib.blake2b((salt or "").encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True) | 1


def is_drill(salt: str | None) -> bool:
    return salt is not None and salt.startswith(DRILL_SALT)


class Span(NamedTuple):
    """One request's part in a step: it writes the rows from `start` to `stop`."""

    owner: int
    start: int
    stop: int
    tokens: Sequence[int] = ()  # of the rows that it writes, if the host knows them
    prefix: Sequence[int] = ()  # the tokens before `start`, if their rows may be a cache hit
    drill: bool = False
    # Its rows come from another worker, or from a backup, and not from a forward pass.
    arrives: bool = False
    # The span may lie up to this many rows earlier: only the device knows yet how many of the last
    # step's drafts were accepted.
    slack: int = 0


def to_device(values: Sequence[int] | Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """Does not wait for the device."""
    host = torch.tensor(values, dtype=torch.int64, pin_memory=device.type == "cuda")
    return host.to(device, non_blocking=True)


class Rows(NamedTuple):
    """Token positions of a step's requests. Each tensor has one entry for each row."""

    requests: Tensor  # an index into the step's spans
    positions: Tensor

    @classmethod
    def of(cls, ranges: Sequence[tuple[int, range]], device: torch.device) -> "Rows":
        """From pairs of a request and its positions. Only the pairs are sent to the device."""
        table = []
        total = 0
        for request, positions in ranges:
            table.append((request, positions.start - total, len(positions)))
            total += len(positions)
        requests, shifts, counts = to_device(table, device).unbind(1)
        which = torch.repeat_interleave(counts, output_size=total)
        return cls(requests[which], torch.arange(total, device=device) + shifts[which])

    def moved_back(self, rows: Tensor) -> "Rows":
        """By each request's own number of `rows`. Those that fall off the front repeat row 0."""
        return Rows(self.requests, (self.positions - rows[self.requests]).clamp(min=0))


def shortfalls(spans: Sequence[Span], lengths: Tensor) -> Tensor | None:
    """How far each span must move back, within its slack, to end at the length its kernels have."""
    if not any(span.slack for span in spans):
        return None
    stops, slack = to_device([(span.stop, span.slack) for span in spans], lengths.device).unbind(1)
    return (stops - lengths[: len(spans)]).clamp(min=0).minimum(slack)
