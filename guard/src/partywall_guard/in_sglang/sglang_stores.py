"""SGLang's stores other than the KV cache. A hit in one would show what another salt had sent."""

from collections.abc import Callable
from typing import Any

from partywall_guard.hooks import explain_inaction, wrap
from partywall_guard.step import NOBODY, owner_of


class SaltedKey(tuple[str, str]):
    """The engine reads it as a grammar's kind and text. Only its owner's keys equal it."""

    owner = NOBODY

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SaltedKey) and (self.owner, *self) == (other.owner, *other)

    def __hash__(self) -> int:
        return hash((self.owner, *self))


def partition_stores(scheduler: Any) -> list[str]:
    """Returns those that are still shared, each with its cure."""
    shared = []
    if scheduler.spec_algorithm.is_ngram():
        shared.append(
            "NGRAM drafts from every salt's prompts and replies; "
            "use another --speculative-algorithm, or none"
        )
    try:
        if not partition_grammars(scheduler.grammar_manager):
            shared.append(
                "its back end caches every salt's grammars; use --grammar-backend xgrammar"
            )
    except Exception as error:
        explain_inaction(error)
        shared.append("the guard could not partition the grammar cache; use --grammar-backend none")
    return shared


def partition_grammars(manager: Any) -> bool:
    """False if the back end has a cache of its own that is out of reach."""
    asking = NOBODY

    def for_its_salt(process: Callable[[Any], bool], request: Any) -> bool:
        nonlocal asking
        asking = owner_of(request._user_cache_salt)
        return process(request)

    def salted(key_of: Callable[..., tuple[str, str]], *args: Any, **kwargs: Any) -> SaltedKey:
        key = SaltedKey(key_of(*args, **kwargs))
        key.owner = asking
        return key

    if (outer := manager.grammar_backend) is None:
        return True
    wrap(manager, "process_req_with_grammar", for_its_salt)
    wrap(outer, "get_request_grammar_key", salted)
    # With a reasoning parser, the one that compiles is within the one that caches.
    inner = getattr(outer, "grammar_backend", outer)
    if type(inner).__name__ != "XGrammarGrammarBackend":
        return type(inner).__name__ == "GuidanceBackend"
    # xgrammar's own cache also shares single rules between grammars.
    compiler = type(inner.grammar_compiler)
    inner.grammar_compiler = compiler(inner._tokenizer_info, cache_enabled=False)
    return True
