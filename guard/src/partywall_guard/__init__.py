"""Keeps one cache_salt's KV cache from another, inside SGLang and vLLM.

The engine's scheduler only proposes. Around each forward pass, the guard wipes the pages that
change hands, and checks every row that a request attends to against its own records. A request that
fails a check ends with an error, and that step's token is dropped.

`in_sglang/` and `in_vllm/` hold the hooks. Everything beside them knows no engine.
"""

__version__ = "0.1.0"
