"""EngineAdapter holds all that differs from one upstream engine to the next.

An adapter only describes its engine. Admission believes none of it without a test.
"""

import hmac
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from partywall.engine.sampling_params import MODEL_DEFAULTS, SamplingDefaults, SamplingParams
from partywall.isolation.domain import Domain
from partywall.json_values import Json, at, count, items
from partywall.runtimes.job import Chat
from partywall.runtimes.output_format import OutputFormat, Pattern
from partywall.runtimes.protocol import Role
from partywall.runtimes.upstream.chat_fields import chat_fields, output_format_fields
from partywall.runtimes.upstream.engine_client import EngineClient, EngineError
from partywall.runtimes.upstream.score_distance import Position

PRIVATE_NETWORK = "keep the engine on a network that only gateways can reach"
INSTALL_THE_GUARD = "run `pip install ./guard` in its environment, and restart it"
SHARED_DRAFTS = "its drafts learn from every tenant's text, which shows in timing"
SHARED_GRAMMARS = "xgrammar reuses one tenant's compiled rules for another, which shows in timing"

# vLLM's fields that not every engine has, each with the value that asks for nothing.
EXTRAS = {
    "min_tokens": 0,
    "stop_token_ids": (),
    "allowed_token_ids": (),
    "bad_words": (),
    "include_stop_str_in_output": False,
    "skip_special_tokens": True,
}

_BEYOND_ANY_VOCABULARY = 2**22


class RefusalError(Exception):
    """A replica may not serve. The message names the cause, and the cure."""


@dataclass(frozen=True, kw_only=True)
class EngineFacts:
    """What an engine says of itself. None: it does not say."""

    advertised: int | None = None  # its context
    pool: int | None = None  # the tokens that its KV cache holds; that of its smallest rank
    longest_prompt: int | None = None
    reserved_tokens: int = 0  # of each request's context, for drafts
    cache_block: int | None = None
    ranks: int = 1  # data-parallel, each with a cache of its own
    role: Role | None = None
    handoff_port: int | None = None  # where decode workers find this prefill worker
    vocabulary: int | None = None
    slots: int | None = None  # for an engine that has no salt
    started: float = 0
    version: str | None = None
    parses_calls: bool = True
    sampling_defaults: SamplingDefaults | None = None  # its model's
    warnings: tuple[str, ...] = ()
    warnings_if_unguarded: tuple[str, ...] = ()
    # A reason to refuse that can wait, since a failed probe says more.
    doubt: str | None = None


class Scoring(NamedTuple):
    """What an engine is asked to score. Each position also scores the token that is there."""

    tokens: list[int]
    start: int
    top: int  # how many candidates
    others: list[int]  # to score at every position, if the engine shapes its logprobs
    fields: Json  # for the request's body


class EngineAdapter(ABC):
    """The defaults suit an engine that has vLLM's routes and takes `cache_salt`."""

    # The cures that admission offers the operator.
    to_report_hits: ClassVar[str] = "have it report usage.prompt_tokens_details.cached_tokens"
    to_cache: ClassVar[str] = "turn its prefix cache on"
    to_keep_apart: ClassVar[str] = "use a version that honours cache_salt"
    to_refuse_long_prompts: ClassVar[str] = "stop it from cutting prompts short"
    to_keep_drafts_apart: ClassVar[str] = "turn its speculative decoding off"
    to_guard: ClassVar[str | None] = None  # None: there is no guard for this engine

    scores: ClassVar[bool] = False  # whether it has `score`
    most_candidates: ClassVar[int] = 20  # that it scores at one position
    # Whether a reply's logprobs are taken after the sampler's bias and penalties.
    shapes_logprobs: ClassVar[bool] = False
    # Whether its streams have the logprobs of tokens that add no text.
    streams_every_logprob: ClassVar[bool] = False
    health_route: ClassVar[str] = "/health"
    seconds_between_identities: ClassVar[float] = 5
    all_tokens: ClassVar[int] = -1  # as top_k
    repetition_field: ClassVar[str] = "repetition_penalty"
    # Those of EXTRAS that it has, each with its own name for it.
    extras: ClassVar[Mapping[str, str]] = {name: name for name in EXTRAS}
    # The sampling fields that it fills from generation_config.json, if they are left out.
    own_defaults: ClassVar[frozenset[str]] = MODEL_DEFAULTS
    # Whether a stop string that is a special token must also be given as an id.
    stops_only_at_text: ClassVar[bool] = True
    continuing: ClassVar[Json] = {"continue_final_message": True, "add_generation_prompt": False}
    keep_alive: ClassVar[bool] = True
    id_field: ClassVar[str | None] = None
    own_fields: ClassVar[Json] = {}  # in every request
    # Whether a split's two workers must have a request at the same time, or one after the other.
    hands_off_at_once: ClassVar[bool] = False
    # Whether a decode worker may report the rows that it received as cache hits.
    counts_handoffs_as_hits: ClassVar[bool] = True

    def __init__(self, client: EngineClient) -> None:
        self.client = client

    @abstractmethod
    async def identity(self) -> str | None:
        """Something that changes when the engine restarts. With None, any lost connection does."""

    @abstractmethod
    async def inspect(self, listing: Json) -> EngineFacts:
        """Given the model's entry in /v1/models. May raise RefusalError."""

    def partition(self, domain: Domain) -> Json:
        """The fields that keep this domain's cache apart."""
        # Hex suits every engine, and a hash keeps the domain's own digest from its logs.
        return {"cache_salt": hmac.new(domain.digest, b"upstream", "sha256").hexdigest()}

    def grammar_mark(self, domain: Domain) -> Json:
        """Engines cache grammars by their text and not by salt, so each domain's must differ."""
        return {"$comment": hmac.new(domain.digest, b"grammar", "sha256").hexdigest()[:16]}

    def fields_for_chat(self, chat: Chat) -> Json:
        return chat_fields(chat) | (self.continuing if chat.is_continued else {})

    def fields_for_pattern(self, pattern: Pattern) -> Json | None:
        """None if it cannot follow that kind."""
        return {"structured_outputs": {pattern.kind: pattern.source}}

    def fields_for_a_text_schema(self, wanted: OutputFormat) -> Json:
        """In a text completion."""
        return output_format_fields(wanted)

    def fields_for_stops(self, sampling: SamplingParams) -> Json:
        """Any that it needs beside `stop`."""
        return {}

    def fields_for_token_ids(self, *, chat: bool) -> Json:
        """Those that make a reply give its own ids, and its prompt's."""
        return {"return_token_ids": True}

    def for_prefill(self, body: Json, facts: EngineFacts, rank: int | None) -> Json:
        """The request as this prefill worker must have it."""
        whole = {name: value for name, value in body.items() if name != "stream_options"}
        transfer = {"do_remote_decode": True, "do_remote_prefill": False}
        return whole | {"max_tokens": 1, "stream": False, "kv_transfer_params": transfer}

    def for_decode(self, body: Json, sent: Json, reply: object) -> Json:
        """Given what the prefill worker was sent, and its reply if that comes first."""
        # Without this, the decode worker would quietly read the prompt again itself.
        if not isinstance(transfer := at(reply, "kv_transfer_params"), dict):
            raise EngineError("its prefill worker hands nothing on; start both with NixlConnector")
        return body | {"kv_transfer_params": transfer}

    async def shares_drafts(self) -> bool:
        """By its own account. It may complete a prompt of its own to find out."""
        return False

    async def accepted_drafts(self) -> float | None:
        """The draft tokens that it has accepted so far. None if it drafts none, or does not say."""
        return None

    async def score(self, model: str, scoring: Scoring, rank: int | None) -> list[Position]:
        """One for each token from the start on, and for the one after the last."""
        raise EngineError("it has no route that scores a reply")

    async def find_model(self, wanted: str | None) -> Json:
        listing = items(at(await self.client.json("/v1/models"), "data"))
        listed = [model for model in listing if type(at(model, "id")) is str]
        matching: list[Json] = [model for model in listed if wanted in (None, model["id"])]
        if len(matching) != 1:
            names = ", ".join(repr(model["id"][:100]) for model in listed[:5]) or "no model"
            raise RefusalError(f"it lists {names}; set upstream_model to the one to serve")
        return matching[0]

    async def count_tokens(self, model: str, prompt: Chat | str) -> int:
        given = self.fields_for_chat(prompt) if isinstance(prompt, Chat) else {"prompt": prompt}
        reply = await self.client.json("/tokenize", {"model": model, **given})
        if (tokens := count(at(reply, "count"))) is None:
            raise EngineError("/tokenize gave no count")
        return tokens

    async def token_ids(self, model: str, text: str) -> list[object]:
        body = {"model": model, "prompt": text, "add_special_tokens": False}
        return items(at(await self.client.json("/tokenize", body), "tokens"))

    async def vocabulary(self, model: str) -> int | None:
        """Found through the tokenizer alone: an id that is too large can kill SGLang."""
        known = 0
        unknown = _BEYOND_ANY_VOCABULARY
        if await self._spells(model, unknown) or not await self._spells(model, 100):
            return None
        while unknown - known > 1:
            middle = (known + unknown) // 2
            if await self._spells(model, middle):
                known = middle
            else:
                unknown = middle
        return unknown

    async def warn_of_open_routes(self, routes: dict[str, object], cure: str) -> list[str]:
        """Each route has the body to post to it, or None for a GET."""
        is_open = self.client.answers_without_a_key
        found = [route for route, body in routes.items() if await is_open(route, body)]
        return [f"{', '.join(found)} can be used with no key: {cure}"] if found else []

    async def _spells(self, model: str, token: int) -> bool:
        body = {"model": model, "tokens": [token], "skip_special_tokens": False}
        reply = await self.client.optional_json("/detokenize", body)
        return bool(at(reply, "text") or at(reply, "prompt"))
