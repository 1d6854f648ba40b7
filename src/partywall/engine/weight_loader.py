"""Reads safetensors or GGUF files into the CPU back end, a few megabytes at a time.

The checkpoint must hold every tensor that the spec names, and no layer's tensor that it does not.
"""

import json
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from partywall.engine import _native
from partywall.engine.checkpoint import UnsupportedModelError, as_named, gguf_origin, weight_files
from partywall.engine.gguf.split_files import open_gguf
from partywall.engine.gguf.tensor_names import renamed_tensors
from partywall.engine.gguf.tensor_types import QUANTISED, TENSOR_TYPES, Blocks
from partywall.engine.parameters import Stored, TensorSpec
from partywall.engine.spec import ModelSpec, WeightedSpec
from partywall.errors import SetupError, first_line

_NUMBER_FORMATS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_VALUES_PER_READ = 2**18
_MOST_READERS = 8
_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class FileTensor:
    """A tensor as the checkpoint has it."""

    name: str
    shape: tuple[int, ...]
    number_format: str  # such as BF16, or Q4_K
    path: Path
    start: int  # in bytes
    is_from_gguf: bool = False
    interleaved_head: int = 0  # a head's size, if its two halves were shuffled together

    def check(self, shape: tuple[int, ...]) -> None:
        where = f"{self.path}: {self.name}"
        if self.number_format not in TENSOR_TYPES:
            raise UnsupportedModelError(
                f"{where} is {self.number_format}; weights must be bf16, f16 or f32"
            )
        if self.shape != shape:
            raise SetupError(
                f"{where} has shape {list(self.shape)}, but {self.settings} implies {list(shape)}"
            )

    @property
    def settings(self) -> str:
        return "its metadata" if self.is_from_gguf else "config.json"

    def rows(self, first: int, count: int) -> NDArray[np.float32]:
        if self.number_format in QUANTISED:
            values = self.blocks(first, count).dequantised()
        else:
            values = self._floats(first, count)
        if self.interleaved_head and len(self.shape) == 1:  # a bias
            return values[:, self._stored_order(0, self.shape[0])]
        return values

    def blocks(self, first: int, count: int) -> Blocks:
        """Only if it is quantised."""
        return TENSOR_TYPES[self.number_format].blocks(self._stored_rows(first, count))

    def _floats(self, first: int, count: int) -> NDArray[np.float32]:
        values: NDArray[Any] = self._stored_rows(first, count)
        values = values.view(_NUMBER_FORMATS[self.number_format])
        if self.number_format == "BF16":  # the upper half of a float, which NumPy does not know
            values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values.astype(np.float32, copy=False)

    def _stored_rows(self, first: int, count: int) -> NDArray[np.uint8]:
        if not self.interleaved_head or len(self.shape) == 1:
            return self._read(first, count)
        order = self._stored_order(first, count)
        lowest = int(order.min())
        return self._read(lowest, int(order.max()) + 1 - lowest)[order - lowest]

    def _stored_order(self, first: int, count: int) -> NDArray[np.intp]:
        """A head's first half is in its even places, and its second in the odd ones."""
        head, within = np.divmod(np.arange(first, first + count), self.interleaved_head)
        half, pair = np.divmod(within, self.interleaved_head // 2)
        places: NDArray[np.intp] = head * self.interleaved_head + 2 * pair + half
        return places

    def _read(self, first: int, count: int) -> NDArray[np.uint8]:
        """Read, and not mapped: what was read of a mapped file stays resident."""
        size = TENSOR_TYPES[self.number_format].bytes_for(self.shape[-1])
        data = np.fromfile(self.path, np.uint8, count * size, offset=self.start + first * size)
        return data.reshape(count, size)


@dataclass(frozen=True)
class TensorSlice:
    """Some consecutive rows of a declared tensor. A vector is one row."""

    tensor: TensorSpec
    first: int
    count: int
    file: FileTensor  # its source

    def read(self) -> NDArray[np.float32]:
        tensor = self.tensor
        source = tensor.source
        if source.transposed:  # these are one head's, and so are small
            columns = self.file.rows(source.first_row, tensor.shape[-1])
            values = columns.T[self.first : self.first + self.count].copy()
        else:
            values = self.file.rows(source.first_row + self.first, self.count)
        if (tensor.times, tensor.plus) != (1, 0):  # even adding 0 would change a negative zero
            values = values * np.float32(tensor.times) + np.float32(tensor.plus)
        return values

    @property
    def has_blocks(self) -> bool:
        tensor = self.tensor
        is_as_stored = (tensor.times, tensor.plus) == (1, 0) and not tensor.source.transposed
        return self.file.number_format in QUANTISED and tensor.is_matrix and is_as_stored

    def blocks(self) -> Blocks | None:
        """The same rows as `read` gives, still quantised, if they are a matrix's and as stored."""
        if not self.has_blocks:
            return None
        return self.file.blocks(self.tensor.source.first_row + self.first, self.count)


def load_weights(
    folder: Path,
    spec: WeightedSpec,
    model: _native.Model | _native.Encoder,
    threads: int,
    *,
    matrices: bool = True,
) -> None:
    def load(rows: TensorSlice) -> None:
        try:
            if isinstance(model, _native.Model) and (blocks := rows.blocks()):
                model.load_quantised(rows.tensor.name, rows.first, *blocks)
            else:
                model.load(rows.tensor.name, rows.first, rows.read())
        except (ValueError, OSError) as error:
            reason = f"cannot use the tensor {rows.tensor.name}: {error}"
            raise SetupError(f"{as_named(folder, folder)}: {reason}") from error

    wanted = (rows for rows in find_slices(folder, spec) if matrices or not rows.tensor.is_matrix)
    with ThreadPoolExecutor(min(threads, _MOST_READERS)) as readers:
        list(readers.map(load, wanted))


def find_slices(folder: Path, spec: WeightedSpec) -> list[TensorSlice]:
    """Checks every tensor's header, so that a fault in the last shard shows before any loading."""
    held = _tensors_held(folder, spec)
    # Experts are published both stacked and one by one.
    tensors = [t._replace(stored=None) if t.name in held else t for t in spec.tensors()]
    used = {tensor.source.name for tensor in tensors}
    for tensor in tensors:
        if file := held.get(tensor.source.name):
            file.check(tensor.source.shape)
    for name, file in held.items():
        if name not in used and name.startswith(spec.layer_prefix) and ".inv_freq" not in name:
            raise SetupError(
                f"{file.path} has a tensor {file.name}, which {file.settings} does not use"
            )
    slices: list[TensorSlice] = []
    for tensor in tensors:
        if tensor.source.name not in held:
            names = ", or ".join(dict.fromkeys([tensor.name, tensor.source.name]))
            raise SetupError(f"the weights in {as_named(folder, folder)} lack the tensor {names}")
        file = held[tensor.source.name]
        # The converter has already added to a norm's weights what its family would.
        slices += _in_slices(tensor._replace(plus=0) if file.is_from_gguf else tensor, file)
    return slices


def quantised_types(folder: Path, spec: WeightedSpec) -> dict[str, str]:
    """The stored type, such as Q4_K, of each declared tensor whose slices have blocks."""
    if not gguf_origin(folder):  # a checkpoint's weights may not be fetched yet
        return {}
    slices = find_slices(folder, spec)
    return {rows.tensor.name: rows.file.number_format for rows in slices if rows.has_blocks}


def with_stored_head(folder: Path, spec: ModelSpec) -> ModelSpec:
    """As in transformers, a stored lm_head counts for more than `tie_word_embeddings`.

    If it differs from the embedding, the two are not tied. If it is alone, it serves as both.
    """
    held = _tensors_held(folder, spec)
    if spec.lm_head != spec.embedding or not (head := held.get(_HEAD)):
        return spec
    (tensor,) = spec.embedding.tensors()
    head.check(tensor.shape)
    if not (embedding := held.get(tensor.name)):
        both = replace(spec.embedding, stored=Stored(_HEAD, tensor.shape))
        return replace(spec, embedding=both, lm_head=both, is_reread=True)
    embedding.check(tensor.shape)
    pairs = zip(_in_slices(tensor, embedding), _in_slices(tensor, head), strict=True)
    if all(np.array_equal(one.read(), other.read()) for one, other in pairs):
        return spec
    return replace(spec, lm_head=replace(spec.embedding, name="lm_head"), is_reread=True)


def _in_slices(tensor: TensorSpec, file: FileTensor) -> Iterator[TensorSlice]:
    height = math.prod(tensor.shape[:-1])
    step = max(1, _VALUES_PER_READ // tensor.shape[-1])
    for first in range(0, height, step):
        yield TensorSlice(tensor, first, min(step, height - first), file)


def _tensors_held(folder: Path, spec: WeightedSpec) -> dict[str, FileTensor]:
    if origin := gguf_origin(folder):
        return {
            name: FileTensor(one.name, one.shape, one.type_name, path, one.start, True, head)
            for name, path, one, head in renamed_tensors(open_gguf(origin.files[0]))
        }
    files = (file for path in weight_files(folder) for file in _tensors_in(path))
    return {spec.declared_name(file.name): file for file in files}


def _tensors_in(path: Path) -> list[FileTensor]:
    try:
        # The library checks that the header is sound, but does not say where a tensor lies.
        with safe_open(path, framework="numpy") as checked, path.open("rb") as file:
            headers = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data = file.tell()
            listed = {name: headers[name] for name in checked.keys()}  # noqa: SIM118  (not a dict)
    except SafetensorError as error:
        raise SetupError(
            f"{path} is truncated or damaged; download it again ({first_line(error)})"
        ) from error
    except OSError as error:
        raise SetupError(f"cannot read {path}: {first_line(error)}") from error
    return [
        FileTensor(name, tuple(one["shape"]), one["dtype"], path, data + one["data_offsets"][0])
        for name, one in listed.items()
    ]
