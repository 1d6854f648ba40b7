"""What the admin API and the commands show of tenants, keys, credentials and usage."""

from typing import Literal, NotRequired

# pydantic, which describes these for OpenAPI, needs this one before Python 3.12.
from typing_extensions import TypedDict

from partywall.money import Amount, spelled
from partywall.store.credential_store import Credential
from partywall.store.key_store import Key, NewKey
from partywall.store.notice_store import Notice
from partywall.store.tenant_store import CacheMode, Tenant
from partywall.times import timestamp


class TenantRecord(TypedDict):
    tenant: str
    keys: int
    cache_reserve: int
    cache: CacheMode
    requests_per_minute: int | None
    tokens_per_minute: int | None
    concurrency: int | None
    created: str
    contact: str | None
    models: list[str] | None
    tenant_id: str
    monthly_budget: str | None
    spent_this_month: str
    suspended: bool


class KeyRecord(TypedDict):
    key_id: str
    tenant: str
    created: str
    revoked: str | None
    state: Literal["active", "expired", "revoked"]
    expires_at: str | None
    last_used: str | None
    models: list[str] | None
    label: str | None
    id: str


class NewKeyRecord(KeyRecord):
    key: str | None


class RotatedKeyRecord(NewKeyRecord):
    replaces: KeyRecord


class NewTenantRecord(TenantRecord):
    key: str
    key_id: str


class CredentialRecord(TypedDict):
    id: str
    name: str
    role: str
    created: str
    revoked: str | None
    key: NotRequired[str]


class UsageRecord(TypedDict):
    day: str
    tenant: str
    model: str
    requests: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    tenant_id: str
    cost: str
    key_id: NotRequired[str | None]


class DayRecord(TypedDict):
    day: str
    requests: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    cost: str


class NoticeRecord(TypedDict):
    id: str
    incident: str
    model: str
    tenant: str
    published: str
    request_count: int
    text: str


def tenant_record(tenant: Tenant, keys: int, spent: Amount) -> TenantRecord:
    return {
        "tenant": tenant.name,
        "keys": keys,
        "cache_reserve": tenant.cache_reserve,
        "cache": tenant.cache,
        "requests_per_minute": tenant.requests_per_minute,
        "tokens_per_minute": tenant.tokens_per_minute,
        "concurrency": tenant.concurrency,
        "created": timestamp(tenant.created),
        "contact": tenant.contact,
        "models": tenant.models,
        "tenant_id": tenant.id,
        "monthly_budget": tenant.monthly_budget,
        "spent_this_month": spelled(spent),
        "suspended": tenant.suspended,
    }


def key_record(key: Key) -> KeyRecord:
    return {
        "key_id": key.id,
        "tenant": key.tenant,
        "created": timestamp(key.created),
        "revoked": timestamp(key.revoked),
        "state": "revoked" if key.revoked else "expired" if key.has_expired else "active",
        "expires_at": timestamp(key.expires_at),
        "last_used": timestamp(key.last_used),
        "models": key.models,
        "label": key.label,
        "id": key.id,
    }


def new_key_record(new: NewKey) -> NewKeyRecord:
    return {**key_record(new.key), "key": new.secret or None}


def credential_record(one: Credential) -> CredentialRecord:
    return {
        "id": one.id,
        "name": one.name,
        "role": one.role,
        "created": timestamp(one.created),
        "revoked": timestamp(one.revoked),
    }


def notice_record(notice: Notice, tenant: str) -> NoticeRecord:
    return {
        "id": notice.id,
        "incident": notice.incident,
        "model": notice.model,
        "tenant": tenant,
        "published": timestamp(notice.published),
        "request_count": notice.requests,
        "text": notice.text,
    }
