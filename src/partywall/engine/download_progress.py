"""Shows a download's progress on standard error: a bar in a terminal, and plain lines in a log."""

import sys
import time
from typing import Any

from huggingface_hub.utils.tqdm import tqdm

_SECONDS_BETWEEN_LINES = 5.0


def download_bar(repo: str, *, enabled: bool, of_one_file: bool = False) -> type[tqdm]:
    """A class for the hub client's `tqdm_class`. It stays silent for files that are cached."""

    class Bar(tqdm):
        """The bar for one repository's download."""

        # Each subclass would start a thread that never ends. With `miniters` at 1, none is needed.
        monitor_interval = 0

        def __init__(self, *args: Any, **options: Any) -> None:
            self._last_line = -_SECONDS_BETWEEN_LINES
            # The client makes several bars. One counts the bytes written to the files.
            wanted = of_one_file or options.get("name") == "huggingface_hub.snapshot_download"
            wanted = enabled and wanted and options.get("unit") == "B"
            options |= {"disable": not wanted, "leave": False, "miniters": 1}
            super().__init__(*args, **options)  # type: ignore[no-untyped-call]

        def display(self, msg: str | None = None, pos: int | None = None) -> bool:
            if not self.total:
                return False
            self.desc = f"Downloading {repo}"
            if sys.stderr.isatty():
                return bool(super().display(msg, pos))
            if time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
                self._last_line = time.monotonic()
                print(f"{self.desc}: {self.n >> 20} of {self.total >> 20} MB", file=sys.stderr)
            return False

    return Bar
