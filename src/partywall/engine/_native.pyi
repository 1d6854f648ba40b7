import enum

import numpy as np
from numpy.typing import NDArray

ARITHMETIC_VERSION: int
PAGE_TOKENS: int
PUBLIC_OWNER: int

class Violation(Exception): ...  # noqa: N818

# Whatever takes one row of logits raises ValueError unless they are all finite.
class Kernels:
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

# Slowest first.
def supported_kernels() -> list[Kernels]: ...

class Shape:
    def __init__(
        self,
        layers: int,
        hidden: int,
        intermediate: int,
        heads: int,
        kv_heads: int,
        head_size: int,
        vocabulary: int,
        tied: bool,
        biased: bool,
        normed_heads: bool,
        epsilon: float,
        turns: list[float],
    ) -> None: ...
    @property
    def halves_per_page(self) -> int: ...

class Tensor(enum.Enum):
    EMBEDDING = 0
    ATTENTION_GAIN = 1
    QUERY = 2
    KEY = 3
    VALUE = 4
    ATTENTION_OUT = 5
    MLP_GAIN = 6
    GATE = 7
    UP = 8
    DOWN = 9
    FINAL_GAIN = 10
    OUTPUT = 11
    QUERY_BIAS = 12
    KEY_BIAS = 13
    VALUE_BIAS = 14
    QUERY_GAIN = 15
    KEY_GAIN = 16

class Model:
    def __init__(self, shape: Shape, kernels: Kernels, byte_weights: bool, /) -> None: ...
    def load(
        self, tensor: Tensor, layer: int, first_row: int, values: NDArray[np.float32], /
    ) -> None: ...

class Workers:
    def __init__(self, threads: int, /) -> None: ...

class Segment:
    def __init__(
        self,
        owner: int,
        pages: list[int],
        generations: list[int],
        start: int,
        tokens: list[int],
        logit_rows: int,
    ) -> None: ...

def scratch_size(model: Model, workers: Workers, rows: int, /) -> int: ...

# Releases the GIL. Only one step at a time may use a Workers.
def step(
    model: Model,
    workers: Workers,
    data: NDArray[np.uint16],
    owners: NDArray[np.uint64],
    generations: NDArray[np.uint64],
    written: NDArray[np.int32],
    segments: list[Segment],
    scratch: NDArray[np.float32],
    logits: NDArray[np.float32],
) -> None: ...
