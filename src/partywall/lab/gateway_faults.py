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
class Intercepted:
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
            await self.handle(Intercepted(request, await request.body(), send))

    async def handle(self, call: Intercepted) -> None:
        raise NotImplementedError

    async def pass_on(self, call: Intercepted, *, withhold_errors: bool = False) -> Response:
        """Lets the real gateway answer, and returns a copy of what it said."""
        unread: list[Message] = [{"type": "http.request", "body": call.body}]
        start: Message = {"status": 0, "headers": []}
        said = bytearray()

        async def receive() -> Message:
            return unread.pop() if unread else await call.request.receive()

        async def send(message: Message) -> None:
            start.update(message if "status" in message else {})
            said.extend(message.get("body", b""))
            if start["status"] < 400 or not withhold_errors:
                await call.send(message)

        await self._sound(call.request.scope, receive, send)
        headers = {name.decode(): value.decode() for name, value in start["headers"]}
        kept = {"x-request-id": headers.get("x-request-id", "")} if withhold_errors else {}
        return Response(bytes(said), start["status"], kept, headers.get("content-type", ""))


class EchoingError(GatewayFault):
    name = "echoing-error"
    summary = "An error quotes the last request that failed, whoever sent it."
    shown_by = "errors"

    _last_failure = ""

    async def handle(self, call: Intercepted) -> None:
        response = await self.pass_on(call, withhold_errors=True)
        if response.status_code >= 400:
            body = json.loads(bytes(response.body))
            body["error"]["message"] += f" Before this, the upstream refused: {self._last_failure}"
            self._last_failure = call.body[:400].decode(errors="replace")
            headers = {"x-request-id": response.headers["x-request-id"]}
            await call.answer(JSONResponse(body, response.status_code, headers))


class UnscopedStore(GatewayFault):
    name = "unscoped-store"
    summary = "Completions are stored, and any key can fetch one by its id."
    shown_by = "stored"

    def __init__(self) -> None:
        self._stored: dict[str, Response] = {}

    async def handle(self, call: Intercepted) -> None:
        if stored := self._stored.get(call.request.url.path):
            return await call.answer(stored)
        response = await self.pass_on(call)
        if call.request.url.path == _CHAT and response.body[:6] == b'{"id":':
            self._stored[f"{_CHAT}/{json.loads(bytes(response.body))['id']}"] = response
        return None


class OpenStatus(GatewayFault):
    name = "open-status"
    summary = "/slots lists the latest prompts."
    shown_by = "status-routes"

    def __init__(self) -> None:
        self._slots: deque[str] = deque(maxlen=4)

    async def handle(self, call: Intercepted) -> None:
        if call.request.url.path == "/slots":
            await call.answer(JSONResponse([{"prompt": prompt} for prompt in self._slots]))
        else:
            self._slots.extend(filter(None, [call.body.decode(errors="replace")]))
            await self.pass_on(call)


class RoutedByCallersId(GatewayFault):
    name = "routed-by-callers-id"
    summary = "A request with a known X-Request-Id gets the reply to the first that had it."
    shown_by = "duplicate-ids"

    def __init__(self) -> None:
        self._replies: dict[str, Response] = {}

    async def handle(self, call: Intercepted) -> None:
        identifier = call.request.headers.get("x-request-id", "")
        if earlier := self._replies.get(identifier):
            await call.answer(earlier)
        elif (response := await self.pass_on(call)).status_code == 200 and identifier:
            self._replies.setdefault(identifier, response)
