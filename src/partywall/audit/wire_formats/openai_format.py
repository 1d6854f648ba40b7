"""OpenAI's chat completions, as most providers serve them and as Azure does."""

import re
from typing import Any
from urllib.parse import quote

from yarl import URL

from partywall.audit import reply_fields
from partywall.audit.calls import BEARER, CHAT, TEXT, Call, Reply
from partywall.audit.wire_formats.wire_format import WireFormat, WireRequest, below, with_path

_AZURE_HOST = re.compile(r"\.(openai|cognitiveservices|services\.ai)\.azure\.(com|us|cn)$")
_AZURE_KEY = "api-key"
_AZURE_VERSION = "api-version"
_DEPLOYMENT = re.compile(r"(?<=/openai)/deployments/[^/]+$")


def _is_azure(url: URL) -> bool:
    by_host = _AZURE_HOST.search(url.host or "")
    return bool(by_host or _AZURE_VERSION in url.query or _DEPLOYMENT.search(url.raw_path))


class OpenAiFormat(WireFormat):
    name = "openai"

    def base_of(self, url: URL) -> URL:
        path = url.raw_path.rstrip("/").removesuffix(f"/{CHAT}").removesuffix("/responses")
        if _is_azure(url) and path in ("", "/openai"):  # the resource's endpoint alone
            deployment = f"/openai/deployments/{quote(self.model, safe='')}"
            path = deployment if _AZURE_VERSION in url.query else "/openai/v1"
        return with_path(url, path)

    def key_headers(self, base: URL) -> tuple[str, ...]:
        # Azure takes a bearer token from Entra ID, and is often behind a name of the customer's.
        return (_AZURE_KEY, BEARER) if _is_azure(base) else (BEARER, _AZURE_KEY)

    def url_advice(self, base: URL) -> str:
        if _DEPLOYMENT.search(base.raw_path):
            return f"the URL names the deployment, and ends in ?{_AZURE_VERSION}=VERSION"
        return f"--base-url ends where /{CHAT} begins, often in /v1"

    def request(self, base: URL, call: Call) -> WireRequest:
        if call.body is None or call.path not in (CHAT, TEXT):  # Azure has these by resource
            base = with_path(base, _DEPLOYMENT.sub("", base.raw_path))
        return WireRequest(below(base, call.path), call.body)

    def absorb(self, reply: Reply, document: Any) -> bool:
        return reply_fields.absorb(reply, document)
