"""The OpenAPI document: as a page, and as Schemathesis's map of the server."""

import subprocess
import sys

from harness.partywall import gateway
from tests.support.browser import browser_page

CONFIG = """
[parameters]
"path.account" = "a"
"path.model" = "tiny"
"body.model" = "tiny"
"""


def test_the_page_shows_a_route_and_can_call_it_with_nothing_from_outside(tiny):
    with browser_page() as page:
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(f"{tiny.origin}/docs")
        page.get_by_text("Continue a chat.").first.click()
        page.get_by_text("max_completion_tokens").first.wait_for()

        page.get_by_role("button", name="Authorize", exact=True).click()
        page.locator(".auth-container input").fill(tiny.keys[0])
        page.locator(".auth-container").get_by_text("Authorize", exact=True).click()
        page.locator(".close-modal").click()
        listing = page.locator(".opblock", has_text="List the models").first
        listing.locator(".opblock-summary-control").click()
        listing.get_by_role("button", name="Try it out").click()
        listing.get_by_role("button", name="Execute").click()
        listing.get_by_text("max_model_len").wait_for()
    assert [url for url in fetched if not url.startswith(tiny.origin)] == []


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
