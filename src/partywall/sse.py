"""Reads server-sent events, from a live reply or from a saved one. httpx2 does the parsing."""

from collections.abc import AsyncIterator

from httpx2 import EventSource, Request, Response

CONTENT_TYPE = "text/event-stream"
END_OF_STREAM = "[DONE]"

# The parser wants one for its error messages. It is never sent.
_NO_REQUEST = Request("GET", "/")


def events_in(content: str | AsyncIterator[bytes]) -> EventSource:
    """Whoever supplies the content must limit its size."""
    headers = {"content-type": CONTENT_TYPE}
    response = Response(200, headers=headers, content=content, request=_NO_REQUEST)
    return EventSource(response, max_event_size=None)
