"""SGLang, whose caches are kept apart by `cache_salt`."""

import hashlib
import re

from pydantic import BaseModel

from partywall.json_values import Json, at, count
from partywall.runtimes.upstream.engines.engine_adapter import (
    INSTALL_THE_GUARD,
    PRIVATE_NETWORK,
    EngineAdapter,
    EngineFacts,
    RefusalError,
)
from partywall.runtimes.upstream.score_distance import Position, Score

# Earlier versions answer a prompt that is too long for the pool from other requests' memory.
_FIRST_SOUND_VERSION = (0, 5, 22)
_NO_VERSION = "/server_info gives no version; point urls at the workers themselves"

_Triple = tuple[float | None, int, str | None]  # a logprob, an id and a spelling


class _MetaInfo(BaseModel):
    input_token_logprobs: list[_Triple]
    input_top_logprobs: list[list[_Triple] | None]
    input_token_ids_logprobs: list[list[_Triple] | None]
    output_top_logprobs: list[list[_Triple] | None]
    output_token_ids_logprobs: list[list[_Triple] | None]


class _Scored(BaseModel):
    meta_info: _MetaInfo


def _scores(triples: list[_Triple] | None) -> list[Score]:
    return [Score(i, text or "", value) for value, i, text in triples or [] if value is not None]


class Sglang(EngineAdapter):
    to_report_hits = "start it with --enable-cache-report"
    to_cache = "start it without --disable-radix-cache"
    to_keep_apart = "point urls at the workers themselves, since sglang-router drops cache_salt"
    to_refuse_long_prompts = "start it without --allow-auto-truncate"
    health_route = "/v1/models"  # its /health generates a token
    id_field = "rid"
    to_guard = INSTALL_THE_GUARD
    scores = True
    most_candidates = 64
    shapes_logprobs = True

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
            version=str(at(settings, "version")),
            parses_calls=bool(at(settings, "tool_call_parser")),
            warnings=tuple(warnings),
            doubt=None if version else _NO_VERSION,
        )

    def fields_for_token_ids(self, *, chat: bool) -> Json:
        on_chat = {"return_input_ids_in_sglext": True, "return_output_ids_in_sglext": True}
        return on_chat if chat else super().fields_for_token_ids(chat=chat)

    async def score(
        self, model: str, tokens: list[int], start: int, top: int, others: list[int], fields: Json
    ) -> list[Position]:
        body = {
            "input_ids": tokens,
            "sampling_params": {"max_new_tokens": 1, "temperature": 0, "repetition_penalty": 1},
            "return_logprob": True,
            "return_text_in_logprobs": True,
            "logprob_start_len": start - 1,  # the first that it lists has no scores
            "top_logprobs_num": top,
            "token_ids_logprob": others,
        }
        scores = (await self.client.slow_json("/generate", body | fields, _Scored)).meta_info
        tops = scores.input_top_logprobs[1:] + scores.output_top_logprobs
        asked = scores.input_token_ids_logprobs[1:] + scores.output_token_ids_logprobs
        given = [[one] for one in scores.input_token_logprobs[1:]] + [[]]
        return [
            Position(_scores(best), _scores(more) + _scores(own))
            for best, more, own in zip(tops, asked, given, strict=False)
        ]

    async def _settings(self) -> object:
        """They include its API keys, so only named fields may ever leave this class."""
        info = await self.client.optional_json("/server_info")
        return info or await self.client.optional_json("/get_server_info")
