import pytest
from psycopg.conninfo import conninfo_to_dict

from harness.processes import free_port
from partywall.errors import SetupError
from partywall.store.database_url import parameters_in
from partywall.store.store import open_store
from tests.support.clients import refusal


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://",
        "postgresql:///db",
        "postgres://u@a/db",
        "postgresql://u:p%40%2F%25@a:1/d%20b?sslmode=require&application_name=x%26y",
        "postgresql://u@a:5432,b:5433/db",
        "postgresql://u@a,b:5433,c/db?target_session_attrs=any",
        "postgresql://u@[::1]/db",
        "postgresql://u@[2001:db8::1]:1,[2001:db8::2]:2,10.0.0.1:3/db",
        "postgresql://u@/db?host=a,b&port=1,2",
        "postgresql://u@/db?host=a,b&port=1",
        "postgresql://u@/db?host=::1,2001:db8::2&port=1,2",
        "postgresql://u@/db?host=/var/run/postgresql",
        "postgresql://u@%2Fvar%2Frun%2Fpostgresql:1/db",
        "postgresql://a:1?dbname=db&user=u&password=p",
        "postgresql://:1/db",
        "postgresql:///?service=partywall",
    ],
)
def test_it_is_read_as_libpq_reads_it(url):
    assert parameters_in(url) == conninfo_to_dict(url)


@pytest.mark.parametrize(
    ("url", "read"),
    [
        ("postgresql+psycopg://u@/db?host=a:1&host=b:2", "user=u host=a,b port=1,2"),
        ("postgresql://u@/db?host=a&host=b&port=1&port=2", "user=u host=a,b port=1,2"),
        ("postgresql://u@/db?host=[::1]:1&host=b", "user=u host=::1,b port=1,"),
        ("postgresql://u:p/q?#%z@a/db", "user=u password=p/q?#%z host=a"),
        ("postgresql://u@server:p@q@a/db", "user=u@server password=p@q host=a"),
        ("postgresql://u@a:1, b:2/db\n", "user=u host=a,b port=1,2"),
    ],
)
def test_it_is_read_as_sqlalchemy_and_people_write_it(url, read):
    assert parameters_in(url) == conninfo_to_dict(f"dbname=db {read}")


@pytest.mark.parametrize(
    ("url", "cure"),
    [
        ("postgresql://u:hunter2/db", "a port is a number"),
        ("postgresql://u:hunter2@a:1,b:99999/db", "a port is a number"),
        ("postgresql://u:hunter2@::1/db", "brackets"),
        ("postgresql://u:hunter2@[::1/db", "brackets"),
        ("postgresql://u:x@hunter2/y@a/db", "%40"),
        ("postgresql://u:hunter2%00@a/db", "%40"),
        ("postgresql://a/db?password=x&hunter2", "parameter 2 after"),
        ("postgresql://u:hunter2@/db?host=a,b,c&port=1,2", "one for each host"),
        ("postgresql://u:hunter2@127.0.0.1:1/db?sslmode=sure", "sslmode"),
        ("postgresql://u:hunter2@127.0.0.1:1/db?connect_timeout=soon", "connect_timeout"),
        ("postgresql://u:hunter2@127.0.0.1:1/db?target_session_attrs=x", "target_session_attrs"),
        ("postgresql://u:hunter2@a..b/db", "a host's name"),
    ],
)
def test_a_mistake_is_named_and_the_password_is_not(url, cure, tmp_path):
    with pytest.raises(SetupError, match=cure) as raised, open_store(tmp_path, url):
        pass
    assert "hunter2" not in str(raised.value)


def test_when_no_host_answers_each_is_named(tmp_path):
    ports = [free_port(), free_port()]
    url = "postgresql://u:hunter2@127.0.0.1:{},127.0.0.1:{}/db".format(*ports)
    (config := tmp_path / "partywall.toml").write_text(f'database = "{url}"')
    line = refusal("tenant", "list", "--config", config)
    assert [f"127.0.0.1 port {port}: " in line for port in ports] == [True, True]
    assert "hunter2" not in line


def test_a_host_that_is_down_is_passed_over(url, tmp_path):
    with open_store(tmp_path, url.replace("@", f"@[::1]:{free_port()},")) as store:
        store.tenants.add("a")
        assert list(store.tenants.snapshot().tenants) == ["a"]
