"""How each family of models writes a call of a tool.

A style is only a declaration. The grammar, the reader, and the test of which style a template has
are all made from it. Any part of its text may be a special token.
"""

import json
from dataclasses import dataclass, replace

# In a style's text, these stand for the tool's name and for an id that the model makes up.
NAME = "{name}"
ID = "{id}"
ID_PATTERN = "[a-zA-Z0-9]{9}"


@dataclass(frozen=True)
class JsonSyntax:
    """The arguments are a JSON object."""

    def example(self, key: str, text: str) -> str:
        return json.dumps({key: text})


@dataclass(frozen=True)
class XmlSyntax:
    """Each argument is between tags. A string stands bare, and any other value is JSON."""

    key_opens: str
    key_ends: str  # and the value opens
    value_ends: str
    after: str = ""
    has_python_words: bool = False  # True, False and None

    def example(self, key: str, text: str) -> str:
        return f"{self.key_opens}{key}{self.key_ends}{text}{self.value_ends}{self.after}"


@dataclass(frozen=True)
class QuotedSyntax:
    """Like JSON with no spaces, but keys stand bare, and a string has no escapes."""

    quote: str

    def example(self, key: str, text: str) -> str:
        return f"{{{key}:{self.quote}{text}{self.quote}}}"


@dataclass(frozen=True)
class CallStyle:
    """A reply's calls are: tag, opening, call, (between, call)..., closing.

    A call is: head, arguments, ending. Where a model has several ways, the usual one is first.
    """

    tags: tuple[str, ...]
    heads: tuple[str, ...]
    between: str
    endings: tuple[str, ...] = ("",)
    openings: tuple[str, ...] = ("",)
    closing: str = ""
    arguments: JsonSyntax | XmlSyntax | QuotedSyntax = JsonSyntax()
    has_short_ids: bool = False  # its template takes only ids that match ID_PATTERN
    # Its template may end a prompt with the first, and leave out the second, which opens a reply.
    reopens: tuple[str, str] = ("", "")

    @property
    def is_bare(self) -> bool:
        """With no tags, calls are the whole of the reply."""
        return not self.tags

    @property
    def starts(self) -> list[str]:
        """What may come before the first head."""
        return [tag + opening for tag in self.tags or [""] for opening in self.openings]

    def texts(self) -> list[str]:
        syntax = self.arguments.example("", "")
        return [*self.starts, *self.heads, syntax, *self.endings, self.between, self.closing]


_JSON_HEAD = f'{{"name": "{NAME}", "arguments": '

# Hermes, Qwen2.5, Qwen3, Granite 4 and SmolLM3; and any model that has no style of its own.
TAGGED = CallStyle(
    tags=("<tool_call>",),
    heads=(f"\n{_JSON_HEAD}",),
    endings=("}\n</tool_call>",),
    between="\n<tool_call>",
)
# Llama 3.
BARE = CallStyle(
    tags=(), heads=(f'{{"name": "{NAME}", "parameters": ',), endings=("}",), between=""
)
GRANITE_3 = CallStyle(
    tags=("<|tool_call|>", "<tool_call>"),
    openings=("[", " ["),
    heads=(_JSON_HEAD,),
    endings=("}",),
    between=", ",
    closing="]",
)
# Mistral 7B and NeMo.
MISTRAL_LIST = replace(
    GRANITE_3, tags=("[TOOL_CALLS]",), endings=("}", f', "id": "{ID}"}}'), has_short_ids=True
)
# From Mistral Small 3.2 on.
MISTRAL_ARGS = CallStyle(
    tags=("[TOOL_CALLS]",),
    heads=(f"{NAME}[ARGS]", f"{NAME}[CALL_ID]{ID}[ARGS]"),
    between="[TOOL_CALLS]",
    has_short_ids=True,
)
# Qwen3-Coder and Qwen3.5.
QWEN_XML = replace(
    TAGGED,
    heads=(f"\n<function={NAME}>\n",),
    arguments=XmlSyntax("<parameter=", ">\n", "\n</parameter>", "\n", has_python_words=True),
    endings=("</function>\n</tool_call>",),
)
GLM_4_7 = CallStyle(
    tags=("<tool_call>",),
    heads=(NAME,),
    arguments=XmlSyntax("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    endings=("</tool_call>",),
    between="<tool_call>",
)
GEMMA_4 = CallStyle(
    tags=("<|tool_call>",),
    heads=(f"call:{NAME}",),
    arguments=QuotedSyntax('<|"|>'),
    endings=("<tool_call|>",),
    between="<|tool_call>",
    reopens=("<turn|>\n", "<|turn>model\n"),
)

# These are known by how their templates write an earlier call.
STYLES_BY_EXAMPLE = (MISTRAL_LIST, MISTRAL_ARGS, QWEN_XML, GLM_4_7, GEMMA_4)
# The templates of these write none, and only name their tag.
STYLES_BY_TAG = (GRANITE_3,)
