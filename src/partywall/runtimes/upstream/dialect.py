"""What differs from one engine to the next."""

import hmac
from dataclasses import dataclass, field
from typing import Any, ClassVar

from partywall.audit.reading import at, count, items
from partywall.isolation.domain import Domain
from partywall.runtimes.protocol import Chat
from partywall.runtimes.upstream.link import EngineError, Link

Json = dict[str, Any]

_BEYOND_ANY_VOCABULARY = 2**22
_MESSAGE_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id")


class RefusalError(Exception):
    """A replica may not serve. The message names the cause, and the cure."""


@dataclass
class Facts:
    """What an engine says of itself. None: it does not say."""

    advertised: int | None = None
    pool: int | None = None
    longest_prompt: int | None = None
    vocabulary: int | None = None
    slots: int | None = None
    started: float = 0
    parses_calls: bool = True
    warnings: list[str] = field(default_factory=list)
    # A reason to refuse that can wait, since a failed probe says more.
    doubt: str | None = None


def chat_fields(chat: Chat, mark: Json | None = None) -> Json:
    """All that an engine's template is given."""
    messages = [{name: m[name] for name in _MESSAGE_FIELDS if name in m} for m in chat.messages]
    tools = [tool.described() for tool in chat.form.tools]
    for tool, described in zip(chat.form.tools, tools, strict=True):
        if tool.parameters.strict:
            described["function"]["strict"] = True
        # The model reads the mark, so it is added only where a grammar will be compiled.
        if mark and (tool.parameters.strict or chat.form.must_call):
            described["function"]["parameters"] = tool.parameters.document | mark
    fields = {"messages": messages, "tools": tools, "reasoning_effort": chat.effort}
    return {name: value for name, value in fields.items() if value}


class Dialect:
    to_report_hits: ClassVar[str]
    to_cache: ClassVar[str]
    to_keep_apart: ClassVar[str]
    to_refuse_long_prompts: ClassVar[str]
    health_route: ClassVar[str] = "/health"
    seconds_between_identities: ClassVar[float] = 5
    all_tokens: ClassVar[int] = -1  # as top_k
    repetition_field: ClassVar[str] = "repetition_penalty"
    keep_alive: ClassVar[bool] = True
    id_field: ClassVar[str | None] = None

    def __init__(self, link: Link) -> None:
        self.link = link

    async def identity(self) -> str | None:
        """Something that changes when the engine restarts."""
        raise NotImplementedError

    async def inspect(self, listing: Json) -> Facts:
        """Given the model's entry in /v1/models. May raise RefusalError."""
        raise NotImplementedError

    def partition(self, domain: Domain) -> Json:
        # Hex suits every engine, and a hash keeps the domain's own digest from its logs.
        return {"cache_salt": hmac.new(domain.digest, b"upstream", "sha256").hexdigest()}

    def grammar_mark(self, domain: Domain) -> Json:
        """Engines cache grammars by their text and not by salt, so each domain's must differ."""
        return {"$comment": hmac.new(domain.digest, b"grammar", "sha256").hexdigest()[:16]}

    async def count(self, model: str, prompt: Chat | str) -> int:
        given = chat_fields(prompt) if isinstance(prompt, Chat) else {"prompt": prompt}
        return self._counted(
            at(await self.link.json("/tokenize", {"model": model, **given}), "count")
        )

    async def vocabulary(self, model: str) -> int | None:
        """Found through the tokenizer alone: an id that is too large can kill SGLang."""
        known, unknown = 0, _BEYOND_ANY_VOCABULARY
        if await self._spells(model, unknown) or not await self._spells(model, 100):
            return None
        while unknown - known > 1:
            middle = (known + unknown) // 2
            known, unknown = (
                (middle, unknown) if await self._spells(model, middle) else (known, middle)
            )
        return unknown

    async def _spells(self, model: str, token: int) -> bool:
        body = {"model": model, "tokens": [token], "skip_special_tokens": False}
        reply = await self.link.optional_json("/detokenize", body)
        return bool(at(reply, "text") or at(reply, "prompt"))

    @staticmethod
    def _counted(value: object) -> int:
        if (tokens := count(value)) is None:
            raise EngineError("/tokenize gave no count")
        return tokens

    async def _open_routes(self, routes: dict[str, object], cure: str) -> list[str]:
        found = [r for r, body in routes.items() if await self.link.answers_without_a_key(r, body)]
        return [f"{', '.join(found)} can be used with no key: {cure}"] * bool(found)


async def find_model(link: Link, wanted: str | None) -> Json:
    listed = [
        m for m in items(at(await link.json("/v1/models"), "data")) if type(at(m, "id")) is str
    ]
    matching: list[Json] = [model for model in listed if wanted in (None, model["id"])]
    if len(matching) != 1:
        names = ", ".join(repr(model["id"][:100]) for model in listed[:5]) or "no model"
        raise RefusalError(f"it lists {names}; set upstream_model to the one to serve")
    return matching[0]
