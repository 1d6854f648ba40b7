"""What admission found out about each replica, for all gateways to use."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.create_table(
        "admissions",
        sa.Column("replica", sa.String, primary_key=True),
        sa.Column("run", sa.String, nullable=False),
        sa.Column("attempt", sa.String, nullable=False),
        sa.Column("expires", sa.Double),
        sa.Column("written", sa.Double, nullable=False),
        sa.Column("result", sa.JSON(none_as_null=True)),
    )
