"""A stand-in for hosted providers, which cannot be reached from a test.

It speaks three APIs, which test_wire_formats.py checks with their real SDKs. A word is a token, and
its model says the first words of the last message.
"""

import json
import random
import uuid
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from urllib.parse import unquote

from aiohttp import web

from partywall import api
from tests.support.proxy import proxy

KEYS = ("first-secret-key", "second-secret-key")
MODEL = "@acme/large"
TEMPLATE = 7
AZURE_VERSION = "2025-04-01-preview"

_FIELDS = {"model", "messages", "max_tokens", "temperature", "top_p", "stream"}
_OWN_FIELDS = {
    "openai": {"max_completion_tokens", "stream_options", "response_format", "cache_control"},
    "anthropic": {"system", "cache_control", "output_config"},
    "workers-ai": {"response_format", "prompt", "raw"},
}


class Refusal(Exception):  # noqa: N818
    pass


@dataclass
class Provider:
    api: str = "openai"
    # Where it caches: "anywhere", at a "part" or "request" marked with cache_control, or at a part
    # with a "prompt_cache_breakpoint". Each is a cache of its own, which is shared or is not.
    caches: dict = field(default_factory=lambda: {"anywhere": False})
    threshold: int = 1
    step: int = 1
    reasoning: tuple = (0, 0)  # the range of hidden tokens that come before any text
    refuses_short_limits: bool = False
    refused: tuple = ()  # fields
    key_header: str = "authorization"
    azure: bool = False
    completion_shaped: bool = False  # on Workers AI
    mute_to: tuple = ()  # accounts whose replies are empty
    leaks_text: bool = False
    context: int = 16_384

    def __post_init__(self):
        self._cached = set()
        self._last_words = []
        self._chance = random.Random(0)

    def answer(self, request, body):
        try:
            account = self._account(request)
            path = unquote(request.path)
            if request.method == "GET":
                return web.json_response(self._listing(path))
            body = self._as_chat(request, path, dict(body))
            done = self._complete(account, body)
        except Refusal as refusal:
            return self._error(*refusal.args)
        shape = self.api
        if shape == "workers-ai" and self.completion_shaped:
            shape = "openai"
        whole, events = _SHAPES[shape](done)
        if self.api == "workers-ai":
            whole = {"result": whole, "success": True, "errors": [], "messages": []}
            events += [{"response": "", "usage": _usage(done)}]
        if not body.get("stream"):
            return web.json_response(whole)
        named = self.api == "anthropic"
        lines = [f"event: {e.get('type')}\n" * named + f"data: {json.dumps(e)}\n\n" for e in events]
        text = "".join(lines) + "data: [DONE]\n\n" * (not named)
        return web.Response(text=text, content_type="text/event-stream")

    def _account(self, request):
        given = request.headers.get(self.key_header, "")
        keys = [f"Bearer {key}" if self.key_header == "authorization" else key for key in KEYS]
        if given not in keys:
            raise Refusal(401, "authentication_error")
        if self.api == "anthropic" and "anthropic-version" not in request.headers:
            raise Refusal(400, "invalid_request_error")
        account = "AB"[keys.index(given)]
        if self.api == "workers-ai" and f"/accounts/{account}/" not in request.path:
            raise Refusal(403, "authentication_error")
        return account

    def _listing(self, path):
        if self.api == "workers-ai" and path.endswith("/ai/models/search"):
            window = {"property_id": "context_window", "value": str(self.context)}
            return {"success": True, "result": [{"name": MODEL, "properties": [window]}]}
        if path != "/v1/models":
            raise Refusal(404, "not_found_error")
        name = "max_input_tokens" if self.api == "anthropic" else "context_length"
        return {"data": [{"id": MODEL, name: self.context}]}

    def _as_chat(self, request, path, body):
        allowed = (_FIELDS | _OWN_FIELDS[self.api]) - set(self.refused)
        route = {"openai": "/v1/chat/completions", "anthropic": "/v1/messages"}.get(self.api)
        if self.api == "workers-ai":
            route = f"/client/v4/accounts/{self._account(request)}/ai/run/{MODEL}"
            allowed -= {"model"}
        elif self.azure:
            versioned = request.query.get("api-version") == AZURE_VERSION
            route = "/openai/deployments/large/chat/completions" if versioned else f"/openai{route}"
        elif body.get("model") != MODEL:
            route = None
        if path != route:
            raise Refusal(404, "not_found_error")
        if set(body) - allowed or body.get("temperature", 0) < 0 or "top_p" in body:
            raise Refusal(400, "unsupported_parameter")
        if "prompt" in body:
            body["messages"] = [{"role": "user", "content": body["prompt"]}]
        roles = {"user", "assistant"} | (set() if self.api == "anthropic" else {"system"})
        if any(message["role"] not in roles for message in body["messages"]):
            raise Refusal(400, "invalid_request_error")
        system = [{"role": "system", "content": body["system"]}] if "system" in body else []
        return body | {"messages": [*system, *body["messages"]]}

    def _complete(self, account, body):
        words, ends = self._read(body)
        limit = body.get("max_completion_tokens", body.get("max_tokens", 256))
        if TEMPLATE + len(words) + limit > self.context:
            raise Refusal(400, "context_length_exceeded")
        hidden = self._chance.randint(*self.reasoning)
        if self.refuses_short_limits and limit <= hidden:
            raise Refusal(400, "max_tokens_reached")
        last = body["messages"][-1]["content"]
        said = (last if isinstance(last, str) else last[-1]["text"]).split()[:12]
        if body.get("temperature", 1):
            said.insert(0, str(self._chance.random()))
        if self.leaks_text:
            said, self._last_words = [*self._last_words, *said], said
        kept = said[: max(0, limit - hidden)]
        read, written = self._use_caches(account, words, ends)
        return SimpleNamespace(
            id=uuid.uuid4().hex,
            pieces=[] if account in self.mute_to else [f"{word} " for word in kept],
            was_cut=kept != said,
            prompt=TEMPLATE + len(words),
            read=read,
            written=written,
            output=min(limit, hidden + len(kept)),
        )

    def _read(self, body):
        """Its words, and for each kind of cache, the lengths at which an entry may end."""
        words = []
        ends = {"part": [], "prompt_cache_breakpoint": []}
        for message in body["messages"]:
            content = message["content"]
            for part in [{"type": "text", "text": content}] if type(content) is str else content:
                unknown = "prompt_cache_breakpoint" in part and self.api != "openai"
                if part["type"] != "text" or unknown or set(part) & set(self.refused):
                    raise Refusal(400, "invalid_request_error")
                words += part["text"].split()
                for cache, mark in zip(
                    ends, ("cache_control", "prompt_cache_breakpoint"), strict=True
                ):
                    ends[cache] += [len(words)] * (mark in part)
        step = max(self.step, 16)
        automatic = range(step, len(words), step)
        return words, ends | {
            "anywhere": automatic,
            "request": [len(words)] * ("cache_control" in body),
        }

    def _use_caches(self, account, words, ends):
        read = 0
        written = 0
        for cache, is_shared in self.caches.items():
            prefix = (cache, is_shared or account)
            start = 0
            for end in ends[cache]:
                prefix = hash((prefix, *words[start:end]))
                start = end
                if end >= self.threshold:
                    read = max(read, end * (prefix in self._cached))
                    written = max(written, end * (cache != "anywhere"))
                    self._cached.add(prefix)
        return read, max(0, written - read)

    def _error(self, status, code):
        body = {
            "openai": {"error": {"message": "No.", "type": "invalid_request_error", "code": code}},
            "anthropic": {"type": "error", "error": {"type": code, "message": "No."}},
            "workers-ai": {"success": False, "errors": [{"code": 5000 + status, "message": "No."}]},
        }
        return web.json_response(body[self.api], status=status)


def _usage(done):
    usage = {"prompt_tokens": done.prompt, "completion_tokens": done.output}
    details = {"prompt_tokens_details": {"cached_tokens": done.read}}
    return usage | {"total_tokens": done.prompt + done.output} | details


def _completion(done):
    head = {"id": f"chatcmpl-{done.id}", "created": 0, "model": MODEL}
    end = {"index": 0, "finish_reason": "length" if done.was_cut else "stop"}
    message = {"role": "assistant", "content": "".join(done.pieces)}
    whole = {"object": "chat.completion", "choices": [end | {"message": message}]}
    choices = [{"index": 0, "delta": {"content": piece}} for piece in done.pieces]
    chunks = [{"choices": [choice]} for choice in (*choices, end | {"delta": {}})]
    chunks.append({"choices": [], "usage": _usage(done)})
    events = [head | {"object": "chat.completion.chunk"} | chunk for chunk in chunks]
    return head | whole | {"usage": _usage(done)}, events


def _message(done):
    usage = {
        "input_tokens": done.prompt - done.read - done.written,
        "cache_read_input_tokens": done.read,
        "cache_creation_input_tokens": done.written,
        "output_tokens": done.output,
    }
    head = {"id": f"msg_{done.id}", "type": "message", "role": "assistant", "model": MODEL}
    stop = {"stop_reason": "max_tokens" if done.was_cut else "end_turn"}
    blocks = [{"type": "text", "text": "".join(done.pieces)}] if done.pieces else []
    first = head | {"content": [], "usage": usage | {"output_tokens": 0}}
    events = [
        {"type": "message_start", "message": first},
        {"type": "ping"},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *(
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": t}}
            for t in done.pieces
        ),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": {"output_tokens": done.output}},
        {"type": "message_stop"},
    ]
    return head | stop | {"content": blocks, "usage": usage}, events


def _response(done):
    whole = {"response": "".join(done.pieces), "usage": _usage(done)}
    return whole, [{"response": piece, "p": "abcdef"} for piece in done.pieces]


_SHAPES = {"openai": _completion, "anthropic": _message, "workers-ai": _response}


@contextmanager
def hosted(**behaviour):
    """Its `audit()` runs one in this process, with the URLs as the provider's docs give them."""
    provider = Provider(**behaviour)
    with proxy(SimpleNamespace(model=MODEL, keys=KEYS), intercept=provider.answer) as server:
        options = {"api": provider.api}
        if provider.azure:
            deployment = f"{server.origin}/openai/deployments/large"
            server.base_url = f"{deployment}/chat/completions?api-version={AZURE_VERSION}"
        elif provider.api == "anthropic":
            server.base_url = server.origin
        elif provider.api == "workers-ai":
            server.base_url = f"{server.origin}/client/v4/accounts/A/ai/run/{MODEL}"
            options["base_url_b"] = server.base_url.replace("/A/", "/B/")

        def audit(base_url=server.base_url, model=MODEL, keys=KEYS, **more):
            return api.audit(base_url, model, *keys, **options | more)

        server.provider = provider
        server.audit = audit
        yield server


def verdicts(report):
    return {probe["name"]: probe["verdict"] for probe in report["probes"]}
