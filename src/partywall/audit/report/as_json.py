"""The report as JSON. Within a format, fields are only ever added."""

from dataclasses import asdict

from partywall.audit.report.opening import opening_paragraph
from partywall.audit.results import FORMAT, Report
from partywall.json_values import Json


def to_json(report: Report) -> Json:
    opening = {"format": FORMAT, "verdict": report.verdict, "summary": opening_paragraph(report)}
    return opening | asdict(report)
