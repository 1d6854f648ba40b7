"""Allowed models, the choice of runtime, and what gateways tell each other."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("tenants", sa.Column("models", sa.JSON))
    op.create_table(
        "models",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("preferred", sa.String, nullable=False),
    )
    op.create_table(
        "gateways",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("seen", sa.Double, nullable=False),
        sa.Column("models", sa.JSON, nullable=False),
    )
    op.create_table(
        "claims",
        sa.Column("replica", sa.String, primary_key=True),
        sa.Column("holder", sa.String, primary_key=True),
        sa.Column("expires", sa.Double, nullable=False),
    )
