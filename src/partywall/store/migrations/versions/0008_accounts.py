"""Keys' settings, budgets, prices, credentials and notices; and names, apart from the records."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"

_COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")


def _texts(*names: str) -> list[sa.Column[str]]:
    return [sa.Column(name, sa.String, nullable=False) for name in names]


def _keyed_by(name: str) -> sa.Column[str]:
    return sa.Column(name, sa.String, primary_key=True)


def upgrade() -> None:
    op.add_column("tenants", sa.Column("monthly_budget", sa.String))
    op.add_column(
        "tenants", sa.Column("suspended", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.add_column("keys", sa.Column("label", sa.String))
    op.add_column("keys", sa.Column("models", sa.JSON(none_as_null=True)))
    op.add_column("keys", sa.Column("expires_at", sa.BigInteger))
    op.add_column("keys", sa.Column("last_used", sa.BigInteger))
    _move_the_names()
    _key_usage_by_key_and_price()
    op.create_table(
        "erasables",
        _keyed_by("reference"),
        *_texts("tenant_id", "salt", "text"),
    )
    op.create_table(
        "credentials",
        _keyed_by("id"),
        *_texts("name", "role"),
        sa.Column("digest", sa.LargeBinary, nullable=False, unique=True),
        sa.Column("created", sa.BigInteger, nullable=False),
        sa.Column("revoked", sa.BigInteger),
    )
    op.create_table(
        "retries",
        _keyed_by("id"),
        *_texts("request", "nonce", "response"),
        sa.Column("created", sa.BigInteger, nullable=False, index=True),
    )
    op.create_table(
        "notices",
        _keyed_by("id"),
        *_texts("incident", "model", "text"),
        sa.Column("tenant_id", sa.String, nullable=False, index=True),
        sa.Column("requests", sa.BigInteger, nullable=False),
        sa.Column("published", sa.Double, nullable=False),
    )
    op.create_table(
        "notice_requests",
        _keyed_by("notice"),
        sa.Column("part", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("requests", sa.JSON, nullable=False),
    )
    op.create_table(
        "signing_keys", _keyed_by("public"), sa.Column("since", sa.BigInteger, nullable=False)
    )
    op.create_table("alerted", _keyed_by("event"))


def _move_the_names() -> None:
    """An id that is a name would put that name in every new entry, so it is replaced."""
    identities = op.create_table(
        "identities",
        _keyed_by("id"),
        sa.Column("name", sa.String, index=True),
        sa.Column("former_id", sa.String, unique=True),
    )
    known = sa.text("SELECT id, name FROM tenants UNION SELECT tenant_id, tenant FROM usage")
    rows = [
        {"id": identity, "name": name, "former_id": None}
        if identity.startswith("ten:")
        else {"id": f"ten:{secrets.token_hex(6)}", "name": name, "former_id": identity}
        for identity, name in op.get_bind().execute(known)
    ]
    op.bulk_insert(identities, rows)
    op.execute(f"UPDATE tenants SET id = {_new_id('tenants.id')}")


def _new_id(old: str) -> str:
    return f"COALESCE((SELECT identities.id FROM identities WHERE former_id = {old}), {old})"


def _key_usage_by_key_and_price() -> None:
    op.create_table(
        "usage_by_key",
        *map(_keyed_by, ("day", "tenant_id", "model", "key_id", "price")),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in _COUNTS),
    )
    op.execute(
        f"INSERT INTO usage_by_key SELECT day, {_new_id('usage.tenant_id')}, model, '', '0 0 0', "
        f"{', '.join(_COUNTS)} FROM usage"
    )
    op.drop_table("usage")
    op.rename_table("usage_by_key", "usage")
    op.create_index("usage_by_tenant", "usage", ["tenant_id", "day"])
