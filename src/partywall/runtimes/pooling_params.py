"""What a request may ask of an encoder, in place of sampling."""

from dataclasses import field
from typing import Literal

from partywall.values import immutable

EncoderTask = Literal["embed", "rank"]
Task = Literal["generate", "embed", "rank"]

# As `Truncation.in_all`, and as vLLM spells it.
TO_THE_CONTEXT = -1


@immutable
class Truncation:
    """In tokens. Only what the caller names is ever cut."""

    in_all: int | None = None  # of an input, with its query and its special tokens
    query: int | None = None
    text: int | None = None
    keeps_the_end: bool = False


@immutable
class PoolingParams:
    """Each of the generation's prompts is a text to embed, or a document to score."""

    task: EncoderTask
    param: str = "input"  # the field that has the prompts
    query: str | None = field(default=None, repr=False)  # for a ranking
    dimensions: int | None = None
    mode: Literal["cls", "mean"] | None = None  # None: the model's own
    truncation: Truncation = field(default_factory=Truncation)
    is_packed: bool = False  # its vectors are sent as base64, and not as numbers
