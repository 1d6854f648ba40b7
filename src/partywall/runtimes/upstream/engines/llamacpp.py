"""llama.cpp's server. It has no salt, so slots.py keeps domains apart."""

import hashlib
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import ClassVar

from pydantic import BaseModel, ValidationError

from partywall.engine.sampling_params import SamplingDefaults, SamplingParams
from partywall.isolation.domain import Domain
from partywall.json_values import Json, at, count
from partywall.runtimes.job import Chat
from partywall.runtimes.output_format import OutputFormat, Pattern
from partywall.runtimes.upstream.engine_client import EngineError
from partywall.runtimes.upstream.engines.engine_adapter import (
    EngineAdapter,
    EngineFacts,
    RefusalError,
)

# These keep n-grams, or how well they did, from one request to the next.
_REMEMBERING = ("ngram-mod", "ngram-cache", "ngram-map")
_BUILT_IN = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "repeat_penalty": 1}


class _NativeReply(BaseModel):
    generation_settings: Json = {}


class LlamaCpp(EngineAdapter):
    to_report_hits = "upgrade it to a build that reports cached_tokens"
    to_cache = "start it with --cache-ram 0 --no-kv-unified"
    to_keep_apart = "start it with --cache-ram 0"
    to_refuse_long_prompts = "start it without --context-shift"
    to_keep_drafts_apart = "in --spec-type, use ngram-simple or a draft model"
    seconds_between_identities = 0  # it can restart in a second
    all_tokens = 0
    repetition_field = "repeat_penalty"
    extras: ClassVar[Mapping[str, str]] = {}
    own_defaults = frozenset()  # where the model has none, it would use its own
    stops_only_at_text = False
    keep_alive = False  # some builds drop the connection after a stream, without saying so

    async def identity(self) -> str | None:
        # Drawn at random when it starts. In older builds it is a short constant.
        marker = str(at(await self.client.optional_json("/props"), "media_marker"))
        return hashlib.sha256(marker.encode()).hexdigest() if len(marker) > 24 else None

    async def inspect(self, listing: Json) -> EngineFacts:
        props = await self.client.json("/props")
        if not (slots := count(at(props, "total_slots"))):
            raise RefusalError("/props gives no slots; point urls at a llama-server with one model")
        context = count(at(props, "default_generation_settings", "n_ctx"))
        warnings = []
        if at(props, "endpoint_slots"):
            warnings.append("/slots shows every tenant's activity: start it with --no-slots")
        warnings += await self.warn_of_open_routes({"/props": None}, "start it with --api-key")
        return EngineFacts(
            advertised=context,
            pool=context,
            vocabulary=count(at(listing, "meta", "n_vocab")),
            slots=slots,
            sampling_defaults=_defaults_in(at(props, "default_generation_settings", "params")),
            version=str(at(props, "build_info")),
            warnings=tuple(warnings),
        )

    def partition(self, domain: Domain) -> Json:
        return {}

    def grammar_mark(self, domain: Domain) -> Json:
        return {}  # it keeps no grammar

    def fields_for_pattern(self, pattern: Pattern) -> Json | None:
        return {"grammar": pattern.source} if pattern.kind == "grammar" else None

    def fields_for_a_text_schema(self, wanted: OutputFormat) -> Json:
        return {"json_schema": wanted.schema.document} if wanted.schema else {}

    def fields_for_stops(self, sampling: SamplingParams) -> Json:
        # In a text completion, a special token that is preserved is spelt out, and so can match.
        # Only a verbose reply says which stop string did.
        preserved = {"preserved_tokens": [stop.strip() for stop in sampling.stop if stop.strip()]}
        return preserved | ({"verbose": True} if sampling.names_its_stop else {})

    async def shares_drafts(self) -> bool:
        # Only a reply has its real settings for speculation: /props has the defaults.
        body = {"prompt": "Hello", "n_predict": 1, "cache_prompt": False, "id_slot": 0}
        settings = (
            await self.client.slow_json("/completion", body, _NativeReply)
        ).generation_settings
        kinds = str(settings.get("speculative.types") or settings.get("speculative.type"))
        return any(kind in kinds.replace("_", "-") for kind in _REMEMBERING)

    async def count_tokens(self, model: str, prompt: Chat | str) -> int:
        text: object = prompt
        if isinstance(prompt, Chat):
            text = at(
                await self.client.json("/apply-template", self.fields_for_chat(prompt)), "prompt"
            )
        reply = await self.client.json("/tokenize", {"content": text, "add_special": True})
        if not isinstance(tokens := at(reply, "tokens"), list):
            raise EngineError("/tokenize gave no count")
        return len(tokens)


def _defaults_in(params: object) -> SamplingDefaults | None:
    """Those that the GGUF file or the operator has changed."""
    changed = {
        name.replace("repeat", "repetition"): round(value, 6)
        for name, usual in _BUILT_IN.items()
        if isinstance(value := at(params, name), int | float)
        and not math.isclose(value, usual, rel_tol=1e-6)
    }
    with suppress(ValidationError):
        return SamplingDefaults.model_validate(changed)
    return None
