"""Which of a test's cases a brief run has."""

import pytest


def briefly(*cases, count=1):
    """The first `count`, and the others only in a long run."""
    later = (case if isinstance(case, tuple) else [case] for case in cases[count:])
    return [*cases[:count], *(pytest.param(*case, marks=pytest.mark.long) for case in later)]
