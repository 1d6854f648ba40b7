"""AccountRoutes answers for the key's own tenant, by its id: no route takes another's name.

They work for a tenant that is suspended or over its budget. Nothing in an answer moves with another
tenant's traffic.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from partywall.admin.apart import ProcessesApart
from partywall.admin.operations import OPERATIONS
from partywall.admin.operations.inputs import Input, Paging, checked
from partywall.admin.operations.operation import Document, Listing
from partywall.admin.operations.record_operations import OwnEvidence, OwnStatement, OwnUsage
from partywall.admin.over_http import query_of, response_for
from partywall.admin.records import notice_record
from partywall.admin.service import AdminService
from partywall.errors import InvalidFieldError, NotFoundError, RequestError, SetupError
from partywall.evidence_file import JSON_LINES
from partywall.gateway.apis.api_adapter import bearer_token
from partywall.gateway.openapi import OwnRoute
from partywall.gateway.pipeline import RequestPipeline
from partywall.gateway.response_writer import json_response
from partywall.gateway.tenant_cache import Caller
from partywall.json_values import Json
from partywall.money import FREE
from partywall.runtimes.in_flight import InFlight
from partywall.runtimes.tenant_executor import TenantExecutor
from partywall.store.notice_store import REQUESTS_IN_A_PART, Notice
from partywall.store.store import Store
from partywall.times import start_of_the_hour, timestamp
from partywall.web.charts import month_of_usage
from partywall.web.rendering import PageRenderer, assets_at

_MOST_AT_ONCE = 16
_SHARE_OF_A_CORE = 0.1
_SECONDS_KEYS_ARE_KEPT = 1
# Each reads a month of the ledger. A year's may be fetched at once.
_SECONDS_BETWEEN_EXPORTS = 60
_SECONDS_OF_CREDIT = 11 * _SECONDS_BETWEEN_EXPORTS
_OTHER_TYPES = {"/statement": ["text/csv"], "/evidence": [JSON_LINES]}

_Answer = Callable[[Caller, Json], Awaitable[Response]]


class RequestsWanted(Input):
    id: str
    cursor: int = Field(default=0, ge=0, lt=2**31)


class AccountRoutes:
    def __init__(
        self,
        store: Store,
        admin: AdminService,
        pipeline: RequestPipeline,
        last_pass: Mapping[tuple[str, str], float],
    ) -> None:
        """`last_pass` is the sentinel's."""
        self._store = store
        self._admin = admin
        self._pipeline = pipeline
        self._last_pass = last_pass
        self._executor = TenantExecutor(_SHARE_OF_A_CORE)
        self._at_once = InFlight(_MOST_AT_ONCE, "requests about its account")
        self._exports = InFlight(1, "export of evidence")
        self._exports_paid_by: dict[str, float] = {}  # by a tenant's id
        self._apart = ProcessesApart(at_once=1)
        self._renderer = PageRenderer("partywall.account")
        self._signing_keys: dict[str, int] = {}
        self._keys_read = -math.inf
        self._reading_keys = asyncio.Lock()

    def routes(self) -> list[OwnRoute]:
        answers: list[tuple[str, _Answer, type[Input]]] = [
            ("", self._account, Input),
            ("/keys", self._keys, Paging),
            ("/usage", self._usage, OwnUsage),
            ("/statement", self._statement, OwnStatement),
            ("/notices", self._notices, Paging),
            ("/notices/{id}/requests", self._requests, RequestsWanted),
            ("/evidence", self._evidence, OwnEvidence),
        ]
        keyed = [
            OwnRoute(
                f"/v1/account{path}",
                partial(self._own, one, takes),
                one.__doc__,
                takes,
                _OTHER_TYPES.get(path, ()),
            )
            for path, one, takes in answers
        ]
        return [*keyed, OwnRoute("/.well-known/partywall.json", self._well_known)]

    def page_routes(self) -> list[Route]:
        return [Route("/account", self._page), assets_at("/account/assets")]

    async def _page(self, request: Request) -> Response:
        """It has no cookie. Its script asks for it again, with the key."""
        if bearer_token(request.headers) is None:
            return self._renderer.page("account.html", {})
        month = request.query_params.get("month")
        return await self._as_the_caller(
            self._own_page, OwnEvidence, request, {"month": month} if month else {}
        )

    async def _own_page(self, caller: Caller, fields: Json) -> Response:
        month = checked(OwnEvidence, fields).month
        read_the_account = self._account_reader(caller)

        def read() -> Response:
            identity = caller.tenant.id
            days = self._admin.daily_usage(identity, month.first_day, month.last_day)
            published = sorted(self._store.notices.of(identity), key=lambda one: one.published)
            # A later notice of an incident replaces the earlier.
            notices = {one.incident: notice_record(one, caller.tenant.name) for one in published}
            facts = {
                "account": read_the_account(),
                "usage": month_of_usage(month, map(dict, days)),
                "statement": self._admin.statement(month, identity, "model"),
                "notices": list(notices.values())[::-1],
            }
            return self._renderer.page("account.html", facts)

        return await self._read(caller, read)

    async def _own(self, answer: _Answer, takes: type[Input], request: Request) -> Response:
        fields = query_of(request) | request.path_params
        return await self._as_the_caller(answer, takes, request, fields)

    async def _as_the_caller(
        self, answer: _Answer, takes: type[Input], request: Request, fields: Json
    ) -> Response:
        tenants = self._pipeline.tenants
        caller = await tenants.authenticate(bearer_token(request.headers), request.scope)
        try:
            checked(takes, fields)  # which refuses any field that would name a tenant
            with self._at_once.counting(caller.tenant.id, 1):
                return await answer(caller, fields)
        except InvalidFieldError as error:
            message = f"Invalid `{error.field}`: {error.reason}."
            raise RequestError(message, param=error.field, code="invalid_value") from None
        except NotFoundError:
            raise RequestError(
                "This account has none such.", status=404, code="not_found"
            ) from None
        except SetupError:  # its words are for the operator
            message = "This cannot be read at the moment."
            raise RequestError(message, status=503, code="store_unavailable") from None

    async def _read(
        self, caller: Caller, read: Callable[[], Json | Document | Response]
    ) -> Response:
        def as_its_own() -> Response:
            answer = read()
            # Its name may have gone to another since its key was checked.
            if self._store.tenants.named(caller.tenant.name).id != caller.tenant.id:
                raise NotFoundError
            return answer if isinstance(answer, Response) else response_for(answer)

        return await self._executor.run(caller.tenant.id, as_its_own)

    async def _account(self, caller: Caller, fields: Json) -> Response:
        """Show the tenant's settings, spend and keys, and each model's protection and price."""
        return await self._read(caller, self._account_reader(caller))

    def _account_reader(self, caller: Caller) -> Callable[[], Json]:
        """The models are read now, on the event loop, and the store when it is called."""
        models = [self._model(card.name) for card in self._pipeline.catalog.cards(caller)]

        def read() -> Json:
            name = caller.tenant.name
            more = {"key_id": caller.key_id, "keys": self._admin.keys(name), "models": models}
            return {**self._admin.tenant(name), **more}

        return read

    def _model(self, name: str) -> Json:
        catalog = self._pipeline.catalog
        model = catalog.models[name]
        # The sentinel slows down under load, so a finer time would be a gauge of it.
        passed = self._last_pass.get((name, model.role))
        return {
            "name": name,
            "task": model.deployments[model.role].task,
            "state": model.availability,
            "protection": model.deployments[model.role].runtime.status().protection,
            "last_check": timestamp(passed and start_of_the_hour(passed)),
            "price": catalog.prices.get(name, FREE)._asdict(),
        }

    async def _keys(self, caller: Caller, fields: Json) -> Response:
        """List the tenant's keys."""
        return await self._by_operation(caller, "list_keys", fields | {"name": caller.tenant.name})

    async def _usage(self, caller: Caller, fields: Json) -> Response:
        """List the tenant's requests, tokens and cost, by day and model."""
        return await self._by_operation(caller, "usage", fields | {"tenant": caller.tenant.id})

    async def _statement(self, caller: Caller, fields: Json) -> Response:
        """Give the tenant's costs for a month, by model or by key."""
        return await self._by_operation(caller, "statement", fields | {"tenant": caller.tenant.id})

    async def _by_operation(self, caller: Caller, name: str, fields: Json) -> Response:
        return await self._read(caller, partial(OPERATIONS[name].answer, self._admin, fields))

    async def _notices(self, caller: Caller, fields: Json) -> Response:
        """List the notices of incidents that have been published to the tenant."""

        def read() -> Json:
            notices = {one.id: one for one in self._store.notices.of(caller.tenant.id)}
            records = (notice_record(one, caller.tenant.name) for one in notices.values())
            page = Listing.sorted_by(records, "published", "id").page(checked(Paging, fields))
            for record in page["data"]:
                first = self._page_of_requests(notices[record["id"]], 0)
                record |= {"requests": first["data"], "requests_next": first["next"]}
            return page

        return await self._read(caller, read)

    async def _requests(self, caller: Caller, fields: Json) -> Response:
        """List the requests that a notice is about."""
        given = checked(RequestsWanted, fields)

        def read() -> Json:
            for notice in self._store.notices.of(caller.tenant.id):
                if notice.id == given.id:
                    return self._page_of_requests(notice, given.cursor)
            raise NotFoundError

        return await self._read(caller, read)

    def _page_of_requests(self, notice: Notice, part: int) -> Json:
        has_more = (part + 1) * REQUESTS_IN_A_PART < notice.requests
        data = self._store.notices.requests_in(notice, part)
        return {"data": data, "next": str(part + 1) if has_more else None}

    async def _evidence(self, caller: Caller, fields: Json) -> Response:
        """Give a month's evidence, as one signed file."""
        own = fields | {"name": caller.tenant.id}
        with self._exports.counting(caller.tenant.id, 1):
            paid_by = max(self._exports_paid_by.get(caller.tenant.id, 0), time.monotonic())
            if (wait := paid_by - time.monotonic() - _SECONDS_OF_CREDIT) > 0:
                message = "This tenant has made too many exports of late."
                raise RequestError(
                    message, status=429, code="rate_limit_exceeded", retry_after=wait
                )
            # A fixed price, since the time that one takes grows with other tenants' traffic.
            self._exports_paid_by[caller.tenant.id] = paid_by + _SECONDS_BETWEEN_EXPORTS
            return response_for(await self._apart.run(self._admin, OPERATIONS["evidence"], own))

    async def _well_known(self, request: Request) -> Response:
        """List the public keys that sign receipts and evidence, past ones included."""
        async with self._reading_keys:  # it needs no key, so it must cost the store little
            if time.monotonic() > self._keys_read + _SECONDS_KEYS_ARE_KEPT:
                with suppress(SetupError):  # the tenant cache logs it
                    self._signing_keys = await asyncio.to_thread(self._store.fleet.signing_keys)
                self._keys_read = time.monotonic()
        current = self._pipeline.receipt_key.public
        keys = [
            {
                "key": key,
                "algorithm": "Ed25519",
                "since": timestamp(since),
                "current": key == current,
            }
            for key, since in ({current: None} | self._signing_keys).items()
        ]
        return json_response({"keys": keys})
