"""The embedded engine: weights, exact arithmetic, sampling and scheduling."""
