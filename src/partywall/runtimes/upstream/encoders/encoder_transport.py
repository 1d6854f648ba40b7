"""Lets an encoder's probes reach one engine, as two domains that belong to no tenant."""

import time

from partywall.audit.budget import Budget
from partywall.audit.calls import Call, Reply
from partywall.audit.session import Endpoint, Session
from partywall.engine.sampling_params import SamplingParams
from partywall.isolation.domain import passing_domain
from partywall.runtimes.job import Generation
from partywall.runtimes.pooling_params import TO_THE_CONTEXT, PoolingParams, Truncation
from partywall.runtimes.upstream.encoders.remote_encoder import RemoteEncoder
from partywall.runtimes.upstream.engine_client import ConnectionLostError, EngineError

_UNLIMITED = 2**60


def session_with(encoder: RemoteEncoder, task: str, *, brief: bool = False) -> Session:
    endpoint = Endpoint(encoder.link.instance.model, encoder.context, task=task)
    return Session(EncoderTransport(encoder), endpoint, Budget(_UNLIMITED, _UNLIMITED), brief=brief)


class EncoderTransport:
    def __init__(self, encoder: RemoteEncoder) -> None:
        self._encoder = encoder
        # No tenant's name has a space.
        self._domains = {account: passing_domain(f"probe {account}") for account in "AB"}

    async def send(self, call: Call) -> Reply:
        body = call.body or {}
        query = body.get("query")
        cut = Truncation(TO_THE_CONTEXT, keeps_the_end=body.get("truncation_side") == "left")
        params = PoolingParams("rank" if query else "embed", query=query, truncation=cut)
        texts = body["documents" if query else "input"]
        generation = Generation(texts, 1, SamplingParams(max_tokens=0), pooling=params)
        domain = self._domains[call.account]
        try:
            inputs = await self._encoder.plan(domain.tenant, generation)
            began = time.perf_counter()
            rows, tokens = await self._encoder.run(domain, inputs, params)
        except ConnectionLostError:
            raise
        except EngineError as error:
            return Reply(error.status or 502, failure=str(error))
        seconds = time.perf_counter() - began
        data = [{"index": index, "embedding": row.tolist()} for index, row in enumerate(rows)]
        return Reply(200, seconds, document={"data": data}, prompt_tokens=tokens)
