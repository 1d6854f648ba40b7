"""A plugin that plants faults inside a real SGLang or vLLM. It runs in the engine's environment.

It is copied there for one run, so it may import nothing else of Partywall's. It knows nothing of
the guard, and hooks the engine at other places.
"""
