import pytest

from harness.partywall import partywall
from tests.support.admin_port import printed
from tests.support.clients import command, refusal


def test_a_tenants_life():
    added = printed("tenant", "add", "acme")
    assert (added["tenant"], added["key"][:3]) == ("acme", "pw_")
    second = printed("key", "add", "acme")
    printed("key", "revoke", added["key_id"])
    printed("tenant", "set", "acme", "--cache-reserve", 64)

    live = {key["key_id"]: not key["revoked"] for key in printed("key", "list")}
    assert live == {added["key_id"]: False, second["key_id"]: True}
    table = [line.split()[:3] for line in command("tenant", "list").stdout.splitlines()]
    assert table == [["TENANT", "KEYS", "CACHE_RESERVE"], ["acme", "1", "64"]]

    printed("tenant", "remove", "acme")
    assert printed("tenant", "list") == printed("key", "list") == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["tenant", "add", "acme"], "exists"),
        (["tenant", "add", "two words"], "cannot be a tenant's name"),
        (["tenant", "purge", "other"], "no tenant 'other'"),
        (["tenant", "set", "acme"], "nothing to set"),
        (["key", "add", "other"], "no tenant 'other'"),
        (["key", "revoke", "pw_mistyped"], "no such key"),
    ],
)
def test_mistakes(arguments, words):
    printed("tenant", "add", "acme")
    line = refusal(*arguments, "--json")
    assert words in line
    assert "pw_" not in line


def test_reserves_must_fit_beside_one_full_context(tiny_folder, tmp_path):
    data = ["--data", tmp_path]
    with partywall(tiny_folder, "--cache-mb", 1, "--context", 2048, data=tmp_path):
        printed("tenant", "set", "a", "--cache-reserve", 2048, *data)
        assert "does not fit" in refusal("tenant", "set", "b", "--cache-reserve", 1, *data)
    line = refusal("serve", tiny_folder, "--port", 0, "--cache-mb", 1, "--context", 2049, *data)
    assert "reserves of 2048" in line
