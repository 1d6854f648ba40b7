"""Requests for /docs to offer. That page needs no key, so they name no model and no tenant.

When one is sent, the page's script puts the caller's own in place of each name that starts YOUR_.
"""

from partywall.json_values import Json

PATH_PARAMETERS = {"model": "YOUR_MODEL", "account": "YOUR_ACCOUNT"}

_QUESTION = "What is the capital of France?"
_MODEL = {"model": PATH_PARAMETERS["model"]}
MESSAGES: Json = {"messages": [{"role": "user", "content": _QUESTION}]}
CHAT = _MODEL | MESSAGES | {"max_tokens": 32}
COUNT = _MODEL | MESSAGES
TEXT: Json = {**_MODEL, "prompt": "The capital of France is", "max_tokens": 8}
RESPONSE: Json = {**_MODEL, "input": _QUESTION, "max_output_tokens": 32}
EMBEDDINGS: Json = {"model": "YOUR_EMBEDDING_MODEL", "input": [_QUESTION]}
RERANKING: Json = {
    "model": "YOUR_RERANKING_MODEL",
    "query": _QUESTION,
    "documents": ["Pears are sweet.", "It is Paris."],
}
