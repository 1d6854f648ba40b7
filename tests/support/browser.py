"""The system's Chromium, and what a person does with the pages."""

import re
import shutil
from contextlib import contextmanager

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 120_000
WIDE = {"width": 1280, "height": 800}
NARROW = {"width": 375, "height": 700}

expect.set_options(timeout=PATIENCE_MS)


@contextmanager
def browser_page():
    """It fails if a script breaks, or a page does what its policy forbids."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        context = browser.new_context(viewport=WIDE)
        context.set_default_timeout(PATIENCE_MS)
        faults = []
        context.on("weberror", lambda error: faults.append(error.error.message))
        context.on(
            "console", lambda said: "Security Policy" in said.text and faults.append(said.text)
        )
        try:
            yield context.new_page()
        finally:
            browser.close()
            assert faults == []


def sign_in(page, url, key):
    page.goto(url)
    page.get_by_label(re.compile("key$", re.IGNORECASE)).fill(key)
    page.get_by_role("button", name="Sign in").click()
    page.get_by_role("button", name="Sign out").wait_for()


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def dialog(page):
    return page.locator("dialog[open]")


def submit(page, fields=None):
    """The open dialog, with its fields by their labels."""
    for label, value in (fields or {}).items():
        field = dialog(page).get_by_label(label, exact=True)
        is_a_list = field.evaluate("field => field.tagName") == "SELECT"
        (field.select_option if is_a_list else field.fill)(value)
    dialog(page).locator("button:not([type=button])").click()


def act(page, name, fields=None, said=None, within=None):
    button(within or page, name).click()
    submit(page, fields)
    if said:
        expect(page.locator("#message")).to_contain_text(said)


def key_shown(page):
    expect(page.locator("#secret code")).to_contain_text("pw")
    key = page.locator("#secret code").inner_text()
    button(page, "Done").click()
    return key


def error_beside(page, label):
    field = page.get_by_label(label, exact=True).filter(visible=True)
    expect(field).to_have_attribute("aria-invalid", "true")
    return field.locator("xpath=following-sibling::p").inner_text()


def downloaded(page, control, folder):
    with page.expect_download() as download:
        control.click()
    download.value.save_as(path := folder / download.value.suggested_filename)
    return path


def rows_of(page, table):
    """The first line of each cell."""
    cells = "rows => rows.map(row => [...row.cells].map(c => c.innerText.trim().split('\\n')[0]))"
    return page.locator(f"#{table} > tbody > tr").evaluate_all(cells)


def serious_flaws(page):
    """What axe finds, and whether the page is wider than its window."""
    violations = Axe().run(page).response["violations"]
    flaws = [
        (one["id"], node["html"][:120])
        for one in violations
        if one["impact"] in ("serious", "critical")
        for node in one["nodes"]
    ]
    is_too_wide = page.evaluate("document.documentElement.scrollWidth > innerWidth")
    return flaws + ["it scrolls sideways"] * is_too_wide
