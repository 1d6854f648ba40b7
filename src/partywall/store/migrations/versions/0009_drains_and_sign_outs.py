"""Replicas that an operator has drained, and the console's sessions that were ended early."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.add_column("models", sa.Column("draining", sa.JSON, nullable=False, server_default="[]"))
    op.create_table(
        "sign_outs",
        sa.Column("session", sa.String, primary_key=True),
        sa.Column("expires", sa.BigInteger, nullable=False),
    )
