"""The refusals that every runtime makes before a request costs it anything."""

from collections.abc import Collection, Iterable

from partywall.engine.sampling_params import SamplingParams
from partywall.errors import RequestError

# Each is kept and rendered as objects of some 700 bytes.
MOST_LOGPROBS = 2**18
# Between our count of a prompt and an engine's. Templates can differ by a date or a marker.
MOST_MISCOUNT = 8


def is_far_short(read: int, tokens: int) -> bool:
    return read < 0.9 * tokens - MOST_MISCOUNT


def too_long(context: int, count: str, param: str) -> RequestError:
    return RequestError(
        f"This model's maximum context length is {context} tokens, but {count}.",
        param=param,
        code="context_length_exceeded",
    )


def completion_budget(
    prompt_tokens: int, sampling: SamplingParams, context: int, param: str
) -> int:
    """How many tokens may be generated. Nothing is ever cut to fit."""
    max_tokens = sampling.max_tokens
    if not prompt_tokens:
        raise RequestError("The prompt is empty.", param=param)
    if max_tokens is None or (sampling.ends_at_context and prompt_tokens + max_tokens > context):
        if prompt_tokens >= context:
            count = f"the prompt has {prompt_tokens}, which leaves none for a reply"
            raise too_long(context, count, param)
        if prompt_tokens + sampling.min_tokens > context:
            count = f"the prompt has {prompt_tokens} and `min_tokens` is {sampling.min_tokens}"
            raise too_long(context, count, param)
        return context - prompt_tokens
    if prompt_tokens + max_tokens > context:
        count = f"the prompt has {prompt_tokens} and the completion may take {max_tokens} more"
        raise too_long(context, count, param)
    return max_tokens


def check_logprob_count(count: int) -> None:
    if count > MOST_LOGPROBS:
        raise RequestError(
            f"A response may have {MOST_LOGPROBS:,} logprobs, counting each token's candidates in "
            "every choice. Ask for fewer tokens, candidates or choices.",
            param="logprobs",
            code="too_many_logprobs",
        )


def token_ids_in(sampling: SamplingParams) -> dict[str, Collection[int]]:
    """By the field that has them."""
    return {
        "logit_bias": sampling.logit_bias,
        "stop_token_ids": sampling.stop_token_ids,
        "allowed_token_ids": sampling.allowed_token_ids,
    }


def check_token_ids(tokens: Iterable[int], vocabulary: int, param: str) -> None:
    for token in tokens:
        if not 0 <= token < vocabulary:
            raise RequestError(
                f"Token id {token} in `{param}` is outside the vocabulary, "
                f"which runs from 0 to {vocabulary - 1}.",
                param=param,
            )
