"""Tells the operator how to serve a model that the embedded engine refuses."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

from partywall.engine.checkpoint import UnsupportedModelError, gguf_origin, read_json
from partywall.engine.pooling.bert_family import EncoderType
from partywall.errors import SetupError

_FOR_GGUF = (
    "To serve it on an upstream engine, start llama.cpp as docs/deployment.md has it, and in "
    'partywall.toml give the model runtime = "llamacpp", its urls and an api_key_env'
)


@contextmanager
def refusing_with_a_recipe(source: str, folder: Path | None = None) -> Iterator[None]:
    """Only a GGUF file can be refused before it has a folder."""
    try:
        yield
    except UnsupportedModelError as error:
        if folder is None or gguf_origin(folder):
            raise SetupError(f"{error}. {_FOR_GGUF}") from error
        raise SetupError(f"{error}. {_recipe(shlex.quote(source), _task_of(folder))}") from error


def _recipe(model: str, task: str) -> str:
    table = 'runtime = "vllm", urls = ["http://HOST:8000"]'
    flags = "--enable-prompt-tokens-details"
    page = "docs/deployment.md"
    if task != "generate":
        table = f'task = "{task}", {table}'
        flags = "--runner pooling"
        page = "docs/embeddings.md"
    return (
        f"To serve it on an upstream engine, start `vllm serve {model} {flags} --api-key K`, "
        f"and in partywall.toml give the model {table}, and an api_key_env that holds K. "
        f"{page} has the same for SGLang and llama.cpp"
    )


def _task_of(folder: Path) -> str:
    config = read_json(folder / "config.json")
    if "ForSequenceClassification" in str(config.get("architectures")):
        return "rank"
    is_encoder = config.get("model_type") in get_args(EncoderType)
    return "embed" if is_encoder or (folder / "modules.json").exists() else "generate"
