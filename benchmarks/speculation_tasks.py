"""What speculation is timed on. A task is a question, and the opening of its reply."""

import calendar
import colorsys
import fnmatch
import heapq
import inspect
import re
import textwrap
from pydoc_data.topics import topics

_PASSAGE = " ".join(topics["execmodel"].split("\n\n", 3)[3].split()[:130])
_CODE = textwrap.dedent(inspect.getsource(textwrap.TextWrapper._handle_long_word)).split('"""')[2]
_RENAME = f"Rename `space_left` to `room`, and give all of the code:\n```python{_CODE}```"


def _up_to(text, last):
    return text[: text.index(last) + len(last)]


# Where the opening ends with the first change, the smaller model writes new text for a while. It
# does edit once the reply shows two changes.
TASKS = {
    "Quoting a passage": (f"Repeat this exactly:\n\n{_PASSAGE}", _PASSAGE[:20].rpartition(" ")[0]),
    "Editing a passage": (
        f'Copy this text, but with "block" changed to "unit":\n\n{_PASSAGE}',
        _up_to(_PASSAGE.replace("block", "unit"), "unit"),
    ),
    "Editing code": (_RENAME, "```python" + _up_to(_CODE.replace("space_left", "room"), "room")),
    "Editing a passage, two changes in": (
        f'Copy this text, but with "names" changed to "labels":\n\n{_PASSAGE}',
        _up_to(_PASSAGE.replace("names", "labels").replace("Names", "Labels"), "Labels*"),
    ),
    "Editing code, two changes in": (
        _RENAME,
        "```python" + _up_to(_CODE.replace("space_left", "room"), "cur_len"),
    ),
    "Open-ended text": ("Tell a story about a lighthouse keeper.", "Once"),
}


def _source_of(function):
    return re.sub(r'""".*?"""\s*', "", inspect.getsource(function), flags=re.DOTALL)[:900]


def _of_code(request, function):
    return f"{request}:\n```python\n{_source_of(function)}```", "```python\ndef"


def _of_text(request, topic, alter=str):
    words = topics[topic].split("\n\n", 1)[1].split()
    return f"{request}:\n\n{alter(' '.join(words[:110]))}", " ".join(words[:3])


def _misspelt(text):
    return text.replace(" the ", " teh ").replace("tion ", "toin ")


_NAMES = {
    heapq.nsmallest: ("result", "best"),
    colorsys.rgb_to_hls: ("maxc", "highest_channel"),
    fnmatch.filter: ("pat", "glob_pattern"),
    textwrap.dedent: ("margin", "common_prefix"),
    calendar.timegm: ("days", "day_count"),
    colorsys.hsv_to_rgb: ("v", "value"),
}
_WORDS = {
    "truth": ("object", "thing"),
    "while": ("loop", "cycle"),
    "assert": ("statement", "instruction"),
    "del": ("name", "identifier"),
    "lambda": ("function", "procedure"),
    "return": ("function", "routine"),
}
# By kind. One reply says little, since the gain depends on how closely it follows its prompt.
EDITS = {
    "Renaming a variable": [
        _of_code(f"Rename `{old}` to `{new}`, and give all of the code", function)
        for function, (old, new) in _NAMES.items()
    ],
    "Adding type hints": [_of_code("Add type hints to this function", one) for one in _NAMES],
    "Replacing a word": [
        _of_text(f'Copy this text, but with "{old}" changed to "{new}"', topic)
        for topic, (old, new) in _WORDS.items()
    ],
    "Fixing spelling": [_of_text("Fix the spelling in this text", t, _misspelt) for t in _WORDS],
}
