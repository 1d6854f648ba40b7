"""The paragraph that opens a report: the finding, what was and was not tested, and how keenly."""

import math
from collections.abc import Iterable

from partywall.audit.canaries import RUN
from partywall.audit.probes import PROBES_BY_NAME
from partywall.audit.results import CACHE_PROBE, CacheReach, Report


def opening_paragraph(report: Report) -> str:
    return " ".join([_finding(report), _tested(report), _not_tested(report), _smallest(report)])


def percent(share: float) -> str:
    """Rounded up, so that it never claims more than was shown."""
    return f"{math.ceil(round(100 * share, 6))}%"


def _listed(phrases: Iterable[str], joiner: str = "and") -> str:
    *others, last = phrases
    return f"{', '.join(others)} {joiner} {last}" if others else last


def _subjects(names: Iterable[str], joiner: str = "and") -> str:
    return _listed((PROBES_BY_NAME[name].subject or name for name in names), joiner)


def _finding(report: Report) -> str:
    if leaks := report.named("leak"):
        return f"One account could learn what the other sent. Shown by: {', '.join(leaks)}."
    if report.verdict == "no_leak_found":
        return "Nothing was seen to pass between the two accounts, A and B."
    if names := ", ".join(report.named("inconclusive")):
        return report.stopped or f"No leak was shown, but these could not be cleared: {names}."
    if not report.named("no_leak_found"):
        return "No probe's control passed, so this audit says nothing either way."
    if CACHE_PROBE in report.named("skipped"):
        return "No leak was shown, but the prompt cache, the likeliest place, could not be tested."
    return "No leak was shown, but most probes could not run on this endpoint."


def _tested(report: Report) -> str:
    names = report.named("leak", "no_leak_found")
    return f"The audit tested {_subjects(names) if names else 'nothing in full'}."


def _not_tested(report: Report) -> str:
    gaps = [
        f"{opening} {_subjects(names, 'or')}"
        for opening, names in (
            ("could not test", report.named("skipped")),
            ("did not finish with", report.named("inconclusive")),
            ("was not asked to test", report.not_run),
        )
        if names
    ]
    caches = [probe.cache for probe in report.probes if probe.verdict == "no_leak_found"]
    if any(cache and not cache.least_saving for cache in caches):
        gaps.append("could not time the cache, and so relies on the provider's counts of hits")
    longer = f"prompts of over {report.longest_prompt:,} tokens, " if report.longest_prompt else ""
    gaps.append(f"says nothing of {longer}other models or the provider's logs")
    return f"It {'; it '.join(gaps)}."


def _smallest(report: Report) -> str:
    cleared = [probe for probe in report.probes if probe.verdict == "no_leak_found"]
    if not cleared:
        found = report.verdict == "leak"
        return (
            "Smaller leaks may lie behind this one." if found else "It could have missed any leak."
        )
    leaks = [_shared_cache(probe.cache) for probe in cleared if probe.cache]
    if bounded := [probe for probe in cleared if probe.leak_rate_bound]:
        rate = percent(max(probe.leak_rate_bound or 1 for probe in bounded))
        through = _subjects((probe.name for probe in bounded), "or")
        leaks.append(f"{RUN} words in a row that reach B in {rate} of rounds, through {through}")
    if len(cleared) > len(bounded) + sum(bool(probe.cache) for probe in cleared):
        leaks.append(f"{'elsewhere, ' * bool(leaks)}one that strikes nearly every time")
    opening = "In the rest, the" if report.verdict == "leak" else "The"
    return f"{opening} smallest leak that it would have seen is {'; or '.join(leaks)}."


def _shared_cache(cache: CacheReach) -> str:
    signs = []
    if cache.least_hit_rate:
        signs.append(f"is reported as cached for B {percent(cache.least_hit_rate)} of the time")
    if cache.least_saving and cache.typical_seconds:
        saved = _milliseconds(cache.least_saving * cache.typical_seconds)
        signs.append(f"always saves B {saved} of its usual {_milliseconds(cache.typical_seconds)}")
    marked = ", marked for caching," if cache.breakpoint else ""
    return f"a prompt of {cache.prompt_tokens:,} tokens from A{marked} that {_listed(signs, 'or')}"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms" if seconds >= 0.01 else f"{seconds * 1000:.2g} ms"
