"""The admin port: the console and the metrics. Counters tell one tenant about another."""
