"""What a schema says of a string, as a terminal of Lark, for strings that are not written as JSON.

llguidance applies these keywords only between JSON's quotes.
"""

import json

from partywall.engine.structured_output import GrammarError
from partywall.json_values import Json, count

ANY_TEXT = "ANY"
# Under a negation it must be BYTES, or llguidance searches in vain for a text that is not UTF-8.
TERMINALS = [f"{ANY_TEXT}: /(?s:.*)/", 'BYTES: ~("a" & "b")']

_DAYS = "(0[1-9]|1[0-9]|2[0-9])"
_DATE = f"[0-9]{{4}}-((0[1-9]|1[0-2])-{_DAYS}|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_HOUR = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_HOUR})"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_IN_A_URI = f"([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"


def _groups(most: int) -> str:
    """Of an IPv6 address, on one side of its `::`."""
    return f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,{most - 1}}})?" if most else ""


def _units(letters: str) -> str:
    """Of a duration: a run of them, with none left out."""
    runs = (letters[a:b] for b in range(len(letters) + 1) for a in range(b))
    return "(" + "|".join("".join(f"[0-9]+{unit}" for unit in run) for run in runs) + ")"


_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": f"P({_units('YMD')}(T{_units('HMS')})?|T{_units('HMS')}|[0-9]+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join(
        [
            f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}",
            *(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8)),
        ]
    ),
    "uuid": "-".join(f"{_HEX}{{{digits}}}" for digits in (8, 4, 4, 4, 12)),
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_IN_A_URI}(#{_IN_A_URI})?",
}


def string_terminal(branch: Json) -> str:
    """Raises GrammarError."""
    parts = []
    if "enum" in branch:
        parts.append(f"({' | '.join(map(json.dumps, branch['enum']))})")
    if "pattern" in branch:
        parts.append(_searching(str(branch["pattern"])))
    if regex := _FORMATS.get(str(branch.get("format"))):
        parts.append(regex_terminal(regex))
    if "minLength" in branch or "maxLength" in branch:
        least, most = bounds_of(branch, "minLength", "maxLength")
        parts.append(f"/(?s:.{{{least},{'' if most is None else most}}})/")
    return f"({' & '.join(parts)})" if parts else ANY_TEXT


def bounds_of(branch: Json, lower: str, upper: str) -> tuple[int, int | None]:
    """Raises GrammarError."""
    stated = [branch.get(lower, 0), branch.get(upper)]
    least, most = (count(int(one) if type(one) is float else one) for one in stated)
    if least is None or (upper in branch and (most is None or most < least)):
        raise GrammarError(
            f"`{lower}` and `{upper}` must be counts, the first no more than the last"
        )
    return least, most


def regex_terminal(regex: str, ascii_classes: str = "") -> str:
    # Imported late: many servers never meet a grammar.
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(regex, ascii_classes)}/"


def without_anchors(regex: str) -> str:
    """The whole reply must match anyway, and compilers refuse them inside a larger grammar."""
    backslashes = len(regex[:-1]) - len(regex[:-1].rstrip("\\"))
    return (regex if backslashes % 2 else regex.removesuffix("$")).removeprefix("^")


def _searching(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it is anchored."""
    before = "" if "^" in pattern.replace("[^", "") else ANY_TEXT
    after = "" if "$" in pattern.replace("\\$", "") else ANY_TEXT
    return f"({before} {regex_terminal(pattern, 'dw')} {after})" if pattern else ANY_TEXT
