"""Partywall's own engine behind SGLang's routes, for faults that SGLang will not show on demand."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

from aiohttp import web

from harness.partywall import gateway, upstream
from tests.support.clients import eventually
from tests.support.proxy import proxy
from tests.support.published import listed

CONTEXT = 2048
CHAT = "/v1/chat/completions"


@contextmanager
def stand_in(tiny, intercept=None, rewrite=None, **server_info):
    """`.intercept`, `.rewrite` and `.describe` can be changed while it runs."""
    info = {"version": "1.0.1", "max_total_num_tokens": CONTEXT, "api_key": "sk-engine"}
    info["tool_call_parser"] = "qwen25"

    def route(request, body):
        if request.path == "/server_info":
            return engine.describe()
        if body is not None:
            body.pop("rid", None)
            body.pop("return_cached_tokens_details", None)
            body["top_k"] = max(0, body.get("top_k", 0))
        return engine.intercept and engine.intercept(request, body)

    with proxy(
        tiny, intercept=route, rewrite=lambda d: engine.rewrite and engine.rewrite(d)
    ) as engine:
        engine.intercept = intercept
        engine.rewrite = rewrite
        engine.describe = lambda: web.json_response(info | server_info)
        yield engine


@contextmanager
def behind_a_gateway(tiny, tiny_folder, replicas=1, model=None, **settings):
    """As the model "m", once every replica has been admitted."""
    with ExitStack() as stack:
        engines = [stack.enter_context(stand_in(tiny)) for _ in range(replicas)]
        table = upstream("sglang", *engines, tokenizer=tiny_folder, replay=0, **(model or {}))
        server = stack.enter_context(gateway({"m": table}, key=tiny.keys[0], **settings))

        def states():
            return [replica["state"] for replica in listed(server)["replicas"]]

        eventually(lambda: states() == ["serving"] * replicas, patience=120)
        yield SimpleNamespace(server=server, engine=engines[0], engines=engines)


def completions_in(engine):
    return [call for call in engine.seen if call.path.endswith("completions")]
