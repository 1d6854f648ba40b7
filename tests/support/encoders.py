"""Callers of an encoder, the library whose results it must match, and gateways to look into."""

import asyncio
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
from safetensors.numpy import load_file, save_file

from harness.models import RERANKER, folder_of
from harness.peers import KEYS
from partywall.assembly import ModelLoader
from partywall.config import Config
from partywall.lab.drill import in_the_background
from partywall.lab.fault import Fault
from partywall.lifecycle.deployment import Target
from partywall.listeners import bind, listen, url_of
from partywall.runtimes.embedded.loading import this_host
from partywall.runtimes.upstream.encoders.encoder_admission import EncoderAdmission
from partywall.runtimes.upstream.encoders.encoder_dialects import dialect_of
from partywall.runtimes.upstream.encoders.remote_encoder import EncoderLink
from partywall.runtimes.upstream.engine_client import EngineClient
from partywall.runtimes.upstream.engine_instance import EngineInstance
from partywall.runtimes.upstream.engines.llamacpp import LlamaCpp
from partywall.runtimes.upstream.engines.sglang import Sglang
from partywall.runtimes.upstream.engines.vllm import Vllm
from partywall.server import Server
from partywall.store.store import open_store
from partywall.watch.sentinel import Lane
from tests.support.clients import call, eventually

QUESTION = "What is the capital of France?"
PASSAGES = ["Bananas are yellow.", "Paris is the capital of France.", "Lyon is a city in France."]
LONG = " ".join(f"Room {number} has a window." for number in range(200))
ADAPTERS = {"llamacpp": LlamaCpp, "sglang": Sglang, "vllm": Vllm}


def embed(server, texts, key=0, **fields):
    return call(server, "/v1/embeddings", {"input": texts, **fields}, key)


def vectors(server, texts, key=0, **fields):
    reply = embed(server, texts, key, **fields)
    assert reply.status_code == 200, reply.text
    return np.array([one["embedding"] for one in reply.json()["data"]])


def rerank(server, documents=PASSAGES, key=0, **fields):
    return call(server, "/v1/rerank", {"query": QUESTION, "documents": documents, **fields}, key)


def scores(server, documents=PASSAGES, **fields):
    """In the order of the documents."""
    reply = rerank(server, documents, **fields)
    assert reply.status_code == 200, reply.text
    results = sorted(reply.json()["results"], key=lambda one: one["index"])
    return np.array([one["relevance_score"] for one in results])


def logits_of(values):
    return np.log(values / (1 - values))


def reranker_for_llamacpp(folder):
    """Its converter drops BERT's pooler, and keeps the same layer under RoBERTa's name."""
    shutil.copytree(folder_of(RERANKER), folder)
    names = {"bert.pooler.dense": "classifier.dense", "classifier": "classifier.out_proj"}
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        module, _, leaf = name.rpartition(".")
        tensors[f"{names.get(module, module)}.{leaf}"] = tensor
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def admit(engine, runtime, task, context=None):
    """Runs admission alone. Raises its RefusalError."""

    async def run():
        client = EngineClient(engine.origin, KEYS[0], keep_alive=False)
        try:
            adapter = ADAPTERS[runtime](client)
            dialect = dialect_of(runtime, client)
            listing = await adapter.find_model(None)
            facts = await dialect.facts_for(task, await adapter.inspect(listing))
            instance = EngineInstance(adapter, None, listing["id"], facts, None)
            return await EncoderAdmission(EncoderLink(instance, dialect, None), task, context).run()
        finally:
            await client.close()

    return asyncio.run(run())


@contextmanager
def watched(data, table, fault=None):
    """A gateway for the model "m", on a thread of this process. Its sentinel waits to be sent."""
    config = Config.model_validate({"sentinel": 0, "models": {"m": table}})
    with bind("127.0.0.1", 0) as listener, open_store(data) as store:
        keys = [store.tenants.add(name).secret for name in "ab"]
        models = ModelLoader(store, this_host(threads=1)).models(config.models)
        server = Server(store, models, config, listener, None, (fault or Fault()).in_gateway)
        listen(listener)
        deployment = models["m"].deployments["primary"]
        with in_the_background(SimpleNamespace(server=server, store=store)) as loop:
            eventually(lambda: deployment.runtime.health != "starting", patience=300)

            def send_the_sentinel(*probes):
                target = Target(deployment, deployment.targets()[0].replica)
                lanes = [Lane(probes, True, 0.95)]
                loop.call_soon_threadsafe(server.sentinel.start, lanes, target)

            def detectors():
                return [incident.details["detector"] for incident in store.models.incidents()]

            def verdicts():
                probes = (one.details for one in store.ledger.entries() if one.kind == "probe")
                return {(one["probe"], one["verdict"]) for one in probes}

            yield SimpleNamespace(
                origin=url_of(listener),
                keys=keys,
                model="m",
                server=server,
                store=store,
                runtime=deployment.runtime,
                checks=server.pipeline.checks.results[deployment],
                send_the_sentinel=send_the_sentinel,
                stop_the_sentinel=lambda: loop.call_soon_threadsafe(server.sentinel.stop),
                detectors=detectors,
                verdicts=verdicts,
            )
