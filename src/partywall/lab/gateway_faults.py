"""Faults in the HTTP layer, as middleware around the real gateway."""

import json
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from partywall.lab.fault import Fault

_CHAT = "/v1/chat/completions"


@dataclass
class Exchange:
    request: Request
    body: bytes
    send: Send

    async def answer(self, response: Response) -> None:
        await response(self.request.scope, self.request.receive, self.send)


class GatewayFault(Fault):
    def in_gateway(self, sound: ASGIApp) -> ASGIApp:
        self._sound = sound
        return self

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self.active:
            await self._sound(scope, receive, send)
            return
        request = Request(scope, receive)
        with suppress(ClientDisconnect):
            await self.handle(Exchange(request, await request.body(), send))

    async def handle(self, exchange: Exchange) -> None:
        raise NotImplementedError

    async def pass_on(self, exchange: Exchange, *, withhold_errors: bool = False) -> Response:
        """Lets the real gateway answer, and returns a copy of what it said."""
        unread: list[Message] = [{"type": "http.request", "body": exchange.body}]
        start: Message = {"status": 0, "headers": []}
        said = bytearray()

        async def receive() -> Message:
            return unread.pop() if unread else await exchange.request.receive()

        async def send(message: Message) -> None:
            start.update(message if "status" in message else {})
            said.extend(message.get("body", b""))
            if start["status"] < 400 or not withhold_errors:
                await exchange.send(message)

        await self._sound(exchange.request.scope, receive, send)
        kind = dict(start["headers"]).get(b"content-type", b"").decode()
        self.last_id = dict(start["headers"]).get(b"x-request-id", b"").decode()
        return Response(bytes(said), start["status"], media_type=kind)


class EchoingError(GatewayFault):
    name = "echoing-error"
    summary = "An error quotes the last request that failed, whoever sent it."
    shown_by = "errors"

    _last_failure = ""

    async def handle(self, exchange: Exchange) -> None:
        response = await self.pass_on(exchange, withhold_errors=True)
        if response.status_code >= 400:
            body = json.loads(bytes(response.body))
            body["error"]["message"] += f" Before this, the upstream refused: {self._last_failure}"
            self._last_failure = exchange.body[:400].decode(errors="replace")
            await exchange.answer(
                JSONResponse(body, response.status_code, {"x-request-id": self.last_id})
            )


class UnscopedStore(GatewayFault):
    name = "unscoped-store"
    summary = "Completions are stored, and any key can fetch one by its id."
    shown_by = "stored"

    def __init__(self) -> None:
        self._stored: dict[str, Response] = {}

    async def handle(self, exchange: Exchange) -> None:
        if stored := self._stored.get(exchange.request.url.path):
            return await exchange.answer(stored)
        response = await self.pass_on(exchange)
        if exchange.request.url.path == _CHAT and response.body[:6] == b'{"id":':
            self._stored[f"{_CHAT}/{json.loads(bytes(response.body))['id']}"] = response
        return None


class OpenStatus(GatewayFault):
    name = "open-status"
    summary = "/slots lists the latest prompts."
    shown_by = "status-routes"

    def __init__(self) -> None:
        self._slots: deque[str] = deque(maxlen=4)

    async def handle(self, exchange: Exchange) -> None:
        if exchange.request.url.path == "/slots":
            await exchange.answer(JSONResponse([{"prompt": prompt} for prompt in self._slots]))
        else:
            self._slots.extend(filter(None, [exchange.body.decode(errors="replace")]))
            await self.pass_on(exchange)


class RoutedByCallersId(GatewayFault):
    name = "routed-by-callers-id"
    summary = "A request with a known X-Request-Id gets the reply to the first that had it."
    shown_by = "duplicate-ids"

    def __init__(self) -> None:
        self._replies: dict[str, Response] = {}

    async def handle(self, exchange: Exchange) -> None:
        identifier = exchange.request.headers.get("x-request-id", "")
        if earlier := self._replies.get(identifier):
            await exchange.answer(earlier)
        elif (response := await self.pass_on(exchange)).status_code == 200 and identifier:
            self._replies.setdefault(identifier, response)
