"""The OpenAPI document: as a page, and as Schemathesis's map of the server."""

import json
import subprocess
import sys

import pytest

from harness.partywall import gateway
from tests.support.browser import browser_page
from tests.support.clients import call
from tests.support.tiny_encoder import write_tiny_encoder

CONFIG = """
[parameters]
"path.account" = "a"
"path.model" = "tiny"
"body.model" = "tiny"
"""


@pytest.fixture(scope="module")
def every_task(tiny_folder, tmp_path_factory):
    models = {t: write_tiny_encoder(tmp_path_factory.mktemp(t), t) for t in ("embed", "rank")}
    models = {
        f"@acme/{name}": {"source": s} for name, s in (models | {"tiny": tiny_folder}).items()
    }
    with gateway(models, "--threads", 1) as server:
        yield server


def test_every_example_works_as_the_page_sends_it(every_task):
    send = """async (request) => {
      const { url, ...options } = await requestInterceptor(request);
      return (await fetch(url, options)).status;
    }"""
    headers = {"Authorization": f"Bearer {every_task.keys[0]}", "content-type": "application/json"}
    statuses = {}
    with browser_page() as page:
        page.goto(f"{every_task.origin}/docs")
        for path, methods in call(every_task, "/openapi.json").json()["paths"].items():
            ((method, operation),) = methods.items()
            url = path.format(
                **{one["name"]: one.get("example") for one in operation["parameters"]}
            )
            request = {"url": url, "method": method, "headers": headers}
            if body := operation.get("requestBody"):
                request["body"] = json.dumps(body["content"]["application/json"]["example"])
            statuses[path] = page.evaluate(send, request)
    assert len(statuses) > 25
    # This account has no notice.
    assert [path for path, status in statuses.items() if status != 200] == [
        "/v1/account/notices/{id}/requests"
    ]


def test_it_lists_no_field_or_value_that_is_refused(every_task):
    schemas = call(every_task, "/openapi.json").json()["components"]["schemas"]
    chat = schemas["ChatBody"]
    assert {"audio", "extra_body"} <= chat["x-refused"].keys()
    assert chat["properties"]["typical_p"]["const"] == 1
    for schema in schemas.values():
        assert not schema.get("properties", {}).keys() & schema.get("x-refused", {}).keys()


def test_the_page_can_call_a_route_with_nothing_from_outside(every_task):
    with browser_page() as page:
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(f"{every_task.origin}/docs")
        page.get_by_role("button", name="Authorize", exact=True).click()
        page.locator(".auth-container input").fill(every_task.keys[0])
        page.locator(".auth-container").get_by_text("Authorize", exact=True).click()
        page.locator(".close-modal").click()
        chat = page.locator(".opblock", has_text="Continue a chat.").first
        chat.locator(".opblock-summary-control").click()
        chat.get_by_role("button", name="Try it out").click()
        chat.get_by_role("button", name="Execute").click()
        chat.locator(".live-responses-table").get_by_text("finish_reason").wait_for()
    assert [url for url in fetched if not url.startswith(every_task.origin)] == []


def test_schemathesis_finds_no_failure_and_no_hang(tiny_folder, tmp_path, long):
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    with gateway({"tiny": {"source": tiny_folder, "context": 512}}, "--threads", 1) as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.origin}/openapi.json"]
        command += [
            "--header",
            f"Authorization: Bearer {server.keys[0]}",
            "--request-timeout",
            "60",
        ]
        command += ["--checks", "not_a_server_error,content_type_conformance"]
        command += ["--phases", "coverage,fuzzing" if long else "fuzzing", "--no-shrink"]
        command += ["--max-examples", "200" if long else "5", "--suppress-health-check", "all"]
        command += [] if long else ["--exclude-path-regex", "ai/v1", "--seed", "1"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        print(result.stdout[-3000:])
        assert (result.returncode, "passed" in result.stdout) == (0, True), result.stdout
        assert '"level"' not in server.output()
