"""What every runtime does to an encoder's inputs before it runs them, and to its results after."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from partywall.errors import RequestError
from partywall.runtimes.lengths import check_token_ids, too_long
from partywall.runtimes.pooling_params import TO_THE_CONTEXT, PoolingParams

MOST_INPUTS = 2048  # in a request
MOST_INPUTS_PER_TENANT = 4 * MOST_INPUTS
MOST_INPUT_TOKENS = 2**20  # in a request
# Writing out and signing numbers holds up the event loop, and base64 hardly does.
MOST_NUMBERS = 2**19
MOST_PACKED_NUMBERS = 2**21

Row = NDArray[np.float32]

_LONGEST_TOKEN = 128  # characters
_TO_TRUNCATE = "Shorten it, or set `truncate` to true"
_TO_SEND_TEXT = (
    "Send text. LangChain's OpenAIEmbeddings sends tiktoken's ids unless it is given "
    "`check_embedding_ctx_length=False`."
)


class Lengths(NamedTuple):
    """Of one input's parts, in tokens."""

    query: int
    text: int


class Frame(NamedTuple):
    """The special tokens that a model's tokenizer puts around a text."""

    before: list[int]
    after: list[int]


def kept_of(
    whole: Lengths, overhead: int, context: int, params: PoolingParams, index: int
) -> Lengths:
    """`overhead` is the tokens that are added to them. Raises RequestError if they cannot fit."""
    asked = params.truncation
    query = min(whole.query, asked.query or whole.query)
    text = min(whole.text, asked.text or whole.text)
    if asked.in_all is None:
        if (tokens := overhead + query + text) > context:
            count = f"`{params.param}[{index}]` has {tokens}{' with the query' * bool(query)}"
            raise too_long(context, f"{count}. {_TO_TRUNCATE}", params.param)
        return Lengths(query, text)
    room = (context if asked.in_all == TO_THE_CONTEXT else min(asked.in_all, context)) - overhead
    if room < 1 + bool(query):
        message = f"That truncation leaves no room: this model adds {overhead} tokens of its own."
        raise RequestError(message, param="truncate_prompt_tokens", code="invalid_value")
    # As in sentence-transformers, the longer of the two is cut first, and keeps any odd token.
    query = min(query, max((room + (query > text)) // 2, room - text))
    return Lengths(query, min(text, room - query))


def without_megabytes(text: str, context: int, params: PoolingParams, param: str) -> str:
    """Tokenising them takes seconds, and so many characters cannot fit."""
    if len(text) <= (most := context * _LONGEST_TOKEN):
        return text
    if params.truncation.in_all is None:
        raise too_long(context, f"`{param}` has a text of {len(text)} characters", param)
    return text[-most:] if params.truncation.keeps_the_end else text[:most]


def require_own_ids(tokens: list[int], frame: Frame, vocabulary: int, param: str) -> None:
    """Another tokenizer's ids would be embedded as nonsense, with nothing to show for it."""
    before, after = frame
    if not (before or after):
        message = f"This model's token ids cannot be told from another's. {_TO_SEND_TEXT}"
        raise RequestError(message, param=param, code="unsupported_parameter")
    if tokens[: len(before)] != before or tokens[len(tokens) - len(after) :] != after:
        ends = {"begin": before, "end": after}
        marks = " and ".join(f"{end} with {ids}" for end, ids in ends.items() if ids)
        message = f"The token ids in `{param}` are not this model's, which {marks}. {_TO_SEND_TEXT}"
        raise RequestError(message, param=param, code="invalid_value")
    check_token_ids(tokens, vocabulary, param)


def check_token_total(tokens: int, params: PoolingParams) -> None:
    if tokens > MOST_INPUT_TOKENS:
        message = f"A request may have {MOST_INPUT_TOKENS:,} tokens in all. Send fewer inputs."
        raise RequestError(message, param=params.param, code="invalid_value")


def check_result_size(inputs: int, dimensions: int, params: PoolingParams) -> None:
    if (params.dimensions or 0) > dimensions:
        message = f"This model's vectors have only {dimensions} dimensions."
        raise RequestError(message, param="dimensions", code="invalid_value")
    most = MOST_PACKED_NUMBERS if params.is_packed else MOST_NUMBERS
    if inputs > (fitting := most // (params.dimensions or dimensions)):
        message = f"Such a response may have {most:,} numbers. Send at most {fitting:,} inputs."
        raise RequestError(message, param=params.param, code="invalid_value")


def cut(tokens: list[int], spans: Sequence[tuple[range, int]], *, keeps_the_end: bool) -> list[int]:
    """Keeps that many of each span's tokens. The spans are in order."""
    tokens = list(tokens)
    for span, kept in reversed(spans):
        start = span.start if keeps_the_end else span.start + kept
        del tokens[start : start + len(span) - kept]
    return tokens


def fitted_ids(
    tokens: list[int], frame: Frame, context: int, params: PoolingParams, index: int
) -> list[int]:
    span = range(len(frame.before), len(tokens) - len(frame.after))
    kept = kept_of(Lengths(0, len(span)), len(tokens) - len(span), context, params, index)
    return cut(tokens, [(span, kept.text)], keeps_the_end=params.truncation.keeps_the_end)


def packed(row: Row) -> bytes:
    return row.astype("<f4").tobytes()


def unpacked(pooled: bytes) -> Row:
    return np.frombuffer(pooled, "<f4")
