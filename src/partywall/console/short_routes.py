"""`POST /quarantine`, `/restore` and `/reload`, which take a query and answer in words."""

import asyncio

from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from partywall.admin.restore import describe_restore
from partywall.admin.service import Actor, AdminService
from partywall.console.gateway_view import GatewayView


def short_route(service: AdminService, view: GatewayView) -> Route:
    async def act(request: Request) -> Response:
        admin = service.acting_as(Actor(request.user.name))
        action = request.path_params["action"]
        if action == "reload" and view.reloader:
            reloaded = await view.reload(request.user.name)
            return JSONResponse(reloaded, 409 if reloaded["cause"] else 200)
        name = request.query_params.get("model", "")
        known = any(model.name == name for model in view.models())
        if not known or action not in ("quarantine", "restore"):
            return PlainTextResponse("There is no such model or action.", 404)
        if action == "quarantine":
            role = await asyncio.to_thread(admin.quarantine_model, name)
            return PlainTextResponse(f"The {role} runtime of {name} is quarantined.")
        result = await asyncio.to_thread(admin.restore_model, name)
        return PlainTextResponse(describe_restore(result), 200 if result["restored"] else 409)

    return Route("/{action}", act, methods=["POST"])
