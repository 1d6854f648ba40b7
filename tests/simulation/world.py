"""Two or three real gateways, four replicas and one store, through a seed's worth of faults.

The model "sound" never leaks. In most schedules, replicas of "m" are upgraded to a build that does.
"""

import asyncio
import random
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, suppress
from contextvars import ContextVar
from types import SimpleNamespace

import pytest

from partywall.admin.billing import usage_rows
from partywall.admin.service import AdminService
from partywall.config import Config, UpstreamConfig
from partywall.errors import SetupError
from partywall.gateway import gateway_app
from partywall.lifecycle.deployment import Deployment
from partywall.lifecycle.served_model import ServedModel
from partywall.lifecycle.transitions import State
from partywall.listeners import bind, port_of
from partywall.runtimes.protocol import Violation
from partywall.runtimes.upstream import replica_set, upstream_runtime
from partywall.server import Server
from partywall.store import schema
from partywall.store.database import Database
from partywall.store.journal import Journal
from partywall.store.key_files import secret_in
from partywall.store.ledger_check import check_ledger
from partywall.store.store import Store
from partywall.watch.own_probes import PARTITION
from partywall.watch.sentinel import Lane
from tests.simulation.parts import (
    Engine,
    FaultyDatabase,
    SimulatedReplica,
    SimulatedWorker,
    over_asgi,
)
from tests.simulation.virtual_time import STALLED_UNTIL, virtual_loop
from tests.support.clients import user

_SECONDS = 8
_SECONDS_TO_OBEY = 1
_URLS = {name: [f"http://{name}-{number}" for number in (1, 2)] for name in ("m", "sound")}
_CONFIG = Config.model_validate({"sentinel": 0})
_ENTRIES = ["request", "response", "withheld"]
_GATEWAY = ContextVar("gateway")
_REQUEST_IDS = ContextVar("request_ids", default=None)


@contextmanager
def simulator(folder):
    """Yields a function that plays one seed, and returns what happened and what went wrong."""
    with ExitStack() as stack:
        database = stack.enter_context(closing(Database(folder)))
        links = [stack.enter_context(closing(FaultyDatabase(folder))) for _ in range(3)]
        listeners = [stack.enter_context(bind("127.0.0.1", 0)) for _ in links]
        for name in ("ledger", "receipt", "webhook", "admin", "viewer", "metrics"):
            # Now, so that the first seed draws no more than others.
            secret_in(folder, f"{name}.key")

        def play(seed):
            with database.writing() as connection:
                for table in reversed(schema.metadata.sorted_tables):
                    if table is not schema.revision:
                        connection.execute(table.delete())
            for link in (database, *links):
                link.has_one_writer = seed % 2 == 0  # or else by way of the inbox, as on PostgreSQL
            chance = random.Random(seed)
            with virtual_loop(chance) as loop, pytest.MonkeyPatch.context() as patch:
                world = World(Store(database, folder), chance)
                world.stand_in(patch)
                count = chance.choice([2, 2, 3])
                loop.run_until_complete(world.run(list(zip(links, listeners, strict=True))[:count]))
                return world.judge()

        yield play


class Gateway:
    """A place where a server runs, and runs again after each stop."""

    def __init__(self, world, database, listener):
        self.database = database
        self.port = port_of(listener)
        self.server = None
        self.is_killed = False
        self.requests = set()
        self.stopping = asyncio.Event()
        self._world = world
        self._listener = listener
        database.mend()

    async def keep_running(self):
        _GATEWAY.set(self)
        STALLED_UNTIL.set(lambda: self.database.stalled.until)
        while not self._world.has_ended:
            self.stopping.clear()
            self.is_killed = False
            with suppress(SetupError):  # as it would exit, if it cannot start
                await self._run_once()
            await asyncio.sleep(0.3)

    async def _run_once(self):
        world = self._world
        store = Store(self.database, world.store.folder)
        self.models = {}
        for name, urls in _URLS.items():
            runtime = upstream_runtime.UpstreamRuntime(
                UpstreamConfig(runtime="vllm", urls=urls, replay=0), store.fleet
            )
            self.models[name] = ServedModel(name, [Deployment(name, "primary", runtime)])
        server = Server(store, self.models, _CONFIG, self._listener)
        async with server._running():
            self.server = server
            watched = world.chance.choice(list(self.models.values())).deployments["primary"]
            lane = Lane([PARTITION], True, 0.5, first_seconds=world.chance.uniform(0, 2))
            server.sentinel.start([lane], only=world.chance.choice(watched.targets()))
            await self.stopping.wait()
            self.server = None
            for request in self.requests:
                request.cancel()
            await asyncio.gather(*self.requests, return_exceptions=True)

    async def ask(self, path, body, headers, patience=None):
        _GATEWAY.set(self)
        STALLED_UNTIL.set(lambda: self.database.stalled.until)
        return await over_asgi(self._app, self.port, path, body, headers, patience)

    async def _app(self, scope, receive, send):
        if self.server:
            await self.server._by_port(scope, receive, send)


class World:
    def __init__(self, store, chance):
        self.store = store
        self.chance = chance
        self.has_ended = False
        self._lost = set()  # requests whose entries a gateway had nowhere to put when it ended
        self._admin = AdminService(store, _CONFIG)
        self._keys = {name: store.tenants.add(name).secret for name in "ab"}
        self._keys["c"] = store.tenants.add("c", tokens_per_minute=10**6, concurrency=3).secret
        self._asked = {}  # by the last word of each prompt
        self._exposed = set()
        self._quarantined_at = None
        self._wrongs = set()
        self._events = Counter()

    def stand_in(self, patch):
        def new_id(prefix, sound=gateway_app.new_id):
            identifier = sound(prefix)
            if (asked := _REQUEST_IDS.get()) is not None:
                asked.id = identifier
            return identifier

        @asynccontextmanager
        async def connect(bases, keys, patience, common):
            async def send(call):
                headers = {"authorization": f"Bearer {keys[call.account]}", **common}
                _REQUEST_IDS.set(None)
                path = call.path if call.path.startswith("/") else f"/v1/{call.path}"
                asking = _GATEWAY.get().ask(path, call.body, headers, call.leave_after_seconds)
                reply, _ = await asking
                if asyncio.current_task().cancelling():  # the handler has answered it
                    raise asyncio.CancelledError
                return reply

            yield SimpleNamespace(send=send)

        def replica(worker, rank, parts, partners):
            _GATEWAY.get().on_violation = vars(_GATEWAY.get()).get("on_violation", {})
            _GATEWAY.get().on_violation[worker.url] = parts.on_violation
            return SimulatedReplica(worker, self._engines[worker.url])

        def set_aside(journal, batches, sound=Journal.set_aside):
            gateway = _GATEWAY.get()
            if gateway.is_killed or gateway.database.full:
                self._lost |= {e.details.get("id") for batch in batches for e in batch.entries}
                raise SetupError("it was killed, or the disk is full")
            self._events["set aside"] += 1
            return sound(journal, batches)

        patch.setattr(Journal, "set_aside", set_aside)
        patch.setattr(gateway_app, "new_id", new_id)
        patch.setattr("partywall.audit.http.connect", connect)
        patch.setattr(replica_set, "Worker", SimulatedWorker)
        patch.setattr(replica_set, "Replica", replica)

    async def run(self, places):
        chance = self.chance
        urls = [url for urls in _URLS.values() for url in urls]
        self._engines = {url: Engine(url, chance, self._on_prompt) for url in urls}
        self._gateways = [Gateway(self, *place) for place in places]
        running = [asyncio.create_task(gateway.keep_running()) for gateway in self._gateways]
        actions = [self._send_a_request] * 30 + [self._strike] * chance.randrange(2, 10)
        timed = [(chance.uniform(0, _SECONDS), action) for action in actions]
        if chance.random() < 0.8:
            timed += [(chance.uniform(0, 2), self._upgrade) for _ in range(2)]
            timed.append((chance.uniform(2, _SECONDS), self._find_the_leak))
        timed += [(tenth / 10, self._look_at_the_store) for tenth in range(0, 10 * _SECONDS, 4)]
        for due, action in sorted(timed, key=lambda one: one[0]):
            await asyncio.sleep(due - time.monotonic())
            action()
        for gateway in self._gateways:
            gateway.database.mend()
        await asyncio.sleep(1.2)
        self.has_ended = True
        while not all(task.done() for task in running):
            for gateway in self._gateways:
                gateway.stopping.set()
            await asyncio.wait(running, timeout=0.5)
        await asyncio.gather(*running)
        while left := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in left:
                task.cancel()
            await asyncio.wait(left)

    # What happens.

    def _send_a_request(self, gateway=None):
        chance = self.chance
        gateway = gateway or chance.choice(self._gateways)
        word = f"request{len(self._asked)}"
        model = chance.choice(["m", "m", "sound"])
        asked = SimpleNamespace(tenant=chance.choice("abc"), model=model, id=None, reply=None)
        self._asked[word] = asked
        # A long prompt is first sent to be counted.
        text = "word " * chance.choice([1, 300]) + word
        body = {"model": model, "messages": user(text), "max_tokens": 4}
        if chance.random() < 0.4:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        headers = {"authorization": f"Bearer {self._keys[asked.tenant]}"}
        patience = chance.uniform(0.01, 0.2) if chance.random() < 0.15 else None

        async def ask():
            _REQUEST_IDS.set(asked)
            try:
                asked.reply, _ = await gateway.ask("/v1/chat/completions", body, headers, patience)
            except Exception as error:
                self._wrongs.add(repr(error))

        gateway.requests.add(task := asyncio.create_task(ask()))
        task.add_done_callback(gateway.requests.discard)

    def _strike(self):
        chance = self.chance
        gateway = chance.choice(self._gateways)
        engine = chance.choice(list(self._engines.values()))
        links = [one.database for one in chance.choice([[gateway], self._gateways])]
        seconds = chance.choice([0.1, 0.5, 0.7, 1.5, 3])
        kinds = [
            "away",
            "full",
            "forgetful",
            "stalled",
            "errors",
            "engine stalls",
            "engine restarts",
        ]
        kinds += ["errors", "gateway stops", "gateway dies", "stops in an outage", "clock"]
        match kind := chance.choice(kinds):
            case "errors":
                for one in chance.choice([[engine], self._engines.values()]):
                    one.failing.begin(seconds)
            case "engine stalls":
                engine.stalled.begin(seconds)
            case "engine restarts":
                engine.down.begin(seconds)
                engine.restart(engine.build)
            case "gateway stops" | "gateway dies":
                gateway.is_killed |= kind == "gateway dies"
                gateway.database.away.begin(0.25 if gateway.is_killed else 0)
                gateway.stopping.set()
            case "stops in an outage":  # with replies under way, which is rare by chance alone
                for _ in range(3):
                    self._send_a_request(gateway)
                spell = getattr(gateway.database, chance.choice(kinds[:4]))
                later = asyncio.get_running_loop().call_later
                later(chance.uniform(0.02, 0.1), spell.begin, seconds)
                later(chance.uniform(0.1, 0.4), gateway.stopping.set)
            case "clock":
                asyncio.get_running_loop().wall_offset += chance.choice([-7200, -3, 3, 7200])
            case _:
                for link in links:
                    getattr(link, kind).begin(seconds)
        self._events[kind] += 1

    def _upgrade(self):
        self._engines[self.chance.choice(_URLS["m"])].restart("bad")

    def _find_the_leak(self):
        """Beside the sentinel: a guard does, or an outsider tells the operator."""
        gateway = self.chance.choice(self._gateways)
        url = next(url for url in _URLS["m"] if self._engines[url].build == "bad")
        if gateway.server and self.chance.random() < 0.7:
            gateway.on_violation[url](Violation("A check failed.", url))
        elif "bad" in self._admin.models().get("m", {}).get("builds", []):
            self._admin.open_incident("m", "It was reported.", None)
            self._look_at_the_store()

    def _look_at_the_store(self):
        if self._quarantined_at is None and self.store.models.settings("m").quarantined:
            self._quarantined_at = time.monotonic()

    # What must hold.

    def _on_prompt(self, engine, last_word):
        if (asked := self._asked.get(last_word)) is None:
            return
        if engine.build == "bad":
            self._exposed.add((asked.tenant, asked.id))
        since = self._quarantined_at if asked.model == "m" else None
        has_heard = _GATEWAY.get().models[asked.model].state_of("primary") is not State.ACTIVE
        if has_heard or (since is not None and time.monotonic() > since + _SECONDS_TO_OBEY):
            self._wrongs.add("a prompt was sent after a quarantine")

    def judge(self):
        store = self.store
        store.new_journal()  # as the next gateway to start would
        check_ledger(store.ledger, [store.ledger.public_key], None)
        leaks = any(engine.build == "bad" for engine in self._engines.values())
        for incident in store.models.incidents():
            self._events[f"found by {incident.details['detector']}"] += 1
            if incident.model == "sound" or not leaks:
                self._wrongs.add("a healthy model was quarantined")
                continue
            with self._admin.incident_report(incident.id) as report:
                named = {(t["tenant"], i) for t in report["tenants"] for i in t["may_have_leaked"]}
            if self._exposed - named:
                self._wrongs.add("an exposed tenant was left out")
        self._judge_the_charges()
        return SimpleNamespace(events=self._events, wrongs=self._wrongs, head=store.ledger.head())

    def _judge_the_charges(self):
        kinds = defaultdict(list)
        charged = Counter()
        for entry in self.store.ledger.entries():
            facts = entry.details
            if entry.kind in ("response", "withheld") or (
                entry.kind == "request" and facts["model"]
            ):
                kinds[facts["id"]].append(entry.kind)
                charged[facts["id"]] += facts.get("charged", 0) - facts.get("refunded", 0)
        owed = Counter()
        is_right = True
        for asked in self._asked.values():
            reply = asked.reply
            entries = kinds[asked.id]
            owed[asked.tenant] += charged[asked.id]
            self._events["withheld"] += "withheld" in entries
            is_right &= entries == _ENTRIES[: len(entries)]
            if reply and reply.ok:
                self._events["answered"] += 1
                if charged[asked.id] != reply.prompt_tokens + reply.completion_tokens:
                    self._wrongs.add("an answer was not charged in full")
            elif asked.id in self._lost:
                self._events["unanswered, and lost with its gateway"] += 1
            elif entries == ["request"]:
                self._wrongs.add("a request was never settled")
            elif reply and reply.status >= 500 and charged[asked.id]:
                self._wrongs.add("an error was charged")
        billed = Counter()
        for row in usage_rows(self.store):
            billed[row["tenant"]] += row["prompt_tokens"] + row["completion_tokens"]
        if not is_right or billed != owed:
            self._wrongs.add("a request was charged other than once")
