"""Anthropic's Messages API."""

from typing import Any

from yarl import URL

from partywall.audit import reply_fields
from partywall.audit.calls import BEARER, CHAT, MODELS, Call, Reply
from partywall.audit.wire_formats.wire_format import WireFormat, WireRequest, below, with_path
from partywall.json_values import Json, at, count, items

_HEADERS = {"anthropic-version": "2026-10-21"}  # as its SDK sends
_FIELDS_IT_LACKS = {"logprobs", "logit_bias", "store"}
# Its input_tokens leaves out whatever was read from the cache or written to it.
_PARTS_OF_A_PROMPT = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class AnthropicFormat(WireFormat):
    name = "anthropic"

    def base_of(self, url: URL) -> URL:
        path = url.raw_path.rstrip("/")
        if path.endswith("/messages"):
            return with_path(url, path.removesuffix("/messages"))
        return with_path(url, f"{path.removesuffix('/v1')}/v1")

    def key_headers(self, base: URL) -> tuple[str, ...]:
        return ("x-api-key", BEARER)

    def url_advice(self, base: URL) -> str:
        return "--base-url ends where /v1/messages begins"

    def request(self, base: URL, call: Call) -> WireRequest | None:
        if call.body is None and (call.path == MODELS or call.path.startswith("/")):
            path = f"{MODELS}?limit=1000" if call.path == MODELS else call.path
            return WireRequest(below(base, path), None, _HEADERS)
        if call.body is None or call.path != CHAT or _FIELDS_IT_LACKS & call.body.keys():
            return None
        return WireRequest(below(base, "messages"), _translated(call.body), _HEADERS)

    def absorb(self, reply: Reply, document: Any) -> bool:
        message = at(document, "message") or document  # a stream begins with one
        delta = at(document, "delta")
        blocks = [*items(at(message, "content")), at(document, "content_block"), delta]
        completion: Json = {"id": at(message, "id"), "error": at(document, "error")}
        if any(blocks) or isinstance(at(message, "content"), list):
            reasoning = [{"text": at(block, "thinking")} for block in blocks]
            stop = at(message, "stop_reason") or at(delta, "stop_reason")
            finish = "length" if stop == "max_tokens" else stop
            said = {"reasoning": reasoning, "content": blocks}
            completion["choices"] = [{"message": said, "finish_reason": finish}]
        _absorb_usage(reply, at(message, "usage"))
        return reply_fields.absorb(reply, document, completion)


def _translated(chat: Json) -> Json:
    """Other fields pass as they are, since some probes send invalid ones on purpose."""
    body = dict(chat)
    body.pop("stream_options", None)
    if "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
    if schema := at(body.pop("response_format", None), "json_schema", "schema"):
        body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    first, *rest = body["messages"]
    if first["role"] == "system":
        body |= {"system": first["content"], "messages": rest}
    return body


def _absorb_usage(reply: Reply, usage: Any) -> None:
    """A stream's last counts are totals, and may leave out those that its first event gave."""
    if (written := count(at(usage, "output_tokens"))) is not None:
        reply.completion_tokens = written
    if (read := count(at(usage, "cache_read_input_tokens"))) is not None:
        reply.cached_tokens = read
    reply.bills_cache_writes |= at(usage, "cache_creation_input_tokens") is not None
    prompt = sum(count(at(usage, name)) or 0 for name in _PARTS_OF_A_PROMPT)
    reply.prompt_tokens = max(prompt, reply.prompt_tokens or 0) or None
