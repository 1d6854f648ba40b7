"""The report as one page, with no script and nothing to fetch."""

import jinja2

from partywall.audit.report import LABELS, plots
from partywall.audit.report.advice import next_steps, not_covered
from partywall.audit.report.opening import opening_paragraph
from partywall.audit.results import Report


def render_html(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("partywall.audit.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = "{:,.0f}".format
    return environment.get_template("page.html").render(
        report=report,
        labels=LABELS,
        plots=plots,
        next_steps=next_steps(report),
        not_covered=not_covered(report),
        paragraph=opening_paragraph(report),
        coverage=plots.coverage_of(report),
        lengths=plots.lengths_of(report),
    )
