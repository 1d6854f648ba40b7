"""The admin port: the console and the metrics. Its counters would tell one tenant about another."""
