"""What a report does not cover, and what to do next."""

from collections.abc import Iterator

from partywall.audit.probes import PROBES_BY_NAME
from partywall.audit.results import CACHE_PROBE, Report

_ALWAYS_UNCOVERED = [
    "Other models, routes and regions, and replicas that these requests did not reach.",
    "Logs, storage and staff access at the provider, and anything that needs code on its hardware.",
    "Rare faults. A canary must leak at least once in these rounds, and a leak that shows only "
    "in timing or logprobs must do so in most of them.",
]


def not_covered(report: Report) -> list[str]:
    gaps = [f"Prompts longer than {report.longest_prompt:,} tokens."]
    for probe in report.probes:
        if probe.verdict == "skipped":
            gaps.append(f"{probe.name}: {probe.summary}")
        else:
            gaps += [f"{probe.name}: {gap}" for gap in probe.not_covered]
    for name in report.not_run:
        reason = " It needs --own-server." if PROBES_BY_NAME[name].disturbs_others else ""
        gaps.append(f"{name}: Not run.{reason}")
    return gaps + _ALWAYS_UNCOVERED


def _to_reach_a_verdict(report: Report) -> Iterator[str]:
    if report.named("inconclusive"):
        yield (
            "If errors or the budget cut the audit short, run it again, with a larger "
            "--max-requests or --max-tokens."
        )
    if "length" in report.named("inconclusive") and not report.stopped:
        yield (
            "If a long prompt was not read, keep your prompts below that length, and tell the "
            "provider: its answer may have come from other customers' memory."
        )
    if CACHE_PROBE in report.named("skipped"):
        yield "Ask the provider whether it caches prompts, from what length, and for whom."
    if report.named("skipped") and (cleared := report.named("no_leak_found")):
        yield f"For a verdict on only what can be tested here, pass --probes {','.join(cleared)}."


def next_steps(report: Report) -> list[str]:
    if report.verdict == "no_leak_found":
        return [
            "Run the audit on a schedule: any change to the provider's engine can bring a leak.",
            "Ask the provider about what was not covered.",
        ]
    if report.verdict == "inconclusive":
        return ["Treat the endpoint as untested, and not as safe.", *_to_reach_a_verdict(report)]
    leaks = report.named("leak")
    return [
        "Check that the two keys belong to separate accounts. Many providers share a cache "
        "within one organisation on purpose.",
        "Stop sending confidential prompts to this model.",
        "Send this report to the provider's security contact. It holds nobody else's data.",
        *(f"For the provider, on {name}: {PROBES_BY_NAME[name].remedy}" for name in leaks),
        "Ask since when it leaked and who was exposed. Rotate any secret that was in a prompt.",
        f"After the fix, check it with --probes {','.join(leaks)}, then run the whole audit.",
    ]
