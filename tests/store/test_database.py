import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext

from harness.partywall import tenants_in
from partywall.store import schema
from partywall.store.database import Database, StoreError
from tests.support.clients import records


def test_the_migrations_build_the_schema(tmp_path):
    with closing(Database(tmp_path)) as database, database.reading() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


def test_only_its_owner_can_read_it(tmp_path):
    Database(tmp_path / "data").close()
    assert [path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")] == [0] * 2


def test_a_newer_database_is_left_alone(tmp_path):
    Database(tmp_path).close()
    with closing(sqlite3.connect(tmp_path / "partywall.db")) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(StoreError, match="newer Partywall"):
        Database(tmp_path)


def test_a_file_that_is_no_database_is_left_alone(tmp_path):
    (file := tmp_path / "partywall.db").write_text("notes" * 100)
    with pytest.raises(StoreError, match="not a database"):
        Database(tmp_path)
    assert file.read_text() == "notes" * 100


def test_commands_that_race_on_a_new_folder_all_succeed(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: records("tenant", "add", name, "--data", tmp_path), "abcd"))
    with tenants_in(tmp_path) as tenants:
        assert list(tenants.snapshot().tenants) == list("abcd")


def test_a_first_version_database_opens_whole(tmp_path):
    engine = sa.create_engine(f"sqlite:///{tmp_path}/partywall.db")
    with engine.begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "partywall.store:migrations")
        command.upgrade(config, "0001")
        connection.exec_driver_sql("INSERT INTO tenants VALUES ('acme', 5, x'01', 64)")
        connection.exec_driver_sql("INSERT INTO keys VALUES ('key_1', 'acme', x'02', 5, NULL)")
    engine.dispose()
    with tenants_in(tmp_path) as tenants:
        tenant = tenants.named(tenants.snapshot().keys[b"\2"].tenant)
    assert (tenant.name, tenant.cache_secret, tenant.cache_reserve) == ("acme", b"\1", 64)
    assert tenant.may_use("any model")
