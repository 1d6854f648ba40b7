"""An upstream that answers at once, with just enough of vLLM's behaviour to pass admission."""

import json
import sys
import zlib
from collections import Counter

import uvloop
from aiohttp import web

from harness.models import folder_of
from partywall.runtimes.chat.prompts import PromptEncoder
from partywall.runtimes.job import Chat

MODEL = "instant"
CONTEXT = 2048
PIECES = 32  # a stream with this limit gets so many, and any other reply is one token
ENCODER = PromptEncoder(folder_of())
cached = set()
calls = Counter()


def tokens_of(body):
    prompt = Chat(body["messages"]) if "messages" in body else body["prompt"]
    return ENCODER.encode(prompt, 10**6).tokens


async def complete(request):
    tokens = tokens_of(body := await request.json())
    if len(tokens) >= CONTEXT:
        return web.json_response({"error": {"message": "too long"}}, status=400)
    start = body.get("cache_salt"), *tokens[:64]
    usage = {"prompt_tokens": len(tokens), "completion_tokens": 1, "total_tokens": len(tokens) + 1}
    usage["prompt_tokens_details"] = {"cached_tokens": len(tokens) * (start in cached)}
    cached.add(start)
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": "Hi"},
        "finish_reason": "stop",
    }
    if body.get("logprobs"):
        token = {"token": "Hi", "logprob": -zlib.crc32(str(tokens).encode()) / 2**32}
        choice["logprobs"] = {"content": [{**token, "top_logprobs": [token]}]}
    reply = {"id": "1", "object": "chat.completion", "created": 0, "model": MODEL}
    if body.get("stream") and PIECES in (body.get("max_tokens"), body.get("max_completion_tokens")):
        return web.Response(text=events(reply, usage), content_type="text/event-stream")
    return web.Response(
        text=json.dumps({**reply, "choices": [choice], "usage": usage}),
        content_type="application/json",
    )


def events(reply, usage):
    piece = {"index": 0, "delta": {"content": " Hi"}}
    choices = [[piece]] * (PIECES - 1) + [[piece | {"finish_reason": "stop"}]]
    chunks = [*({"choices": one} for one in choices), {"choices": [], "usage": usage}]
    return "".join(f"data: {json.dumps(reply | one)}\n\n" for one in chunks) + "data: [DONE]\n\n"


async def tokenize(request):
    calls["tokenize"] += 1
    return web.json_response({"count": len(tokens_of(await request.json()))})


async def calls_so_far(request):
    return web.json_response(calls)


async def models(request):
    return web.json_response({"data": [{"id": MODEL, "max_model_len": CONTEXT}]})


if __name__ == "__main__":
    app = web.Application()
    app.add_routes(
        [web.post(f"/v1/{route}", complete) for route in ("chat/completions", "completions")]
    )
    app.add_routes([web.post("/tokenize", tokenize), web.get("/v1/models", models)])
    app.add_routes([web.get("/health", models), web.get("/calls", calls_so_far)])
    web.run_app(
        app, host="127.0.0.1", port=int(sys.argv[1]), loop=uvloop.new_event_loop(), access_log=None
    )
