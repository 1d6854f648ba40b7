"""Desk takes a request for a completion, in any API, from its key to its last byte."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from partywall.errors import RequestError
from partywall.gateway.bodies import decode_body, read_bytes
from partywall.gateway.catalog import Catalog
from partywall.gateway.directory import Directory
from partywall.gateway.fields import Body
from partywall.gateway.quotas import Quotas
from partywall.gateway.recorder import Recorder, require
from partywall.gateway.replies import EventStream, json_response, while_connected
from partywall.gateway.wording import Wording, new_id
from partywall.isolation.domain import Domain, derive_domain, passing_domain
from partywall.runtimes.errands import Errands
from partywall.runtimes.in_flight import InFlight
from partywall.runtimes.protocol import Delta, Event, Generation, Probing
from partywall.runtimes.served import ServedModel
from partywall.store.tenants import Tenant

Events = AsyncGenerator[Event, None]
AnyWording = Wording[Any]

MOST_BYTES_PER_TENANT = 256 * 2**20
# Parsing this much takes less time than handing it to a thread.
_BYTES_INLINE = 2**14
_SECONDS_TO_RECEIVE_A_BYTE = 4e-9
_SHARE_OF_A_CORE = 0.1


def domain_for(tenant: Tenant, model: ServedModel, body: Body) -> Domain:
    if tenant.cache == "off" or (tenant.cache == "user" and not body.end_user):
        return passing_domain(tenant.name)
    secret = tenant.cache_secret + str(model.epoch or "").encode()
    user = body.end_user if tenant.cache == "user" else None
    return derive_domain(tenant.name, secret, body.cache_salt, user)


@dataclass(frozen=True)
class CompletionEndpoint:
    desk: "Desk"
    words: type[AnyWording]
    summary: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.desk.complete(Request(scope, receive), send, self.words)


class Desk:
    def __init__(
        self,
        directory: Directory,
        catalog: Catalog,
        recorder: Recorder,
        quotas: Quotas,
        patience: float,
    ) -> None:
        self.directory, self.catalog, self.recorder = directory, catalog, recorder
        self._quotas, self._patience = quotas, patience
        self._bodies = InFlight(MOST_BYTES_PER_TENANT, "bytes of requests")
        self._errands = Errands(_SHARE_OF_A_CORE)

    def route(self, path: str, words: type[AnyWording], summary: str) -> Route:
        return Route(path, CompletionEndpoint(self, words, summary), methods=["POST"])

    async def authenticate(self, request: Request) -> tuple[Tenant, Probing | None]:
        tenant, probe = await self.directory.authenticate(request.headers.get("authorization"))
        if request.path_params.get("account", tenant.name) != tenant.name:
            # The same words whether or not that account exists.
            message = f"This key is for the account {tenant.name}, and the path names another."
            raise RequestError(message, status=403, code="wrong_account")
        return tenant, probe

    async def complete(self, request: Request, send: Send, words: type[AnyWording]) -> None:
        tenant, probe = await self.authenticate(request)
        name = request.scope["id"] = new_id(words.id_prefix)
        with self._bodies.counting(tenant.name) as hold:
            try:
                body, generation = await self._read(request, tenant, words.body_type, hold)
                wanted = getattr(body, "model", request.path_params.get("model", ""))
                model = self.catalog.find(tenant, wanted)
                role = probe.role if probe else model.role
                if not probe:
                    model.require_serving(role)
            except RequestError:
                if not probe:
                    await require(self.recorder.request(name, tenant.name, None, None))
                raise
            affinity = request.headers.get("x-session-affinity") or body.prompt_cache_key
            generation = replace(generation, id=name, probe=probe, affinity=affinity)
            events = model.generate(role, domain_for(tenant, model, body), generation)
            if tenant.has_quota:
                events = self._quotas.metered(tenant, generation, events)
            if not probe:
                events = self.recorder.recorded(events, generation, tenant.name, model.name, role)
            answer = self._answer(request, send, events, words(name, body, generation))
            await while_connected(request.receive, answer)

    async def _read(
        self, request: Request, tenant: Tenant, kind: type[Body], hold: Callable[[int], None]
    ) -> tuple[Body, Generation]:
        data = await read_bytes(request, self._patience, hold)
        parse = partial(_parse, data, kind)
        if len(data) <= _BYTES_INLINE:
            return parse()
        return await self._errands.run(tenant.name, parse, len(data) * _SECONDS_TO_RECEIVE_A_BYTE)

    async def _answer(
        self, request: Request, send: Send, events: Events, wording: AnyWording
    ) -> None:
        if wording.body.stream:
            response: Response = EventStream(
                _chunks(events, wording), lambda error: wording.framed(wording.failure(error))
            )
        else:
            response = json_response(await _whole(events, wording))
        response.headers["x-request-id"] = wording.id
        await response(request.scope, request.receive, send)


def _parse(data: bytes, kind: type[Body]) -> tuple[Body, Generation]:
    body = decode_body(data, kind)
    return body, body.generation()


async def _whole(events: Events, wording: AnyWording) -> object:
    deltas = []
    async with aclosing(events):
        while isinstance(item := await anext(events), Delta):
            deltas.append(item)
    return wording.whole(deltas, item)


async def _chunks(events: Events, wording: AnyWording) -> AsyncGenerator[bytes, None]:
    async with aclosing(events):
        while isinstance(item := await anext(events), Delta):
            if data := b"".join(map(wording.framed, wording.chunks(item))):
                yield data
    yield b"".join(map(wording.framed, wording.last_chunks(item))) + wording.end_of_stream
