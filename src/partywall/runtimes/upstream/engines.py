"""The three engines, as their source and their running servers behave."""

import hashlib
import re
from contextlib import suppress

from partywall.audit.reading import at, count, items
from partywall.isolation.domain import Domain
from partywall.runtimes.protocol import Chat
from partywall.runtimes.upstream.dialect import Dialect, Facts, Json, RefusalError, chat_fields
from partywall.runtimes.upstream.link import ConnectionLostError, EngineError

_PRIVATE_NETWORK = "keep the engine on a network that only gateways can reach"
# Earlier versions answer a prompt that is too long for the pool from other requests' memory.
_FIRST_SOUND_SGLANG = (0, 5, 22)


class Sglang(Dialect):
    to_report_hits = "start it with --enable-cache-report"
    to_cache = "start it without --disable-radix-cache"
    to_keep_apart = "point urls at the workers themselves, since sglang-router drops cache_salt"
    to_refuse_long_prompts = "start it without --allow-auto-truncate"
    health_route = "/v1/models"  # its /health generates a token
    id_field = "rid"

    async def _settings(self) -> object:
        """They include its API keys, so only named fields may ever leave this class."""
        info = await self.link.optional_json("/server_info")
        return info or await self.link.optional_json("/get_server_info")

    async def identity(self) -> str | None:
        started = at(await self._settings(), "startup_time")
        return hashlib.sha256(repr(started).encode()).hexdigest() if started else None

    async def inspect(self, listing: Json) -> Facts:
        settings = await self._settings()
        facts = Facts(count(listing.get("max_model_len")))
        if version := re.match(r"(\d+)\.(\d+)\.(\d+)(rc|a|b|\.dev)?", str(at(settings, "version"))):
            numbers = tuple(map(int, version.groups()[:3]))
            if numbers < _FIRST_SOUND_SGLANG or (numbers == _FIRST_SOUND_SGLANG and version[4]):
                raise RefusalError(f"SGLang {version[0]} can leak; upgrade it to 0.5.22 or later")
        else:
            facts.doubt = "/server_info gives no version; point urls at the workers themselves"
        if at(settings, "enable_flexkv"):
            raise RefusalError(
                "FlexKV's store ignores cache_salt; start it without --enable-flexkv"
            )
        # With prefill and decode apart, this server's pool says nothing of the other's.
        if at(settings, "disaggregation_mode") in (None, "null"):
            facts.pool = count(at(settings, "max_total_num_tokens"))
        facts.parses_calls = bool(at(settings, "tool_call_parser"))
        facts.longest_prompt = count(at(settings, "max_req_input_len"))
        cure = f"set --api-key and --admin-api-key, and {_PRIVATE_NETWORK}"
        facts.warnings = await self._open_routes({"/server_info": None}, cure)
        if str(at(settings, "speculative_algorithm")).upper() == "NGRAM":
            facts.warnings.append("n-gram speculation learns from all tenants, and shows in timing")
        return facts


class Vllm(Dialect):
    to_report_hits = "start it with --enable-prompt-tokens-details"
    to_cache = "start it without --no-enable-prefix-caching"
    to_keep_apart = "remove any proxy or KV connector that drops cache_salt"
    to_refuse_long_prompts = "remove any proxy that cuts prompts short"
    id_field = "request_id"

    async def _metrics(self) -> str:
        try:
            return await self.link.text("/metrics")
        except ConnectionLostError:
            raise
        except EngineError:
            return ""

    async def identity(self) -> str | None:
        started = re.search(r"^process_start_time_seconds (\S+)", await self._metrics(), re.M)
        return started[1] if started else None

    async def inspect(self, listing: Json) -> Facts:
        pools = []
        for line in re.findall(r"^vllm:cache_config_info.*", await self._metrics(), re.M):
            sizes = {name: int(value) for name, value in re.findall(r'(\w+)="(\d+)"', line)}
            with suppress(KeyError):
                tokens = sizes.get("kv_cache_size_tokens")
                pools.append(tokens or sizes["num_gpu_blocks"] * sizes["block_size"])
        started = float(await self.identity() or 0)
        routes: dict[str, object] = {"/invocations": {}, "/metrics": None}
        warnings = await self._open_routes(routes, _PRIVATE_NETWORK)
        return Facts(
            count(listing.get("max_model_len")),
            min(pools, default=None),
            started=started,
            warnings=warnings,
        )


class LlamaCpp(Dialect):
    to_report_hits = "upgrade it to a build that reports cached_tokens"
    to_cache = "start it with --cache-ram 0 --no-kv-unified"
    to_keep_apart = "start it with --cache-ram 0"
    to_refuse_long_prompts = "start it without --context-shift"
    seconds_between_identities = 0  # it can restart in a second
    all_tokens = 0
    repetition_field = "repeat_penalty"
    keep_alive = False  # some builds drop the connection after a stream, without saying so

    async def identity(self) -> str | None:
        # Drawn at random when it starts. In older builds it is a short constant.
        marker = str(at(await self.link.optional_json("/props"), "media_marker"))
        return hashlib.sha256(marker.encode()).hexdigest() if len(marker) > 24 else None

    async def inspect(self, listing: Json) -> Facts:
        props = await self.link.json("/props")
        if not (slots := count(at(props, "total_slots"))):
            raise RefusalError("/props gives no slots; point urls at a llama-server with one model")
        context = count(at(props, "default_generation_settings", "n_ctx"))
        facts = Facts(
            context, context, vocabulary=count(at(listing, "meta", "n_vocab")), slots=slots
        )
        if at(props, "endpoint_slots"):
            facts.warnings.append("/slots shows every tenant's activity: start it with --no-slots")
        facts.warnings += await self._open_routes({"/props": None}, "start it with --api-key")
        return facts

    def partition(self, domain: Domain) -> Json:
        return {}  # it has no salt; slots.py keeps domains apart

    def grammar_mark(self, domain: Domain) -> Json:
        return {}  # it keeps no grammar

    async def count(self, model: str, prompt: Chat | str) -> int:
        text: object = prompt
        if isinstance(prompt, Chat):
            text = at(await self.link.json("/apply-template", chat_fields(prompt)), "prompt")
        tokens = at(
            await self.link.json("/tokenize", {"content": text, "add_special": True}), "tokens"
        )
        return self._counted(len(items(tokens)) if isinstance(tokens, list) else None)


DIALECTS: dict[str, type[Dialect]] = {"sglang": Sglang, "vllm": Vllm, "llamacpp": LlamaCpp}
