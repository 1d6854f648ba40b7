"""The tables as the newest migration leaves them. Times are seconds since 1970, UTC."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Column,
    Double,
    ForeignKey,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
)

VERSION = "0002"

metadata = MetaData()

tenants = Table(
    "tenants",
    metadata,
    Column("name", String, primary_key=True),
    Column("created", BigInteger, nullable=False),
    Column("cache_secret", LargeBinary, nullable=False),
    Column("cache_reserve", BigInteger, nullable=False),
    Column("models", JSON(none_as_null=True)),  # null: all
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

# Only models whose operator has chosen a runtime.
models = Table(
    "models",
    metadata,
    Column("name", String, primary_key=True),
    Column("preferred", String, nullable=False),
)

gateways = Table(
    "gateways",
    metadata,
    Column("name", String, primary_key=True),
    Column("seen", Double, nullable=False),
    Column("models", JSON, nullable=False),
)

# Gateways' leases on llama.cpp replicas.
claims = Table(
    "claims",
    metadata,
    Column("replica", String, primary_key=True),
    Column("holder", String, primary_key=True),
    Column("expires", Double, nullable=False),
)
