"""Reads the text files that people write, whatever editor or system they came from."""

from pathlib import Path

import webencodings

from partywall.errors import SetupError


class NotTextError(SetupError):
    """The file was read, and its bytes are wrong."""


def typed_path(given: str | Path) -> Path:
    """With its `~` expanded. Asking whether it exists then raises nothing."""
    try:
        path = Path(given).expanduser()
        path.exists()
    except RuntimeError:
        raise SetupError(f"there is no user whose home is {str(given)[:80]!r}") from None
    except OSError as error:
        raise SetupError(f"cannot use the path {str(given)[:80]!r}: {error.strerror}") from None
    return path


def read_text(path: Path) -> str:
    """UTF-8, or what a byte-order mark says. Every line ending becomes a newline."""
    try:
        text: str = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")[0]
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise NotTextError(f"{path}, line {line}: this is not UTF-8; save it as UTF-8") from error
    if "\0" in text:
        raise NotTextError(f"{path} has a NUL byte, so it is not UTF-8 text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
