"""Operations on tenants, their keys, and the admin port's credentials."""

import math
import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from partywall.admin.operations.inputs import Input, Line, ModelNames, Paging, Quota, Time, Whole
from partywall.admin.operations.operation import Effort, Listing, Operations, place_in
from partywall.admin.records import (
    CredentialRecord,
    KeyRecord,
    NewKeyRecord,
    NewTenantRecord,
    RotatedKeyRecord,
    TenantRecord,
)
from partywall.admin.service import AdminService
from partywall.json_values import Json
from partywall.money import Money
from partywall.store.tenant_store import CacheMode

operations = Operations()


def _sha256(text: str) -> str:
    if not re.fullmatch("[0-9a-fA-F]{64}", text := text.strip()):
        raise ValueError("it should be the 64 hex digits of a key's SHA-256")
    return text


def _credentials_name(text: str) -> str:
    # The ledger must never take one for a key file, or for a user of this machine.
    if (
        not text.strip()
        or text.endswith(".key")
        or text.startswith("local:")
        or text == "partywall"
    ):
        raise ValueError("it must not be empty, be partywall, end in .key, or start with local:")
    return text


OptionalLine = Annotated[Line | None, AfterValidator(lambda text: text or None)]
Expiry = Annotated[Time, AfterValidator(math.ceil)]


class OfATenant(Input):
    name: str


class TenantsWanted(Paging):
    search: Line = Field(default="", description="Part of a name, a contact or an id.")


class TenantSettings(OfATenant):
    cache_reserve: Whole = Field(default=0, description="Tokens that no other tenant can evict.")
    cache: CacheMode = "tenant"
    contact: OptionalLine = None
    models: ModelNames | None = Field(default=None, description="Null: all.")
    requests_per_minute: Quota | None = None
    tokens_per_minute: Quota | None = None
    concurrency: Quota | None = None
    monthly_budget: Money | None = None
    suspended: bool = False


class KeySettings(Input):
    label: OptionalLine = None
    expires_at: Expiry | None = None
    models: ModelNames | None = Field(default=None, description="Null: all of its tenant's.")


class KeyToAdd(KeySettings, OfATenant):
    sha256: Annotated[str, AfterValidator(_sha256)] | None = Field(
        default=None, description="Imports the key that has this hash, and makes none."
    )


class KeysOfATenant(Paging, OfATenant):
    pass


class WithAnId(Input):
    id: str


class KeyChange(KeySettings, WithAnId):
    pass


class Rotation(KeyChange):
    overlap_seconds: Annotated[Whole, Field(le=10**9)] = 86_400


class CredentialToAdd(Input):
    name: Annotated[Line, AfterValidator(_credentials_name)]
    role: Literal["admin", "viewer", "metrics"]


@operations.at("POST /tenants")
def add_tenant(admin: AdminService, given: TenantSettings) -> NewTenantRecord:
    """Make a tenant, and its first key."""
    return admin.add_tenant(given.name, given.others_than("name"))


@operations.at("GET /tenants")
def list_tenants(admin: AdminService, given: TenantsWanted) -> Listing[TenantRecord]:
    """List the tenants."""
    (after, *_) = place_in(given) or [""]
    return Listing(admin.tenants(given.search, after), lambda record: [record["tenant"]])


@operations.at("GET /tenants/{name}")
def show_tenant(admin: AdminService, given: OfATenant) -> TenantRecord:
    """Show a tenant."""
    return admin.tenant(given.name)


@operations.at("PATCH /tenants/{name}")
def change_tenant(admin: AdminService, given: TenantSettings) -> TenantRecord:
    """Change the settings that are given. A null removes a limit."""
    return admin.change_tenant(given.name, given.others_than("name"))


@operations.at("DELETE /tenants/{name}")
def remove_tenant(admin: AdminService, given: OfATenant) -> Json:
    """Remove a tenant, with its keys and caches. Its usage keeps its name."""
    admin.remove_tenant(given.name)
    return {"tenant": given.name, "removed": True}


@operations.at("POST /tenants/{name}/purge")
def purge_tenant(admin: AdminService, given: OfATenant) -> Json:
    """Wipe everything that is cached for a tenant."""
    admin.purge_tenant(given.name)
    return {"tenant": given.name, "purged": True}


@operations.at("POST /tenants/{name}/erase", Effort.SLOW)
def erase_tenant(admin: AdminService, given: OfATenant) -> Json:
    """Remove a tenant, and erase its name, contact, labels and notices for good."""
    ids, entries = admin.erase_tenant(given.name)
    return {"erased": ids, "ledger_entries_with_its_name": entries}


@operations.at("POST /tenants/{name}/keys")
def add_key(admin: AdminService, given: KeyToAdd) -> NewKeyRecord:
    """Give a tenant another key, or import one by its hash."""
    digest = bytes.fromhex(given.sha256) if given.sha256 else None
    return admin.add_key(given.name, digest, given.others_than("name", "sha256"))


@operations.at("GET /tenants/{name}/keys")
def list_keys(admin: AdminService, given: KeysOfATenant) -> Listing[KeyRecord]:
    """List a tenant's keys."""
    return Listing.sorted_by(admin.keys(given.name), "created", "id")


@operations.at("GET /keys")
def list_all_keys(admin: AdminService, given: Paging) -> Listing[KeyRecord]:
    """List every tenant's keys."""
    return Listing.sorted_by(admin.keys(), "tenant", "created", "id")


@operations.at("PATCH /keys/{id}")
def change_key(admin: AdminService, given: KeyChange) -> KeyRecord:
    """Change a key's label, expiry or models."""
    return admin.change_key(given.id, given.others_than("id"))


@operations.at("POST /keys/{id}/rotate")
def rotate_key(admin: AdminService, given: Rotation) -> RotatedKeyRecord:
    """Make a key's successor. Both work until the overlap ends."""
    settings = given.others_than("id", "overlap_seconds")
    return admin.rotate_key(given.id, given.overlap_seconds, settings)


@operations.at("DELETE /keys/{id}")
def revoke_key(admin: AdminService, given: WithAnId) -> KeyRecord:
    """Stop a key from working. It may be named by its SHA-256."""
    return admin.revoke_key(given.id)


@operations.at("POST /credentials")
def add_credential(admin: AdminService, given: CredentialToAdd) -> CredentialRecord:
    """Make a named credential for this port."""
    return admin.add_credential(given.name, given.role)


@operations.at("GET /credentials")
def list_credentials(admin: AdminService, given: Paging) -> Listing[CredentialRecord]:
    """List the named credentials."""
    return Listing.sorted_by(admin.credentials(), "created", "id")


@operations.at("DELETE /credentials/{id}")
def revoke_credential(admin: AdminService, given: WithAnId) -> CredentialRecord:
    """Stop a credential from working."""
    return admin.revoke_credential(given.id)
