"""The tables as the newest migration leaves them. Times are seconds since 1970, UTC.

Those of allowances, gateways and claims only measure durations, and are by `Database.now`.
"""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
    false,
)

VERSION = "0009"

metadata = MetaData()

tenants = Table(
    "tenants",
    metadata,
    Column("name", String, primary_key=True),
    Column("created", BigInteger, nullable=False),
    Column("cache_secret", LargeBinary, nullable=False),
    Column("cache_reserve", BigInteger, nullable=False),
    Column("models", JSON(none_as_null=True)),  # null: all
    Column("contact", String),
    Column("cache", String, nullable=False, server_default="tenant"),
    # Null: no limit.
    Column("requests_per_minute", BigInteger),
    Column("tokens_per_minute", BigInteger),
    Column("concurrency", BigInteger),
    # A name can be used again, and an id cannot.
    Column("id", String, nullable=False, server_default=""),
    Column("monthly_budget", String),
    Column("suspended", Boolean, nullable=False, server_default=false()),
)

# Every tenant that there has been. Lasting records hold only its id, so its name can be erased.
identities = Table(
    "identities",
    metadata,
    Column("id", String, primary_key=True),
    Column("name", String, index=True),  # null: erased
    Column("former_id", String, unique=True),  # in records from before ids were random
)

# Text about a tenant, for which the ledger has only a salted hash.
erasables = Table(
    "erasables",
    metadata,
    Column("reference", String, primary_key=True),
    *(Column(name, String, nullable=False) for name in ("tenant_id", "salt", "text")),
)

# What a tenant had used of its quotas at `time`. It drains at their rates.
allowances = Table(
    "allowances",
    metadata,
    Column("tenant", ForeignKey("tenants.name", ondelete="CASCADE"), primary_key=True),
    *(Column(name, Double, nullable=False) for name in ("requests", "tokens", "time")),
)

running = Table(
    "running",
    metadata,
    Column("tenant", ForeignKey("tenants.name", ondelete="CASCADE"), primary_key=True),
    Column("gateway", String, primary_key=True),
    Column("requests", Integer, nullable=False),
)

# It outlives both its tenant and the ledger's entries, since bills are made from it.
usage = Table(
    "usage",
    metadata,
    *(
        Column(name, String, primary_key=True)
        for name in ("day", "tenant_id", "model", "key_id", "price")
    ),
    *(
        Column(name, BigInteger, nullable=False)
        for name in ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")
    ),
    Index("usage_by_tenant", "tenant_id", "day"),
)

# Each writer's last batch that has taken effect.
batches = Table(
    "batches",
    metadata,
    Column("writer", String, primary_key=True),
    Column("number", BigInteger, nullable=False),
)

# Gateways' batches that are committed, and not yet in the ledger's chain. There may be copies.
inbox = Table(
    "inbox",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("writer", String, nullable=False),
    Column("number", BigInteger, nullable=False),
    Column("body", Text, nullable=False),  # JSON, kept as the text that was signed
    Column("signature", String, nullable=False),
    Index("inbox_by_writer", "writer", "number"),
)

keys = Table(
    "keys",
    metadata,
    Column("id", String, primary_key=True),
    Column("tenant", ForeignKey("tenants.name", ondelete="CASCADE"), nullable=False, index=True),
    Column("digest", LargeBinary, nullable=False, unique=True),
    Column("created", BigInteger, nullable=False),
    Column("revoked", BigInteger),
    Column("label", String),
    Column("models", JSON(none_as_null=True)),  # null: all of its tenant's
    Column("expires_at", BigInteger),
    Column("last_used", BigInteger),
)

# For the admin port.
credentials = Table(
    "credentials",
    metadata,
    Column("id", String, primary_key=True),
    *(Column(name, String, nullable=False) for name in ("name", "role")),
    Column("digest", LargeBinary, nullable=False, unique=True),
    Column("created", BigInteger, nullable=False),
    Column("revoked", BigInteger),
)

# The console's sessions that were ended, until they would have expired.
sign_outs = Table(
    "sign_outs",
    metadata,
    Column("session", String, primary_key=True),
    Column("expires", BigInteger, nullable=False),
)

# Answers to admin requests that had an Idempotency-Key.
retries = Table(
    "retries",
    metadata,
    Column("id", String, primary_key=True),
    *(Column(name, String, nullable=False) for name in ("request", "nonce", "response")),
    Column("created", BigInteger, nullable=False, index=True),
)

# The public halves of all the keys that have signed receipts.
signing_keys = Table(
    "signing_keys",
    metadata,
    Column("public", String, primary_key=True),
    Column("since", BigInteger, nullable=False),
)

# Events that every gateway sees, and of which one has told the operator.
alerted = Table("alerted", metadata, Column("event", String, primary_key=True))

# One row, counting changes, so that a server can tell cheaply whether there was any.
revision = Table("revision", metadata, Column("number", BigInteger, nullable=False))

# What the last server to start could set aside for reserves, for each model.
pools = Table(
    "pools",
    metadata,
    Column("model", String, primary_key=True),
    Column("reservable_pages", Integer, nullable=False),
)

# Only models that were switched, quarantined or drained.
models = Table(
    "models",
    metadata,
    Column("name", String, primary_key=True),
    Column("preferred", String, nullable=False),
    Column("quarantined", JSON, nullable=False, server_default="{}"),
    Column("epoch", Integer, nullable=False, server_default="0"),
    Column("retest", String),
    Column("untested", JSON, nullable=False, server_default="{}"),
    Column("draining", JSON, nullable=False, server_default="[]"),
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

admissions = Table(
    "admissions",
    metadata,
    Column("replica", String, primary_key=True),  # a hash of its URL and the settings tested
    Column("run", String, nullable=False),  # of the engine
    Column("attempt", String, nullable=False),
    Column("expires", Double),  # by `Database.now`
    Column("written", Double, nullable=False),
    Column("result", JSON(none_as_null=True)),
)

incidents = Table(
    "incidents",
    metadata,
    Column("id", String, primary_key=True),
    Column("model", String, nullable=False),
    Column("opened", Double, nullable=False),
    Column("closed", Double),
    Column("details", JSON, nullable=False),
)

notices = Table(
    "notices",
    metadata,
    Column("id", String, primary_key=True),
    *(Column(name, String, nullable=False) for name in ("incident", "model", "text")),
    Column("tenant_id", String, nullable=False, index=True),
    Column("requests", BigInteger, nullable=False),
    Column("published", Double, nullable=False),
)

notice_requests = Table(
    "notice_requests",
    metadata,
    Column("notice", String, primary_key=True),
    Column("part", Integer, primary_key=True, autoincrement=False),
    Column("requests", JSON, nullable=False),
)

ledger = Table(
    "ledger",
    metadata,
    Column("number", BigInteger, primary_key=True, autoincrement=False),
    Column("time_ms", BigInteger, nullable=False),
    Column("kind", String, nullable=False),
    Column("details", Text, nullable=False),  # JSON, kept as the text that was hashed
    Column("hash", String, nullable=False),
    Column("signature", String),
)
