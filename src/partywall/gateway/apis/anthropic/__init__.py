"""Anthropic's Messages API."""

from partywall.gateway.apis import examples
from partywall.gateway.apis.anthropic.error_shape import anthropic_error
from partywall.gateway.apis.anthropic.message_body import CountBody, MessageBody
from partywall.gateway.apis.anthropic.message_renderer import CountRenderer, MessageRenderer
from partywall.gateway.apis.api_adapter import ApiAdapter, CompletionEndpoint

API = ApiAdapter(
    endpoints=[
        CompletionEndpoint(
            "/v1/messages",
            "Continue a chat, as at Anthropic.",
            MessageBody,
            MessageRenderer,
            name="messages",
            example=examples.CHAT,
        ),
        CompletionEndpoint(
            "/v1/messages/count_tokens",
            "Count a chat's tokens, at no cost.",
            CountBody,
            CountRenderer,
            name="count_tokens",
            example=examples.COUNT,
        ),
    ],
    paths="/v1/messages",
    render_error=lambda error: (error.status, anthropic_error(error)),
    id_header="request-id",
)
