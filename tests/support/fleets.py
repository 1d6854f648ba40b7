"""Gateways in front of the stand-ins for a GPU fleet."""

from contextlib import ExitStack, contextmanager

from harness.launching import COMMAND
from harness.partywall import gateway, upstream
from partywall.store.store import open_store
from tests.support.clients import eventually
from tests.support.fleet_stand_ins import Sglang, running


def table_for(stack, tiny, tiny_folder, engines, prefills=(), **settings):
    """Starts the engines, and gives their model's table."""
    for engine in (*engines, *prefills):
        stack.enter_context(running(tiny, engine))
    if prefills:
        settings["prefill_urls"] = [engine.origin for engine in prefills]
    runtime = "sglang" if isinstance(engines[0], Sglang) else "vllm"
    return upstream(runtime, *engines, tokenizer=tiny_folder, replay=0, **settings)


@contextmanager
def watched(tiny, models, **settings):
    """A gateway, once no replica is starting. `.view(name)` is what `model list` has of a model."""
    with ExitStack() as stack:
        server = stack.enter_context(gateway(models, key=tiny.keys[0], **settings))
        store = stack.enter_context(open_store(server.data, settings.get("database")))

        def view(name=server.model):
            views = store.fleet.views_of(name)
            return next((one for at, one in views.items() if at.endswith(f":{server.port}")), {})

        server.view = view
        server.states = lambda *name: [one["state"] for one in view(*name).get("replicas", [])]
        for name in models:
            eventually(lambda m=name: "starting" not in (server.states(m) or ["starting"]), 300)
        yield server


@contextmanager
def in_front(tiny, tiny_folder, engines, prefills=(), command=COMMAND, **settings):
    with ExitStack() as stack:
        table = table_for(stack, tiny, tiny_folder, engines, prefills, **settings)
        yield stack.enter_context(watched(tiny, {"m": table}, command=command))
