"""vLLM's stores other than the KV cache. A hit in one would show what another salt had sent."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from partywall_guard.hooks import wrap
from partywall_guard.step import NOBODY, owner_of

# They share the engine's own budget for compiled grammars.
_COMPILERS_KEPT = 32

_compiling_for = ContextVar("compiling_for", default=NOBODY)


class CompilerForEachSalt:
    """Stands in for xgrammar's compiler, which caches whole grammars and also single rules."""

    def __init__(self, shared: Any, budget_bytes: int) -> None:

        vocabulary = shared.compile_regex("a").tokenizer_info

        @functools.lru_cache(_COMPILERS_KEPT)
        def compiler_of(owner: int) -> Any:
            limit = budget_bytes // _COMPILERS_KEPT
            caches = owner != NOBODY
            return type(shared)(vocabulary, cache_enabled=caches, cache_limit_bytes=limit)

        self._compiler_of = compiler_of

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compiler_of(_compiling_for.get()), name)


def partition_grammars() -> None:
    from vllm import envs
    from vllm.v1.structured_output import StructuredOutputManager
    from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend

    def with_compilers(construct: Callable[[Any], None], backend: Any) -> None:
        construct(backend)
        backend.compiler = CompilerForEachSalt(backend.compiler, envs.VLLM_XGRAMMAR_CACHE_MB << 20)

    def for_its_salt(create: Callable[[Any, Any], Any], manager: Any, request: Any) -> Any:
        before = _compiling_for.set(owner_of(request.cache_salt))
        try:
            return create(manager, request)
        finally:
            _compiling_for.reset(before)

    wrap(XgrammarBackend, "__post_init__", with_compilers)
    wrap(StructuredOutputManager, "_create_grammar", for_its_salt)


def shared_stores(core: Any) -> list[str]:
    """Those that cannot be partitioned, each with its cure."""
    config = core.vllm_config
    drafts = config.speculative_config
    shared = []
    if drafts and drafts.method == "suffix" and drafts.suffix_decoding_max_cached_requests != 0:
        shared.append(
            "suffix decoding drafts from every salt's replies; "
            'add "suffix_decoding_max_cached_requests": 0 to --speculative-config'
        )
    # Left to itself, the engine picks its back end when the first grammar comes.
    picked = type(core.structured_output_manager.backend).__name__
    if config.structured_outputs_config.backend == "outlines" or picked == "OutlinesBackend":
        shared.append(
            "Outlines caches every salt's grammars; "
            "use --structured-outputs-config.backend xgrammar"
        )
    return shared
