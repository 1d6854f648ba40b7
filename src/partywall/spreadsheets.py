"""Writes CSV in which no cell is a formula."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

# Programs that make bills match these as they are. `@acme/large` can call nothing.
_PLAIN_MODEL_NAME = re.compile(r"@[\w./-]+")


def csv_lines(columns: Sequence[str], records: Iterable[Mapping[str, object]]) -> Iterator[str]:
    rows = ([_never_a_formula(record[name]) for name in columns] for record in records)
    for row in chain([list[object](columns)], rows):
        csv.writer(line := io.StringIO()).writerow(row)
        yield line.getvalue()


def _never_a_formula(cell: object) -> object:
    """A spreadsheet takes a leading apostrophe to mean text."""
    is_risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_risky and not _PLAIN_MODEL_NAME.fullmatch(str(cell)) else cell
