"""The public Python interface. Nothing else in the package is."""

import asyncio
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from partywall.errors import SetupError

__all__ = ["SetupError", "audit", "verify"]


def audit(
    base_url: str,
    model: str,
    key_a: str,
    key_b: str,
    *,
    base_url_b: str | None = None,
    probes: Iterable[str] | None = None,
    own_server: bool = False,
    context: int | None = None,
    max_requests: int | None = None,
    max_tokens: int | None = None,
    timeout: int = 300,
) -> dict[str, Any]:
    """Does what `partywall audit --yes --json` does, and returns what that prints.

    Raises SetupError if the endpoint cannot be audited at all.
    """
    from partywall.audit.http import connect
    from partywall.audit.runner import Audit, make_plan, make_target, require_at_least

    require_at_least(1, timeout=timeout)
    target = make_target(base_url, base_url_b, {"key_a": key_a, "key_b": key_b})
    plan = make_plan(
        model,
        probes=probes,
        own_server=own_server,
        context=context,
        max_requests=max_requests,
        max_tokens=max_tokens,
    )

    async def run() -> dict[str, Any]:
        async with connect(target.urls, target.keys, timeout) as transport:
            return (await Audit(plan, target.shown).run(transport)).to_json()

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # as in a notebook
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, run()).result()
    return asyncio.run(run())


def verify(
    request: Mapping[str, Any], response: Any, *, model: str | None = None
) -> dict[str, Any]:
    """Does what `partywall verify --json` does, and returns what that prints.

    The response is its JSON; for a stream, its text or a list of its chunks. Raises SetupError if
    it cannot be checked, which is never a mismatch.
    """
    from partywall.receipt_check import check_receipt
    from partywall.runtimes.embedded.loading import this_host

    record = {"request": dict(request), "response": response}
    return check_receipt(record, this_host(), model).to_json()
