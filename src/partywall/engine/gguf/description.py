"""Writes what a GGUF file's metadata says as a checkpoint's folder, so the rest reads only those.

It is derived afresh at every start, and the folder is named by its contents. So it is never stale.
"""

import json
import tempfile
from collections.abc import Collection
from pathlib import Path

import numpy as np
from blake3 import blake3

from partywall.engine.checkpoint import ORIGIN_FILE, GgufOrigin, cache_folder
from partywall.engine.gguf.architectures import config_of
from partywall.engine.gguf.file_header import damaged
from partywall.engine.gguf.split_files import GgufFiles, open_gguf
from partywall.engine.gguf.tensor_names import ROPE_DIVISORS
from partywall.engine.gguf.tokenizer_json import (
    SPECIAL,
    GgufVocabulary,
    tokenizer_of,
    vocabulary_in,
)
from partywall.engine.gguf.typed_metadata import GgufMetadata
from partywall.errors import SetupError
from partywall.json_values import Json

_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
# A file keeps only one of generation_config.json's end tokens. These are its families' others.
_ENDINGS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"),
    *("<end_of_turn>", "<eos>", "</s>"),
}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_MOST_DIVISORS = 2**9


def write_description(first: Path, source: str, revision: str | None) -> Path:
    """`source` and `revision` are what its receipts will name."""
    files = open_gguf(first)
    origin = GgufOrigin(source=source, revision=revision, files=files.paths)
    described = description_of(files.metadata, files.tensors, _rope_divisors(files))
    described[ORIGIN_FILE] = origin.model_dump() | {"files": list(map(str, files.paths))}
    contents = {name: json.dumps(value).encode() for name, value in described.items()}
    folder = cache_folder() / "gguf" / blake3(b"".join(contents.values())).hexdigest(16)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in contents.items():
            _write(folder / name, data)
    except OSError as error:
        raise SetupError(
            f"cannot write to {folder.parent}: {error.strerror}; set PARTYWALL_CACHE to a folder"
        ) from error
    return folder


def description_of(
    metadata: GgufMetadata, tensors: Collection[str], divisors: list[float]
) -> dict[str, Json]:
    """By the name of each file. Receipts hash them, so they must keep their bytes."""
    config = config_of(metadata, tensors, divisors)
    vocabulary = vocabulary_in(metadata)
    tokens = {name: vocabulary.named(role) for role, name in _ROLES.items()}
    names = {name: vocabulary.texts[token] for name, token in tokens.items() if token is not None}
    templates = {
        "default": metadata.get("tokenizer.chat_template", str),
        "tool_use": metadata.get("tokenizer.chat_template.tool_use", str),
    }
    sampling = {
        name: metadata.get(f"general.sampling.{key}", float) for key, name in _SAMPLING.items()
    }
    return {
        "config.json": config,
        "generation_config.json": sampling | {"eos_token_id": _end_tokens(vocabulary)},
        "tokenizer.json": tokenizer_of(vocabulary, config["model_type"]),
        "tokenizer_config.json": names | {"chat_template": templates},
    }


def _end_tokens(vocabulary: GgufVocabulary) -> list[int]:
    named = {vocabulary.named(role) for role in ("eos", "eot", "eom")}
    return [
        token
        for token, text in enumerate(vocabulary.texts)
        if token in named or (text in _ENDINGS and vocabulary.kinds[token] in SPECIAL)
    ]


def _rope_divisors(files: GgufFiles) -> list[float]:
    """The converter keeps Llama 3's scaling only as its result."""
    if ROPE_DIVISORS not in files.tensors:
        return []
    path, tensor = files.tensors[ROPE_DIVISORS]
    if tensor.type_name != "F32" or len(tensor.shape) != 1 or tensor.shape[0] > _MOST_DIVISORS:
        raise damaged(path, f"{tensor.name} is {tensor.type_name} {list(tensor.shape)}")
    return [float(one) for one in np.fromfile(path, "<f4", tensor.shape[0], offset=tensor.start)]


def _write(path: Path, data: bytes) -> None:
    """Another server may be reading the same folder."""
    if path.exists() and path.read_bytes() == data:
        return
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        (whole := Path(scratch, path.name)).write_bytes(data)
        whole.replace(path)
