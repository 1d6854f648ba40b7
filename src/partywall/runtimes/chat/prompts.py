"""Turns a request's prompts into token ids, or refuses them."""

from dataclasses import dataclass, field
from datetime import date
from pathlib import Path

from partywall.engine.constraint import Grammars
from partywall.engine.escaping import Escaping
from partywall.engine.template import read_template
from partywall.engine.tokenizer import Tokenizer
from partywall.errors import RequestError
from partywall.runtimes.chat import calling
from partywall.runtimes.chat.reading import THOUGHT_ENDS, THOUGHT_OPENS, Thinking
from partywall.runtimes.lengths import check_token_ids, too_long
from partywall.runtimes.protocol import Chat, Prompt, param_of


@dataclass(frozen=True, slots=True)
class Encoded:
    tokens: list[int] = field(repr=False)
    thinking: Thinking = Thinking.NEVER


class PromptEncoder:
    def __init__(self, folder: Path, vocabulary: int | None = None) -> None:
        self.tokenizer = Tokenizer(folder)
        self.template = read_template(folder, self.tokenizer.special_names)
        self.vocabulary = vocabulary or self.tokenizer.size
        self.grammars = Grammars(self.tokenizer, self.vocabulary)
        self._source = self.template.source if self.template else ""
        self._native_style = calling.native_style(self._source)
        self.call_style = self._native_style or calling.TAGGED
        self._escaping = Escaping(self.tokenizer.special_texts)

    def encode(self, prompt: Prompt, context: int, today: date | None = None) -> Encoded:
        if isinstance(prompt, Chat):
            encoded = self._encode_chat(prompt, context, today)
        elif isinstance(prompt, str):
            self._refuse_megabytes(prompt, context, "prompt")
            encoded = Encoded(self.tokenizer.encode(prompt, add_special_tokens=True))
        else:
            encoded = Encoded(prompt)
        check_token_ids(encoded.tokens, self.vocabulary, param_of(prompt))
        return encoded

    def count_as_other_engines_do(self, prompt: Chat | str, context: int) -> int:
        """They read special tokens in messages, and leave tools to the template."""
        if isinstance(prompt, str):
            return len(self.encode(prompt, context).tokens)
        tools = [tool.described() for tool in prompt.form.tools]
        text = self._render(prompt, calling.with_arguments_parsed(prompt.messages), tools, None)
        self._refuse_megabytes(text, context, "messages")
        return len(self.tokenizer.encode(text, add_special_tokens=False))

    def _encode_chat(self, chat: Chat, context: int, today: date | None) -> Encoded:
        self._refuse_megabytes("".join(m["content"] for m in chat.messages), context, "messages")
        messages = calling.with_arguments_parsed(chat.messages)
        tools = [tool.described() for tool in chat.form.tools]
        if self._native_style is None:
            messages, tools = calling.as_plain_chat(messages, tools), []
        text = self._render(chat, self._escaping.hide(messages), self._escaping.hide(tools), today)
        self._refuse_megabytes(text, context, "messages")
        if self._escaping.shows_in(text):
            tokens = self.tokenizer.encode_marked(text, self._escaping.restore)
        else:  # a template writes its own special tokens
            tokens = self.tokenizer.encode(text, add_special_tokens=False)
        return Encoded(tokens, self._thinking_after(text.rstrip()))

    def _thinking_after(self, text: str) -> Thinking:
        if THOUGHT_OPENS not in self._source or text.endswith(THOUGHT_ENDS):
            return Thinking.NEVER
        return Thinking.BEGUN if text.endswith(THOUGHT_OPENS) else Thinking.MAYBE

    def _refuse_megabytes(self, text: str, context: int, param: str) -> None:
        """Tokenising them takes seconds, and this many characters cannot fit."""
        if len(text) > context * self.tokenizer.longest_token:
            raise too_long(context, f"the prompt has {len(text)} characters", param)

    def _render(
        self, chat: Chat, messages: calling.Messages, tools: calling.Messages, today: date | None
    ) -> str:
        if self.template is None:
            raise RequestError(
                "This model has no chat template; use /v1/completions.", param="messages"
            )
        return self.template.render(messages, today=today, tools=tools, effort=chat.effort)
