"""Renders pages and serves their assets. Every URL in a page is relative, for a proxy's prefix."""

import hashlib
import json
from urllib.parse import quote, urlencode

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route
from starlette.staticfiles import StaticFiles

from partywall.json_values import Json
from partywall.web.charts import bar_chart

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "cache-control": "no-store",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}


class PageRenderer:
    def __init__(self, package: str) -> None:
        """That package's templates extend the ones here."""
        loaders = [jinja2.PackageLoader(one) for one in (package, "partywall.web")]
        self.templates = jinja2.Environment(
            loader=jinja2.ChoiceLoader(loaders),
            autoescape=True,
            auto_reload=False,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self.templates.globals |= {"link": link, "bar_chart": bar_chart}
        self.templates.filters |= {
            "digest": lambda text: hashlib.sha256(ascii(text).encode()).hexdigest()[:12],
            "number": lambda count: f"{count:,}",
            "segment": lambda text: quote(text, safe=""),
            "as_text": lambda one: one if isinstance(one, str) else json.dumps(one),
        }

    def page(self, template: str, facts: Json, status: int = 200) -> Response:
        text = self.templates.get_template(template).render(facts)
        return HTMLResponse(text.encode(errors="replace"), status, _HEADERS)


def link(page: str, **query: object) -> str:
    given = urlencode({name: value for name, value in query.items() if value}, errors="replace")
    return f"{page}?{given}" if given else page


def assets_at(path: str) -> Route:
    files = StaticFiles(packages=[("partywall.web", "static")])

    async def answer(request: Request) -> Response:
        response = await files.get_response(request.path_params["name"], request.scope)
        # It is asked for again each time, so that an upgrade shows at once.
        response.headers.update(_HEADERS | {"cache-control": "no-cache"})
        return response

    return Route(f"{path}/{{name}}", answer)
