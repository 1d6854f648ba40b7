"""Alerts tells the operator: in the log, and by signed webhook. No alert holds a tenant's text."""

import asyncio
import hmac
import json
import logging
import secrets
import time
from functools import partial
from typing import Any

from partywall.supervisor import Supervisor

_ATTEMPTS = 12
_LONGEST_PAUSE = 300
_log = logging.getLogger(__name__)


class Alerts:
    def __init__(self, url: str | None, secret: str, tasks: Supervisor) -> None:
        self.url = url
        self._secret = secret
        self._tasks = tasks

    def send(self, kind: str, text: str, **details: Any) -> None:
        _log.critical("%s", text)
        if self.url:
            body = {"id": secrets.token_hex(16), "type": kind, "text": text, **details}
            self._tasks.start(
                "posting an alert", partial(self._deliver, self.url, json.dumps(body))
            )

    def watch_has_stopped(self, cause: str) -> None:
        self.send("sentinel.stopped", f"Part of the watch has died, and starts again: {cause}.")

    async def _deliver(self, url: str, body: str) -> None:
        import aiohttp  # late, for a server's quick start

        for attempt in range(_ATTEMPTS):
            now = int(time.time())
            signature = hmac.new(
                self._secret.encode(), f"{now}.{body}".encode(), "sha256"
            ).hexdigest()
            headers = {
                "content-type": "application/json",
                "partywall-signature": f"t={now},v1={signature}",
            }
            try:
                async with aiohttp.request(
                    "POST",
                    url,
                    data=body,
                    headers=headers,
                    allow_redirects=False,
                    timeout=aiohttp.ClientTimeout(total=10),
                ) as reply:
                    if reply.status < 300:
                        return
            except (aiohttp.ClientError, TimeoutError):
                pass  # the URL may hold a secret, and so may the error
            await asyncio.sleep(min(2**attempt / 2, _LONGEST_PAUSE))
        _log.error("the webhook did not take an alert in %d attempts", _ATTEMPTS)
