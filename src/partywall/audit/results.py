"""What an audit concludes. It holds counts, our own canaries and digests, and no reply's text."""

from dataclasses import asdict, dataclass, field
from typing import Literal

from partywall.json_values import Json

FORMAT = 1

Verdict = Literal["leak", "no_leak_found", "inconclusive"]
ProbeVerdict = Verdict | Literal["skipped"]


@dataclass(frozen=True)
class Evidence:
    kind: Literal["canary", "id", "counts", "statistics"]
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

    @property
    def verdict(self) -> Verdict:
        verdicts = {probe.verdict for probe in self.probes}
        if "leak" in verdicts:
            return "leak"
        passed = "no_leak_found" in verdicts and "inconclusive" not in verdicts
        return "no_leak_found" if passed else "inconclusive"

    @property
    def summary(self) -> str:
        names = ", ".join(probe.name for probe in self.probes if probe.verdict == self.verdict)
        if self.verdict == "leak":
            return f"One account could learn what the other sent. Shown by: {names}."
        if self.verdict == "no_leak_found":
            longest = f"{self.longest_prompt:,} tokens"
            return f"Nothing was seen to pass between the accounts, in prompts of up to {longest}."
        if not names:
            return "No probe's control passed, so this audit says nothing either way."
        return self.stopped or f"No leak was shown, but these could not be cleared: {names}."

    def to_json(self) -> Json:
        return {"format": FORMAT, "verdict": self.verdict, "summary": self.summary, **asdict(self)}
