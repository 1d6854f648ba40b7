"""A GGUF file's metadata, with each value's type checked as it is asked for."""

from typing import Any, TypeVar, overload

from partywall.engine.checkpoint import UnsupportedModelError
from partywall.engine.gguf.file_header import quoted
from partywall.errors import SetupError

Value = TypeVar("Value", int, float, bool, str)


class GgufMetadata:
    """It notes which keys were asked for, so that the others need not pass unnoticed."""

    def __init__(self, file: str, values: dict[str, Any], prefix: str = "") -> None:
        self.file = file
        self._values = values
        self._prefix = prefix
        self._asked: set[str] = set()

    def under(self, prefix: str) -> "GgufMetadata":
        return GgufMetadata(self.file, self._values, f"{self._prefix}{prefix}.")

    @overload
    def get(self, key: str, kind: type[Value]) -> Value | None: ...

    @overload
    def get(self, key: str, kind: type[Value], default: Value) -> Value: ...

    def get(self, key: str, kind: type[Value], default: Value | None = None) -> Any:
        if (value := self.unchecked(key)) is None:
            return default
        if type(value) is not kind and (type(value), kind) != (int, float):
            raise self.unsupported(key)
        return kind(value)

    def require(self, key: str, kind: type[Value]) -> Value:
        if (value := self.get(key, kind)) is None:
            raise SetupError(f"{self.file} has no {self._prefix}{key}")
        return value

    def array(self, key: str, kind: type[Value], length: int | None = None) -> list[Value]:
        if (values := self.unchecked(key)) is None:
            raise SetupError(f"{self.file} has no {self._prefix}{key}")
        # The items of an array all have one type.
        is_of_kind = isinstance(values, list) and all(type(one) is kind for one in values[:1])
        if not is_of_kind or length not in (None, len(values)):
            raise self.unsupported(key)
        return list(values)

    def unchecked(self, key: str) -> Any:
        self._asked.add(self._prefix + key)
        return self._values.get(self._prefix + key)

    def allow_only(self, key: str, *allowed: object) -> None:
        if self.unchecked(key) not in (None, *allowed):
            raise self.unsupported(key)

    def refuse_the_rest(self, but: tuple[str, ...]) -> None:
        """`but` has how the keys begin that change nothing."""
        for name in self._values:
            key = name.removeprefix(self._prefix)
            if key != name and name not in self._asked and not key.startswith(but):
                raise self.unsupported(key)

    def unsupported(self, key: str, advice: str = "") -> UnsupportedModelError:
        value = self.unchecked(key)
        stated = quoted(value[:8] if isinstance(value, list) else value)
        name = quoted(self._prefix + key).strip("'")
        return UnsupportedModelError(
            f"{self.file}: unsupported {name}: {stated}" + (advice and f"; {advice}")
        )
