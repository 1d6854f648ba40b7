"""PromptEncoder turns a request's prompts into token ids, or refuses them.

In a chat, only the template can write a special token. The same text in a message stays text.
"""

from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path

from partywall.engine.chat_template import ChatTemplate, read_templates
from partywall.engine.checkpoint import as_named, read_json, validated
from partywall.engine.sampling_params import SamplingDefaults
from partywall.engine.special_tokens import SpecialTokenEscaper
from partywall.engine.structured_output import GrammarCompiler
from partywall.engine.tokenizer import Tokenizer
from partywall.errors import RequestError
from partywall.runtimes.chat.chat_format import ChatFormat, first_format_of, format_of
from partywall.runtimes.chat.prompt_renderer import FirstPromptRenderer, PromptRenderer
from partywall.runtimes.chat.reply_style import ReplyStyle
from partywall.runtimes.chat.thought_styles import Thinking
from partywall.runtimes.chat.tool_calls import Messages
from partywall.runtimes.job import Chat, Prompt, param_of
from partywall.runtimes.lengths import check_token_ids, too_long


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    tokens: list[int] = field(repr=False)
    thinking: Thinking = Thinking.NEVER
    style: ReplyStyle = field(default_factory=ReplyStyle)
    is_as_at_first: bool = True  # see `PromptEncoder.as_at_first`


class PromptEncoder:
    def __init__(self, folder: Path, vocabulary: int | None = None) -> None:
        self.tokenizer = Tokenizer(folder)
        self.vocabulary = vocabulary or self.tokenizer.size
        self.grammars = GrammarCompiler(self.tokenizer, self.vocabulary)
        path = folder / "generation_config.json"
        stated = read_json(path, optional=True)
        self.defaults = validated(SamplingDefaults, stated, as_named(path, folder))
        self._escaper = SpecialTokenEscaper(self.tokenizer.special_texts)
        templates = read_templates(folder, self.tokenizer.special_names)
        self.template = templates.default
        self.tool_template = templates.tool_use
        self._default = self._renderer_of(templates.default)
        self._for_tools = self._renderer_of(templates.tool_use) or self._default
        self._first = None
        if templates.first:
            self._first = FirstPromptRenderer(first_format_of(templates.first), self._escaper)

    def as_at_first(self) -> "PromptEncoder":
        """One that reads a checkpoint as it was read for receipts up to the third format."""
        earlier = copy(self)
        earlier.tokenizer = self.tokenizer.as_at_first()
        earlier.grammars = GrammarCompiler(earlier.tokenizer, self.vocabulary)
        earlier.template = self._first.format.template if self._first else None
        earlier.tool_template = None
        earlier._default = self._first
        earlier._for_tools = self._first
        return earlier

    def format_for(self, chat: Chat) -> ChatFormat:
        return self._renderer_for(bool(chat.output_format.tools)).format

    def encode(self, prompt: Prompt, context: int, today: date | None = None) -> EncodedPrompt:
        if isinstance(prompt, Chat):
            encoded = self._encode_chat(prompt, context, today)
        elif isinstance(prompt, str):
            self._refuse_megabytes(prompt, context, "prompt")
            encoded = EncodedPrompt(self.tokenizer.encode(prompt, add_special_tokens=True))
        else:
            encoded = EncodedPrompt(prompt)
        check_token_ids(encoded.tokens, self.vocabulary, param_of(prompt))
        return encoded

    def count_as_other_engines_do(self, prompt: Chat | str, tools: Messages, context: int) -> int:
        if isinstance(prompt, str):
            return len(self.encode(prompt, context).tokens)
        text_of = self._renderer_for(bool(tools)).as_other_engines_do
        texts = []
        if prompt.keeps_developer and prompt.has_developer:
            # The engine may rename the role before its template sees it, or may not.
            for reading in (prompt, replace(prompt, keeps_developer=False)):
                with suppress(RequestError):
                    texts.append(text_of(reading, tools))
        text = max(texts, key=len) if texts else text_of(prompt, tools)
        self._refuse_megabytes(text, context, "messages")
        return len(self.tokenizer.encode(text, add_special_tokens=False))

    def _renderer_of(self, template: ChatTemplate | None) -> FirstPromptRenderer | None:
        if template is None:
            return None
        return PromptRenderer(format_of(template, self.tokenizer), self._escaper)

    def _renderer_for(self, has_tools: bool) -> FirstPromptRenderer:
        if renderer := self._for_tools if has_tools else self._default:
            return renderer
        message = "This model has no chat template; use /v1/completions."
        if self._for_tools:
            message = "This model has a chat template only for requests with `tools`."
        raise RequestError(message, param="messages")

    def _encode_chat(self, chat: Chat, context: int, today: date | None) -> EncodedPrompt:
        self._refuse_megabytes("".join(m["content"] for m in chat.messages), context, "messages")
        renderer = self._renderer_for(bool(chat.output_format.tools))
        text = renderer.render(chat, today)
        self._refuse_megabytes(text, context, "messages")
        if self._escaper.shows_in(text):
            tokens = self.tokenizer.encode_marked(text, self._escaper.restore)
        else:  # a template writes its own special tokens
            tokens = self.tokenizer.encode(text, add_special_tokens=False)
        thinking = renderer.thinking_after(text, chat)
        encoded = EncodedPrompt(tokens, thinking, renderer.format.style)
        is_same = self._is_as_at_first(chat, today, renderer.format.template, text, encoded)
        return replace(encoded, is_as_at_first=is_same)

    def _is_as_at_first(
        self, chat: Chat, today: date | None, template: ChatTemplate, text: str, now: EncodedPrompt
    ) -> bool:
        first = self._first
        if first is None or first.format.template.source != template.source:
            return False
        if self.tokenizer.spaces_only_the_start and self._escaper.shows_in(text):
            return False
        with suppress(RequestError):
            return (
                now.style.agrees_with(first.format.style, chat.output_format, now.thinking)
                and first.thinking_after(text, chat) == now.thinking
                and first.render(chat, today) == text
            )
        return False

    def _refuse_megabytes(self, text: str, context: int, param: str) -> None:
        """Tokenising them takes seconds, and this many characters cannot fit."""
        if len(text) > context * self.tokenizer.longest_token:
            raise too_long(context, f"the prompt has {len(text)} characters", param)
