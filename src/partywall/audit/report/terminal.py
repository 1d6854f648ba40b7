"""The plan, the progress and the verdict, for a terminal or a log."""

from collections.abc import Iterator
from contextlib import contextmanager
from urllib.request import getproxies_environment

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from partywall.audit.audit_target import AuditTarget
from partywall.audit.probes import PROBES_BY_NAME
from partywall.audit.report import LABELS
from partywall.audit.report.advice import next_steps
from partywall.audit.report.opening import opening_paragraph
from partywall.audit.results import Comparison, ProbeResult, Report
from partywall.audit.runner import Audit, Plan

_STYLES = {"leak": "red", "no_leak_found": "green", "inconclusive": "yellow", "skipped": "dim"}


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def describe_plan(plan: Plan, target: AuditTarget) -> str:
    where = target.shown + (f", through the proxy {target.shown_proxy}" if target.proxy else "")
    lines = [
        f"This audits {_printable(plan.model)} at {where}, and contacts nothing else.",
        "Use only accounts that are yours. All that it sends is random, synthetic text:",
        *(f"  {name:<15} {PROBES_BY_NAME[name].sends}" for name in plan.probes),
        f"At most {plan.max_requests:,} requests and {plan.max_tokens:,} tokens, in and out: "
        f"{plan.max_tokens / 1e6:,.2f} times your price for a million tokens.",
    ]
    if any(PROBES_BY_NAME[name].disturbs_others for name in plan.probes):
        lines.append("With --own-server, it may slow or disturb the server's other users.")
    if not target.proxy and {target.urls["A"].scheme, "all"} & getproxies_environment().keys():
        lines.append("The environment names a proxy. It is not used unless you pass it as --proxy.")
    return "\n".join(lines)


@contextmanager
def showing_progress(console: Console, audit: Audit) -> Iterator[None]:
    spinner = Spinner("dots")

    def status() -> Spinner:
        probe = audit.running
        budget = audit.budget
        doing = f"{probe.name}, round {probe.rounds + 1}" if probe else "checking the endpoint"
        spinner.update(text=f"{doing}: {budget.requests:,} requests, {budget.tokens:,} tokens")
        return spinner

    if not console.is_terminal:
        yield
        return
    with Live(get_renderable=status, console=console, transient=True, redirect_stdout=False):
        yield


def progress_line(probe: ProbeResult) -> Text:
    return Text(f"{probe.name}: {LABELS[probe.verdict].lower()}", "dim")


def report_lines(report: Report) -> Iterator[Text]:
    label = (f"{LABELS[report.verdict].upper()}.", f"bold {_STYLES[report.verdict]}")
    yield Text.assemble(label, f" {opening_paragraph(report)}\n")
    for probe in report.probes:
        label = (f"{LABELS[probe.verdict]:<14}", _STYLES[probe.verdict])
        yield Text.assemble(f"{probe.name:<15} ", label, f" {probe.summary}")
    keys = " and ".join(f"{account} {mark}" for account, mark in report.key_fingerprints.items())
    yield Text(
        f"\n{report.requests:,} requests, {report.tokens:,} tokens, {report.seconds:,.0f} s. "
        f"Partywall {report.version}; key fingerprints {keys}."
    )
    for probe in report.probes:
        yield from (Text(f"Warning from {probe.name}: {text}", "yellow") for text in probe.warnings)
    if report.baseline:
        yield from (Text(_printable(line)) for line in _changes(report.baseline))
    if report.verdict != "no_leak_found":
        yield Text("What to do next:")
        yield from (Text(f"- {step}") for step in next_steps(report))


def _changes(baseline: Comparison) -> Iterator[str]:
    if not baseline.changes:
        yield f"Nothing has changed since the audit of {baseline.started}."
    else:
        yield f"Since the audit of {baseline.started}:"
        yield from (f"- {change.summary}" for change in baseline.changes)
    if baseline.not_compared:
        yield f"That audit did not record its {' or '.join(baseline.not_compared)}."
