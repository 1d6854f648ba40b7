"""The operator's shared prompts: the only pages that more than one tenant can read."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from partywall.engine.model_runner import ModelRunner
from partywall.errors import RequestError, SetupError
from partywall.files import read_text
from partywall.isolation.domain import PUBLIC
from partywall.isolation.layout import PAGE_TOKENS, PageLayout
from partywall.isolation.lease import Chunk, Lease
from partywall.isolation.pool import PagePool
from partywall.runtimes.chat.prompts import PromptEncoder

_STEP_TOKENS = 256


def read_shared_prompts(paths: Sequence[Path], encoder: PromptEncoder) -> list[list[int]]:
    """The whole pages of every way in which a request may begin with one of these texts."""
    prefixes: list[list[int]] = []
    for path in paths:
        forms = [
            tokens[: len(tokens) // PAGE_TOKENS * PAGE_TOKENS]
            for tokens in _forms(read_text(path), encoder)
        ]
        if not any(forms):
            raise SetupError(f"{path} is too short to share: a page holds {PAGE_TOKENS} tokens")
        prefixes += filter(None, forms)
    return prefixes


def _forms(text: str, encoder: PromptEncoder) -> Iterator[list[int]]:
    if not text.strip():
        return
    # Editors end a file with a newline, which a client may or may not send.
    for variant in dict.fromkeys([text, text.rstrip("\n")]):
        yield encoder.tokenizer.encode(variant, add_special_tokens=True)
        if encoder.template is not None:
            with suppress(RequestError):  # not every template takes a system message
                chat = encoder.template.render(
                    [{"role": "system", "content": variant}], reply=False
                )
                yield encoder.tokenizer.encode(chat, add_special_tokens=False)


def count_pages(prefixes: Sequence[list[int]], layout: PageLayout) -> int:
    """With their side pages: all of a window's, and each prompt's checkpoints."""
    pages: dict[tuple[int, tuple[int, ...]], int] = {}
    with_side_pages = set()
    for tokens in prefixes:
        parent = -1
        checkpoints = _checkpoints(tokens)
        for start in range(0, len(tokens), PAGE_TOKENS):
            edge = parent, tuple(tokens[start : start + PAGE_TOKENS])
            parent = pages.setdefault(edge, len(pages))
            if not layout.recurrent or start + PAGE_TOKENS in checkpoints:
                with_side_pages.add(parent)
    return len(pages) + len(with_side_pages) * layout.side_pages


def _checkpoints(tokens: list[int]) -> set[int]:
    """At its end, and a page before: what follows a text can change its last few tokens."""
    return {len(tokens), len(tokens) - PAGE_TOKENS}


def publish(prefixes: Sequence[list[int]], runner: ModelRunner, pool: PagePool) -> None:
    """The leases are never released, so these pages are neither evicted nor expired."""
    for tokens in prefixes:
        lease = Lease(pool, PUBLIC, tokens, reuse=len(tokens))
        lease.checkpoints = _checkpoints(tokens)
        while left := lease.length - lease.written:
            runner.step(pool.memory, [Chunk(lease.window(min(left, _STEP_TOKENS)), 0)])
            lease.commit()
