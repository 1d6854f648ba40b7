"""Reads safetensors files into the native model, a few megabytes at a time."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 that safetensors asks it for)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from partywall.engine._native import Model, Tensor
from partywall.engine.architecture import Architecture
from partywall.engine.checkpoint import read_json
from partywall.errors import SetupError, first_line

_NUMBER_FORMATS = ("BF16", "F16", "F32")
_VALUES_PER_READ = 2**21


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


def weight_bytes(model: Architecture) -> int:
    return 2 * sum(math.prod(place.shape) for place in tensor_places(model))


def load_weights(folder: Path, architecture: Architecture, model: Model) -> None:
    for place, first_row, rows in read_weights(folder, architecture):
        try:
            model.load(place.tensor, place.layer, first_row, rows)
        except ValueError as error:
            raise SetupError(f"{folder}: cannot use the tensor {place.name}: {error}") from error


def read_weights(
    folder: Path, architecture: Architecture
) -> Iterator[tuple[TensorPlace, int, NDArray[np.float32]]]:
    """Every tensor, as runs of rows with the index of the first. A vector is one row."""
    for place, path in _locate(folder, architecture).items():
        height, width = place.shape if len(place.shape) == 2 else (1, place.shape[0])
        step = max(1, _VALUES_PER_READ // width)
        for first in range(0, height, step):
            # Opened anew each time: what was read stays resident while the file is mapped.
            with _opened(path) as file:
                if len(place.shape) == 2:
                    rows = file.get_slice(place.name)[first : min(height, first + step)]
                else:
                    rows = file.get_tensor(place.name)
            yield place, first, rows.astype(np.float32).reshape(-1, width)


def _locate(folder: Path, architecture: Architecture) -> dict[TensorPlace, Path]:
    """Check every tensor's header, so that a fault in the last shard shows before any loading."""
    wanted = {place.name: place for place in tensor_places(architecture)}
    found: dict[TensorPlace, Path] = {}
    for path in weight_files(folder):
        with _opened(path) as file:
            for name in file.keys():  # noqa: SIM118  (not a dict)
                if name in wanted:
                    _check_header(path, wanted[name], file.get_slice(name))
                    found[wanted[name]] = path
                elif name.startswith("model.layers.") and not name.endswith(".inv_freq"):
                    raise SetupError(f"{path} has a tensor {name}, which config.json does not use")
    for name, place in wanted.items():
        if place not in found:
            raise SetupError(f"the weights in {folder} lack the tensor {name}")
    return found


def _check_header(path: Path, place: TensorPlace, header: Any) -> None:
    if header.get_dtype() not in _NUMBER_FORMATS:
        raise SetupError(
            f"{path}: {place.name} is {header.get_dtype()}; weights must be bf16, f16 or f32"
        )
    if tuple(header.get_shape()) != place.shape:
        raise SetupError(
            f"{path}: {place.name} has shape {header.get_shape()}, "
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


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except SafetensorError as error:
        raise SetupError(
            f"{path} is truncated or damaged; download it again ({first_line(error)})"
        ) from error
    except OSError as error:
        raise SetupError(f"cannot read {path}: {first_line(error)}") from error
