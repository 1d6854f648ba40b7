"""The tables as the newest migration leaves them. Times are seconds since 1970, UTC."""

from sqlalchemy import (
    BigInteger,
    Column,
    ForeignKey,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
)

VERSION = "0001"

metadata = MetaData()

tenants = Table(
    "tenants",
    metadata,
    Column("name", String, primary_key=True),
    Column("created", BigInteger, nullable=False),
    Column("cache_secret", LargeBinary, nullable=False),
    Column("cache_reserve", BigInteger, nullable=False),
)

keys = Table(
    "keys",
    metadata,
    Column("id", String, primary_key=True),
    Column("tenant", ForeignKey("tenants.name", ondelete="CASCADE"), nullable=False, index=True),
    Column("digest", LargeBinary, nullable=False, unique=True),
    Column("created", BigInteger, nullable=False),
    Column("revoked", BigInteger),
)

# One row, counting changes, so that a server can tell cheaply whether there was any.
revision = Table("revision", metadata, Column("number", BigInteger, nullable=False))

# What the last server to start could set aside for reserves, for each model.
pools = Table(
    "pools",
    metadata,
    Column("model", String, primary_key=True),
    Column("reservable_pages", Integer, nullable=False),
)
