"""`partywall audit`. It sends nothing until told to, and exits with 1 only for a leak."""

import asyncio
import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from partywall.cli.common import AsJson
from partywall.errors import SetupError, describe_without_content

if TYPE_CHECKING:
    from rich.console import Console

    from partywall.audit.results import Report
    from partywall.audit.runner import Audit

_EXIT_STATUS = {"no_leak_found": 0, "leak": 1, "inconclusive": 3}


def audit(
    base_url: Annotated[str, typer.Option(metavar="URL", help="The API's URL, often up to /v1.")],
    model: Annotated[str, typer.Option(metavar="NAME", help="The model to test.")],
    base_url_b: Annotated[
        str | None, typer.Option(metavar="URL", help="B's, if the URL names the account.")
    ] = None,
    api: Annotated[
        str, typer.Option(metavar="openai|anthropic|workers-ai", help="The API to speak.")
    ] = "openai",
    proxy: Annotated[
        str | None, typer.Option(metavar="URL", help="An HTTP proxy. No other is ever used.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    own_server: Annotated[
        bool, typer.Option("--own-server", help="Add the probes that can disturb other users.")
    ] = False,
    context: Annotated[
        int | None,
        typer.Option(
            min=256, max=2**24, help="The advertised context. Default: as listed, up to 32,768."
        ),
    ] = None,
    probes: Annotated[str | None, typer.Option(metavar="A,B", help="Run only these.")] = None,
    max_requests: Annotated[int | None, typer.Option(min=1, help="Default: 2,500.")] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="Default: a million, plus 50 times --context.")
    ] = None,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds to wait for one reply.")] = 300,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Write the full report here.")
    ] = None,
    baseline: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="An earlier audit's JSON. Says what has changed."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Test whether one of your accounts at a provider can see another.

    Put their keys in PARTYWALL_KEY_A and PARTYWALL_KEY_B. The exit status is 0 for no leak found,
    1 for a leak, 2 if it could not run, and 3 for inconclusive.
    """
    from rich.console import Console

    from partywall.audit.audit_target import make_target
    from partywall.audit.baseline import read_baseline
    from partywall.audit.report import terminal
    from partywall.audit.report.as_json import to_json
    from partywall.audit.runner import Audit, make_plan

    keys = {name: os.environ.get(name, "") for name in ("PARTYWALL_KEY_A", "PARTYWALL_KEY_B")}
    target = make_target(base_url, base_url_b, keys, model=model, api=api, proxy=proxy)
    plan = make_plan(
        model,
        probes=None if probes is None else probes.split(","),
        own_server=own_server,
        context=context,
        max_requests=max_requests,
        max_tokens=max_tokens,
    )
    earlier = read_baseline(baseline) if baseline else None
    if report:
        _check_writable(report)
        if baseline and report.exists() and report.samefile(baseline):
            raise SetupError("--report would overwrite the baseline; give it another name")
    print(terminal.describe_plan(plan, target), file=sys.stderr)
    if not yes:
        _ask()

    run = Audit(plan, target, earlier)
    progress = Console(stderr=True, soft_wrap=True)
    try:
        with terminal.showing_progress(progress, run):
            asyncio.run(_run(run, timeout, progress))
    except SetupError:
        raise
    except Exception as error:  # left alone, it would exit with the status that means a leak
        run.report.stopped = f"The audit failed: {describe_without_content(error)}."
    progress.print()
    console = Console(stderr=as_json, soft_wrap=True)
    for line in terminal.report_lines(run.report):
        console.print(line)
    if as_json:
        print(json.dumps(to_json(run.report)))
    if report:
        _write(report, run.report)
    raise typer.Exit(_EXIT_STATUS[run.report.verdict])


async def _run(run: "Audit", patience: int, console: "Console") -> None:
    from partywall.audit.report.terminal import progress_line

    task = asyncio.create_task(run.run(patience, lambda done: console.print(progress_line(done))))
    for ending in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(ending, task.cancel)
    with suppress(asyncio.CancelledError):
        await task


def _ask() -> None:
    print("Go ahead? [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not answer:
        print(file=sys.stderr)
    if answer.strip().lower() not in ("y", "yes"):
        raise SetupError("nothing was sent; answer y, or pass --yes")


def _check_writable(path: Path) -> None:
    """Before anything is spent."""
    if path.is_dir():
        raise SetupError(f"cannot write the report to {path}: it is a folder")
    if not path.parent.is_dir():
        raise SetupError(f"cannot write the report to {path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise SetupError(f"cannot write the report to {path}: permission denied")


def _write(path: Path, report: "Report") -> None:
    from partywall.audit.report.html import render_html

    try:
        path.write_text(render_html(report), encoding="utf-8", errors="replace")
    except OSError as error:
        raise SetupError(f"cannot write the report to {path}: {error.strerror}") from error
    print(f"The report is in {path}", file=sys.stderr)
