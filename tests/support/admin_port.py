"""An operator's and a customer's programs, which have only HTTP; and commands in this process."""

import json
from contextlib import contextmanager

import httpx2
from typer.testing import CliRunner

from partywall.cli.main import app
from tests.support.clients import PLAIN_HTTP, admin_origin, key_file

PRICE = {"input": "1.40", "cached_input": "0.26", "output": "4.40"}
TEXT = "/v1/completions"


def client(base_url, key):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    return httpx2.Client(base_url=base_url, headers=headers, **PLAIN_HTTP)


def ok(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()


def every(http, path, **query):
    rows = []
    cursor = ""
    while cursor is not None:
        page = ok(http.get(path, params={**query, "cursor": cursor}))
        rows += page["data"]
        cursor = page["next"]
    return rows


@contextmanager
def with_clients(server):
    """Gives the server `.admin`, `.new_tenant`, `.get` and `.ask`."""
    with (
        client(f"{admin_origin(server)}/admin/v1", key_file(server)) as admin,
        client(server.origin, None) as api,
    ):

        def get(key, path, **query):
            return api.get(path, params=query, headers={"authorization": f"Bearer {key}"})

        def ask(key, prompt="a b", **fields):
            body = {"model": server.model, "prompt": prompt, "max_tokens": 2, "ignore_eos": True}
            return api.post(TEXT, json=body | fields, headers={"authorization": f"Bearer {key}"})

        server.admin = admin
        server.get = get
        server.ask = ask
        server.new_tenant = lambda name, **s: ok(admin.post("/tenants", json={"name": name, **s}))
        yield server


def run(*arguments, env=None):
    """It raises SetupError where the command would exit with 2."""
    return CliRunner().invoke(app, list(map(str, arguments)), env=env, catch_exceptions=False)


def printed(*arguments, env=None):
    result = run(*arguments, "--json", env=env)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def alerts_of(server, kind, **facts):
    wanted = {"type": kind, **facts}
    return [one for one in server.alerts if wanted.items() <= one.body.items()]
