"""The trusted core: who may reach which page of the cache. It does no I/O and starts no threads."""
