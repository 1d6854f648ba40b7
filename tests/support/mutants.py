"""A safeguard's removal from the source, to show that its tests can fail."""

from contextlib import contextmanager
from typing import NamedTuple

from tests.support.engine import ROOT


class Mutant(NamedTuple):
    file: str
    old: str
    new: str
    tests: list  # every one of them must fail

    @contextmanager
    def planted_in(self, copy):
        file = copy.package / self.file
        source = file.read_text()
        file.write_text(source.replace(self.old, self.new))
        try:
            yield
        finally:
            file.write_text(source)


def stale_among(mutants):
    """Those that no longer fit the source. Only a long run would otherwise show it."""
    package = ROOT / "src/partywall"
    return [n for n, m in mutants.items() if (package / m.file).read_text().count(m.old) != 1]
