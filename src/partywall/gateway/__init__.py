"""The HTTP face: authenticates a caller, checks its request, and words the answer."""
