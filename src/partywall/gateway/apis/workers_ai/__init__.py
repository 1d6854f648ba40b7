"""Workers AI's REST API: ai/run, model search, and OpenAI's routes, all under an account."""

from dataclasses import replace

from partywall.gateway.apis import openai
from partywall.gateway.apis.api_adapter import ApiAdapter, CatalogEndpoint, CompletionEndpoint
from partywall.gateway.apis.workers_ai.ai_run import RunBody, RunRenderer
from partywall.gateway.apis.workers_ai.envelope import failure_envelope
from partywall.gateway.apis.workers_ai.model_search import Search, search_models

_ACCOUNT = "/client/v4/accounts/{account}/ai"

API = ApiAdapter(
    endpoints=[
        CompletionEndpoint(
            f"{_ACCOUNT}/run/{{model:path}}", "Run a model, as on Workers AI.", RunBody, RunRenderer
        ),
        CatalogEndpoint(
            f"{_ACCOUNT}/models/search",
            "Search the models that this key may use.",
            search_models,
            Search,
        ),
        *(replace(endpoint, path=_ACCOUNT + endpoint.path) for endpoint in openai.API.endpoints),
    ],
    # OpenAI's routes keep OpenAI's errors.
    paths="/client/v4/(?!accounts/[^/]*/ai/v1/)",
    render_error=failure_envelope,
)
