"""/v1/models, /v1/chat/completions and /v1/completions."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from partywall.errors import RequestError
from partywall.gateway.bodies import read_body
from partywall.gateway.catalog import Catalog
from partywall.gateway.directory import Directory
from partywall.gateway.openai.requests import ChatBody, CompletionBody, TextBody
from partywall.gateway.openai.wording import (
    ChatWording,
    Json,
    TextWording,
    Wording,
    error_body,
    receipt_of,
)
from partywall.gateway.recorder import Recorder, require
from partywall.gateway.replies import Cancellable, EventStream, event, json_response
from partywall.isolation.domain import derive_domain
from partywall.runtimes.protocol import Delta, Event
from partywall.runtimes.served import ServedModel

Events = AsyncGenerator[Event, None]


def openai_routes(directory: Directory, catalog: Catalog, recorder: Recorder) -> list[Route]:
    def describe(model: ServedModel) -> Json:
        return {
            "id": model.name,
            "object": "model",
            "created": catalog.created,
            "owned_by": "partywall",
            "max_model_len": model.runtimes[model.role].context or None,
        }

    async def complete(
        request: Request, kind: type[CompletionBody], words: type[Wording]
    ) -> Response:
        tenant, probe = await directory.authenticate(request.headers.get("authorization"))
        name = request.scope["id"] = words.new_id()
        try:
            body = await read_body(request, kind)
            generation = replace(body.generation(), id=name, probe=probe)
            model = catalog.find(tenant, body.model)
            role = probe.role if probe else model.role
            if not probe:
                model.require_serving(role)
        except RequestError:
            if not probe:
                await require(recorder.request(name, tenant.name, None, None))
            raise
        secret = tenant.cache_secret + str(model.epoch or "").encode()
        events = model.generate(
            role, derive_domain(tenant.name, secret, body.cache_salt), generation
        )
        if not probe:
            events = recorder.recorded(events, generation, tenant.name, model.name, role)
        wording = words(name, body.model, logprobs=generation.options.top_logprobs is not None)

        async def answer() -> Response:
            if body.stream:
                choices = len(generation.prompts) * generation.choices
                chunks = _chunks(events, wording, choices, body.wants_usage_chunk)
                response: Response = EventStream(chunks, error_body)
            else:
                response = json_response(await _whole(events, wording))
            response.headers["x-request-id"] = wording.id
            return response

        return Cancellable(answer)

    async def list_models(request: Request) -> Response:
        tenant, _ = await directory.authenticate(request.headers.get("authorization"))
        models = list(map(describe, catalog.open_to(tenant)))
        return json_response({"object": "list", "data": models})

    async def get_model(request: Request) -> Response:
        tenant, _ = await directory.authenticate(request.headers.get("authorization"))
        return json_response(describe(catalog.find(tenant, request.path_params["name"])))

    async def complete_chat(request: Request) -> Response:
        return await complete(request, ChatBody, ChatWording)

    async def complete_text(request: Request) -> Response:
        return await complete(request, TextBody, TextWording)

    return [
        Route("/v1/chat/completions", complete_chat, methods=["POST"]),
        Route("/v1/completions", complete_text, methods=["POST"]),
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", get_model),
    ]


async def _whole(events: Events, wording: Wording) -> Json:
    deltas = []
    async with aclosing(events):
        while isinstance(item := await anext(events), Delta):
            deltas.append(item)
    return wording.whole(deltas, item)


async def _chunks(
    events: Events, wording: Wording, choices: int, wants_usage: bool
) -> AsyncGenerator[bytes, None]:
    last: list[Json] = []
    async with aclosing(events):
        while isinstance(item := await anext(events), Delta):
            chunks = list(wording.chunks(item))
            choices -= item.finish is not None
            if not choices:
                last = chunks  # they wait for the receipt
            elif chunks:
                yield b"".join(map(event, chunks))
    last += [wording.usage_chunk(item)] * wants_usage
    last[-1] |= receipt_of(item)
    yield b"".join(map(event, last)) + b"data: [DONE]\n\n"
