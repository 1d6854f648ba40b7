"""A model's chat template. It comes with the model, so it runs in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from partywall.engine.checkpoint import read_json
from partywall.errors import RequestError, SetupError, first_line


class _GenerationTag(Extension):
    """Jinja's {% generation %}, which marks the assistant's turns for training. It does nothing."""

    tags = {"generation"}  # noqa: RUF012  (Jinja's own declaration)

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes for HTML, which models were not trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def variables_for(effort: str | None, options: Mapping[str, int | str]) -> dict[str, int | str]:
    """What a template is told about thinking. As in SGLang and vLLM, the options win."""
    if effort is None:
        return dict(options)
    return {"reasoning_effort": effort, "enable_thinking": effort != "none", **options}


class ChatTemplate:
    """Renders messages as the text that the model was trained to read."""

    def __init__(self, source: str, special_names: Mapping[str, str]) -> None:
        self.source = source
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        environment.filters["tojson"] = _to_json
        self._template = environment.from_string(
            source, globals={**special_names, "raise_exception": _refuse}
        )
        # Each render copies them, which is slow from the ChainMap that Jinja makes.
        self._template.globals = dict(self._template.globals)

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        reply: bool = True,
        today: date | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
        effort: str | None = None,
        options: Mapping[str, int | str] | None = None,
    ) -> str:
        """The conversation as the model reads it; with `reply`, up to where its answer starts."""
        today = today or datetime.now(UTC).date()
        try:
            return self._template.render(
                **variables_for(effort, options or {}),
                messages=messages,
                tools=tools or None,
                documents=None,
                add_generation_prompt=reply,
                strftime_now=today.strftime,
            )
        except Exception as error:  # a template can fail in any way that Python can
            raise RequestError(
                f"The model's chat template refused these messages: {first_line(error)}",
                param="messages",
            ) from error


def read_template(folder: Path, special_names: Mapping[str, str]) -> ChatTemplate | None:
    path = folder / "chat_template.jinja"
    try:
        if path.exists():
            source = path.read_text(encoding="utf-8-sig")
        else:
            path = folder / "tokenizer_config.json"
            source = read_json(path, optional=True).get("chat_template", "")
        if isinstance(source, list):
            source = {named["name"]: named["template"] for named in source}["default"]
        return ChatTemplate(source, special_names) if source else None
    except (OSError, ValueError, LookupError, TypeError, jinja2.TemplateError) as error:
        raise SetupError(f"cannot use the chat template in {path}: {first_line(error)}") from error
