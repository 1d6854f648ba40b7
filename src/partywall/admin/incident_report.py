"""Renders an exposure report, and drafts its notices. No tenant's notice can name another."""

import html
import re
import textwrap

from partywall.json_values import Json

_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Incident {title}</title>
<style>
body {{ font: 16px/1.5 system-ui, sans-serif; max-width: 58rem; margin: auto; padding: 1rem }}
table {{ border-collapse: collapse }}
td, th {{ border-bottom: 1px solid #ccc; padding: .3rem 1rem .3rem 0; text-align: left }}
pre {{ background: #f3f4f6; padding: 1rem; white-space: pre-wrap }}
</style>
{body}</html>
"""


def _render(name: str, report: Json, **more: object) -> str:
    import jinja2  # late, since every command imports this module

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("partywall.admin"), trim_blocks=True
    )
    environment.filters["text"] = lambda value: re.sub(r"([\\`*_\[\]<>|&#])", r"\\\1", str(value))
    environment.filters["indented"] = lambda text: textwrap.indent(text, "    ")
    opens = report["window"]["from"] or "the start of our records"
    return environment.get_template(name).render({**report, **more}, opens=opens)


def with_drafts(report: Json) -> Json:
    def notice(one: Json) -> str:
        # It is given no other tenant, and so cannot name one.
        alone = {key: report[key] for key in ("incident", "window")}
        return _render("notice.txt", alone, one=one, received=set(one["may_have_received"]))

    tenants = [one | {"notice": notice(one)} for one in report["tenants"]]
    return report | {"tenants": tenants, "disclosure": _render("disclosure.txt", report)}


def as_markdown(report: Json) -> str:
    return _render("report.md", report)


def as_html(report: Json) -> str:
    from markdown_it import MarkdownIt  # late, for a server's quick start

    body = MarkdownIt("js-default").render(as_markdown(report))
    return _PAGE.format(title=html.escape(report["incident"]["id"]), body=body)
