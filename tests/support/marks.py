"""Which of a test's cases a brief run has."""

import pytest


def briefly_only(brief, *, of):
    """Every case `of` them, where those that are not `brief` are only in a long run."""
    return briefly(*brief, *(case for case in of if case not in brief), count=len(brief))


def briefly(*cases, count=1):
    """The first `count`, and the others only in a long run."""
    later = (case if isinstance(case, tuple) else [case] for case in cases[count:])
    return [*cases[:count], *(pytest.param(*case, marks=pytest.mark.long) for case in later)]
