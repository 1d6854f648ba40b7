"""AccessLog counts each response by its status, and can write a line for it.

A line holds nothing that the caller wrote: the route's pattern stands in for the path.
"""

import logging
import time
from collections.abc import Awaitable, Callable
from http import HTTPMethod

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from partywall.gateway.exchange import AUTHENTICATED, FACTS
from partywall.json_values import Json

_CALLER_LEFT = 499  # as in nginx
_METHODS = set(HTTPMethod)
_log = logging.getLogger("partywall.access")
_log.setLevel(logging.INFO)


class AccessLog:
    def __init__(self, is_on: bool, count: Callable[[str, int, str], object]) -> None:
        self.is_on = is_on
        self._count = count

    async def around(
        self, app: ASGIApp, port: str, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """`port` is "api" or "admin". The app may add to `scope[FACTS]`."""
        began = time.monotonic()
        facts: Json = {"status": _CALLER_LEFT}
        scope[FACTS] = facts

        def noting(message: Message) -> Awaitable[None]:
            if "status" in message:
                facts["status"] = message["status"]
            return send(message)

        try:
            await app(scope, receive, noting)
        finally:
            caller = scope.get(AUTHENTICATED)
            route = getattr(scope.get("route"), "path_format", "")
            if port == "api":
                self._count(route, facts["status"], facts.get("model", ""))
            if self.is_on:
                line = {
                    "port": port,
                    "client": (scope.get("client") or [None])[0],
                    "method": scope["method"] if scope["method"] in _METHODS else "other",
                    "route": route or None,
                    "ms": round(1000 * (time.monotonic() - began), 1),
                }
                if caller and caller.key:
                    line |= {"tenant": caller.tenant.name, "key_id": caller.key.id}
                _log.info("access", extra={"fields": line | facts})
