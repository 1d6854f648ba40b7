"""Counts an encoder's inputs before any is sent, and refuses or cuts those that do not fit."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from pydantic import BaseModel

from partywall.engine.checkpoint import fetch_description
from partywall.engine.tokenizer import read_without_cache
from partywall.errors import RequestError
from partywall.runtimes.job import Generation
from partywall.runtimes.pooling_limits import (
    Frame,
    Lengths,
    check_result_size,
    check_token_total,
    fitted_ids,
    kept_of,
    require_own_ids,
    without_megabytes,
)
from partywall.runtimes.pooling_params import TO_THE_CONTEXT
from partywall.runtimes.tenant_executor import TenantExecutor

Tokenize = Callable[[str], Awaitable[list[int]]]

_COUNTED_AT_ONCE = 8
_BYTES_IN_A_TOKEN = 4


class EncoderFindings(BaseModel):
    """What admission found out about an encoder."""

    dimensions: int
    frame: Frame
    overhead: int  # the tokens that it adds to an input
    gives_logits: bool  # and not scores from 0 to 1


class PlannedInput(NamedTuple):
    query: str | None
    text: str | list[int]
    tokens: int
    is_counted: bool  # or else it is short, and they are an estimate

    def __repr__(self) -> str:
        return "PlannedInput(...)"


class LocalTokenizer:
    """Spares the engine a request for each input that has to be counted."""

    def __init__(self, source: str, executor: TenantExecutor) -> None:
        self._tokenizer = read_without_cache(fetch_description(source, None) / "tokenizer.json")
        self._executor = executor

    async def tokenize(self, tenant: str, text: str) -> list[int]:
        encode = partial(self._tokenizer.encode_batch_fast, [text])
        tokens: list[int] = (await self._executor.run(tenant, encode))[0].ids
        return tokens


class EncoderPlanner:
    """For one job. Its methods raise RequestError, or EngineError if the engine cannot count."""

    def __init__(
        self,
        generation: Generation,
        findings: EncoderFindings,
        context: int,
        vocabulary: int | None,
        tokenize: Tokenize,
    ) -> None:
        assert generation.pooling is not None
        self._prompts = generation.prompts
        self._params = generation.pooling
        self._findings = findings
        self._context = context
        self._vocabulary = vocabulary
        self._tokenize = tokenize
        self._query = self._bounded(self._params.query or "", "query")
        self._query_tokens: int | None = None
        self._cut_queries: dict[int, str] = {}

    async def plan(self) -> list[PlannedInput]:
        params = self._params
        if params.mode:
            message = "This model's engine pools in only one way. Leave out `pooling`."
            raise RequestError(message, param="pooling", code="unsupported_parameter")
        check_result_size(len(self._prompts), self._findings.dimensions, params)
        planned: list[PlannedInput] = []
        total = 0
        for start in range(0, len(self._prompts), _COUNTED_AT_ONCE):
            indices = range(len(self._prompts))[start : start + _COUNTED_AT_ONCE]
            for one in await asyncio.gather(*map(self._plan, indices), return_exceptions=True):
                if isinstance(one, BaseException):
                    raise one
                planned.append(one)
                total += one.tokens
            check_token_total(total, params)
        return planned

    async def _plan(self, index: int) -> PlannedInput:
        params = self._params
        overhead = self._findings.overhead
        prompt = self._prompts[index]
        assert isinstance(prompt, str | list)
        if isinstance(prompt, list):
            # An id outside the vocabulary can kill an engine.
            frame = self._findings.frame if self._vocabulary else Frame([], [])
            require_own_ids(prompt, frame, self._vocabulary or 0, params.param)
            tokens = fitted_ids(prompt, frame, self._context, params, index)
            return PlannedInput(None, tokens, len(tokens), is_counted=True)
        text = self._bounded(prompt, params.param)
        sizes = Lengths(len(self._query.encode()), len(text.encode()))
        if self._surely_fits(sizes):
            estimate = overhead + sum(sizes) // _BYTES_IN_A_TOKEN
            return PlannedInput(params.query, text, estimate, is_counted=False)
        if self._query_tokens is None:
            self._query_tokens = await self._count(self._query)
        whole = Lengths(self._query_tokens, await self._count(text))
        kept = kept_of(whole, overhead, self._context, params, index)
        if kept.query not in self._cut_queries:
            self._cut_queries[kept.query] = await self._cut(self._query, whole.query, kept.query)
        query = params.query and self._cut_queries[kept.query]
        text = await self._cut(text, whole.text, kept.text)
        return PlannedInput(query, text, overhead + sum(kept), is_counted=True)

    def _surely_fits(self, sizes: Lengths) -> bool:
        """Even at a token for each byte, and one for the space that a tokenizer may put first."""
        asked = self._params.truncation
        in_all = None if asked.in_all == TO_THE_CONTEXT else asked.in_all
        room = min(in_all or self._context, self._context) - self._findings.overhead
        limits = ((sizes.query, asked.query), (sizes.text, asked.text))
        return sum(sizes) + 2 <= room and all(size < most for size, most in limits if most)

    async def _count(self, text: str) -> int:
        """Without its special tokens."""
        if not text:
            return 0
        return len(await self._tokenize(text)) - sum(map(len, self._findings.frame))

    async def _cut(self, text: str, tokens: int, kept: int) -> str:
        """Engines take only text for a ranking, so this searches for the characters to keep."""
        if tokens <= kept:
            return text
        step = -1 if self._params.truncation.keeps_the_end else 1
        from_the_kept_end = text[::step]
        fits = 0
        too_many = len(text)
        while too_many - fits > 1:
            middle = (fits + too_many) // 2
            # Half of a word can have more tokens than all of it.
            before = from_the_kept_end.rfind(" ", fits + 1, middle + 1)
            after = from_the_kept_end.find(" ", middle, too_many)
            size = next(place for place in (before, after, middle) if place > 0)
            if (count := await self._count(from_the_kept_end[:size][::step])) > kept:
                too_many = size
            else:
                fits = size
                if count == kept:
                    break
        return from_the_kept_end[:fits][::step]

    def _bounded(self, text: str, param: str) -> str:
        return without_megabytes(text, self._context, self._params, param)
