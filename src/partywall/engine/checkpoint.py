"""Finds a model's files, in a folder, in a GGUF file or on the Hugging Face hub.

The weights are fetched last, so that a model that cannot be served costs no long download.
All of a model's files come from one commit, even if its branch moves meanwhile.
"""

import glob
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from platformdirs import user_cache_path
from pydantic import BaseModel, ValidationError

from partywall.errors import SetupError, first_line
from partywall.files import typed_path

Settings = TypeVar("Settings", bound=BaseModel)

_DESCRIPTION_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    # Of sentence-transformers.
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    "*Pooling/config.json",
]
_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
ORIGIN_FILE = "partywall-gguf.json"
_GGUF_ON_THE_HUB = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]+)|/(.+\.gguf))", re.IGNORECASE)


class UnsupportedModelError(SetupError):
    """The checkpoint may be sound, but the embedded engine cannot run it."""


class GgufOrigin(BaseModel, frozen=True, defer_build=True):
    """Where the GGUF file is that a folder describes."""

    source: str  # an absolute path, or OWNER/REPO/FILE on the hub
    revision: str | None
    files: list[Path]


def fetch_description(source: str, revision: str | None) -> Path:
    """The model's folder, with all but the weights: enough to tell whether it can be served."""
    folder = typed_path(source)
    if folder.is_dir():
        if revision is not None:
            raise SetupError(f"{source} is a folder, so it cannot have a revision")
        return folder
    # Both are imported late: a checkpoint should not wait for them.
    if folder.exists():
        from partywall.engine.gguf.description import write_description

        if revision is not None:
            raise SetupError(f"{source} is a file, so it cannot have a revision")
        return write_description(folder.absolute(), str(folder.absolute()), None)
    if named := _GGUF_ON_THE_HUB.fullmatch(source):
        from partywall.engine.gguf.hub_files import describe_from_the_hub

        return describe_from_the_hub(named[1], named[2] or named[3], revision)
    if source.lower().endswith(".gguf"):
        raise SetupError(f"there is no file {source}")
    if source.startswith(("/", ".", "~")):
        raise SetupError(f"there is no folder {source}")
    return _download(source, _commit_of(source, revision), _DESCRIPTION_FILES, show_progress=False)


def fetch_weights(source: str, folder: Path) -> None:
    """Complete the folder that fetch_description gave."""
    if typed_path(source).is_dir() or gguf_origin(folder):
        return
    _download(source, folder.name, [_SINGLE_FILE, _INDEX], show_progress=True)
    # Only the index knows what the shards are called.
    if shards := [glob.escape(path.name) for path in weight_files(folder) if not path.exists()]:
        _download(source, folder.name, shards, show_progress=True)


def cache_folder() -> Path:
    """For what is derived from models, and can be made again."""
    chosen = os.environ.get("PARTYWALL_CACHE")
    return typed_path(chosen).absolute() if chosen else user_cache_path("partywall")


def gguf_origin(folder: Path) -> GgufOrigin | None:
    path = folder / ORIGIN_FILE
    return validated(GgufOrigin, read_json(path), path) if path.exists() else None


def as_named(path: Path, folder: Path) -> Path:
    """For a message about a path in a model's folder: nobody chose the folder of a GGUF file."""
    origin = gguf_origin(folder)
    return Path(origin.source) if origin else path


def weight_files(folder: Path) -> list[Path]:
    if origin := gguf_origin(folder):
        return origin.files
    single = folder / _SINGLE_FILE
    index = folder / _INDEX
    if single.exists():
        return [single]
    if not index.exists():
        raise SetupError(f"{folder} has neither {single.name} nor {index.name}")
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise SetupError(f"{index} has no weight_map")
    return sorted({folder / str(name) for name in shards.values()})


def _commit_of(repo: str, revision: str | None) -> str:
    """Asked of a file, as transformers does: a mirror can list a commit before it has its files."""
    # Imported late: a model in a folder should not wait for it.
    from huggingface_hub import errors, hf_hub_download

    from partywall.engine.download_progress import download_bar

    with explained(repo, revision):
        bar = download_bar(repo, enabled=False)
        download = partial(hf_hub_download, repo, revision=revision, tqdm_class=bar)
        try:
            file = download("tokenizer.json")  # an upstream model's `tokenizer` needs no other
        except errors.RemoteEntryNotFoundError:
            file = download("config.json")  # which may show a better reason to refuse it
    return Path(file).parent.name


def _download(repo: str, commit: str, files: list[str], *, show_progress: bool) -> Path:
    from huggingface_hub import snapshot_download

    from partywall.engine.download_progress import download_bar

    with explained(repo, commit):
        bar = download_bar(repo, enabled=show_progress)
        return Path(snapshot_download(repo, revision=commit, allow_patterns=files, tqdm_class=bar))


@contextmanager
def explained(repo: str, revision: str | None, file: str | None = None) -> Iterator[None]:
    """Turns the hub client's errors into ours."""
    from huggingface_hub import errors

    try:
        yield
    except SetupError:
        raise
    except errors.GatedRepoError as error:
        raise SetupError(f"{repo} is gated: accept its terms and set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise SetupError(f"{repo} has no revision {revision or 'main'!r}") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise SetupError(f"{repo} is neither a folder nor a model on the hub") from error
    except errors.RemoteEntryNotFoundError as error:
        lacking = f"config.json and no tokenizer.json; for GGUF, give a type, as in {repo}:Q4_K_M"
        raise SetupError(f"{repo} has no {file or lacking}") from error
    except Exception as error:  # the client lets its transport's errors through
        raise SetupError(
            f"{repo} is not a folder, and cannot be downloaded: {first_line(error)}"
        ) from error


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    value = read_json_value(path, optional=optional)
    if not isinstance(value, dict):
        raise SetupError(f"cannot read {path}: it is not a JSON object")
    return value


def read_json_value(path: Path, *, optional: bool = False) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        if optional:
            return {}
        raise SetupError(f"{path.parent} has no {path.name}") from None
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {first_line(error)}") from error


def validated(kind: type[Settings], contents: Any, path: Path) -> Settings:
    """The contents of one of a checkpoint's files, or an error that names the key at fault."""
    try:
        return kind.model_validate(contents)
    except ValidationError as error:
        problem = error.errors()[0]
        key = next((part for part in problem["loc"][::-1] if isinstance(part, str)), "setting")
        reason = problem["msg"].removeprefix("Value error, ")
        raise UnsupportedModelError(f"{path}: unsupported {key}: {reason}") from error
