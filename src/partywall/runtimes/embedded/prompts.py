"""Turns a request's prompts into token ids, or refuses them."""

from datetime import date
from pathlib import Path

from partywall.engine.template import read_template
from partywall.engine.tokenizer import Tokenizer
from partywall.errors import RequestError
from partywall.runtimes.lengths import check_token_ids, too_long
from partywall.runtimes.protocol import Chat, Prompt, param_of


class PromptEncoder:
    def __init__(self, folder: Path, vocabulary: int | None = None) -> None:
        self.tokenizer = Tokenizer(folder)
        self.template = read_template(folder, self.tokenizer.special_names)
        self.vocabulary = vocabulary or self.tokenizer.size

    def encode(self, prompt: Prompt, context: int, today: date | None = None) -> list[int]:
        if isinstance(prompt, list):
            tokens = prompt
        else:
            text = self._render(prompt, today) if isinstance(prompt, Chat) else prompt
            # Tokenising megabytes takes seconds, and this many characters cannot fit.
            if len(text) > context * self.tokenizer.longest_token:
                raise too_long(context, f"the prompt has {len(text)} characters", param_of(prompt))
            # A template writes its own special tokens.
            tokens = self.tokenizer.encode(text, add_special_tokens=isinstance(prompt, str))
        check_token_ids(tokens, self.vocabulary, param_of(prompt))
        return tokens

    def _render(self, chat: Chat, today: date | None) -> str:
        if self.template is None:
            raise RequestError(
                "This model has no chat template; use /v1/completions.", param="messages"
            )
        return self.template.render(chat.messages, today=today)
