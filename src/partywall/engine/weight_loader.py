"""Reads safetensors files into the CPU back end, a few megabytes at a time.

The checkpoint must hold every tensor that the spec names, and no layer's tensor that it does not.
"""

import json
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from partywall.engine import _native
from partywall.engine.arithmetic import WeightsMode
from partywall.engine.checkpoint import read_json
from partywall.engine.parameters import TensorSpec
from partywall.engine.spec import WeightedSpec
from partywall.errors import SetupError, first_line

_NUMBER_FORMATS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_VALUES_PER_READ = 2**18
_MOST_READERS = 8


def weight_bytes(spec: WeightedSpec, weights: WeightsMode) -> int:
    count = sum(math.prod(tensor.shape) for tensor in spec.tensors())
    return count * (1 if weights == "q8" else 2)


@dataclass(frozen=True)
class TensorSlice:
    """Some consecutive rows of a tensor, in their file. A vector is one row."""

    tensor: TensorSpec
    first: int
    count: int
    path: Path
    start: int  # of the tensor, in bytes
    number_format: str

    def read(self) -> NDArray[np.float32]:
        """Read, and not mapped: what was read of a mapped file stays resident."""
        stored = np.dtype(_NUMBER_FORMATS[self.number_format])
        width = self.tensor.shape[-1]
        offset = self.start + self.first * width * stored.itemsize
        values = np.fromfile(self.path, stored, self.count * width, offset=offset)
        if self.number_format == "BF16":  # the upper half of a float, which NumPy does not know
            values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values.astype(np.float32, copy=False).reshape(self.count, width)


def load_weights(
    folder: Path, spec: WeightedSpec, model: _native.Model | _native.Encoder, threads: int
) -> None:
    def load(rows: TensorSlice) -> None:
        try:
            model.load(rows.tensor.name, rows.first, rows.read())
        except (ValueError, OSError) as error:
            reason = f"cannot use the tensor {rows.tensor.name}: {error}"
            raise SetupError(f"{folder}: {reason}") from error

    with ThreadPoolExecutor(min(threads, _MOST_READERS)) as readers:
        list(readers.map(load, find_slices(folder, spec)))


def find_slices(folder: Path, spec: WeightedSpec) -> list[TensorSlice]:
    """Checks every tensor's header, so that a fault in the last shard shows before any loading."""
    wanted = {tensor.name: tensor for tensor in spec.tensors()}
    found: dict[str, list[TensorSlice]] = {}
    for path in weight_files(folder):
        for stored, header in _headers_in(path).items():
            name = spec.declared_name(stored)
            if name in wanted:
                _check_header(path, wanted[name], header)
                found[name] = list(_in_slices(wanted[name], path, header))
            elif name.startswith(spec.layer_prefix) and not name.endswith(".inv_freq"):
                raise SetupError(f"{path} has a tensor {stored}, which config.json does not use")
    for name in wanted:
        if name not in found:
            raise SetupError(f"the weights in {folder} lack the tensor {name}")
    return [rows for slices in found.values() for rows in slices]


def _in_slices(tensor: TensorSpec, path: Path, header: dict[str, Any]) -> Iterator[TensorSlice]:
    height = math.prod(tensor.shape[:-1])
    step = max(1, _VALUES_PER_READ // tensor.shape[-1])
    for first in range(0, height, step):
        yield TensorSlice(
            tensor, first, min(step, height - first), path, header["start"], header["dtype"]
        )


def _check_header(path: Path, tensor: TensorSpec, header: Any) -> None:
    if header["dtype"] not in _NUMBER_FORMATS:
        raise SetupError(
            f"{path}: {tensor.name} is {header['dtype']}; weights must be bf16, f16 or f32"
        )
    if tuple(header["shape"]) != tensor.shape:
        raise SetupError(
            f"{path}: {tensor.name} has shape {header['shape']}, "
            f"but config.json implies {list(tensor.shape)}"
        )


def weight_files(folder: Path) -> list[Path]:
    single = folder / "model.safetensors"
    index = folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise SetupError(f"{folder} has neither {single.name} nor {index.name}")
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise SetupError(f"{index} has no weight_map")
    return sorted({folder / str(name) for name in shards.values()})


def _headers_in(path: Path) -> dict[str, Any]:
    try:
        # The library checks that the header is sound, but does not say where a tensor lies.
        with safe_open(path, framework="numpy") as checked, path.open("rb") as file:
            headers = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            return {
                name: headers[name] | {"start": file.tell() + headers[name]["data_offsets"][0]}
                for name in checked.keys()  # noqa: SIM118  (not a dict)
            }
    except SafetensorError as error:
        raise SetupError(
            f"{path} is truncated or damaged; download it again ({first_line(error)})"
        ) from error
    except OSError as error:
        raise SetupError(f"cannot read {path}: {first_line(error)}") from error
