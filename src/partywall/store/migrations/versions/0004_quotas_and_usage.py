"""Tenants' cache modes and quotas, what is left of those, and usage by day."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def _tenant() -> sa.Column[str]:
    owner = sa.ForeignKey("tenants.name", ondelete="CASCADE")
    return sa.Column("tenant", sa.String, owner, primary_key=True)


def upgrade() -> None:
    op.add_column("tenants", sa.Column("cache", sa.String, nullable=False, server_default="tenant"))
    for quota in ("requests_per_minute", "tokens_per_minute", "concurrency"):
        op.add_column("tenants", sa.Column(quota, sa.BigInteger))
    op.create_table(
        "allowances",
        _tenant(),
        *(sa.Column(name, sa.Double, nullable=False) for name in ("requests", "tokens", "time")),
    )
    op.create_table(
        "running",
        _tenant(),
        sa.Column("gateway", sa.String, primary_key=True),
        sa.Column("requests", sa.Integer, nullable=False),
    )
    counts = "requests", "prompt_tokens", "cached_tokens", "completion_tokens"
    op.create_table(
        "usage",
        *(sa.Column(name, sa.String, primary_key=True) for name in ("day", "tenant", "model")),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in counts),
    )
