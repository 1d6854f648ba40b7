"""ConfigSource makes a gateway's config from its file and its command line, at each reading."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from partywall.config import DEFAULT_FILE, Config, EmbeddedConfig, ModelConfig, read_config
from partywall.errors import SetupError

# A file that is cut short can be valid TOML, so only time tells that its writer has finished.
_SECONDS_UNCHANGED = 0.5


class _Stamp(NamedTuple):
    inode: int
    size: int
    modified: float


class ConfigReading(NamedTuple):
    config: Config
    as_written: Config  # without the command line
    stamp: _Stamp | None  # None: there was no file


@dataclass(frozen=True)
class ConfigSource:
    given: Path | None  # None: the default file, if there is one
    default_model: str  # for a config that lists none
    named_model: str | None = None
    flags: Mapping[str, object] = field(default_factory=dict)  # None for one that was not given

    @property
    def path(self) -> Path:
        return self.given or DEFAULT_FILE

    def read(self) -> ConfigReading:
        stamp = self._stamp()
        written = read_config(self.given)
        models = dict(written.models)
        if self.named_model is not None:
            models.setdefault(self.named_model, EmbeddedConfig())
        models = models or {self.default_model: EmbeddedConfig()}
        overridden = {name: self._with_the_flags(model) for name, model in models.items()}
        return ConfigReading(written.model_copy(update={"models": overridden}), written, stamp)

    def read_again(self, before: ConfigReading) -> ConfigReading:
        """Raises SetupError too for what would do at a start, but is now likely an accident."""
        if before.stamp and not self.path.is_file():
            raise SetupError(f"{self.path} is gone, or is not a file that can be read again")
        reading = self.read()
        written = reading.as_written
        if before.as_written.model_fields_set and not written.model_fields_set:
            raise SetupError(f"{self.path} is empty")
        if before.as_written.models and not written.models and self.named_model is None:
            raise SetupError(f"{self.path} lists no models")
        if reading.stamp:
            age = max(0, time.time() - reading.stamp.modified)
            time.sleep(max(0, _SECONDS_UNCHANGED - age))
        self.require_unchanged(reading)
        return reading

    def require_unchanged(self, reading: ConfigReading) -> None:
        if self._stamp() != reading.stamp:
            raise SetupError(
                f"{self.path} changed during the reload; reload again once it is whole"
            )

    def _stamp(self) -> _Stamp | None:
        try:
            status = self.path.stat()
        except OSError:  # reading it says why
            return None
        return _Stamp(status.st_ino, status.st_size, status.st_mtime)

    def _with_the_flags(self, model: ModelConfig) -> ModelConfig:
        keys = type(model).model_fields
        changes = {key: one for key, one in self.flags.items() if one is not None and key in keys}
        fallback = model.fallback and self._with_the_flags(model.fallback)
        return model.model_copy(update={**changes, "fallback": fallback})
