"""PromptEncoder turns a request's prompts into token ids, or refuses them.

In a chat, only the template can write a special token. The same text in a message stays text.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from pathlib import Path

from partywall.engine.chat_template import read_template
from partywall.engine.checkpoint import read_json, validated
from partywall.engine.sampling_params import SamplingDefaults
from partywall.engine.special_tokens import SpecialTokenEscaper
from partywall.engine.structured_output import GrammarCompiler
from partywall.engine.tokenizer import Tokenizer
from partywall.errors import RequestError
from partywall.runtimes.chat import tool_calls
from partywall.runtimes.chat.reply_reader import THOUGHT_ENDS, THOUGHT_OPENS, Thinking
from partywall.runtimes.job import Chat, Prompt, param_of
from partywall.runtimes.lengths import check_token_ids, too_long

# Marks where a message that is to be continued ends. It is a noncharacter.
_CUT = "\ufdd1"


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    tokens: list[int] = field(repr=False)
    thinking: Thinking = Thinking.NEVER


class PromptEncoder:
    def __init__(self, folder: Path, vocabulary: int | None = None) -> None:
        self.tokenizer = Tokenizer(folder)
        self.template = read_template(folder, self.tokenizer.special_names)
        self.vocabulary = vocabulary or self.tokenizer.size
        self.grammars = GrammarCompiler(self.tokenizer, self.vocabulary)
        self._source = self.template.source if self.template else ""
        self._native_style = tool_calls.native_style(self._source)
        self.call_style = self._native_style or tool_calls.TAGGED
        self.knows_developer = self._reads_developer_messages()
        path = folder / "generation_config.json"
        self.defaults = validated(SamplingDefaults, read_json(path, optional=True), path)
        self._escaper = SpecialTokenEscaper(self.tokenizer.special_texts)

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

    def count_as_other_engines_do(
        self, prompt: Chat | str, tools: tool_calls.Messages, context: int
    ) -> int:
        """They read special tokens in messages, and leave tools to the template."""
        if isinstance(prompt, str):
            return len(self.encode(prompt, context).tokens)

        def text_of(chat: Chat) -> str:
            messages = tool_calls.with_arguments_parsed(chat.template_messages())
            return self._render(chat, messages, tools, None)

        texts = []
        if prompt.keeps_developer and prompt.has_developer:
            # The engine may rename the role before its template sees it, or may not.
            for reading in (prompt, replace(prompt, keeps_developer=False)):
                with suppress(RequestError):
                    texts.append(text_of(reading))
        text = max(texts, key=len) if texts else text_of(prompt)
        self._refuse_megabytes(text, context, "messages")
        return len(self.tokenizer.encode(text, add_special_tokens=False))

    def _reads_developer_messages(self) -> bool:
        """One that prints any role it is given does not count: its model never saw this one."""
        if self.template is None or not re.search("""["']developer["']""", self._source):
            return False
        rule = "Be as brief as a telegram."
        messages = [{"role": "developer", "content": rule}, {"role": "user", "content": "Hello"}]
        try:
            return rule in self.template.render(messages)
        except RequestError:
            return False

    def _encode_chat(self, chat: Chat, context: int, today: date | None) -> EncodedPrompt:
        self._refuse_megabytes("".join(m["content"] for m in chat.messages), context, "messages")
        chat = replace(chat, keeps_developer=self.knows_developer)
        messages = tool_calls.with_arguments_parsed(chat.template_messages())
        tools = [tool.described() for tool in chat.output_format.tools]
        if self._native_style is None:
            messages = tool_calls.as_plain_chat(messages, tools)
            tools = []
        text = self._render(chat, self._escaper.hide(messages), self._escaper.hide(tools), today)
        self._refuse_megabytes(text, context, "messages")
        if self._escaper.shows_in(text):
            tokens = self.tokenizer.encode_marked(text, self._escaper.restore)
        else:  # a template writes its own special tokens
            tokens = self.tokenizer.encode(text, add_special_tokens=False)
        return EncodedPrompt(tokens, self._thinking_after(text.rstrip(), chat))

    def _thinking_after(self, text: str, chat: Chat) -> Thinking:
        if chat.is_continued and THOUGHT_OPENS in self._source:
            begun = chat.messages[-1]["content"]
            is_open = begun.rfind(THOUGHT_OPENS) > begun.rfind(THOUGHT_ENDS)
            return Thinking.BEGUN if is_open else Thinking.NEVER
        if THOUGHT_OPENS not in self._source or text.endswith(THOUGHT_ENDS):
            return Thinking.NEVER
        return Thinking.BEGUN if text.endswith(THOUGHT_OPENS) else Thinking.MAYBE

    def _refuse_megabytes(self, text: str, context: int, param: str) -> None:
        """Tokenising them takes seconds, and this many characters cannot fit."""
        if len(text) > context * self.tokenizer.longest_token:
            raise too_long(context, f"the prompt has {len(text)} characters", param)

    def _render(
        self,
        chat: Chat,
        messages: tool_calls.Messages,
        tools: tool_calls.Messages,
        today: date | None,
    ) -> str:
        if self.template is None:
            raise RequestError(
                "This model has no chat template; use /v1/completions.", param="messages"
            )
        render = partial(
            self.template.render,
            reply=not chat.is_continued,
            today=today,
            tools=tools,
            effort=chat.effort,
            options=chat.template_options,
        )
        if chat.is_continued:
            messages = [*messages[:-1], {**messages[-1], "content": messages[-1]["content"] + _CUT}]
        text = _render_some_form(render, messages)
        if chat.is_continued and _CUT not in text:
            message = "This model's chat template leaves out the message that is to be continued."
            raise RequestError(message, param="messages")
        return text.rpartition(_CUT)[0] if chat.is_continued else text


def _render_some_form(
    render: Callable[[tool_calls.Messages], str], messages: tool_calls.Messages
) -> str:
    """Some templates refuse several calls in a message, or a second system message."""
    try:
        return render(messages)
    except RequestError:
        apart = tool_calls.one_call_at_a_time(messages)
        for simpler in (apart, _one_system_message(messages), _one_system_message(apart)):
            if simpler != messages:
                with suppress(RequestError):
                    return render(simpler)
        raise


def _one_system_message(messages: tool_calls.Messages) -> tool_calls.Messages:
    """A later one stays in its place, as the user's, so that what came before stays cached."""
    first, *rest = tool_calls.with_one_opening(messages)
    return [first, *({**one, "role": "user"} if one["role"] == "system" else one for one in rest)]
