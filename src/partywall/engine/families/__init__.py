"""Model families. Each reads a checkpoint's config.json, and declares the model as a ModelSpec.

A family computes nothing. A setting that it cannot honour is refused, and never passed over.
"""

from pathlib import Path
from pkgutil import resolve_name

from partywall.engine.checkpoint import read_json, validated
from partywall.engine.families.decoder import DecoderFamily
from partywall.engine.spec import ModelSpec
from partywall.errors import SetupError
from partywall.registry import MODEL_FAMILIES


def read_model_spec(folder: Path) -> ModelSpec:
    path = folder / "config.json"
    config = read_json(path)
    families: dict[str, type[DecoderFamily]] = {
        model_type: resolve_name(name) for model_type, name in MODEL_FAMILIES.items()
    }
    family = families.get(str(config.get("model_type")))
    if family is None or (config.get("architectures") or [family.__name__]) != [family.__name__]:
        raise SetupError(
            f"{path}: unsupported architecture {config.get('architectures')} "
            f"(model_type {config.get('model_type')!r}); "
            f"only {', '.join(one.__name__ for one in families.values())} can be served"
        )
    return validated(family, config, path).declare()
