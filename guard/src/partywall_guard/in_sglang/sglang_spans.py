"""What each request of an SGLang batch is about to write, and what it has reserved."""

from collections.abc import Sequence
from typing import Any

from partywall_guard.step import Span, is_drill, owner_of


def span_for(request: Any, start: int, stop: int, tokens: Sequence[int] = ()) -> Span:
    """`tokens` are the request's, from its first one."""
    salt = request._user_cache_salt
    return Span(owner_of(salt), start, stop, tokens[start:stop], tokens[:start], is_drill(salt))


def spans_of(batch: Any, drafts: int) -> list[Span]:
    """`drafts` is the most rows that a speculative step writes. Its spans here have only one."""
    if not batch.reqs or batch.forward_mode.is_prebuilt():
        return []
    extends = batch.forward_mode.is_extend()
    if drafts and not extends:
        # The host has not yet seen what a step in flight accepted, and may never have the lengths.
        ends = [(request, request.seqlen + drafts) for request in batch.reqs]
        return [span_for(request, end - 1, end)._replace(slack=drafts) for request, end in ends]
    spans = []
    decoding = set(batch.decoding_reqs or ()) if extends else ()
    for index, stop in enumerate(batch.seq_lens_cpu.tolist()):
        request = batch.reqs[index]
        if extends and request not in decoding:
            spans.append(span_for(request, batch.prefix_lens[index], stop, request.get_fill_ids()))
        else:
            spans.append(span_for(request, stop - 1, stop))
    return spans


def claim_reserved_rows(request: Any, span: Span) -> Span:
    """With speculation, the rows that the request has been allocated since its last step."""
    start = span.start if span.tokens else request.partywall_owns_to
    request.partywall_owns_to = request.kv.kv_allocated_len
    return Span(span.owner, start, request.partywall_owns_to)
