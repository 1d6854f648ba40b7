"""The HTML report, in Chromium."""

from types import SimpleNamespace

import pytest

from harness.partywall import audit, lab
from tests.support.browser import browser_page
from tests.support.proxy import proxy

HOSTILE = '</title></dd><script>window.hit = 1</script><img src=x onerror="window.hit = 1"> {{7*7}}'


@pytest.fixture(scope="module")
def opened(tmp_path_factory, tiny_folder):
    file = tmp_path_factory.mktemp("report") / "report.html"

    def rename(request, body):
        if body and body["model"] == HOSTILE:
            body["model"] = server.model

    def deface(document):
        document.get("error", {}).update(message=HOSTILE, code=HOSTILE)

    with (
        lab("shared-cache", tiny_folder) as server,
        proxy(server, intercept=rename, rewrite=deface) as hostile,
    ):
        hostile.model = HOSTILE
        report = audit(hostile, "--probes", "shared-cache,errors,stored", "--report", file)
    with browser_page() as page:
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(file.as_uri())
        yield SimpleNamespace(page=page, report=report, fetched=fetched, url=file.as_uri())


def test_it_gives_the_verdict_the_gaps_and_the_next_steps(opened):
    page = opened.page
    assert page.locator("h1").inner_text() == "Leak"
    assert page.locator("td.label").all_inner_texts() == ["Leak", "No leak found", "Skipped"]
    assert "partitioned by account" in page.locator("ol").inner_text()
    assert "pressure: Not run. It needs --own-server." in page.locator("body").inner_text()


def test_its_plots_show_every_round(opened):
    timings = opened.report["probes"]["shared-cache"]["timings"]
    assert opened.page.locator("#shared-cache circle").count() == len(timings) > 0
    assert opened.page.locator("#shared-cache polyline").is_visible()


def test_hostile_text_stays_text(opened):
    page = opened.page
    assert page.locator("#model").inner_text() == HOSTILE
    assert page.title().endswith(HOSTILE)
    assert page.locator("script, img").count() == 0
    assert page.evaluate("window.hit") is None


def test_it_is_self_contained(opened):
    assert opened.fetched == [opened.url]


def test_it_fits_a_phone(opened):
    opened.page.set_viewport_size({"width": 375, "height": 700})
    assert opened.page.evaluate("document.documentElement.scrollWidth") <= 375
