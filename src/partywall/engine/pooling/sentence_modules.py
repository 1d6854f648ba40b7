"""Reads what sentence-transformers keeps beside a model: its modules, and their settings.

A setting that would change a result is honoured or refused, and never passed over.
"""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, RootModel

from partywall.engine.checkpoint import UnsupportedModelError, read_json, read_json_value, validated
from partywall.errors import SetupError

PoolingMode = Literal["cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
Activation = Literal["identity", "sigmoid"]

# Older releases wrote one flag for each mode.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_lasttoken": "lasttoken",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
}
_PIPELINES = (["Transformer"], ["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
_TRANSFORMER_FILES = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta")]
_MODEL_FILE = "config_sentence_transformers.json"

_Nothing = Annotated[dict[str, Any], Field(max_length=0)] | None


class ModuleEntry(BaseModel):
    """One item of modules.json."""

    model_config = ConfigDict(defer_build=True)

    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        is_built_in = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_built_in else self.type


class ModuleList(RootModel[list[ModuleEntry]]):
    """modules.json."""

    model_config = ConfigDict(defer_build=True)


class TransformerSettings(BaseModel):
    """sentence_bert_config.json."""

    model_config = ConfigDict(defer_build=True)

    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction", "sequence-classification"] | None = None
    processing_kwargs: _Nothing = None
    query_expansion: None = None
    tokenizer_name_or_path: None = None


class SentenceModelSettings(BaseModel):
    """config_sentence_transformers.json."""

    model_config = ConfigDict(defer_build=True)

    model_type: Literal["SentenceTransformer", "CrossEncoder"] | None = None
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: None = None


@dataclass(frozen=True)
class SentenceModules:
    """What happens before and after the network."""

    pooling: PoolingMode | None  # None if no module pools
    normalizes: bool
    max_seq_length: int | None
    lower_case: bool
    prompt: str


def read_sentence_modules(folder: Path) -> SentenceModules:
    paths = _module_paths(folder)
    prompt = _default_prompt(folder)
    files = [folder / name for name in _TRANSFORMER_FILES]
    file = next((file for file in files if file.exists()), files[0])
    transformer = validated(TransformerSettings, read_json(file, optional=True), file)
    return SentenceModules(
        pooling=_pooling_mode(paths["Pooling"], prompt) if "Pooling" in paths else None,
        normalizes="Normalize" in paths,
        max_seq_length=transformer.max_seq_length,
        lower_case=transformer.do_lower_case,
        prompt=prompt,
    )


def read_activation(folder: Path, config: dict[str, Any]) -> Activation:
    """What CrossEncoder.predict applies to a logit. It has been kept in three places."""
    nested = config.get("sentence_transformers")
    name = (
        _model_settings(folder).activation_fn
        or (isinstance(nested, dict) and nested.get("activation_fn"))
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    match str(name).rpartition(".")[2]:
        case "Identity":
            return "identity"
        case "Sigmoid":
            return "sigmoid"
    raise UnsupportedModelError(
        f"{folder}: unsupported activation {name}; it must be Identity or Sigmoid"
    )


def _module_paths(folder: Path) -> dict[str, Path]:
    file = folder / "modules.json"
    if not file.exists():
        return {}
    modules = validated(ModuleList, read_json_value(file), file).root
    kinds = [module.kind for module in modules]
    if kinds not in _PIPELINES:
        raise UnsupportedModelError(
            f"{file}: unsupported modules {kinds}; only Transformer, Pooling and Normalize "
            "can be served, in that order"
        )
    if modules[0].path:
        raise SetupError(f"{file}: the Transformer must be beside it, not in {modules[0].path}")
    for module in modules:
        path = PurePosixPath(module.path)
        if path.is_absolute() or ".." in path.parts:
            raise SetupError(f"{file}: the path {module.path} leads out of the model's folder")
    return {module.kind: folder / module.path for module in modules}


def _model_settings(folder: Path) -> SentenceModelSettings:
    file = folder / _MODEL_FILE
    return validated(SentenceModelSettings, read_json(file, optional=True), file)


def _default_prompt(folder: Path) -> str:
    settings = _model_settings(folder)
    name = settings.default_prompt_name
    prompts = {"query": "", "document": ""} | (settings.prompts or {})
    if name is not None and name not in prompts:
        raise SetupError(f"{folder / _MODEL_FILE}: the default prompt {name!r} is not in prompts")
    return (name and prompts[name]) or ""


def _pooling_mode(module: Path, prompt: str) -> PoolingMode:
    file = module / "config.json"
    config = read_json(file)
    if prompt and not config.get("include_prompt", True):
        raise UnsupportedModelError(
            f"{file}: unsupported include_prompt: the default prompt is always pooled"
        )
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag)]
    stated = config.get("pooling_mode") or flagged or "mean"
    known: tuple[PoolingMode, ...] = get_args(PoolingMode)
    for mode in known:
        if stated in (mode, [mode]):
            return mode
    raise UnsupportedModelError(
        f"{file}: unsupported pooling {stated}; it must be one of {', '.join(known)}"
    )
