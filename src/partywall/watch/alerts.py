"""Alerts tells the operator: in the log, and by signed webhook. No alert holds a tenant's text."""

import asyncio
import base64
import hmac
import json
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from partywall.errors import SetupError
from partywall.supervisor import Supervisor
from partywall.times import when

_ATTEMPTS = 12
_LONGEST_PAUSE = 300
_log = logging.getLogger(__name__)


class Alerts:
    def __init__(
        self, url: str | None, secret: str, tasks: Supervisor, is_first: Callable[[str], bool]
    ) -> None:
        self._is_first = is_first
        self.url = url
        self._secret = secret
        self._tasks = tasks

    def send(self, kind: str, text: str, **details: Any) -> None:
        _log.critical("%s", text)
        if self.url:
            identity = secrets.token_hex(16)
            facts = {"id": identity, "type": kind, "timestamp": when(time.time()), "text": text}
            deliver = partial(self._deliver, self.url, identity, json.dumps(facts | details))
            self._tasks.start("posting an alert", deliver)

    def send_once(self, event: str, kind: str, text: str, **details: Any) -> None:
        """For an event that every gateway sees, and knows by the same name."""

        async def unless_another_has() -> None:
            with suppress(SetupError):  # twice is better than never
                if not await asyncio.to_thread(self._is_first, f"{kind} {event}"):
                    return
            self.send(kind, text, **details)

        self._tasks.start("claiming an alert", unless_another_has)

    def watch_has_stopped(self, cause: str) -> None:
        self.send("sentinel.stopped", f"Part of the watch has died, and starts again: {cause}.")

    async def _deliver(self, url: str, identity: str, body: str) -> None:
        import aiohttp  # late, for a server's quick start

        for attempt in range(_ATTEMPTS):
            try:
                async with aiohttp.request(
                    "POST",
                    url,
                    data=body,
                    headers=self._headers_for(identity, body),
                    allow_redirects=False,
                    timeout=aiohttp.ClientTimeout(total=10),
                ) as reply:
                    if reply.status < 300:
                        return
            except (aiohttp.ClientError, TimeoutError):
                pass  # the URL may hold a secret, and so may the error
            await asyncio.sleep(min(2**attempt / 2, _LONGEST_PAUSE))
        _log.error("the webhook did not take an alert in %d attempts", _ATTEMPTS)

    def _headers_for(self, identity: str, body: str) -> dict[str, str]:
        """Our own signature, and those of Standard Webhooks."""
        now = int(time.time())
        ours, standard = (
            hmac.digest(self._secret.encode(), text.encode(), "sha256")
            for text in (f"{now}.{body}", f"{identity}.{now}.{body}")
        )
        return {
            "content-type": "application/json",
            "partywall-signature": f"t={now},v1={ours.hex()}",
            "webhook-id": identity,
            "webhook-timestamp": str(now),
            "webhook-signature": f"v1,{base64.b64encode(standard).decode()}",
        }
