"""A document is a few kinds of block. These write one as Markdown or HTML, piece by piece."""

import html
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from partywall.json_stream import LongText

_PAGE_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 58rem; margin: auto; padding: 1rem }
table { border-collapse: collapse }
td, th { border-bottom: 1px solid #ccc; padding: .3rem 1rem .3rem 0; text-align: left }
pre { background: #f3f4f6; padding: 1rem; white-space: pre-wrap }
</style>
"""


class Heading(NamedTuple):
    level: int
    text: str


class Bullets(NamedTuple):
    items: Iterable[str]


class Grid(NamedTuple):
    head: Sequence[str]
    rows: Iterable[Sequence[object]]


# A string is a paragraph, and a LongText is shown as it is.
Block = str | Heading | Bullets | Grid | LongText


def markdown_of(blocks: Iterable[Block]) -> Iterator[str]:
    def row(cells: Iterable[object]) -> str:
        return f"| {' | '.join(map(_inert, cells))} |\n"

    for block in blocks:
        match block:
            case str():
                yield f"{_inert(block)}\n"
            case Heading(level, text):
                yield f"{'#' * level} {_inert(text)}\n"
            case Bullets(items):
                yield from (f"- {_inert(item)}\n" for item in items)
            case Grid(head, rows):
                yield row(head) + "|---" * len(head) + "|\n"
                yield from map(row, rows)
            case LongText():
                yield "    "
                yield from (piece.replace("\n", "\n    ") for piece in block.pieces())
                yield "\n"
        yield "\n"


def html_of(title: str, blocks: Iterable[Block]) -> Iterator[str]:
    def row(tag: str, cells: Iterable[object]) -> str:
        return f"<tr>{''.join(_element(tag, cell) for cell in cells)}</tr>\n"

    yield _PAGE_HEAD + _element("title", title)
    for block in blocks:
        match block:
            case str():
                yield _element("p", block)
            case Heading(level, text):
                yield _element(f"h{level}", text)
            case Bullets(items):
                yield f"<ul>{''.join(_element('li', item) for item in items)}</ul>"
            case Grid(head, rows):
                yield f"<table>{row('th', head)}"
                yield from (row("td", cells) for cells in rows)
                yield "</table>"
            case LongText():
                yield "<pre>"
                yield from map(html.escape, block.pieces())
                yield "</pre>"
        yield "\n"
    yield "</html>\n"


def _inert(value: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#])", r"\\\1", str(value))


def _element(tag: str, value: object) -> str:
    return f"<{tag}>{html.escape(str(value))}</{tag}>"
