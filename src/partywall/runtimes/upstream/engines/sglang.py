"""SGLang, whose caches are kept apart by `cache_salt`."""

import hashlib
import re
import secrets
from collections.abc import Mapping
from typing import ClassVar

from pydantic import BaseModel
from yarl import URL

from partywall.json_values import Json, at, count, items
from partywall.runtimes.output_format import Pattern
from partywall.runtimes.protocol import Role
from partywall.runtimes.upstream.engines.engine_adapter import (
    INSTALL_THE_GUARD,
    PRIVATE_NETWORK,
    SHARED_DRAFTS,
    SHARED_GRAMMARS,
    EngineAdapter,
    EngineFacts,
    RefusalError,
    Scoring,
)
from partywall.runtimes.upstream.score_distance import Position, Score

_ROLES: dict[str, Role] = {"prefill": "prefill", "decode": "decode"}
# These keep their drafts in a request's own output slots (compute_num_reserved_tokens).
_RESERVING = ("EAGLE", "EAGLE3", "FROZEN_KV_MTP", "NEXTN")
# It keeps this much of a context from any prompt, besides that reserve.
_PROMPT_MARGIN = 6
_LARGEST_USUAL_PAGE = 128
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
    extras: ClassVar[Mapping[str, str]] = {
        "min_tokens": "min_tokens",
        "stop_token_ids": "stop_token_ids",
        "include_stop_str_in_output": "no_stop_trim",
        "skip_special_tokens": "skip_special_tokens",
    }
    # The other two shape its logprobs, so re-scoring must know them.
    own_defaults = frozenset({"top_k", "top_p", "min_p"})
    stops_only_at_text = False
    continuing: ClassVar[Json] = {"continue_final_message": True}
    # Its published recipes leave out --enable-cache-report. This reports hits without it.
    own_fields: ClassVar[Json] = {"return_cached_tokens_details": True}
    to_guard = INSTALL_THE_GUARD
    scores = True
    most_candidates = 64
    shapes_logprobs = True
    hands_off_at_once = True
    counts_handoffs_as_hits = False

    async def identity(self) -> str | None:
        settings = await self._settings()
        if not (started := at(settings, "startup_time")):
            return None
        # Without a restart, it can gain ranks or change its role in a split.
        roles = {str(at(one, "disaggregation_mode")) for one in _states_in(settings)}
        marks = (started, _ranks_in(settings), sorted(roles))
        return hashlib.sha256(repr(marks).encode()).hexdigest()

    async def inspect(self, listing: Json) -> EngineFacts:
        settings = await self._settings()
        if at(settings, "enable_flexkv"):
            raise RefusalError(
                "FlexKV's store ignores cache_salt; start it without --enable-flexkv"
            )
        if str(at(settings, "speculative_algorithm")).upper() == "NGRAM":
            raise RefusalError(f"{SHARED_DRAFTS}; start it without --speculative-algorithm NGRAM")
        cure = f"set --api-key and --admin-api-key, and {PRIVATE_NETWORK}"
        warnings = await self.warn_of_open_routes({"/server_info": None}, cure)
        grammars = f"{SHARED_GRAMMARS}; install the guard, or use --grammar-backend llguidance"
        states = _states_in(settings)
        # Ranks answer in any order, and do not say which they are. So each counts as the smallest.
        pools = [at(one, "memory_usage", "token_capacity") for one in states]
        pools.append(at(settings, "max_total_num_tokens"))
        pool = min(filter(None, map(count, pools)), default=None)
        reserved = _reserved_in(settings)
        longest = count(at(settings, "max_req_input_len"))
        if longest and pool:
            longest = min(longest, pool - _PROMPT_MARGIN - reserved)
        modes = (at(one, "disaggregation_mode") for one in (*states, settings))
        page = count(at(settings, "page_size")) or 1
        version = str(at(settings, "version"))
        return EngineFacts(
            advertised=count(listing.get("max_model_len")),
            pool=pool,
            longest_prompt=longest,
            reserved_tokens=reserved,
            # A hybrid model is cached less finely than its pages, so probes must find out.
            cache_block=page if page > _LARGEST_USUAL_PAGE else None,
            ranks=_ranks_in(settings),
            role=_ROLES.get(str(next(filter(None, modes), None)), "whole"),
            handoff_port=count(at(settings, "disaggregation_bootstrap_port")),
            version=version,
            parses_calls=bool(at(settings, "tool_call_parser")),
            warnings=tuple(warnings),
            warnings_if_unguarded=(grammars,) * (at(settings, "grammar_backend") == "xgrammar"),
            doubt=None if re.match(r"\d+\.\d+\.\d", version) else _NO_VERSION,
        )

    def fields_for_pattern(self, pattern: Pattern) -> Json | None:
        return {"regex" if pattern.kind == "regex" else "ebnf": pattern.source}

    def fields_for_token_ids(self, *, chat: bool) -> Json:
        on_chat = {"return_input_ids_in_sglext": True, "return_output_ids_in_sglext": True}
        return on_chat if chat else super().fields_for_token_ids(chat=chat)

    def for_prefill(self, body: Json, facts: EngineFacts, rank: int | None) -> Json:
        # Whoever knew a request's room could receive its rows.
        room = 1 + secrets.randbelow(2**63 - 1)
        meeting = {"bootstrap_host": URL(self.client.url).host, "bootstrap_room": room}
        meeting |= {"bootstrap_port": facts.handoff_port, "disagg_prefill_dp_rank": rank}
        return body | {name: value for name, value in meeting.items() if value is not None}

    def for_decode(self, body: Json, sent: Json, reply: object) -> Json:
        return sent

    async def score(self, model: str, scoring: Scoring, rank: int | None) -> list[Position]:
        tokens, start, top, others, fields = scoring
        body = {
            "input_ids": tokens,
            "sampling_params": {"max_new_tokens": 1, "temperature": 0, "repetition_penalty": 1},
            "return_logprob": True,
            "return_text_in_logprobs": True,
            "logprob_start_len": start - 1,  # the first that it lists has no scores
            "top_logprobs_num": top,
            "token_ids_logprob": others,
            "routed_dp_rank": rank,  # this route does not read the header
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


def _states_in(settings: object) -> list[object]:
    """One for each data-parallel rank."""
    return items(at(settings, "internal_states"))


def _ranks_in(settings: object) -> int:
    """Attention's data parallelism has had both names."""
    sizes = [count(at(settings, name)) or 1 for name in ("dp_size", "attn_dp_size")]
    return max(*sizes, len(_states_in(settings)))


def _reserved_in(settings: object) -> int:
    def size(name: str) -> int:
        return count(at(settings, name)) or 0

    reserved = 0
    if str(at(settings, "speculative_algorithm")).upper() in _RESERVING:
        tree = size("speculative_num_steps") * size("speculative_eagle_topk")
        reserved = max(tree, size("speculative_num_draft_tokens"))
    # Adaptive speculation reserves for its longest drafts, which show only in these two limits.
    if size("max_req_len") and size("max_req_input_len"):
        reserved = max(reserved, size("max_req_len") - size("max_req_input_len") - _PROMPT_MARGIN)
    return reserved
