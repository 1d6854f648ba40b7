"""vLLM, whose caches are kept apart by `cache_salt`. It describes itself only in its metrics."""

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample
from pydantic import BaseModel, Field

from partywall.json_values import Json, at, count
from partywall.runtimes.upstream.engine_client import ConnectionLostError, EngineError
from partywall.runtimes.upstream.engines.engine_adapter import (
    INSTALL_THE_GUARD,
    PRIVATE_NETWORK,
    SHARED_GRAMMARS,
    EngineAdapter,
    EngineFacts,
    Scoring,
)
from partywall.runtimes.upstream.score_distance import Position, Score

# It does not say which backend it has, and xgrammar is its first choice.
_GRAMMARS = (
    f"{SHARED_GRAMMARS}; install the guard, or use --structured-outputs-config.backend guidance"
)
# A hybrid model's blocks grow to hold its recurrent state.
_BLOCKS = ("block_size", "cache_hit_alignment_tokens")


class _Candidate(BaseModel):
    logprob: float
    decoded_token: str | None = None


class _NextToken(BaseModel):
    top_logprobs: list[dict[str, float]]


class _ScoredChoice(BaseModel):
    prompt_logprobs: list[dict[int, _Candidate] | None]
    logprobs: _NextToken


class _Completion(BaseModel):
    choices: list[_ScoredChoice] = Field(min_length=1)


def _pool_of(sizes: dict[str, int]) -> int:
    in_blocks = sizes.get("num_gpu_blocks", 0) * sizes.get("block_size", 0)
    return sizes.get("kv_cache_size_tokens") or in_blocks


class Vllm(EngineAdapter):
    to_report_hits = "start it with --enable-prompt-tokens-details"
    to_cache = "start it without --no-enable-prefix-caching"
    to_keep_apart = "remove any proxy or KV connector that drops cache_salt"
    to_refuse_long_prompts = "remove any proxy that cuts prompts short"
    to_keep_drafts_apart = "in --speculative-config, set suffix_decoding_max_cached_requests to 0"
    id_field = "request_id"
    to_guard = INSTALL_THE_GUARD
    scores = True
    streams_every_logprob = True

    async def identity(self) -> str | None:
        starts = await self._samples("process_start_time_seconds")
        return str(starts[0].value) if starts else None

    async def inspect(self, listing: Json) -> EngineFacts:
        samples = await self._samples("vllm:cache_config_info")
        ranks = [{k: int(v) for k, v in one.labels.items() if v.isdecimal()} for one in samples]
        blocks = (sizes.get(name, 0) for sizes in ranks for name in _BLOCKS)
        routes: dict[str, object] = {"/invocations": {}, "/metrics": None}
        return EngineFacts(
            advertised=count(listing.get("max_model_len")),
            pool=min(filter(None, map(_pool_of, ranks)), default=None),
            cache_block=max(blocks, default=0) or None,
            ranks=max(1, len({sample.labels.get("engine") for sample in samples})),
            version=str(at(await self.client.optional_json("/version"), "version")),
            started=float(await self.identity() or 0),
            warnings=tuple(await self.warn_of_open_routes(routes, PRIVATE_NETWORK)),
            warnings_if_unguarded=(_GRAMMARS,),
        )

    async def accepted_drafts(self) -> float | None:
        samples = await self._samples("vllm:spec_decode_num_accepted_tokens_total")
        return sum(sample.value for sample in samples) if samples else None

    async def score(self, model: str, scoring: Scoring, rank: int | None) -> list[Position]:
        tokens, start, top, _, fields = scoring
        body = {"model": model, "prompt": tokens, "max_tokens": 1, "temperature": 0}
        body |= {"prompt_logprobs": top, "logprobs": top}
        reply = await self.client.slow_json("/v1/completions", body | fields, _Completion, rank)
        choice = reply.choices[0]
        positions = []
        for candidates in choice.prompt_logprobs[start:]:
            ranked = sorted((candidates or {}).items(), key=lambda pair: -pair[1].logprob)
            scores = [Score(token, one.decoded_token or "", one.logprob) for token, one in ranked]
            positions.append(Position(scores[:top], scores[top:]))
        # These come with no ids, which matter only where logprobs are shaped.
        for last in choice.logprobs.top_logprobs:
            positions.append(Position([Score(-1, *pair) for pair in last.items()]))
        return positions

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
