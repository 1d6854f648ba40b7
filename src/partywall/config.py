"""Reads partywall.toml. An unknown key or a wrong value is an error that names it."""

import difflib
import json
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from packaging.version import InvalidVersion, Version
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    PlainValidator,
    PositiveInt,
    StringConstraints,
    Tag,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import ErrorDetails
from yarl import URL

from partywall.errors import SetupError
from partywall.files import read_text, typed_path
from partywall.money import FREE, Money, Price
from partywall.registry import ENGINES
from partywall.weights_modes import WeightsMode

DEFAULT_FILE = Path("partywall.toml")

# The share of replies that are checked after they are sent; or all of them, before.
ReplaySetting = float | Literal["hold"]

_RUNTIMES = ["embedded", *ENGINES]


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    return Path(info.context or ".") / typed_path(path)


def _folder_or_hub_id(source: str, info: ValidationInfo) -> str:
    folder = _beside_the_file(Path(source), info)
    return str(folder.absolute()) if folder.exists() or source.startswith(".") else source


def _engine_url(text: str) -> str:
    url = URL(text.strip())
    if url.scheme not in ("http", "https") or not url.host or url.query or url.fragment:
        raise ValueError('it should be like "http://gpu-1:30000"')
    if url.user or url.password:
        raise ValueError("it must hold no credentials; use api_key_env")
    return str(url).rstrip("/").removesuffix("/v1")


def _distinct(urls: list[str]) -> list[str]:
    if len(set(urls)) < len(urls):
        raise ValueError("one is listed twice")
    return urls


def version_in(text: str) -> Version | None:
    """llama.cpp's builds are named like b11393-f5e6915c2."""
    try:
        return Version(re.sub(r"^b(\d+)(-\w+)?$", r"\1", text.strip()))
    except InvalidVersion:
        return None


def _engine_version(text: str) -> str:
    if version_in(text) is None:
        raise ValueError('it should be a version, such as "0.5.22", or "b11393" for llama.cpp')
    return text


def _upstream_runtime(text: str) -> str:
    if text not in ENGINES:
        raise ValueError(f"unknown engine; {_suggest(text, list(ENGINES))}")
    return text


def _postgresql_url(text: str) -> str:
    if not re.match(r"postgres(ql)?(\+psycopg)?://", text):
        raise ValueError("it should start with postgresql://; leave it out for SQLite")
    return text


def _web_url(text: str) -> str:
    if URL(text).scheme not in ("http", "https") or not URL(text).host:
        raise ValueError("it should start with https:// or http://")
    return text


def _origin(text: str) -> str:
    """As a browser writes it."""
    if text == "*":
        return text
    url = URL(text.strip())
    if not (url.scheme and url.host) or "*" in text or url.path_qs.strip("/") or url.user:
        raise ValueError('it should be like "https://app.example.com", or "*" for any')
    return str(url.origin())


def _share_or_hold(value: Any) -> Any:
    if value != "hold" and not (type(value) in (int, float) and 0 <= value <= 1):
        raise ValueError('it should be a share from 0 to 1, such as 0.05, or "hold"')
    return value


Text = Annotated[str, StringConstraints(min_length=1, pattern=r"^[^\x00-\x1f]*$")]
FilePath = Annotated[Path, Field(strict=False), AfterValidator(_beside_the_file)]
Source = Annotated[Text, AfterValidator(_folder_or_hub_id)]
EngineUrls = Annotated[list[Annotated[str, AfterValidator(_engine_url)]], AfterValidator(_distinct)]
EngineVersion = Annotated[Text, AfterValidator(_engine_version)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class PriceTable(_Table):
    """For a million tokens."""

    input: Money
    cached_input: Money | None = None  # None: as for other input
    output: Money | None = None  # only an encoder needs none

    def in_full(self) -> Price:
        return Price(self.input, self.cached_input or self.input, self.output or "0")


class _RuntimeTable(_Table):
    task: Literal["generate", "embed", "rank"] | None = None  # None: as its checkpoint has it
    price: PriceTable | None = None
    context: int | None = Field(default=None, ge=2)
    replay: Annotated[ReplaySetting, PlainValidator(_share_or_hold)] = 0.05
    run_shape: Literal["text", "chat"] | None = None  # on Workers AI's ai/run. None: by its name
    fallback: "ModelConfig | None" = None

    @model_validator(mode="after")
    def _only_one_fallback(self) -> Self:
        if self.fallback and self.fallback.fallback:
            raise ValueError("a fallback cannot have a fallback")
        if self.fallback and self.fallback.price:
            raise ValueError("a fallback is charged at its model's price; set price only there")
        if self.fallback and self.fallback.run_shape:
            raise ValueError("a fallback answers in its model's shape; set run_shape only there")
        return self


class EmbeddedConfig(_RuntimeTable):
    runtime: Literal["embedded"] = "embedded"
    source: Source | None = None  # None: its name
    revision: Text | None = None
    weights: WeightsMode = "bf16"
    cache_mb: PositiveInt | None = None
    cache_ttl: float = Field(default=600.0, gt=0)
    shared_prompts: list[FilePath] = []
    speculation: bool = True
    draft: Source | None = None

    @model_validator(mode="after")
    def _a_draft_is_used(self) -> Self:
        if self.draft and not self.speculation:
            raise ValueError("a draft is only for speculation; remove one of the two settings")
        return self


class UpstreamConfig(_RuntimeTable):
    runtime: str  # one of ENGINES
    urls: Annotated[EngineUrls, Field(min_length=1)]
    prefill_urls: EngineUrls = []  # with any, `urls` are the decode workers
    draining: EngineUrls = []
    upstream_model: Text | None = None
    api_key_env: Text | None = None
    tokenizer: Source | None = None
    task: Literal["generate", "embed", "rank"] = "generate"
    require_guard: bool = False

    @model_validator(mode="after")
    def _only_what_the_task_allows(self) -> Self:
        # Admission's probes need this much room.
        least = 256 if self.task == "generate" else 64
        if self.context and self.context < least:
            raise ValueError(f"context should be greater than or equal to {least}")
        if self.task != "generate" and self.prefill_urls:
            raise ValueError("an encoder has no decode to split off; remove prefill_urls")
        if self.task != "generate" and self.require_guard:
            raise ValueError("the guard does not cover an encoder; remove require_guard")
        return self

    @model_validator(mode="after")
    def _only_what_the_engine_allows(self) -> Self:
        is_rescored = self.task == "generate" and self.replay and "replay" in self.model_fields_set
        if self.runtime == "llamacpp" and is_rescored:
            raise ValueError("llama.cpp has no route that scores a reply; remove replay")
        if self.runtime == "llamacpp" and self.prefill_urls:
            raise ValueError("llama.cpp cannot split prefill from decode; remove prefill_urls")
        return self

    @model_validator(mode="after")
    def _each_url_has_one_role(self) -> Self:
        if both := [url for url in self.prefill_urls if url in self.urls]:
            raise ValueError(f"{both[0]} is in both urls and prefill_urls")
        if unknown := [url for url in self.draining if url not in self.urls + self.prefill_urls]:
            raise ValueError(f"draining has {unknown[0]}, which is not in urls or prefill_urls")
        return self


_TABLES: dict[str, type[_Table]] = {"<embedded>": EmbeddedConfig, "<upstream>": UpstreamConfig}


def _kind_of(table: Any) -> str | None:
    runtime = table.get("runtime", "embedded") if isinstance(table, dict) else None
    if isinstance(table, _RuntimeTable):
        return "<embedded>" if isinstance(table, EmbeddedConfig) else "<upstream>"
    return "<embedded>" if runtime == "embedded" else "<upstream>" if runtime in _RUNTIMES else None


ModelConfig = Annotated[
    Annotated[EmbeddedConfig, Tag("<embedded>")] | Annotated[UpstreamConfig, Tag("<upstream>")],
    Discriminator(_kind_of),
]


class KnownBad(_Table):
    """The versions of an engine from `since` up to, but not including, `fixed_in`."""

    runtime: Annotated[str, AfterValidator(_upstream_runtime)]
    since: EngineVersion | None = None
    fixed_in: EngineVersion | None = None
    reason: Text
    source: Text | None = None
    action: Literal["refuse", "warn"] = "refuse"

    @model_validator(mode="after")
    def _covers_some_version(self) -> Self:
        if self.since and not self.covers(version_in(self.since) or Version("0")):
            raise ValueError("fixed_in should be later than since")
        return self

    def covers(self, version: Version) -> bool:
        since = self.since and version_in(self.since)
        fixed_in = self.fixed_in and version_in(self.fixed_in)
        # A release's candidates have its faults, and need not have its fixes.
        is_too_early = since and version.release < since.release and version < since
        return not is_too_early and not (fixed_in and version >= fixed_in)


class Config(_Table):
    database: Annotated[Text, AfterValidator(_postgresql_url)] | None = Field(None, repr=False)
    webhook: Annotated[Text, AfterValidator(_web_url)] | None = Field(None, repr=False)
    sentinel: float = Field(default=0.01, ge=0, le=1)
    client_timeout: float = Field(default=30.0, ge=1, le=3600)
    retention_days: float | None = Field(default=None, gt=0)
    budget_alert: float = Field(default=0.8, gt=0, le=1)
    access_log: bool = False
    cors_origins: list[Annotated[Text, AfterValidator(_origin)]] = ["*"]
    known_bad: list[KnownBad] = []
    models: dict[Text, ModelConfig] = {}

    def prices(self) -> dict[str, Price]:
        tables = {name: model.price for name, model in self.models.items()}
        return {name: table.in_full() if table else FREE for name, table in tables.items()}


def roles_of(model: ModelConfig) -> dict[str, ModelConfig]:
    return {"primary": model} | ({"fallback": model.fallback} if model.fallback else {})


def read_config(path: Path | None) -> Config:
    """Without a path: partywall.toml in the current folder, if there is one."""
    if path is None:
        if not DEFAULT_FILE.exists():
            return Config.model_validate({})
        path = DEFAULT_FILE
    try:
        return Config.model_validate(tomllib.loads(read_text(path)), context=path.parent)
    except tomllib.TOMLDecodeError as error:
        hint = (
            "; write a Windows path in 'single quotes'"
            if re.search("escape|hex", str(error))
            else ""
        )
        raise SetupError(f"{path} is not valid TOML: {error}{hint}") from error
    except RecursionError:
        raise SetupError(f"{path} is not valid TOML: it is nested too deep") from None
    except ValidationError as error:
        # A misspelt key also makes the right one missing, and says more.
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise SetupError(f"{path}: {_explain(problem)}") from error


def _explain(problem: ErrorDetails) -> str:
    place = [part for part in problem["loc"] if part not in _TABLES]
    key = ".".join(map(_spell, place)).replace(".[", "[")
    given = problem["input"]
    match problem["type"]:
        case "extra_forbidden":
            return f"{key}: {_explain_unknown(problem)}"
        case "union_tag_not_found" if isinstance(given, dict):
            return f"{key}.runtime: unknown runtime; {_suggest(given['runtime'], _RUNTIMES)}"
        case "model_type" | "missing" if "price" in place[2:]:
            return f'{key}: a price should be like {{ input = "1.40", output = "4.40" }}'
        case "union_tag_not_found" | "model_type" | "dict_type":
            return f'{key}: this should be a table, as in [models."name"]'
        case "missing" if place[0] == "known_bad":
            return f"{key}: this is required"
        case "list_type" if place == ["known_bad"]:
            return f"{key}: begin each entry with [[known_bad]], in double brackets"
        case "missing":
            return f'{key}: this is required, as in urls = ["http://gpu-1:30000"]'
        case "list_type":
            return f'{key}: input should be a list; put it in brackets, as in ["..."]'
        case "int_type" if isinstance(given, str):
            return f"{key}: input should be a valid integer; write only digits, with no quotes"
    reason = problem["msg"].removeprefix("Value error, ")
    return f"{key}: {reason[0].lower()}{reason[1:]}"


def _explain_unknown(problem: ErrorDetails) -> str:
    *place, name = problem["loc"]
    table = _TABLES.get(str(place[-1]), Config) if place else Config
    if place[2:] and place[-1] == "price":
        return f"unknown key; {_suggest(name, list(PriceTable.model_fields))}"
    known = list((KnownBad if place[:1] == ["known_bad"] else table).model_fields)
    if table is EmbeddedConfig and name in UpstreamConfig.model_fields:
        return f"this is for an upstream engine; set runtime to one of {', '.join(ENGINES)}"
    if table is UpstreamConfig and name in EmbeddedConfig.model_fields:
        return "this is only for the embedded runtime; remove it"
    if place and name in Config.model_fields:
        return "this belongs at the top of the file, before any [table]"
    close = difflib.get_close_matches(str(name).lower(), known)
    if len(place) == 3 and isinstance(problem["input"], dict) and not close:
        return 'a model\'s name needs quotes if it has a dot, as in [models."a.b"]'
    return f"unknown key; {_suggest(name, known)}"


def _suggest(given: object, known: list[str]) -> str:
    close = difflib.get_close_matches(str(given).lower(), known, n=1)
    return f"did you mean {close[0]}?" if close else f"it can be {', '.join(known)}"


def _spell(part: Any) -> str:
    if isinstance(part, int):
        return f"[{part}]"
    return part if part.replace("-", "_").isidentifier() else json.dumps(part, ensure_ascii=False)
