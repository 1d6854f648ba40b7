"""The APIs that the gateway speaks, one folder each, beside the parts that they share.

An API parses requests and renders replies and errors. It never sees a tenant, a domain or a
runtime, so adding one cannot weaken isolation.
"""
