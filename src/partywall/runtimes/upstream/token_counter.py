"""Counts a prompt's tokens before it is forwarded. A reply's own count can hide a cut."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from partywall.engine.checkpoint import fetch_description
from partywall.isolation.domain import Domain
from partywall.runtimes.chat.loosening import loosened, loosest_for
from partywall.runtimes.chat.prompts import PromptEncoder
from partywall.runtimes.job import Chat, Prompt, output_format_of, param_of
from partywall.runtimes.lengths import too_long
from partywall.runtimes.tenant_executor import TenantExecutor
from partywall.runtimes.upstream.chat_fields import marked, tool_fields
from partywall.runtimes.upstream.engine_client import EngineError
from partywall.runtimes.upstream.engine_instance import EngineInstance
from partywall.runtimes.upstream.engine_limits import may_be_about_a_schema
from partywall.runtimes.upstream.forwarding import as_sent

# Tokenising this much takes less time than handing it to a thread.
_CHARACTERS_INLINE = 1000
_LONGEST_TOKEN = 128
_AROUND_A_MESSAGE = 32
_LIKE_A_SPECIAL_TOKEN = re.compile(r"<\S{1,60}>|\[/?[A-Z_]{2,30}\]")
_TEXT_FIELDS = ("content", "name", "reasoning_content", "tool_calls", "tool_call_id")
# Tokenizers part digits from letters, so no domain's mark takes more tokens than this one.
_LONGEST_MARK = {"$comment": "0a" * 8}


def _texts_of(prompt: Chat | str) -> list[str]:
    if isinstance(prompt, str):
        return [prompt]
    texts = ["".join(str(m.get(name, "")) for name in _TEXT_FIELDS) for m in prompt.messages]
    return texts + [str(tool.described()) for tool in prompt.output_format.tools]


def _is_plain(prompt: Chat | str) -> bool:
    """A template may answer tools, a schema or an effort with paragraphs of its own."""
    if isinstance(prompt, str):
        return True
    return not (prompt.output_format or prompt.effort or prompt.template_options)


async def _count_on(engine: EngineInstance, prompt: Chat | str) -> int:
    """llama.cpp compiles schemas even to count, so they are loosened as for a completion."""
    asked = prompt
    if isinstance(prompt, Chat):
        for looseness in range(1, loosest_for(prompt.output_format) + 1):
            try:
                return await engine.adapter.count_tokens(engine.model, asked)
            except EngineError as error:
                if not may_be_about_a_schema(error):
                    raise
            asked = replace(prompt, output_format=loosened(prompt.output_format, looseness))
    return await engine.adapter.count_tokens(engine.model, asked)


class TokenCounter:
    """With the named tokenizer, or else through the engine's own route."""

    def __init__(self, tokenizer: str | None, executor: TenantExecutor) -> None:
        self._encoder = PromptEncoder(fetch_description(tokenizer, None)) if tokenizer else None
        self._executor = executor
        self.is_local = self._encoder is not None
        self.defaults = self._encoder.defaults if self._encoder else None

    async def special_tokens_among(self, engine: EngineInstance, stops: Sequence[str]) -> list[int]:
        if self._encoder:
            return list(self._encoder.tokenizer.special_tokens_in(stops))
        likely = {stop.strip() for stop in stops if _LIKE_A_SPECIAL_TOKEN.fullmatch(stop.strip())}
        found = [await engine.adapter.token_ids(engine.model, text) for text in likely]
        return [ids[0] for ids in found if len(ids) == 1 and type(ids[0]) is int]

    async def count(
        self,
        engine: EngineInstance,
        prompt: Prompt,
        context: int,
        tenant: str = "",
        domain: Domain | None = None,
    ) -> int:
        """As it will be sent for that domain. With none, no fewer than for any."""
        if isinstance(prompt, list):
            return len(prompt)
        if isinstance(prompt, Chat) and domain is not None:
            prompt = as_sent(prompt, engine.adapter, domain)
        elif isinstance(prompt, Chat):
            prompt = marked(prompt, _LONGEST_MARK)
        texts = _texts_of(prompt)
        characters = sum(map(len, texts))
        if self._encoder is None:
            # An engine stalls its other callers while it tokenises megabytes.
            if characters > context * _LONGEST_TOKEN:
                raise too_long(context, f"the prompt has {characters} characters", param_of(prompt))
            return await _count_on(engine, prompt)
        tools = tool_fields(output_format_of(prompt))
        count = partial(self._encoder.count_as_other_engines_do, prompt, tools, context)
        if characters + _AROUND_A_MESSAGE * len(texts) <= _CHARACTERS_INLINE:
            return count()
        return await self._executor.run(tenant, count)

    def estimate(self, prompt: Prompt, template_tokens: int, room: int) -> int | None:
        """Spares a round trip, for a short prompt that would fit even at a token for each byte."""
        if self._encoder is not None or isinstance(prompt, list) or not _is_plain(prompt):
            return None
        texts = _texts_of(prompt)
        size = sum(len(text.encode()) for text in texts)
        template = template_tokens if isinstance(prompt, Chat) else 0
        at_most = size + 2 * template + _AROUND_A_MESSAGE * len(texts)
        return template + size // 4 if size and at_most <= min(room, _CHARACTERS_INLINE) else None

    async def vocabulary(self, engine: EngineInstance) -> int | None:
        stated = engine.facts.vocabulary or await engine.adapter.vocabulary(engine.model)
        own = self._encoder.vocabulary if self._encoder else None
        return min(filter(None, [stated, own]), default=None)
