"""What an audit concludes. It holds counts, our own canaries and digests, and no reply's text."""

from dataclasses import dataclass, field
from typing import Literal

FORMAT = 1
CACHE_PROBE = "shared-cache"

Verdict = Literal["leak", "no_leak_found", "inconclusive"]
ProbeVerdict = Literal[Verdict, "skipped"]


@dataclass(frozen=True)
class Evidence:
    kind: Literal["canary", "id", "counts", "statistics", "results"]
    summary: str
    canary: str | None = None
    reply_sha256: str | None = None
    p_value: float | None = None


@dataclass
class TestTrace:
    """How one sequential test went. A probe may run several."""

    name: str
    log10_wealth: list[float]  # its e-value after each round


@dataclass
class Timing:
    primed: bool
    seconds: float


@dataclass
class CacheReach:
    """How the prompt cache was tested, and the least sharing that would have been seen."""

    prompt_tokens: int
    breakpoint: str | None  # what had to be marked for A to hit its own cache
    typical_seconds: float | None = None  # B's median wait
    least_hit_rate: float | None = None  # the share of A's prompts reported as cached for B
    least_saving: float | None = None  # the share of B's wait that an unreported hit saves


@dataclass
class ProbeResult:
    name: str
    question: str
    verdict: ProbeVerdict = "inconclusive"
    summary: str = "The audit ended before this probe began."
    control_passed: bool = False
    rounds: int = 0
    # For probes that one leaking round would convict: the 95% bound on the share that leak.
    leak_rate_bound: float | None = None
    requests: int = 0
    tokens: int = 0
    control_requests: int = 0
    control_tokens: int = 0
    seconds: float = 0.0
    evidence: list[Evidence] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    not_covered: list[str] = field(default_factory=list)
    tests: list[TestTrace] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    cache: CacheReach | None = None


@dataclass(frozen=True)
class BaselineChange:
    what: str  # a field of the report, or "probe NAME"
    before: str | int | None
    now: str | int | None
    summary: str


@dataclass(frozen=True)
class Comparison:
    """With an earlier audit."""

    started: str
    changes: list[BaselineChange]
    not_compared: list[str]  # what the earlier one did not record


@dataclass
class Report:
    base_url: str
    model: str
    started: str
    probes: list[ProbeResult]
    not_run: list[str]
    seconds: float = 0.0
    requests: int = 0
    tokens: int = 0
    context: int | None = None
    longest_prompt: int = 0  # the most tokens in a prompt that was answered
    stopped: str | None = None  # why the plan was cut short
    version: str = ""  # Partywall's
    api: str = "openai"
    key_fingerprints: dict[str, str] = field(default_factory=dict)
    proxy: str | None = None  # without its credentials
    baseline: Comparison | None = None

    def named(self, *verdicts: ProbeVerdict) -> list[str]:
        return [probe.name for probe in self.probes if probe.verdict in verdicts]

    @property
    def verdict(self) -> Verdict:
        """No wider than what was tested. Probes that the user left out do not count against it."""
        if self.named("leak"):
            return "leak"
        skipped = self.named("skipped")
        too_narrow = CACHE_PROBE in skipped or 2 * len(skipped) > len(self.probes)
        return "inconclusive" if too_narrow or self.named("inconclusive") else "no_leak_found"
