"""How the trusted core says no. Its checks raise: they never assert, and never return a flag."""


class IsolationError(Exception):
    """An ownership or bounds check failed. The message is fixed text and is safe to log."""


class PoolFullError(Exception):
    """The pages cannot be had now. Nothing was changed."""
