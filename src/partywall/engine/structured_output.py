"""Keeps a choice within a grammar, through llguidance.

Nothing that is compiled outlives its request, so no tenant can time another's schema.
"""

import threading
from functools import cache
from importlib.metadata import version
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from partywall.engine.schema_sandbox import TOO_HEAVY, is_safe_to_compile
from partywall.engine.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Finite, so that a logit that is not finite still shows.
FORBIDDEN = np.float32(-1e30)
_NEVER_TEXT = b"\xff"


class GrammarError(Exception):
    """A grammar cannot be followed. The message may quote it, so it is for its caller alone."""


@cache
def grammar_version() -> str:
    return f"llguidance {version('llguidance')}"


class GrammarMatcher:
    """One choice's place in its grammar. While it is not ready, only `prepare` may touch it."""

    def __init__(self, matcher: "LLMatcher", end_tokens: list[int], mask: bytes = b"") -> None:
        self._matcher = matcher
        self._end_tokens = end_tokens
        self._mask = mask
        self._taken: list[int] = []
        # Between drafts the engine's thread prepares it too, and both may be at it.
        self._preparing = threading.Lock()
        self.ready = bool(mask)

    def copy(self) -> "GrammarMatcher":
        return GrammarMatcher(self._matcher.deep_copy(), self._end_tokens, self._mask)

    def take(self, token: int) -> None:
        self._taken = [token]
        self.ready = False

    def prepare(self) -> None:
        """Finds the tokens that may come next, which in a heavy grammar takes milliseconds."""
        with self._preparing:
            if not self.ready:
                self._matcher.consume_tokens(self._taken)
                self._mask = self._matcher.compute_bitmask()
                self.ready = True

    def applied_to(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        self.prepare()
        if self._matcher.is_error():
            raise GrammarError
        mask = np.frombuffer(self._mask, np.uint8)
        allowed = np.unpackbits(mask, count=len(logits), bitorder="little")
        allowed[self._end_tokens] = self._matcher.is_accepting()
        result: NDArray[np.float32] = logits + (1 - allowed) * FORBIDDEN
        return result


class GrammarCompiler:
    """Makes a fresh matcher for each request. It keeps only the vocabulary's trie."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._end_tokens = sorted(token for token in tokenizer.end_tokens if token < vocabulary)
        self._lock = threading.Lock()
        self._trie: LLTokenizer | None = None

    def compile(self, lark: str, *, is_doubtful: bool = False) -> GrammarMatcher:
        # Imported late, as the trie is built late: many servers never meet a grammar.
        from llguidance import LLMatcher, LLParserLimits, LLTokenizer

        if not self._end_tokens:
            raise GrammarError("this model has no token that ends a reply")
        if not is_safe_to_compile(lark, is_doubtful=is_doubtful):
            raise GrammarError(TOO_HEAVY)
        with self._lock:
            self._trie = self._trie or LLTokenizer(self._describe_tokens())
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._trie, lark, log_level=0, limits=limits)
        start = GrammarMatcher(matcher, self._end_tokens)
        start.prepare()
        if matcher.is_error():
            raise GrammarError(matcher.get_error())
        return start

    def _describe_tokens(self) -> Any:
        spellings = [
            b"" if token in self._end_tokens else self._tokenizer.bytes_of(token)
            for token in range(self._vocabulary)
        ]
        return _TokenizerAdapter(
            tokenizer=self._tokenizer,
            is_tokenizer_wrapper=True,
            tokens=[spelling or _NEVER_TEXT + b"<silent>" for spelling in spellings],
            special_token_ids=[],
            eos_token_id=self._end_tokens[0],
            bos_token_id=None,
        )


class _TokenizerAdapter(SimpleNamespace):
    """Our tokenizer, in the shape that llguidance expects."""

    def __call__(self, text: str) -> list[int]:
        """How text that the grammar leaves no choice over is spelled."""
        tokens: list[int] = self.tokenizer.encode_within_text(text)
        return tokens
