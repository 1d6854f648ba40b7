"""Workers AI's ai/run. Older models answer with a `response`, and newer ones with a completion."""

import json
import re
import secrets
from typing import Any
from urllib.parse import quote, unquote

from yarl import URL

from partywall.audit import reply_fields
from partywall.audit.calls import CHAT, MODELS, TEXT, Call, Reply
from partywall.audit.wire_formats.wire_format import WireFormat, WireRequest, below, with_path
from partywall.json_values import Json, at, items

_ACCOUNT = re.compile(r"(.*/accounts/[^/]+)(?:/ai(?:/v1(?:/.*)?)?)?")
# The second is the path through an AI Gateway.
_RUN = re.compile(r"(.*?/(?:ai/run|workers-ai))(?:/(.+))?")


class WorkersAiFormat(WireFormat):
    name = "workers-ai"

    def __init__(self, model: str = "") -> None:
        super().__init__(model)
        self._takes_completions = False
        # A prompt is cached only on the instance that read it. This sends both accounts to one.
        self._headers = {"x-session-affinity": f"audit-{secrets.token_hex(8)}"}

    def base_of(self, url: URL) -> URL:
        path = url.raw_path.rstrip("/")
        if account := _ACCOUNT.fullmatch(path):
            return with_path(url, f"{account[1]}/ai/run")
        if not (run := _RUN.fullmatch(path)):
            raise ValueError("must name the account, as in /client/v4/accounts/ID/ai/run")
        if run[2] and unquote(run[2]) != self.model:
            raise ValueError("names another model than --model does")
        return with_path(url, run[1])

    def url_advice(self, base: URL) -> str:
        return "the URL has the id of the account that the key belongs to"

    def request(self, base: URL, call: Call) -> WireRequest | None:
        if call.path == MODELS and base.raw_path.endswith("/run"):
            search = with_path(base, f"{base.raw_path.removesuffix('/run')}/models/search")
            return WireRequest(search.extend_query(search=self.model), None)
        if call.path.startswith("/"):
            return WireRequest(below(with_path(base, ""), call.path), call.body)
        routes = [CHAT] if self._takes_completions else [CHAT, TEXT]
        if call.body is None or call.path not in routes:
            return None
        body = dict(call.body)
        url = with_path(base, f"{base.raw_path}/{quote(body.pop('model'), safe='@/')}")
        if call.path == TEXT:
            body["raw"] = True
        schema = at(body, "response_format", "json_schema", "schema")
        if schema and not self._takes_completions:
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        return WireRequest(url, body, self._headers)

    def absorb(self, reply: Reply, document: Any) -> bool:
        result = at(document, "result") or document  # a stream's events have no envelope
        completion: Json = dict(result) if isinstance(result, dict) else {}
        if completion.get("choices"):
            self._takes_completions = True
        elif "response" in completion:
            said = {"reasoning": completion.get("reasoning"), "content": _text(completion)}
            finish = completion.get("finish_reason")
            completion["choices"] = [{"message": said, "finish_reason": finish}]
        if at(document, "success") is False or at(document, "errors"):
            completion["error"] = True
        if isinstance(result, list):
            reply.document = {"data": list(map(_listed, result))}
        return reply_fields.absorb(reply, document, completion)


def _text(result: Json) -> str | None:
    """A reply that is JSON comes parsed, even one that is only a number."""
    response = result["response"]
    return response if response is None or isinstance(response, str) else json.dumps(response)


def _listed(model: Any) -> Json:
    for one in items(at(model, "properties")):
        tokens = str(at(one, "value"))
        if at(one, "property_id") == "context_window" and re.fullmatch("[0-9]{1,9}", tokens):
            return {"id": at(model, "name"), "context_window": int(tokens)}
    return {}
