"""OpenAI's API. It also words the errors of paths that belong to no API."""

from partywall.gateway.apis import examples
from partywall.gateway.apis.api_adapter import ApiAdapter, CatalogEndpoint, CompletionEndpoint
from partywall.gateway.apis.openai.completion_bodies import ChatBody, TextBody
from partywall.gateway.apis.openai.completion_renderers import ChatRenderer, TextRenderer
from partywall.gateway.apis.openai.embeddings import EmbeddingsBody, EmbeddingsRenderer
from partywall.gateway.apis.openai.model_list import get_model, list_models
from partywall.gateway.apis.openai.rerank import RerankBody, RerankRenderer
from partywall.gateway.apis.openai.response_body import ResponseBody
from partywall.gateway.apis.openai.response_renderer import ResponsesRenderer
from partywall.gateway.apis.openai.shapes import error_body

API = ApiAdapter(
    endpoints=[
        CompletionEndpoint(
            "/v1/chat/completions",
            "Continue a chat.",
            ChatBody,
            ChatRenderer,
            example=examples.CHAT,
        ),
        CompletionEndpoint(
            "/v1/completions", "Continue a text.", TextBody, TextRenderer, example=examples.TEXT
        ),
        CompletionEndpoint(
            "/v1/responses",
            "Make a response, and store nothing.",
            ResponseBody,
            ResponsesRenderer,
            example=examples.RESPONSE,
        ),
        CompletionEndpoint(
            "/v1/embeddings",
            "Embed texts.",
            EmbeddingsBody,
            EmbeddingsRenderer,
            "embeddings",
            example=examples.EMBEDDINGS,
        ),
        # Cohere's clients add the version to the base URL themselves.
        *(
            CompletionEndpoint(
                path,
                "Rank documents.",
                RerankBody,
                RerankRenderer,
                "rerank",
                example=examples.RERANKING,
            )
            for path in ("/v1/rerank", "/v2/rerank")
        ),
        CatalogEndpoint("/v1/models", "List the models that this key may use.", list_models),
        CatalogEndpoint("/v1/models/{model:path}", "Describe one model.", get_model),
    ],
    paths="",
    render_error=lambda error: (error.status, error_body(error)),
)
