"""Reads safetensors files into the native model, a few megabytes at a time."""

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

from partywall.engine._native import Model, Tensor
from partywall.engine.architecture import Architecture
from partywall.engine.checkpoint import read_json
from partywall.engine.options import Weights
from partywall.errors import SetupError, first_line

_NUMBER_FORMATS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_VALUES_PER_READ = 2**18
_MOST_READERS = 8


@dataclass(frozen=True)
class TensorPlace:
    name: str
    tensor: Tensor
    layer: int
    shape: tuple[int, ...]


def tensor_places(model: Architecture) -> Iterator[TensorPlace]:
    hidden, wide = model.hidden, model.intermediate
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    yield TensorPlace("model.embed_tokens.weight", Tensor.EMBEDDING, 0, (model.vocabulary, hidden))
    yield TensorPlace("model.norm.weight", Tensor.FINAL_GAIN, 0, (hidden,))
    if not model.tied:
        yield TensorPlace("lm_head.weight", Tensor.OUTPUT, 0, (model.vocabulary, hidden))
    in_a_layer: list[tuple[str, Tensor, tuple[int, ...]]] = [
        ("input_layernorm.weight", Tensor.ATTENTION_GAIN, (hidden,)),
        ("self_attn.q_proj.weight", Tensor.QUERY, (queries, hidden)),
        ("self_attn.k_proj.weight", Tensor.KEY, (keys, hidden)),
        ("self_attn.v_proj.weight", Tensor.VALUE, (keys, hidden)),
        ("self_attn.o_proj.weight", Tensor.ATTENTION_OUT, (hidden, queries)),
        ("post_attention_layernorm.weight", Tensor.MLP_GAIN, (hidden,)),
        ("mlp.gate_proj.weight", Tensor.GATE, (wide, hidden)),
        ("mlp.up_proj.weight", Tensor.UP, (wide, hidden)),
        ("mlp.down_proj.weight", Tensor.DOWN, (hidden, wide)),
    ]
    if model.biased:
        in_a_layer += [
            ("self_attn.q_proj.bias", Tensor.QUERY_BIAS, (queries,)),
            ("self_attn.k_proj.bias", Tensor.KEY_BIAS, (keys,)),
            ("self_attn.v_proj.bias", Tensor.VALUE_BIAS, (keys,)),
        ]
    if model.normed_heads:
        in_a_layer += [
            ("self_attn.q_norm.weight", Tensor.QUERY_GAIN, (model.head_size,)),
            ("self_attn.k_norm.weight", Tensor.KEY_GAIN, (model.head_size,)),
        ]
    for layer in range(model.layers):
        for name, tensor, shape in in_a_layer:
            yield TensorPlace(f"model.layers.{layer}.{name}", tensor, layer, shape)


def weight_bytes(model: Architecture, weights: Weights) -> int:
    count = sum(math.prod(place.shape) for place in tensor_places(model))
    return count * (1 if weights == "q8" else 2)


@dataclass(frozen=True)
class Rows:
    """Some consecutive rows of a tensor, in their file. A vector is one row."""

    place: TensorPlace
    first: int
    count: int
    path: Path
    start: int  # of the tensor, in bytes
    number_format: str

    def read(self) -> NDArray[np.float32]:
        """Read, and not mapped: what was read of a mapped file stays resident."""
        stored, width = np.dtype(_NUMBER_FORMATS[self.number_format]), self.place.shape[-1]
        offset = self.start + self.first * width * stored.itemsize
        values = np.fromfile(self.path, stored, self.count * width, offset=offset)
        if self.number_format == "BF16":  # the upper half of a float, which NumPy does not know
            values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values.astype(np.float32, copy=False).reshape(self.count, width)


def load_weights(folder: Path, architecture: Architecture, model: Model, threads: int) -> None:
    def load(rows: Rows) -> None:
        try:
            model.load(rows.place.tensor, rows.place.layer, rows.first, rows.read())
        except (ValueError, OSError) as error:
            reason = f"cannot use the tensor {rows.place.name}: {error}"
            raise SetupError(f"{folder}: {reason}") from error

    with ThreadPoolExecutor(min(threads, _MOST_READERS)) as readers:
        list(readers.map(load, find_rows(folder, architecture)))


def find_rows(folder: Path, architecture: Architecture) -> list[Rows]:
    """Checks every tensor's header, so that a fault in the last shard shows before any loading."""
    wanted = {place.name: place for place in tensor_places(architecture)}
    found: dict[str, list[Rows]] = {}
    for path in weight_files(folder):
        for name, header in _headers_in(path).items():
            if name in wanted:
                _check_header(path, wanted[name], header)
                found[name] = list(_in_runs(wanted[name], path, header))
            elif name.startswith("model.layers.") and not name.endswith(".inv_freq"):
                raise SetupError(f"{path} has a tensor {name}, which config.json does not use")
    for name in wanted:
        if name not in found:
            raise SetupError(f"the weights in {folder} lack the tensor {name}")
    return [rows for runs in found.values() for rows in runs]


def _in_runs(place: TensorPlace, path: Path, header: dict[str, Any]) -> Iterator[Rows]:
    height, step = math.prod(place.shape[:-1]), max(1, _VALUES_PER_READ // place.shape[-1])
    for first in range(0, height, step):
        yield Rows(place, first, min(step, height - first), path, header["start"], header["dtype"])


def _check_header(path: Path, place: TensorPlace, header: Any) -> None:
    if header["dtype"] not in _NUMBER_FORMATS:
        raise SetupError(
            f"{path}: {place.name} is {header['dtype']}; weights must be bf16, f16 or f32"
        )
    if tuple(header["shape"]) != place.shape:
        raise SetupError(
            f"{path}: {place.name} has shape {header['shape']}, "
            f"but config.json implies {list(place.shape)}"
        )


def weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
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
