"""SGLang and vLLM in the modes of a GPU fleet, with Partywall's own engine doing the arithmetic.

Each behaviour cites its source: sglang 1.0.1 under `sglang/srt/`, or vllm 0.32.0 under `vllm/`.
"""

import asyncio
import itertools
import json
import random
import secrets
from collections import Counter, defaultdict
from concurrent.futures import Future
from contextlib import contextmanager
from types import SimpleNamespace

import aiohttp
from aiohttp import web

from tests.support.proxy import proxy
from tests.support.stand_in import CONTEXT

# What each prefill worker has for a decode worker, by the name that both are given for it.
_HANDOFFS = defaultdict(Future)


class _Engine:
    """`.served` has each completion's rank and body. `.before(rank, body)` may change one."""

    def __init__(self, tiny, ranks, pool):
        self.ranks = ranks
        self.pool = pool
        self.served = []
        self.before = lambda rank, body: None
        self.guard = None
        self._tiny = tiny
        self._turns = itertools.cycle(range(ranks))
        self.restart()

    def restart(self):
        self.started = random.random()

    async def __call__(self, request, body):
        if request.path == "/v1/guard" and self.guard:
            return web.json_response(self.guard.report())
        if not request.path.endswith("completions"):
            return self.describe(request.path)
        # Both read this header, and otherwise choose for themselves: SGLang in
        # entrypoints/openai/serving_base.py, vLLM in v1/engine/core_client.py.
        pinned = request.headers.get("x-data-parallel-rank")
        rank = next(self._turns) if pinned is None else int(pinned)
        if not 0 <= rank < self.ranks:
            return self.refuse(f"rank {rank} is out of range")
        self.served.append(SimpleNamespace(rank=rank, body=dict(body)))
        answer = self.before(rank, body)
        if (answer := await answer if asyncio.iscoroutine(answer) else answer) is not None:
            return answer
        if self.guard and (stopped := self.guard.check(rank, body)) is not None:
            return stopped
        body["top_k"] = max(0, body.get("top_k", 0))
        # Each rank is a scheduler of its own, with its own cache.
        body["cache_salt"] = f"{self.started}-{rank}-{body.get('cache_salt', '')}"
        return await self.complete(request, body, rank)

    async def ask(self, request, body, **changes):
        """A whole reply, and its status."""
        body = {name: body[name] for name in body if name != "stream_options"}
        body |= {"stream": False, **changes}
        headers = {"authorization": request.headers["authorization"]}
        url = self._tiny.origin + request.path
        async with aiohttp.request("POST", url, json=body, headers=headers) as response:
            return await response.json(), response.status

    async def read_alone(self, request, body):
        """One token, leaving every cache as it was."""
        return await self.ask(request, body, max_tokens=1, cache_salt=secrets.token_hex(8))


class Sglang(_Engine):
    def __init__(self, tiny, flags="", pool=4 * CONTEXT):
        """`flags` are as on its command line. Those for the GPU change nothing here."""
        words = (word.split() for word in f" {flags}".split(" --")[1:])
        self.args = {name.replace("-", "_"): json_or_text(*given) for name, *given in words}
        super().__init__(tiny, self.args.get("dp", 1), pool)
        self.role = self.args.get("disaggregation_mode", "null")
        self.port = random.randrange(20_000, 30_000)
        self.hands_off_what_it_refuses = False
        self.limit = min(CONTEXT, pool)  # managers/utils.py, get_request_length_limits
        self.reserved = 0
        if self.args.get("speculative_algorithm") == "EAGLE":  # compute_num_reserved_tokens, there
            tree = self.args["speculative_num_steps"] * self.args["speculative_eagle_topk"]
            self.reserved = max(tree, self.args["speculative_num_draft_tokens"])

    def describe(self, path):
        if path != "/server_info":
            return None
        # entrypoints/http_server.py, server_info; managers/scheduler.py, get_init_info.
        state = {"memory_usage": {"token_capacity": self.pool}, "disaggregation_mode": self.role}
        info = {"version": "1.0.1", "grammar_backend": "xgrammar", "startup_time": self.started}
        info |= {"disaggregation_mode": self.role, "disaggregation_bootstrap_port": self.port}
        info |= {"max_total_num_tokens": self.pool, "max_req_len": self.limit}
        info |= {"max_req_input_len": self.limit - 6 - self.reserved}
        return web.json_response(info | self.args | {"internal_states": [state] * self.ranks})

    def refuse(self, message):
        return web.json_response({"object": "error", "message": message, "code": 400}, status=400)

    async def complete(self, request, body, rank):
        own = ("rid", "return_cached_tokens_details", "disagg_prefill_dp_rank")
        own += ("bootstrap_host", "bootstrap_port", "bootstrap_room")
        _, _, prefill_rank, _, port, room = (body.pop(name, None) for name in own)
        first, status = await self.read_alone(request, body)
        tokens = first["usage"]["prompt_tokens"] if status == 200 else CONTEXT
        if self.role == "prefill":
            # disaggregation/decode.py, _resolve_prefill_dp_rank: a decode worker asks that rank.
            handoff = _HANDOFFS[self.port, rank, room]
        # managers/tokenizer_manager.py, _validate_one_request.
        if tokens + self.reserved + max(body["max_tokens"], 6) > self.limit:
            if self.hands_off_what_it_refuses:  # its issue 30233, before 0.5.22
                handoff.set_result(None)
                await asyncio.sleep(0.3)
            return self.refuse("Requested token count exceeds the model's maximum context length.")
        # managers/scheduler.py, handle_generate_request and init_req_max_new_tokens.
        if room is None and (
            self.role == "decode" or (self.role == "prefill" and body["max_tokens"] > 1)
        ):
            return self.refuse("Disaggregated request received without bootstrap room id.")
        if room and self.role == "prefill":
            handoff.set_result(body["cache_salt"])
            return web.json_response(first)
        if room:
            # disaggregation/decode.py: it waits for the rows, and takes the prefill worker's hits.
            handoff = asyncio.wrap_future(_HANDOFFS[port, prefill_rank or 0, room])
            if (salt := await asyncio.shield(handoff)) is None:
                body["prompt"] = "the rows that another tenant left"
            body["cache_salt"] = salt or "stale"
        return None

    def rewrite(self, document):
        """With no --enable-cache-report, only a hit shows (entrypoints/openai/serving_chat.py)."""
        usage = document.get("usage") if isinstance(document, dict) else None
        if usage and not self.args.get("enable_cache_report"):
            hits = usage.pop("prompt_tokens_details")["cached_tokens"]
            if hits and self.served[-1].body.get("return_cached_tokens_details"):
                document["sglext"] = {"cached_tokens_details": {"device": hits, "host": 0}}


class Vllm(_Engine):
    def __init__(self, tiny, ranks=(0,), drafts=None, connector=False, block=16, version="0.32.0"):
        """`ranks` are this node's. `drafts` is the method of speculation."""
        super().__init__(tiny, len(ranks), 4 * CONTEXT)
        self.names = ranks
        self.drafts = drafts
        self.connector = connector
        self.block = block
        self.version = version
        self._accepted = 0
        self._replied_to = set()

    def describe(self, path):
        if path == "/version":
            return web.json_response({"version": self.version})
        if path != "/metrics":
            return None
        # v1/metrics/loggers.py, log_metrics_info.
        sizes = f'block_size="{self.block}",kv_cache_size_tokens="{self.pool}"'
        lines = [f'vllm:cache_config_info{{{sizes},engine="{name}"}} 1' for name in self.names]
        # With more ranks it has as many API servers (entrypoints/cli/serve.py), whose shared
        # registry leaves out each process's own metrics (v1/metrics/prometheus.py).
        lines += [f"process_start_time_seconds {self.started}"] * (self.ranks == 1)
        if self.drafts:  # v1/spec_decode/metrics.py
            lines.append(
                f'vllm:spec_decode_num_accepted_tokens_total{{engine="0"}} {self._accepted}'
            )
        return web.Response(text="\n".join(lines) + "\n")

    def refuse(self, message):
        return web.json_response({"error": {"message": message, "code": 400}}, status=400)

    async def complete(self, request, body, rank):
        body.pop("request_id", None)
        # The suffix method drafts from all earlier replies (v1/spec_decode/suffix_decoding.py).
        is_known = self.drafts == "suffix" and str(body.get("prompt")) in self._replied_to
        self._accepted += int(body["max_tokens"] * (0.9 if is_known else 0.3))
        self._replied_to.add(str(body.get("prompt")))
        # distributed/kv_transfer/kv_connector/v1/nixl/pull_scheduler.py. With no connector,
        # v1/core/sched/scheduler.py passes over these.
        transfer = body.pop("kv_transfer_params", {})
        if self.connector and transfer.get("do_remote_decode"):
            reply, status = await self.ask(request, body)
            self.rewrite(reply)
            _HANDOFFS[name := secrets.token_hex(8)].set_result(body["cache_salt"])
            transfer = {"do_remote_prefill": True, "remote_request_id": name}
            return web.json_response(reply | {"kv_transfer_params": transfer}, status=status)
        if self.connector and transfer.get("do_remote_prefill"):
            # Rows that it receives count as hits (v1/metrics/stats.py, PrefillStats).
            body["cache_salt"] = _HANDOFFS.pop(transfer["remote_request_id"]).result(0)
        return None

    def rewrite(self, document):
        """Only whole blocks are hit (v1/core/kv_cache_manager.py, get_computed_blocks)."""
        if usage := isinstance(document, dict) and document.get("usage"):
            details = usage["prompt_tokens_details"]
            details["cached_tokens"] -= details["cached_tokens"] % self.block


class RankGuards:
    """partywall-guard, with a scheduler for each rank."""

    def __init__(self, ranks, harmless=(), shared=()):
        self.counts = [Counter() for _ in range(ranks)]
        self._harmless = harmless
        self._shared = list(shared)

    def check(self, rank, body):
        counts = self.counts[rank]
        is_drill = body["cache_salt"].startswith("partywall-guard-drill-")
        counts.update(steps=1, drills=is_drill, violations=body.get("prompt") == "violate")
        is_stopped = (is_drill and rank not in self._harmless) or body.get("prompt") == "violate"
        return web.Response(status=500) if is_stopped else None

    def report(self):
        names = ("steps", "pages_wiped", "rows_checked")
        schedulers = [
            {
                "violations": {"transfer": int(counts["violations"])},
                "latest": {"kind": "transfer", "prompt_tokens": 7},
                "drills": int(counts["drills"]),
                "workers": [{"counters": dict.fromkeys(names, counts["steps"])}],
            }
            for counts in self.counts
        ]
        return {
            "version": "0.1.0",
            "uncovered": [],
            "shared": self._shared,
            "schedulers": schedulers,
        }


def json_or_text(word="true"):
    try:
        return json.loads(word)
    except ValueError:
        return word


@contextmanager
def running(tiny, engine):
    with proxy(tiny, intercept=engine, rewrite=engine.rewrite) as server:
        vars(engine).update(vars(server))
        yield engine
