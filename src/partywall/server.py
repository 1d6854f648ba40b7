"""Server is one gateway. Its parts are all put together here, and started and stopped in order."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import uvicorn
import uvloop
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from partywall.account.account_routes import AccountRoutes
from partywall.admin.service import AdminService, OwnGateway
from partywall.config import Config
from partywall.console.console_app import ConsoleApp
from partywall.console.credentials import AdminRole, Operators
from partywall.console.gateway_view import GatewayView
from partywall.console.status_reader import StatusReader
from partywall.errors import SetupError
from partywall.gateway.access_log import AccessLog
from partywall.gateway.body_reader import BodyReader
from partywall.gateway.budgets import Budgets
from partywall.gateway.connections import impatient_protocol
from partywall.gateway.gate import Gate
from partywall.gateway.gateway_app import GatewayApp
from partywall.gateway.meter import Meter
from partywall.gateway.pipeline import RequestPipeline
from partywall.gateway.quotas import Quotas
from partywall.gateway.recorder import Recorder
from partywall.gateway.reply_checks import ReplyChecks
from partywall.gateway.routing import Catalog
from partywall.gateway.tenant_cache import TenantCache
from partywall.json_values import Json
from partywall.lifecycle.deployment import Deployment, Finding, Suspicion, Target
from partywall.lifecycle.descriptions import without_passing_counts
from partywall.lifecycle.reloader import Origin, Reloader, ReloadResult
from partywall.lifecycle.running_deployments import RunningDeployments
from partywall.lifecycle.served_model import ServedModel
from partywall.listeners import BACKLOG, port_of, url_of, with_duplicates
from partywall.runtimes.protocol import Violation
from partywall.store.database import StoreError
from partywall.store.fleet import SECONDS_BETWEEN_REPORTS
from partywall.store.key_files import secret_in
from partywall.store.store import Store
from partywall.store.tenant_store import Snapshot
from partywall.supervisor import Supervisor
from partywall.watch.alerts import Alerts
from partywall.watch.bulletins import Bulletins
from partywall.watch.containment import Containment
from partywall.watch.prober import Prober
from partywall.watch.sentinel import Sentinel, lanes_within
from partywall.watch.suspicions import Suspicions

_SECONDS_TO_DRAIN = 30
_SECONDS_TO_SETTLE = 3
_SECONDS_BETWEEN_LOOKS = 0.4


class Server:
    def __init__(
        self,
        store: Store,
        models: Mapping[str, ServedModel],
        config: Config,
        listener: socket.socket,
        admin_listener: socket.socket | None = None,
        middleware: Callable[[ASGIApp], ASGIApp] = lambda app: app,
        origin: Origin | None = None,
    ) -> None:
        """The lab plants a fault before the API port with `middleware`. A reload needs `origin`."""
        self._store = store
        self._config = config
        self._loader = origin.loader if origin else None
        self._snapshot: Snapshot | None = None
        self._listeners = [listener, admin_listener] if admin_listener else [listener]
        self._api_port = port_of(listener)
        self._name = f"{socket.gethostname()}:{self._api_port}"
        self._tasks = Supervisor()
        own = OwnGateway(self._reload_from_a_thread if origin else None, self._status_from_a_thread)
        self.admin = AdminService(store, config, own)

        catalog = Catalog(models, config.prices())
        self._models = catalog.models
        webhook_key = secret_in(store.folder, "webhook.key")
        alerts = Alerts(config.webhook, webhook_key, self._tasks, store.fleet.is_first_to_alert)
        self._alerts = alerts
        self._bulletins = Bulletins(self._models, alerts, self._name)
        store.fleet.publish_key(store.receipt_key.public)
        recorder = Recorder(store.new_journal(), self._name)
        self.pipeline = RequestPipeline(
            tenants=TenantCache(store.tenants, self._obey),
            bodies=BodyReader(config.client_timeout),
            catalog=catalog,
            recorder=recorder,
            quotas=Quotas(store.allowances, self._name),
            budgets=Budgets(store.usage, config.budget_alert, self._bulletins.on_threshold),
            checks=ReplyChecks(catalog, recorder, self._report),
            meter=Meter(),
            receipt_key=store.receipt_key.loaded,
        )
        self._access_log = AccessLog(config.access_log, self.pipeline.meter.count_response)

        last_pass: dict[tuple[str, str], float] = {}
        account = AccountRoutes(store, self.admin, self.pipeline, last_pass)
        api = GatewayApp(self.pipeline, account.routes(), account.page_routes())
        self._gate = Gate(middleware(api))
        self._gate_for_pages = CORSMiddleware(
            self._gate,
            allow_origins=config.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["*"],  # this holds only because there are no cookies
        )
        url = f"{url_of(listener)}/v1"
        prober = Prober(self.pipeline.tenants, self.pipeline.checks, url, self._gate.pass_headers)
        self._suspicions = Suspicions(recorder, alerts, self._tasks, self._report)
        self._containment = Containment(
            self.pipeline,
            store.models,
            self._gate,
            prober,
            self._suspicions,
            alerts,
            self._tasks,
            self._name,
        )
        self.sentinel = Sentinel(
            self._models, prober, alerts, self._tasks, self._containment.report_probe, last_pass
        )

        self._deployments = RunningDeployments(
            self._models, self._tasks, self._report_violation, self._forget
        )
        self.reloader = origin and Reloader(
            origin, self._models, self._deployments, self._use, self._record_reload
        )

        self._view = GatewayView(
            self._name,
            self.pipeline,
            self._gate,
            self.sentinel,
            self._containment.probes,
            self._tasks,
            self.reloader,
        )
        self._could_publish = True
        self._status = StatusReader(self._view, self.admin, lambda: self._could_publish)
        keys = {role: secret_in(store.folder, role.key_file) for role in AdminRole}
        operators = Operators(keys, self.pipeline.tenants.credential_with)
        self._console_app = ConsoleApp(operators, self.admin, self._view, self._status)
        self._http = uvicorn.Server(self._http_config())

    def run(
        self, on_start: Callable[[], object], on_drained: Callable[[], object] = lambda: None
    ) -> None:
        """Until SIGINT or SIGTERM, after which requests under way get time to end."""

        async def serve() -> None:
            async with self._running():
                on_start()
                try:
                    await self._http.serve(with_duplicates(self._listeners))
                finally:
                    on_drained()
                    # uvicorn has only cancelled them. Each must yet be settled, and answered.
                    if cut := self._http.server_state.tasks:
                        await asyncio.wait(cut, timeout=_SECONDS_TO_SETTLE)

        uvloop.run(serve())

    def stop(self) -> None:
        """Ends `run` as a signal would. Any thread may call it."""
        self._http.should_exit = True

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        pipeline = self.pipeline
        self._loop = asyncio.get_running_loop()
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._deployments.stop_all)
            await self._start_the_deployments()
            # On the way out these run from the last to the first.
            stack.push_async_callback(self._publish, None)
            stack.push_async_callback(pipeline.recorder.flush)
            stack.push_async_callback(self._tasks.stop)
            stack.push_async_callback(pipeline.checks.stop)

            # A quarantine from before a restart must hold from the first request.
            await pipeline.tenants.is_current()
            # Or else a command would take a gateway that already answers for a stopped one.
            await self._publish(self._view.describe_models())
            self.sentinel.start(lanes_within(self._config.sentinel))
            self._tasks.start("reading tenants", pipeline.tenants.keep_current)
            self._tasks.start("writing the ledger", pipeline.recorder.keep_writing)
            self._tasks.start("writing quotas", pipeline.quotas.keep_writing)
            self._tasks.start("writing keys' last uses", self._keep_noting_uses)
            self._tasks.start("watching replicas", self._bulletins.keep_watching_replicas)
            self._pruning = self._tasks.start("pruning the ledger", self._keep_pruning)
            self._tasks.start("publishing models' states", self._keep_publishing)
            if self.reloader:
                self._tasks.start("reloading", self.reloader.keep_reloading)
                self._tasks.start("draining", self._deployments.keep_handing_over)
            yield

    async def _start_the_deployments(self) -> None:
        for model in self._models.values():
            for deployment in model.running():
                await self._deployments.start(deployment)

    def _obey(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._containment.obey(snapshot)
        self._bulletins.on_settings(snapshot.models)
        for model in self._models.values():
            for deployment in model.running():
                deployment.runtime.set_tenants(snapshot.tenants)

    def _use(self, config: Config) -> None:
        """The last step of a reload. What it has added is under any quarantine from here on."""
        before = self._config
        self._config = config
        if self._snapshot:
            self._obey(self._snapshot)
        self.admin.use(config)
        self._alerts.url = config.webhook
        self._access_log.is_on = config.access_log
        self.pipeline.budgets.alert_at = config.budget_alert
        self.pipeline.catalog.prices = config.prices()
        if config.sentinel != before.sentinel:
            self.sentinel.stop()
            self.sentinel.start(lanes_within(config.sentinel))
        if config.retention_days != before.retention_days:
            self._pruning.cancel()
            self._pruning = self._tasks.start("pruning the ledger", self._keep_pruning)
        self._tasks.start("recording the caches' sizes", self._record_pools)

    def _reload_from_a_thread(self, by: str) -> Json:
        return asyncio.run_coroutine_threadsafe(self._view.reload(by), self._loop).result()

    def _status_from_a_thread(self) -> Json:
        return asyncio.run_coroutine_threadsafe(self._status.describe(), self._loop).result()

    def _record_reload(self, result: ReloadResult) -> None:
        self.pipeline.recorder.note("reload", gateway=self._name, **result.to_json())

    def _forget(self, deployment: Deployment) -> None:
        assert self._loader is not None
        self.pipeline.checks.forget(deployment)
        self._loader.release(deployment)
        self._tasks.start("recording the caches' sizes", self._record_pools)

    async def _record_pools(self) -> None:
        while self._loader:
            with suppress(StoreError):  # the tenant cache logs it
                await asyncio.to_thread(self._loader.record_pools)
                return
            await asyncio.sleep(SECONDS_BETWEEN_REPORTS)

    def _report(self, found: Finding | Suspicion) -> None:
        if isinstance(found, Suspicion):
            self._suspicions.add(found)
        else:
            self._containment.report(found)

    def _report_violation(self, deployment: Deployment, violation: Violation) -> None:
        summary, replica, shape = violation
        evidence = {"shape": shape._asdict()} if shape else {}
        self._report(Finding(Target(deployment, replica), "violation", summary, evidence))

    async def _keep_pruning(self) -> None:
        while days := self._config.retention_days:
            with suppress(SetupError):  # the recorder logs it
                prune = partial(self._store.ledger.prune_some, time.time() - days * 86_400)
                while await asyncio.to_thread(prune):  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
            await asyncio.sleep(3600)

    async def _keep_noting_uses(self) -> None:
        tenants = self.pipeline.tenants
        while True:
            await asyncio.sleep(1)
            if uses := dict(tenants.unwritten_uses):
                with suppress(StoreError):  # the tenant cache logs it
                    await asyncio.to_thread(self._store.keys.note_uses, uses)
                    tenants.unwritten_uses = dict(tenants.unwritten_uses.items() - uses.items())

    async def _keep_publishing(self) -> None:
        """This is how the commands learn each model's state, and that this gateway is alive."""
        published = None
        due = 0.0
        while True:
            models = self._view.describe_models()
            news = without_passing_counts(models)
            if (news != published or time.monotonic() >= due) and await self._publish(models):
                published = news
                due = time.monotonic() + SECONDS_BETWEEN_REPORTS
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)

    async def _publish(self, models: list[Json] | None) -> bool:
        try:
            await asyncio.to_thread(self._store.fleet.report, self._name, models)
        except StoreError:  # the tenant cache logs it
            self._could_publish = False
        else:
            self._could_publish = True
        return self._could_publish

    async def _by_port(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["server"][1] != self._api_port:
            await self._access_log.around(self._console_app, "admin", scope, receive, send)
        elif self._gate.is_a_probe(scope):
            await self._gate(scope, receive, send)
        else:
            is_from_a_page = any(name == b"origin" for name, _ in scope["headers"])
            app = self._gate_for_pages if is_from_a_page else self._gate
            await self._access_log.around(app, "api", scope, receive, send)

    def _http_config(self) -> uvicorn.Config:
        return uvicorn.Config(
            self._by_port,
            interface="asgi3",
            http=impatient_protocol(self._config.client_timeout),
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=BACKLOG,
            # Longer than clients keep a connection, so that they never send into a closing one.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=_SECONDS_TO_DRAIN,
        )
