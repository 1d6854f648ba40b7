"""OpenAI's `x-ratelimit-*` headers, for each rate that a tenant is limited to."""

import math

from partywall.store.allowances import Grant
from partywall.store.tenant_store import Tenant


def rate_headers(tenant: Tenant, grant: Grant) -> dict[str, str]:
    headers = {}
    for unit, limit, used in (
        ("requests", tenant.requests_per_minute, grant.requests),
        ("tokens", tenant.tokens_per_minute, grant.tokens),
    ):
        if limit:
            headers[f"x-ratelimit-limit-{unit}"] = str(limit)
            headers[f"x-ratelimit-remaining-{unit}"] = str(max(0, math.floor(limit - used)))
            headers[f"x-ratelimit-reset-{unit}"] = _duration(used * 60 / limit)
    return headers


def _duration(seconds: float) -> str:
    """As Go writes one: 20ms, 1.5s, 6m0s."""
    minutes, milliseconds = divmod(math.ceil(seconds * 1000), 60_000)
    if not minutes and 0 < milliseconds < 1000:
        return f"{milliseconds}ms"
    return f"{f'{minutes}m' if minutes else ''}{milliseconds / 1000:g}s"
