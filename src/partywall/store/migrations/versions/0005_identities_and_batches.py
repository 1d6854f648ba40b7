"""Tenants' ids, which usage follows; batches that commit once; and replicas awaiting a retest."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

_KEY = ("day", "tenant", "model")
_COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")


def upgrade() -> None:
    # The ledger's earlier entries have only names, so those are the existing tenants' ids.
    op.add_column("tenants", sa.Column("id", sa.String, nullable=False, server_default=""))
    op.execute("UPDATE tenants SET id = name")
    op.add_column("models", sa.Column("untested", sa.JSON, nullable=False, server_default="{}"))
    op.create_table(
        "batches",
        sa.Column("writer", sa.String, primary_key=True),
        sa.Column("number", sa.BigInteger, nullable=False),
    )
    _key_usage_by_id()


def _key_usage_by_id() -> None:
    op.create_table(
        "usage_by_id",
        *(sa.Column(name, sa.String, primary_key=True) for name in _KEY),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in _COUNTS),
        sa.Column("tenant_id", sa.String, primary_key=True),
    )
    on_sqlite = op.get_bind().dialect.name == "sqlite"
    first_day = (
        "date(created, 'unixepoch')"
        if on_sqlite
        else "to_char(to_timestamp(created) AT TIME ZONE 'UTC', 'YYYY-MM-DD')"
    )
    # A day before the name's present holder came is an earlier holder's.
    holder = f"SELECT id FROM tenants WHERE name = usage.tenant AND {first_day} <= usage.day"
    columns = ", ".join(_KEY + _COUNTS)
    op.execute(
        f"INSERT INTO usage_by_id ({columns}, tenant_id) "
        f"SELECT {columns}, COALESCE(({holder}), tenant || '~removed') FROM usage"
    )
    op.drop_table("usage")
    op.rename_table("usage_by_id", "usage")
