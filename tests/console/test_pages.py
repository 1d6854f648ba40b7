"""What holds for every page: it is accessible, text stays text, and a refresh takes nothing."""

from types import SimpleNamespace
from urllib.parse import quote

import pytest
from aiohttp import web
from playwright.sync_api import expect

from harness.partywall import gateway, tenants_in
from tests.support.admin_port import PRICE, every, ok, printed, with_clients
from tests.support.browser import (
    NARROW,
    WIDE,
    act,
    browser_page,
    button,
    dialog,
    key_shown,
    rows_of,
    serious_flaws,
    sign_in,
)
from tests.support.clients import admin_origin, key_file
from tests.support.proxy import proxy

HOSTILE = """"'><img src=x onerror=alert(1)>{{7*7}}&amp;#?%2F`""" + "w" * 60
MODEL = f"a/{HOSTILE}"


@pytest.fixture(scope="module")
def shop(tiny_folder):
    """Each text that someone can set is hostile. The model of that name is in an incident."""
    tiny = {"source": tiny_folder, "context": 256, "cache_mb": 16, "price": PRICE}
    with (
        gateway({MODEL: tiny, "sound": tiny}, "--threads", 1, access_log=True) as server,
        with_clients(server),
    ):
        admin = server.admin
        server.key = server.new_tenant("acme", contact=HOSTILE, monthly_budget="1")["key"]
        ok(admin.post("/tenants/acme/keys", json={"label": HOSTILE, "models": [MODEL]}))
        server.own = ok(admin.post("/credentials", json={"name": HOSTILE, "role": "admin"}))["key"]
        ok(server.ask(server.key))
        incident = ok(admin.post("/incidents", json={"model": MODEL, "summary": HOSTILE}))["id"]
        ok(admin.post(f"/incidents/{incident}/publish", json={"message": HOSTILE}))
        server.console = admin_origin(server)
        server.pages = [
            *("", "models", f"model?name={quote(MODEL, safe='')}", "tenants", "tenant?name=acme"),
            *("incidents", f"incident?id={incident}", "ledger", "credentials"),
            f"tenant?name={quote(HOSTILE)}",
        ]
        yield server


def looks(page, long):
    """Each scheme at each width, or briefly the pair that is likeliest to be overlooked."""
    others = [(WIDE, "light"), (WIDE, "dark"), (NARROW, "light")] * long
    for size, scheme in [(NARROW, "dark"), *others]:
        page.set_viewport_size(size)
        page.emulate_media(color_scheme=scheme)
        yield size["width"], scheme


def test_every_page_is_accessible_and_keeps_hostile_text_as_text(shop, long):
    flaws = {}

    def check(name):
        for look in looks(page, long):
            flaws[name, *look] = serious_flaws(page)
        assert page.locator("img[src=x]").count() == 0

    with browser_page() as page:
        page.goto(shop.console)
        check("sign-in")
        sign_in(page, shop.console, shop.own)
        for path in shop.pages:
            page.goto(f"{shop.console}/{path}")
            expect(page.get_by_text("Reading the ledger")).to_have_count(0)
            assert "<img src=x onerror=alert(1)>{{7*7}}&amp;#?%2F" in page.inner_text("main"), path
            check(path)
        page.goto(f"{shop.console}/tenant?name=acme")
        act(page, "Change", {"Requests a minute": "many"})
        page.locator("[aria-invalid]").wait_for()
        check("a dialog with an error")
        sign_in(page, f"{shop.origin}/account", shop.key)
        assert page.inner_text("main").count(HOSTILE) >= 4
        check("the customer's")
        for origin in (shop.origin, shop.console) * long:  # axe is slow on these
            page.goto(f"{origin}/docs")
            page.locator(".opblock").first.wait_for()
            flaws[origin] = serious_flaws(page)
    assert {place: found for place, found in flaws.items() if found} == {}


@pytest.mark.long
def test_the_console_and_its_api_reference_work_under_a_proxys_prefix(shop):
    prefix = f"{shop.console}/ops/"

    def forward(route):
        if not route.request.url.startswith(prefix):
            return route.fulfill(status=404)
        url = route.request.url.replace(prefix, f"{shop.console}/")
        return route.continue_(url=url)

    with browser_page() as page:
        page.route("**/*", forward)
        sign_in(page, f"{prefix}tenants", shop.own)
        act(page, "Add a tenant", {"Name": "behind"})
        assert key_shown(page)
        page.goto(f"{prefix}docs")
        # A change needs the proof that the console has kept, as well as the cookie.
        purge = page.locator(".opblock", has_text="/purge")
        purge.locator(".opblock-summary-control").click()
        button(purge, "Try it out").click()
        purge.get_by_placeholder("name", exact=True).fill("behind")
        button(purge, "Execute").click()
        status = purge.locator(".live-responses-table .response .response-col_status")
        assert status.inner_text() == "200"


def test_a_refresh_takes_no_focus_input_or_click(shop):
    def refreshed(name):
        shop.new_tenant(name)
        page.evaluate("import('./assets/refresh.js').then(one => one.refreshNow())")

    with browser_page() as page:
        sign_in(page, f"{shop.console}/tenants", shop.own)
        search = page.get_by_role("searchbox")
        search.press_sequentially("half")
        search.press("ArrowLeft")
        shop.new_tenant("0-first")
        page.get_by_role("link", name="0-first").wait_for()  # by itself
        page.keyboard.type("-")
        expect(search).to_have_value("hal-f")

        link = page.get_by_role("link", name="acme")
        link.focus()
        refreshed("0-second")
        assert rows_of(page, "tenants")[1][0] == "0-second"
        expect(link).to_be_focused()

        button(page, "Add a tenant").click()
        page.keyboard.type("unfin")
        refreshed("0-third")
        page.keyboard.type("ished")
        page.keyboard.press("Escape")
        refreshed("0-fourth")
        button(page, "Add a tenant").click()
        expect(dialog(page).get_by_label("Name")).to_have_value("unfinished")
        page.keyboard.press("Escape")

        # A new row above it would move it from under the pointer.
        link.hover()
        page.mouse.down()
        refreshed("0-fifth")
        page.mouse.up()
        expect(page.locator("h1")).to_contain_text("acme")


def test_no_click_is_lost_while_the_scripts_are_on_their_way(shop):
    with browser_page() as page:
        sign_in(page, shop.console, shop.own)
        page.route("**/forms.js", lambda route: (page.wait_for_timeout(500), route.continue_()))
        page.goto(f"{shop.console}/tenants", wait_until="commit")
        button(page, "Add a tenant").click()
        assert dialog(page).is_visible()


def test_it_works_by_keyboard_alone(shop):
    def tab_to(name):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.innerText") == name:
                return page.keyboard.press("Enter")
        raise AssertionError(f"{name} cannot be reached")

    with browser_page() as page:
        page.goto(shop.console)
        expect(page.get_by_label("Key", exact=True)).to_be_focused()
        page.keyboard.type(f" {key_file(shop)}\n")
        button(page, "Sign out").wait_for()
        tab_to("Tenants")
        page.wait_for_url("**/tenants")
        tab_to("Add a tenant")
        page.keyboard.type("typed\n")
        expect(page.locator("#secret")).to_be_visible()
        tab_to("Done")
        page.wait_for_url("**/tenant?name=typed")
        tab_to("Suspend")
        expect(button(dialog(page), "Close")).to_be_focused()  # so a second Enter does no harm
        tab_to("Suspend")
        expect(page.locator("h1 .badge")).to_have_text("suspended")
        expect(page.locator("main")).to_be_focused()  # its button has gone


def test_a_viewer_is_offered_no_action_and_is_signed_out_by_a_revocation(shop, long):
    with browser_page() as page:
        sign_in(page, f"{shop.console}/credentials", shop.own)
        act(page, "Add a credential", {"Name": "Zoë"})
        key = key_shown(page)
        button(page, "Sign out").click()
        button(page, "Sign in").wait_for()
        sign_in(page, shop.console, key)
        for path in shop.pages if long else shop.pages[2:7:2]:  # a model, a tenant, an incident
            page.goto(f"{shop.console}/{path}")
            calls = page.locator("[data-call]").evaluate_all("all => all.map(f => f.dataset.call)")
            assert [call for call in calls if not call.startswith("GET")] == []
        (hers,) = (one for one in every(shop.admin, "/credentials") if one["name"] == "Zoë")
        ok(shop.admin.delete(f"/credentials/{hers['id']}"))
        expect(button(page, "Sign in")).to_be_visible()
    assert key not in shop.output()


def test_no_other_site_can_act_even_on_another_port_of_the_same_host(shop):
    def blank(request, body):
        return web.Response(text="<title>Elsewhere</title>", content_type="text/html")

    attempts = """async (console) => {
      const url = `${console}/admin/v1/tenants`;
      const options = {method: "POST", credentials: "include", body: '{"name": "forged"}'};
      await fetch(url, {...options, mode: "no-cors"}).catch(() => {});
      await fetch(url, {...options, headers: {"x-partywall-console": "1"}}).catch(() => {});
      await fetch(`${console}/sign-out`, {...options, mode: "no-cors"}).catch(() => {});
      // Asked for as a page, it brings up no prompt for a password if that sign-out has worked.
      const reading = {credentials: "include", headers: {accept: "text/html"}};
      return fetch(url, reading).then(() => "read", () => "unread");
    }"""
    nobody = SimpleNamespace(model="", keys=[])
    with proxy(nobody, intercept=blank) as site, browser_page() as page:
        sign_in(page, shop.console, shop.own)
        page.goto(site.origin)
        assert page.evaluate(attempts, shop.console) == "unread"
        # That site's server was sent the cookie, and tries it.
        stolen = {"cookie": site.seen[0].headers["cookie"], "authorization": ""}
        stolen["x-partywall-console"] = "1"
        reply = shop.admin.post("/tenants", json={"name": "forged"}, headers=stolen)
        assert reply.status_code == 403
        policy = page.goto(shop.console).headers["content-security-policy"]
        expect(button(page, "Sign out")).to_be_visible()
    assert "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy
    assert shop.admin.get("/tenants/forged").status_code == 404


def test_many_tenants_come_a_page_at_a_time_and_can_be_searched(shop, long):
    names = [f"Many-{number:05}" for number in range(10_000 if long else 110)]
    with tenants_in(shop.data) as tenants:
        for name in names:
            tenants.add(name)
    with browser_page() as page:
        sign_in(page, f"{shop.console}/tenants?search=many-", shop.own)
        first = rows_of(page, "tenants")
        page.get_by_role("link", name="Next page").click()
        page.get_by_role("link", name="First page").wait_for()
        assert [row[0] for row in first + rows_of(page, "tenants")] == names[:100]
        page.get_by_role("searchbox").fill(f" {names[-1]} ")
        page.keyboard.press("Enter")
        expect(page.locator("#tenants a")).to_have_text([names[-1]])
    found = printed("tenant", "list", "--search", "MANY-", *shop.flags)
    assert [one["tenant"] for one in found] == names


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/?month=soon", 400, "should be a month"),
        ("/tenant", 404, "no tenant"),
        ("/tenants?cursor=%00", 400, "earlier page"),
        ("/tenants?search=%00", 200, "one line"),
        ("/model?name=%ff", 404, "has a model"),
        ("/incident?id=%00", 404, "no incident"),
        ("/ledger?tenant=nobody", 200, "no tenant"),
        ("/ledger?text=%25_%5C", 200, "No entry matches"),
        ("/ledger?since=2021-01-01&until=2020-01-01", 200, "is after"),
        ("/a/b/c", 404, 'href="../../assets/style.css"'),
        ("/assets/%00", 404, "no route"),
        ("/assets/..%2frendering.py", 404, "no route"),
    ],
)
def test_a_bad_address_gets_a_page_that_says_why(shop, path, status, words):
    reply = shop.admin.get(shop.console + path, headers={"accept": "text/html"})
    assert (reply.status_code, words in reply.text) == (status, True)
