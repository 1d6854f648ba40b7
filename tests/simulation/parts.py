"""What stands in for the engines, the network and the disk. All between them is the real thing."""

import asyncio
import json
import sqlite3
import time
from contextlib import contextmanager
from types import SimpleNamespace

from partywall.audit.calls import Reply
from partywall.audit.reply_fields import absorb, parse
from partywall.runtimes.events import Delta, Usage
from partywall.runtimes.job import Chat
from partywall.runtimes.protocol import ReplicaStatus
from partywall.runtimes.upstream.engine_client import ConnectionLostError, EngineError
from partywall.runtimes.upstream.engine_instance import ChoiceEnd
from partywall.runtimes.upstream.engines.engine_adapter import EngineAdapter
from partywall.store.database import Database, StoreError
from tests.support.clients import events_in

CONTEXT = 2048
_TEMPLATE = [f"template{number}" for number in range(120)]


class Spell:
    """A fault that lasts a while."""

    until = 0

    def __bool__(self):
        return time.monotonic() < self.until

    def begin(self, seconds):
        self.until = max(self.until, time.monotonic() + seconds)


class FaultyDatabase(Database):
    """One gateway's connection to the store."""

    away = full = forgetful = stalled = False

    def mend(self):
        self.away, self.full, self.forgetful, self.stalled = (Spell() for _ in range(4))

    def impatient_sqlite(self):
        if self.away or self.full or self.forgetful or self.stalled:
            raise sqlite3.OperationalError
        return super().impatient_sqlite()

    @contextmanager
    def _transaction(self, begin, *more):
        writes = "IMMEDIATE" in begin
        if self.away or (writes and self.full):
            raise StoreError("it is away, or full")
        with super()._transaction(begin, *more) as connection:
            yield connection
        if writes and self.forgetful:
            raise StoreError("it has committed, and the acknowledgement was lost")


class Engine:
    """A token is a word. The build named "bad" has one cache for every domain."""

    def __init__(self, url, chance, on_prompt):
        self.url = url
        self.failing, self.stalled, self.down = (Spell() for _ in range(3))
        self._chance = chance
        self._on_prompt = on_prompt
        self.restart("good")

    def restart(self, build):
        self.build = build
        self.started = time.time()
        self._cache = {}
        facts = SimpleNamespace(longest_prompt=None, slots=None, sampling_defaults=None)
        instance = SimpleNamespace(
            complete=self._complete, adapter=self, facts=facts, model="m", prefill=None
        )
        findings = SimpleNamespace(
            context=CONTEXT,
            template_tokens=len(_TEMPLATE),
            vocabulary=1000,
            takes_tools=True,
            takes_developer=False,
        )
        self.admitted = SimpleNamespace(instance=instance, findings=findings, scorer=None)

    streams_every_logprob = True
    extras = EngineAdapter.extras

    async def count_tokens(self, model, prompt):
        await self._work()
        return len(_words_of(prompt))

    async def _complete(self, domain, request):
        words = _words_of(request.prompt)
        self._on_prompt(self, words[-1])
        seen = self._cache.setdefault("all" if self.build == "bad" else domain.digest, [])
        cached = max((_common_length(words, earlier) for earlier in seen[-12:]), default=0)
        await self._work()
        seen.append(words)
        yield Delta(request.index, "a", token_count=1)
        await self._work()
        last = Delta(request.index, finish="length")
        yield ChoiceEnd(request, last, Usage(len(words), 1, min(cached, len(words) - 1)))

    async def _work(self):
        run = self.admitted
        stall = max(0, self.stalled.until - time.monotonic())
        await asyncio.sleep(stall + self._chance.uniform(0.01, 0.08))
        if self.down or run is not self.admitted:
            raise ConnectionLostError(ConnectionResetError())
        if self.failing:
            raise EngineError("it answered 503", 503)


def _words_of(prompt):
    if isinstance(prompt, Chat):
        return _TEMPLATE + [word for one in prompt.messages for word in one["content"].split()]
    return (prompt.split() if isinstance(prompt, str) else prompt) or [""]


def _common_length(one, other):
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))


class SimulatedWorker:
    """Stands in for health checks."""

    def __init__(self, url, role, *_):
        self.url = url
        self.role = role

    def judge_by(self, known_bad):
        pass

    def lose(self, error):
        pass

    async def check_the_guard(self):
        return False

    async def close(self):
        pass


class SimulatedReplica:
    """Stands in for admission."""

    is_starting = False

    protection = "partitioned"

    def __init__(self, worker, engine):
        self.worker = worker
        self.url = engine.url
        self.under_way = 0
        self._engine = engine

    @property
    def engine(self):
        return None if self._engine.down else self._engine.admitted

    @property
    def build(self):
        return self._engine.build

    def status(self):
        state = "serving" if self.engine else "refused"
        return ReplicaStatus(self.url, state, None, [], True, self._engine.started)

    def ready_to_probe(self):
        return [self] if self.engine else []

    def stop(self):
        return []


async def over_asgi(app, port, path, body, headers, patience=None):
    """Returns the reply, and its request's id. The caller leaves after `patience` seconds."""
    unread = [{"type": "http.request", "body": json.dumps(body).encode()}]
    sent = []

    async def receive():
        if unread:
            return unread.pop()
        await asyncio.sleep(patience or 3600)
        return {"type": "http.disconnect"}

    async def send(message):
        assert ("status" in message) == (not sent), "a response has one start"
        sent.append(message)

    scope = {"type": "http", "method": "POST" if body else "GET", "path": path, "query_string": b""}
    scope["server"] = ("127.0.0.1", port)
    scope["headers"] = [(name.encode(), value.encode()) for name, value in headers.items()]
    await app(scope, receive, send)
    if not sent or sent[-1].get("more_body"):
        return Reply(left_early=True), None
    reply = Reply(sent[0]["status"], seconds=0.05)
    text = b"".join(message.get("body", b"") for message in sent).decode()
    for document in events_in(text) or [parse(text)]:
        absorb(reply, document)
    return reply, dict(sent[0]["headers"]).get(b"x-request-id", b"").decode()
