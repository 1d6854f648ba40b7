"""What outlives a server: tenants and their keys. No prompt, completion or key is ever stored."""
