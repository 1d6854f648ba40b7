"""The public Python interface. Nothing else in the package is."""

import asyncio
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from os import PathLike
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
    api: str = "openai",
    proxy: str | None = None,
    baseline: str | PathLike[str] | Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Does what `partywall audit --yes --json` does, and returns what that prints.

    The baseline is an earlier result, or a file that holds one. Raises SetupError if the endpoint
    cannot be audited at all.
    """
    from partywall.audit.audit_target import make_target
    from partywall.audit.baseline import read_baseline
    from partywall.audit.report.as_json import to_json
    from partywall.audit.runner import Audit, make_plan, require_at_least

    require_at_least(1, timeout=timeout)
    plan = make_plan(
        model,
        probes=probes,
        own_server=own_server,
        context=context,
        max_requests=max_requests,
        max_tokens=max_tokens,
    )
    keys = {"key_a": key_a, "key_b": key_b}
    target = make_target(base_url, base_url_b, keys, model=model, api=api, proxy=proxy)
    earlier = None if baseline is None else read_baseline(baseline)

    async def run() -> dict[str, Any]:
        return to_json(await Audit(plan, target, earlier).run(timeout))

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # as in a notebook
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, run()).result()
    return asyncio.run(run())


def verify(
    request: Mapping[str, Any],
    response: Any,
    *,
    model: str | None = None,
    key: str | Iterable[str] | None = None,
) -> dict[str, Any]:
    """Does what `partywall verify --json` does, and returns what that prints.

    The response is its JSON; for a stream, its text or a list of its chunks. Raises SetupError if
    it cannot be checked, which is never a mismatch. With `key`, one or more of the operator's
    public keys, it is a mismatch unless one of them has signed it.
    """
    from partywall.receipt_check import check_receipt
    from partywall.runtimes.embedded.loading import this_host
    from partywall.signing import public_keys_in

    keys = [] if key is None else public_keys_in(key if isinstance(key, str) else " ".join(key))
    if key is not None and not keys:
        raise SetupError("a key should be 64 hex digits")
    record = {"request": dict(request), "response": response}
    return check_receipt(record, this_host(), model, keys).to_json()
