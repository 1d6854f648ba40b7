"""The ledger, incidents and quarantine."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("tenants", sa.Column("contact", sa.String))
    op.add_column("models", sa.Column("quarantined", sa.JSON, nullable=False, server_default="{}"))
    op.add_column("models", sa.Column("epoch", sa.Integer, nullable=False, server_default="0"))
    op.add_column("models", sa.Column("retest", sa.String))
    op.create_table(
        "incidents",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("model", sa.String, nullable=False),
        sa.Column("opened", sa.Double, nullable=False),
        sa.Column("closed", sa.Double),
        sa.Column("details", sa.JSON, nullable=False),
    )
    op.create_table(
        "ledger",
        sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("time_ms", sa.BigInteger, nullable=False),
        sa.Column("kind", sa.String, nullable=False),
        sa.Column("details", sa.Text, nullable=False),
        sa.Column("hash", sa.String, nullable=False),
        sa.Column("signature", sa.String),
    )
