import secrets

import pytest

from harness.postgres import postgres


@pytest.fixture(scope="session")
def cluster():
    with postgres() as server:
        yield server


@pytest.fixture
def url(cluster):
    """Of an empty database."""
    cluster.sql(f"CREATE DATABASE {(name := f'test_{secrets.token_hex(4)}')}")
    return cluster.url.removesuffix("postgres") + name
