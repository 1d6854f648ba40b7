"""The lengths at which a probe looks for an account's own cache hits.

A cache keeps whole blocks, and hosted ones keep nothing below a threshold. A shorter prompt misses
for everyone, so B's miss would show nothing.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from partywall.audit.session import Endpoint

# Every probe's usual lengths already suit blocks up to this size, and need no shorter start.
_ORDINARY_BLOCK = 128
_ORDINARY_TOKENS = 512
# The last holds two blocks of 16,000. An engine with no cache pays for them all, so there is one.
_LONGER_TOKENS = (4400, 8800, 17_600, 32_768)


class CacheLengths(NamedTuple):
    """In words, shortest first, and all within the context."""

    likely: list[int]
    longer: list[int]  # dear: one miss is enough to pass over each


def cache_lengths(endpoint: Endpoint, usual: Iterable[int]) -> CacheLengths:
    likely = set(usual)
    if least := _least_words(endpoint):
        likely = {least, *(words for words in likely if words > least * 1.25)}
    likely = set(map(endpoint.fitting, likely))
    if endpoint.caches_short_prompts or 0 < (endpoint.cache_block or 0) <= _ORDINARY_BLOCK:
        return CacheLengths(sorted(likely), [])
    longer = {endpoint.fitting(endpoint.words_for(tokens)) for tokens in _LONGER_TOKENS}
    return CacheLengths(sorted(likely), sorted(n for n in longer if n > max(likely) * 1.05))


def _least_words(endpoint: Endpoint) -> int:
    """0 unless the usual lengths are known to start too low."""
    least = 0
    if (block := endpoint.cache_block or 0) > _ORDINARY_BLOCK:
        # Two, since speculative decoding computes the last one again. Text has no template.
        least = math.ceil((2 * block + block // 8 + 32) / endpoint.tokens_per_word)
    if (found := endpoint.cached_length or 0) > _ORDINARY_TOKENS:
        least = max(least, endpoint.words_for(found))
    return least
