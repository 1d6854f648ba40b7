"""vLLM, whose caches are kept apart by `cache_salt`. It describes itself only in its metrics."""

from contextlib import suppress

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from partywall.json_values import Json, count
from partywall.runtimes.upstream.engine_client import ConnectionLostError, EngineError
from partywall.runtimes.upstream.engines.engine_adapter import (
    PRIVATE_NETWORK,
    EngineAdapter,
    EngineFacts,
)


class Vllm(EngineAdapter):
    to_report_hits = "start it with --enable-prompt-tokens-details"
    to_cache = "start it without --no-enable-prefix-caching"
    to_keep_apart = "remove any proxy or KV connector that drops cache_salt"
    to_refuse_long_prompts = "remove any proxy that cuts prompts short"
    id_field = "request_id"

    async def identity(self) -> str | None:
        starts = await self._samples("process_start_time_seconds")
        return str(starts[0].value) if starts else None

    async def inspect(self, listing: Json) -> EngineFacts:
        pools = []
        for sample in await self._samples("vllm:cache_config_info"):
            sizes = {name: int(text) for name, text in sample.labels.items() if text.isdecimal()}
            with suppress(KeyError):
                tokens = sizes.get("kv_cache_size_tokens")
                pools.append(tokens or sizes["num_gpu_blocks"] * sizes["block_size"])
        routes: dict[str, object] = {"/invocations": {}, "/metrics": None}
        return EngineFacts(
            advertised=count(listing.get("max_model_len")),
            pool=min(pools, default=None),
            started=float(await self.identity() or 0),
            warnings=tuple(await self.warn_of_open_routes(routes, PRIVATE_NETWORK)),
        )

    async def _samples(self, metric: str) -> list[Sample]:
        try:
            lines = (await self.client.text("/metrics")).splitlines()
            # The whole page is long, and this runs on the event loop every few seconds.
            wanted = "\n".join(line for line in lines if line.startswith(metric))
            families = text_string_to_metric_families(wanted)
            return [one for family in families for one in family.samples if one.name == metric]
        except ConnectionLostError:
            raise
        except (EngineError, ValueError):
            return []
