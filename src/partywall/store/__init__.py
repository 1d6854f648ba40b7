"""What outlives a server: tenants, keys, usage, incidents and the ledger.

No prompt, completion or key is ever stored.
"""
