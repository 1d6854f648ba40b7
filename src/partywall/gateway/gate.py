"""Gate closes the whole API port while an incident in the gateway itself is open.

Such a leak is by way of errors or routes, so no model's quarantine would stop it. The gate is
outside everything else, and lets in only the sentinel's probes and checks of health.
"""

import secrets
from collections.abc import Iterable

from starlette.types import ASGIApp, Receive, Scope, Send

from partywall.errors import RequestError
from partywall.gateway.gateway_app import error_response
from partywall.gateway.response_writer import json_response
from partywall.store.model_store import Incident

_PASS_HEADER = "partywall-sentinel"


class Gate:
    def __init__(self, app: ASGIApp) -> None:
        token = secrets.token_hex(24)
        self.pass_headers = {_PASS_HEADER: token}
        self._pass = (_PASS_HEADER.encode(), token.encode())
        self._app = app
        self._stored: list[str] = []
        self._unsaved: list[str] = []

    @property
    def closed_by(self) -> list[str]:
        """The ids of the incidents."""
        return list(dict.fromkeys(self._stored + self._unsaved))

    def obey(self, open_incidents: Iterable[Incident]) -> None:
        self._stored = [incident.id for incident in open_incidents if incident.is_in_the_gateway]

    def close_until_saved(self, incident: Incident) -> None:
        self._unsaved.append(incident.id)

    def on_saved(self, incident: Incident) -> None:
        """From here on, the store says whether it is open."""
        self._unsaved = [one for one in self._unsaved if one != incident.id]

    def is_a_probe(self, scope: Scope) -> bool:
        return self._pass in scope["headers"]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (self._stored or self._unsaved) or self.is_a_probe(scope):
            await self._app(scope, receive, send)
        elif scope["path"] == "/health":  # a restart would mend nothing
            await json_response({"status": "ok"})(scope, receive, send)
        else:
            message = "This server has stopped serving while a fault is looked into."
            error = RequestError(message, status=503, code="model_unavailable")
            await error_response(error, scope, {})(scope, receive, send)
