"""LLM serving in which one customer's prompt cannot reach another."""
