"""SGLang, whose caches are kept apart by `cache_salt`."""

import hashlib
import re

from partywall.json_values import Json, at, count
from partywall.runtimes.upstream.engines.engine_adapter import (
    PRIVATE_NETWORK,
    EngineAdapter,
    EngineFacts,
    RefusalError,
)

# Earlier versions answer a prompt that is too long for the pool from other requests' memory.
_FIRST_SOUND_VERSION = (0, 5, 22)
_NO_VERSION = "/server_info gives no version; point urls at the workers themselves"


class Sglang(EngineAdapter):
    to_report_hits = "start it with --enable-cache-report"
    to_cache = "start it without --disable-radix-cache"
    to_keep_apart = "point urls at the workers themselves, since sglang-router drops cache_salt"
    to_refuse_long_prompts = "start it without --allow-auto-truncate"
    health_route = "/v1/models"  # its /health generates a token
    id_field = "rid"

    async def identity(self) -> str | None:
        started = at(await self._settings(), "startup_time")
        return hashlib.sha256(repr(started).encode()).hexdigest() if started else None

    async def inspect(self, listing: Json) -> EngineFacts:
        settings = await self._settings()
        if version := re.match(r"(\d+)\.(\d+)\.(\d+)(rc|a|b|\.dev)?", str(at(settings, "version"))):
            numbers = tuple(map(int, version.groups()[:3]))
            if numbers < _FIRST_SOUND_VERSION or (numbers == _FIRST_SOUND_VERSION and version[4]):
                raise RefusalError(f"SGLang {version[0]} can leak; upgrade it to 0.5.22 or later")
        if at(settings, "enable_flexkv"):
            raise RefusalError(
                "FlexKV's store ignores cache_salt; start it without --enable-flexkv"
            )
        cure = f"set --api-key and --admin-api-key, and {PRIVATE_NETWORK}"
        warnings = await self.warn_of_open_routes({"/server_info": None}, cure)
        if str(at(settings, "speculative_algorithm")).upper() == "NGRAM":
            warnings.append("n-gram speculation learns from all tenants, and shows in timing")
        # With prefill and decode apart, this server's pool says nothing of the other's.
        whole = at(settings, "disaggregation_mode") in (None, "null")
        return EngineFacts(
            advertised=count(listing.get("max_model_len")),
            pool=count(at(settings, "max_total_num_tokens")) if whole else None,
            longest_prompt=count(at(settings, "max_req_input_len")),
            parses_calls=bool(at(settings, "tool_call_parser")),
            warnings=tuple(warnings),
            doubt=None if version else _NO_VERSION,
        )

    async def _settings(self) -> object:
        """They include its API keys, so only named fields may ever leave this class."""
        info = await self.client.optional_json("/server_info")
        return info or await self.client.optional_json("/get_server_info")
