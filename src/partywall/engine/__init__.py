"""The embedded engine: turns token ids into token ids, with the same bits under any load.

It knows domains, but not keys, HTTP or any API. docs/architecture.md says what each class is for.
"""
