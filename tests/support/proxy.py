"""A proxy in front of a real server, for behaviour that the server will not produce on demand."""

import asyncio
import json
import threading
from contextlib import contextmanager, suppress
from copy import deepcopy
from types import SimpleNamespace

import aiohttp
from aiohttp import web


@contextmanager
def proxy(server, *, intercept=None, rewrite=None, port=0):
    """`intercept(request, body)` may change the body, or return an answer of its own.

    `rewrite(document)` may change each JSON reply or chunk. `.seen` lists what was asked.
    """
    seen = []
    loop = asyncio.new_event_loop()

    def rewritten(data, prefix=b""):
        with suppress(ValueError):
            if rewrite and data.startswith(prefix):
                rewrite(document := json.loads(data[len(prefix) :]))
                return prefix + json.dumps(document).encode() + b"\n"
        return data

    async def handle(request):
        body = await request.json() if request.body_exists else None
        seen.append(
            SimpleNamespace(path=request.path_qs, headers=request.headers, body=deepcopy(body))
        )
        answer = intercept and intercept(request, body)
        if (answer := await answer if asyncio.iscoroutine(answer) else answer) is not None:
            return answer
        headers = {k: v for k, v in request.headers.items() if k.lower() == "authorization"}
        url = server.origin + request.path_qs
        async with aiohttp.request(request.method, url, json=body, headers=headers) as upstream:
            kind = {"content-type": upstream.content_type}
            if upstream.content_type != "text/event-stream":
                data = rewritten(await upstream.read())
                return web.Response(body=data, status=upstream.status, headers=kind)
            await (response := web.StreamResponse(headers=kind)).prepare(request)
            with suppress(ConnectionError):
                async for line in upstream.content:
                    await response.write(rewritten(line, b"data: "))
            return response

    async def start():
        app = web.Application(client_max_size=2**26)
        app.router.add_route("*", "/{path:.*}", handle)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        return runner

    runner = loop.run_until_complete(start())
    (thread := threading.Thread(target=loop.run_forever)).start()
    port = runner.addresses[0][1]
    origin = f"http://127.0.0.1:{port}"
    try:
        yield SimpleNamespace(
            port=port,
            origin=origin,
            base_url=f"{origin}/v1",
            model=server.model,
            keys=server.keys,
            process=getattr(server, "process", None),
            seen=seen,
        )
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def hide_cache_counts(document):
    if isinstance(document, dict):
        document.pop("timings", None)
        (document.get("usage") or {}).pop("prompt_tokens_details", None)
