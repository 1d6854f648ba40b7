"""Tests an endpoint for leaks between two accounts. It knows HTTP, and nothing of the engine."""
