"""Workers AI's REST API: ai/run, model search, and OpenAI's routes, all under an account."""

from dataclasses import replace

from partywall.gateway.apis import examples, openai
from partywall.gateway.apis.api_adapter import ApiAdapter, CatalogEndpoint, CompletionEndpoint
from partywall.gateway.apis.workers_ai.ai_run import RunBody, RunRenderer
from partywall.gateway.apis.workers_ai.envelope import failure_envelope
from partywall.gateway.apis.workers_ai.model_search import Search, search_models
from partywall.gateway.apis.workers_ai.run_chat import RunChatBody, RunChatRenderer, is_chat_shaped
from partywall.gateway.apis.workers_ai.run_encoders import (
    RunEmbeddingBody,
    RunEmbeddingRenderer,
    RunRankingBody,
    RunRankingRenderer,
)

_ACCOUNT = "/client/v4/accounts/{account}/ai"
_RUN = f"{_ACCOUNT}/run/{{model:path}}"
_RUN_CHAT = CompletionEndpoint(_RUN, "Continue a chat.", RunChatBody, RunChatRenderer, "run_chat")
_RUN_EMBED = CompletionEndpoint(_RUN, "Embed.", RunEmbeddingBody, RunEmbeddingRenderer, "run_embed")
_RUN_RANK = CompletionEndpoint(_RUN, "Rank.", RunRankingBody, RunRankingRenderer, "run_rank")

API = ApiAdapter(
    endpoints=[
        CompletionEndpoint(
            _RUN,
            "Run a model, as on Workers AI.",
            RunBody,
            RunRenderer,
            variants=[
                (is_chat_shaped, _RUN_CHAT),
                (lambda model: model.task == "embed", _RUN_EMBED),
                (lambda model: model.task == "rank", _RUN_RANK),
            ],
            example=examples.MESSAGES | {"max_tokens": 32},
        ),
        CatalogEndpoint(
            f"{_ACCOUNT}/models/search",
            "Search the models that this key may use.",
            search_models,
            Search,
        ),
        *(
            replace(endpoint, path=_ACCOUNT + endpoint.path)
            for endpoint in openai.API.endpoints
            if endpoint.path.startswith("/v1/")
        ),
    ],
    # OpenAI's routes keep OpenAI's errors.
    paths="/client/v4/(?!accounts/[^/]*/ai/v1/)",
    render_error=failure_envelope,
)
