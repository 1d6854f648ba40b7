"""partywall.toml: which models are served, and how."""

import difflib
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    StringConstraints,
    ValidationError,
    ValidationInfo,
)
from pydantic_core import ErrorDetails

from partywall.errors import SetupError
from partywall.files import read_text

DEFAULT_FILE = Path("partywall.toml")


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    return Path(info.context or ".") / path.expanduser()


def _folder_or_hub_id(source: str, info: ValidationInfo) -> str:
    folder = _beside_the_file(Path(source), info)
    return str(folder.absolute()) if folder.exists() or source.startswith(".") else source


Text = Annotated[str, StringConstraints(min_length=1, pattern=r"^[^\x00-\x1f]*$")]
FilePath = Annotated[Path, Field(strict=False), AfterValidator(_beside_the_file)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class EmbeddedConfig(_Table):
    runtime: Literal["embedded"] = "embedded"
    source: Annotated[Text, AfterValidator(_folder_or_hub_id)] | None = None  # None: its name
    revision: Text | None = None
    context: int | None = Field(default=None, ge=2)
    cache_mb: PositiveInt | None = None
    cache_ttl: float = Field(default=600.0, gt=0)
    shared_prompts: list[FilePath] = []


class Config(_Table):
    models: dict[Text, EmbeddedConfig] = {}


def read_config(path: Path | None) -> Config:
    """Without a path: partywall.toml in the current folder, if there is one."""
    if path is None:
        if not DEFAULT_FILE.exists():
            return Config()
        path = DEFAULT_FILE
    try:
        return Config.model_validate(tomllib.loads(read_text(path)), context=path.parent)
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path} is not valid TOML: {error}") from error
    except ValidationError as error:
        raise SetupError(f"{path}: {_explain(error.errors()[0])}") from error


def _explain(problem: ErrorDetails) -> str:
    place = problem["loc"]
    key = ".".join(map(_spell, place)).replace(".[", "[")
    if problem["type"] != "extra_forbidden":
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["type"] in ("model_type", "dict_type"):
            reason = 'this should be a table, as in [models."name"]'
        return f"{key}: {reason[0].lower()}{reason[1:]}"
    if len(place) == 3 and isinstance(problem["input"], dict):
        return f'{key}: a model\'s name needs quotes if it has a dot, as in [models."a.b"]'
    known = list((Config if len(place) == 1 else EmbeddedConfig).model_fields)
    if close := difflib.get_close_matches(str(place[-1]).lower(), known, n=1):
        return f"{key}: unknown key; did you mean {close[0]}?"
    return f"{key}: unknown key; the keys here are {', '.join(known)}"


def _spell(part: Any) -> str:
    if isinstance(part, int):
        return f"[{part}]"
    return part if part.replace("-", "_").isidentifier() else f'"{part}"'
