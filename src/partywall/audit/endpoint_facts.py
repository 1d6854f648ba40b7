"""Endpoint holds what is known of the server under test, and sizes prompts and replies to fit."""

import math
from dataclasses import dataclass, field

from partywall.audit.calls import Account

_LONGEST_REPLY = 16_384


@dataclass
class Endpoint:
    """What the endpoint takes and tells, as the survey found it."""

    model: str
    context: int | None = None
    context_was_given: bool = False
    is_hosted: bool = False  # someone else's: it may hide reasoning, or cache only what is marked
    # For each account, the headers that may carry its key. The first is in use.
    key_headers: dict[Account, tuple[str, ...]] = field(default_factory=dict)
    url_advice: dict[Account, str] = field(default_factory=dict)
    limit_field: str = "max_tokens"
    least_reply: int = 1  # the smallest limit that it takes
    hides_reasoning: bool = False  # or shows it, but uses up a short limit on it all the same
    reasoning_room: int = 0  # added to the limit of a reply that is to be read
    takes_temperature: bool = True
    top_logprobs: int = 0
    streams: bool = False
    streams_usage: bool = False
    completes_text: bool = False
    counts_tokens: bool = False
    ids_are_unique: bool = False
    template_tokens: int = 100
    tokens_per_word: float = 3.0  # until it is measured, a bound
    caches_short_prompts: bool = False  # known only of one's own engine
    cache_block: int | None = None  # in tokens, if the engine states it
    cached_length: int | None = None  # the fewest tokens with which an account hit its own cache
    task: str = "generate"  # or "embed", or "rank"
    is_exact: bool = False  # the same request always gets the same bits

    @property
    def longest_reply(self) -> int:
        return min(_LONGEST_REPLY, self.context // 2) if self.context else _LONGEST_REPLY

    def limit_for(self, tokens: int) -> int:
        """For a reply of this many tokens. One token stands for a reply that nobody reads."""
        return self.least_reply + (self.reasoning_room + tokens - 1 if tokens > 1 else 0)

    def note_own_hit(self, words: int) -> None:
        tokens = self.tokens_for(words)
        self.cached_length = min(tokens, self.cached_length or tokens)

    def words_for(self, tokens: int) -> int:
        return max(1, int((tokens - self.template_tokens) / self.tokens_per_word))

    def tokens_for(self, words: int) -> int:
        return self.template_tokens + math.ceil(words * self.tokens_per_word)

    def fitting(self, words: int) -> int:
        """As many of these words as leave room for an instruction and a reply."""
        spare = 95 + self.least_reply
        return min(words, self.words_for(self.context - spare)) if self.context else words

    def fitting_repeats(self, words: int) -> int:
        """The same for one phrase said over and over, whose words may all be long ones."""
        return max(1, self.fitting(2 * words) // 2)
