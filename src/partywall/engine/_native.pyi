"""The extension that is built from native/. Nothing in it keeps tenant data between calls."""

import numpy as np
from numpy.typing import NDArray

from partywall.engine.packing import Packing, Packings
from partywall.engine.pooling.encoder_layers import EncoderNetwork
from partywall.engine.spec import ModelSpec
from partywall.isolation.memory import PageMemory

PAGE_TOKENS: int
PUBLIC_OWNER: int

class Violation(Exception):  # noqa: N818
    """A page failed its check of owner, incarnation or written length."""

class Kernels:
    """The operations, compiled for one instruction set. Every set gives the same bits.

    Whatever takes one row of logits raises ValueError unless they are all finite.
    """

    @property
    def name(self) -> str: ...
    def pick_token(
        self,
        logits: NDArray[np.float32],
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        draw: int,
    ) -> int: ...
    def log_partition(self, logits: NDArray[np.float32], /) -> float: ...

def best_tokens(logits: NDArray[np.float32], count: int, /) -> list[int]: ...
def packed_row_bytes(packing: Packing, inputs: int, /) -> int: ...
def supported_kernels() -> list[Kernels]:
    """Slowest first."""

class ThreadPool:
    """The threads that share a step's work. Only one step at a time may use it."""

    def __init__(self, threads: int, /) -> None: ...

class Segment:
    """A Chunk, as the native side takes it."""

    def __init__(
        self,
        owner: int,
        pages: list[int],
        incarnations: list[int],
        side_pages: dict[int, list[tuple[int, int]]],
        start: int,
        tokens: list[int],
        logit_rows: int,
    ) -> None: ...

class Model:
    """A ModelSpec's layers, with their packed weights."""

    def __init__(self, spec: ModelSpec, kernels: Kernels, packings: Packings, /) -> None: ...
    def load(self, tensor: str, first_row: int, values: NDArray[np.float32], /) -> None: ...
    def load_quantised(
        self,
        tensor: str,
        first_row: int,
        codes: NDArray[np.int8],
        scales: NDArray[np.float32],
        offsets: NDArray[np.float32],
        /,
    ) -> None:
        """There is a scale and an offset for every 16 codes."""

    def packed(self) -> NDArray[np.uint8]:
        """The memory of all its matrices, which is the same from every kernel set."""

    def scratch_size(self, rows: int, threads: int, /) -> int: ...
    def step(
        self,
        threads: ThreadPool,
        memory: PageMemory,
        segments: list[Segment],
        scratch: NDArray[np.float32],
        logits: NDArray[np.float32],
    ) -> None:
        """Releases the GIL."""

    def roll_back(self, memory: PageMemory, segment: Segment, /) -> None: ...

class Encoder:
    """An EncoderNetwork, with its packed weights."""

    def __init__(self, spec: EncoderNetwork, kernels: Kernels, packings: Packings, /) -> None: ...
    def load(self, tensor: str, first_row: int, values: NDArray[np.float32], /) -> None: ...
    def scratch_size(self, rows: int, threads: int, /) -> int: ...
    def run(
        self,
        threads: ThreadPool,
        lengths: list[int],
        tokens: list[int],
        types: list[int],
        pooling: str,
        scratch: NDArray[np.float32],
        out: NDArray[np.float32],
    ) -> None:
        """Inputs lie end to end. Releases the GIL. Raises ValueError if one is out of bounds."""

def normalize(vector: NDArray[np.float32]) -> None:
    """In place."""

def relevance(logit: float, /) -> float: ...
