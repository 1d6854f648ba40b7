"""Reads the text files that people write, whatever editor or system they came from."""

import codecs
from pathlib import Path

from partywall.errors import SetupError


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with its byte-order mark. Every line ending becomes a newline."""
    try:
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}, line {line}: this is not UTF-8; save it as UTF-8") from error
    if "\0" in text:
        raise SetupError(f"{path} has a NUL byte, so it is not UTF-8 text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
