"""Sessions turns a credential into a cookie, for the console.

The cookie is signed with a secret made from admin.key, and holds no key. So it outlasts a restart,
works on every gateway that has that file, and needs no store while the database is away. The store
only lists the sessions that were ended early.

A browser sends a cookie to every port of its host. So a change also needs the session's proof,
which is given once, and kept where only the console's own origin can read it.
"""

import asyncio
import hashlib
import hmac
import re
import secrets
import time
from contextlib import suppress

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from partywall.admin.service import AdminService
from partywall.console.admin_api import body_of
from partywall.console.credentials import AdminRole, ConsoleSession, Operator, Operators
from partywall.errors import RequestError, SetupError
from partywall.gateway.exchange import FACTS
from partywall.gateway.tenant_cache import TenantCache
from partywall.patience import patience

_SECONDS_SIGNED_IN = 12 * 3600
_SECONDS_TO_SAVE = 3
_COOKIE = re.compile(r"([\w.]+)~([0-9a-f]{32})~(\d{1,12})~([0-9a-f]{64})", re.ASCII)
_MOST_BODY_BYTES = 4096
_NO_STORE = {"cache-control": "no-store"}


class Sessions:
    def __init__(self, operators: Operators, tenants: TenantCache, admin: AdminService) -> None:
        self._operators = operators
        self._tenants = tenants
        self._admin = admin
        self._secret = operators.key_files[AdminRole.ADMIN].encode()
        self._key_files = {role.key_file: role for role in AdminRole}
        self._unsaved_sign_outs: set[str] = set()

    async def sign_in(self, request: Request) -> Response:
        key = (await body_of(request, _MOST_BODY_BYTES)).get("key")
        is_text = isinstance(key, str) and key.isascii()
        if not (is_text and (operator := await self._operators.with_key(str(key).strip()))):
            hint = " A customer's key signs in at /account, on the API's port."
            text = "This key is not valid here." + hint * str(key).startswith("pw_")
            raise RequestError(text, status=401, code="invalid_credential")
        request.scope.get(FACTS, {})["by"] = operator.name
        if operator.role < AdminRole.VIEWER:
            text = "This key can only read /metrics. Give one whose role is viewer or admin."
            raise RequestError(text, status=403, code="wrong_role")
        parts = [operator.holder, secrets.token_hex(16), str(int(time.time()) + _SECONDS_SIGNED_IN)]
        response = JSONResponse({"proof": self._signed("proof", *parts)}, headers=_NO_STORE)
        response.set_cookie(
            self._cookie_name(request),
            "~".join([*parts, self._signed("cookie", *parts)]),
            max_age=_SECONDS_SIGNED_IN,
            # Behind a proxy, only the browser knows the scheme.
            secure=request.headers.get("origin", "").startswith("https:"),
            httponly=True,
        )
        return response

    async def sign_out(self, request: Request) -> Response:
        operator = await self.operator_in(request)
        if operator and (session := operator.session):
            self._unsaved_sign_outs.add(session.id)
            with suppress(SetupError, TimeoutError):  # then only this gateway knows of it
                async with patience(_SECONDS_TO_SAVE):
                    await asyncio.to_thread(self._admin.sign_out, session.id, session.expires)
                    if await self._tenants.is_current(within=0):
                        self._unsaved_sign_outs.discard(session.id)
        response = JSONResponse({}, headers=_NO_STORE)
        response.delete_cookie(self._cookie_name(request), httponly=True)
        return response

    async def operator_in(self, request: Request) -> Operator | None:
        """Raises RequestError if its credential cannot be checked."""
        if not (found := _COOKIE.fullmatch(request.cookies.get(self._cookie_name(request), ""))):
            return None
        *parts, signature = found.groups()
        holder, identity, expires = parts
        if not hmac.compare_digest(signature, self._signed("cookie", *parts)):
            return None
        has_ended = identity in self._unsaved_sign_outs or self._tenants.has_signed_out(identity)
        if has_ended or int(expires) <= time.time():
            return None
        if role := self._key_files.get(holder):
            name = holder
        elif credential := await self._tenants.credential_by_id(holder):
            name = credential.name
            role = AdminRole[credential.role.upper()]
        else:
            return None
        session = ConsoleSession(identity, int(expires), self._signed("proof", *parts))
        return Operator(name, role, self._signed("retries", *parts), False, holder, session)

    def _signed(self, purpose: str, holder: str, *rest: str) -> str:
        """Replacing a key file ends its sessions."""
        role = self._key_files.get(holder)
        text = " ".join([purpose, holder, *rest, self._operators.key_files[role] if role else ""])
        return hmac.new(self._secret, text.encode(), "sha256").hexdigest()

    def _cookie_name(self, request: Request) -> str:
        """Consoles on two ports of one host must not overwrite each other's."""
        host = request.headers.get("host", "").encode()
        return f"partywall-{hashlib.sha256(host).hexdigest()[:8]}"
