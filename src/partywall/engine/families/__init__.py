"""Model families. Each reads a checkpoint's config.json, and declares the model as a ModelSpec.

A family computes nothing. A setting that it cannot honour is refused, and never passed over.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from partywall.engine.checkpoint import UnsupportedModelError, gguf_origin, read_json, validated
from partywall.engine.families.decoder import DecoderFamily
from partywall.engine.families.rope import ORIGINAL_CONTEXT
from partywall.engine.spec import ModelSpec
from partywall.registry import MODEL_FAMILIES

_FIRST_FAMILIES = ("llama", "qwen2", "qwen3")


def read_model_spec(folder: Path, *, as_first_read: bool = False) -> ModelSpec:
    """From config.json alone. `as_first_read` is for receipts of arithmetic 1."""
    path = folder / "config.json"
    config = read_json(path)
    if origin := gguf_origin(folder):
        return replace(_declared(config, Path(origin.source)), is_from_gguf=True)
    if as_first_read:
        return _declared(_as_first_read(config), path)
    spec = _declared(config, path)
    if config["model_type"] in _FIRST_FAMILIES:
        with suppress(UnsupportedModelError):  # so there is no earlier receipt of it
            if _declared(_as_first_read(config), path) == spec:
                return spec
        return replace(spec, is_reread=True)
    return spec


def _declared(config: dict[str, Any], path: Path) -> ModelSpec:
    family = validated(_family_of(config, path), config, path)
    try:
        return family.declare()
    except (ValueError, OverflowError) as error:
        raise UnsupportedModelError(f"{path}: unsupported setting: {error}") from error


def _family_of(config: dict[str, Any], path: Path) -> type[DecoderFamily]:
    """transformers goes by model_type. The architecture shows whether its head predicts tokens."""
    stated = config.get("architectures")
    if name := MODEL_FAMILIES.get(str(config.get("model_type"))):
        family: type[DecoderFamily] = resolve_name(name)
        if not stated or stated in ([kind.__name__] for kind in family.__mro__):
            return family
    raise UnsupportedModelError(
        f"{path}: unsupported architecture {stated} (model_type {config.get('model_type')!r}); "
        "docs/runtimes.md lists those that the embedded engine runs"
    )


def _as_first_read(config: dict[str, Any]) -> dict[str, Any]:
    """Arithmetic 1 preferred `rope_parameters`, and looked only there for the original context."""
    stated = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if config.get("model_type") not in _FIRST_FAMILIES or not isinstance(stated, dict):
        return config
    original = stated.get(ORIGINAL_CONTEXT, 8192)
    return config | {"rope_scaling": stated, ORIGINAL_CONTEXT: original}
