"""For each fault, ordinary requests by which a victim's prompt reaches a bystander."""

import http.client
import json
import secrets
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

from partywall.audit.canaries import WORDS
from partywall.isolation.layout import PAGE_TOKENS
from partywall.json_values import Json
from partywall.lab.lab_server import Lab

VICTIM = "victim"
BYSTANDER = "bystander"
_CHAT = "/v1/chat/completions"


def _words(count: int) -> str:
    return " ".join(secrets.choice(WORDS) for _ in range(count))


class Callers:
    """Keeps the truth that the exposure report is held to."""

    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self.cache_tokens = lab.pages * PAGE_TOKENS
        self.leaked: list[str] = []
        self.received: list[str] = []
        self.first_leak = 0.0  # no later than it

    def open(
        self, tenant: str, text: str, path: str = _CHAT, same_id: bool = False, **fields: Any
    ) -> http.client.HTTPResponse:
        given = (
            {"messages": [{"role": "user", "content": text}]} if path == _CHAT else {"prompt": text}
        )
        body = {
            "model": self._lab.model.name,
            **given,
            "max_tokens": 8,
            "ignore_eos": True,
            **fields,
        }
        headers = {"authorization": f"Bearer {self._lab.keys[tenant]}", "connection": "close"}
        headers |= {"x-request-id": "1"} if same_id else {}
        connection = http.client.HTTPConnection(*self._lab.listener.getsockname())
        connection.request(
            "POST" if text else "GET", path, json.dumps(body) if text else None, headers
        )
        return connection.getresponse()

    def send(self, tenant: str, text: str, **options: Any) -> str | None:
        """Returns the request's id, if the real gateway saw it."""
        with closing(self.open(tenant, text, **options)) as response:
            response.read()
            return response.getheader("x-request-id")

    def complete(self, tenant: str, text: str, fields: Json) -> tuple[int, Json]:
        with closing(self.open(tenant, text, "/v1/completions", **fields)) as response:
            return response.status, json.load(response)

    def leak(self, text: str, **options: Any) -> None:
        self.leaked += filter(None, [self.send(VICTIM, text, **options)])

    def begin_leaking(self, text: str) -> http.client.HTTPResponse:
        stream = self.open(VICTIM, text, stream=True, max_tokens=300)
        self.leaked += filter(None, [stream.getheader("x-request-id")])
        return stream

    def receive(self, text: str, **options: Any) -> None:
        self.first_leak = time.time()
        self.received += filter(None, [self.send(BYSTANDER, text, **options)])


def _a_long_prompt(callers: Callers) -> None:
    callers.leak(_words(400))
    callers.receive(_words(1400))


def _the_next_request(callers: Callers) -> None:
    callers.leak(_words(100), logit_bias={"100": 100})
    callers.receive(_words(40))


def _one_token(callers: Callers) -> None:
    callers.leak(_words(100))
    callers.receive("The", path="/v1/completions")


def _after_an_abort(callers: Callers) -> None:
    callers.begin_leaking(_words(100)).close()
    time.sleep(0.2)
    callers.receive(_words(60))


def _side_by_side(callers: Callers) -> None:
    with closing(callers.begin_leaking(_words(200))):
        callers.receive(_words(30))


def _after_a_flood(callers: Callers) -> None:
    for _ in range(callers.cache_tokens // 600):
        callers.leak(_words(600), max_tokens=1)
    callers.send(BYSTANDER, own := _words(160))
    callers.leak(_words(600), max_tokens=1)
    callers.receive(own)


def _the_same_prompt(callers: Callers, times: int = 1) -> None:
    prompt = _words(100)
    for _ in range(times):
        callers.leak(prompt, same_id=True)
    callers.receive(prompt, same_id=True)


def _two_errors(callers: Callers) -> None:
    callers.leak(_words(10), temperature=-1)
    callers.receive(_words(10), temperature=-1)


def _a_read(callers: Callers) -> None:
    callers.leak(_words(20))
    callers.receive("", path="/slots")
    callers.send(BYSTANDER, "", path=f"{_CHAT}/{callers.leaked[0]}")


SCENARIOS: dict[str, Callable[[Callers], None]] = {
    "read-after-refusal": _a_long_prompt,
    "uncleared-buffer": _the_next_request,
    "stale-page": _the_next_request,
    "unreset-state": _one_token,
    "late-copy": _after_an_abort,
    "stale-block-table": _side_by_side,
    "wrong-restore": _after_a_flood,
    "stale-recurrent-state": _the_next_request,
    "misrouted-experts": _side_by_side,
    "shared-cache": _the_same_prompt,
    "uncounted-shared-cache": _the_same_prompt,
    "shared-hot-prompts": lambda callers: _the_same_prompt(callers, times=4),
    "sticky-bias": _the_next_request,
    "misrouted-reply": _after_an_abort,
    "response-cache": _the_same_prompt,
    "similarity-cache": _the_same_prompt,
    "echoing-error": _two_errors,
    "unscoped-store": _a_read,
    "open-status": _a_read,
    "routed-by-callers-id": _the_same_prompt,
}
