"""Text to token ids, and token ids to bytes. It keeps nothing from one call to the next."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.pre_tokenizers import Metaspace

from partywall.engine.checkpoint import read_json
from partywall.errors import SetupError, first_line
from partywall.json_values import at

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")

_SHORT_TEXT = 500  # characters


def read_without_cache(path: Path) -> tokenizers.Tokenizer:
    if not path.exists():
        raise SetupError(f"{path.parent} has no {path.name}")
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise SetupError(f"cannot read {path}: {first_line(error)}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    # Its cache of words is shared by all callers, and a hit is faster than a miss.
    if resize_cache := getattr(tokenizer.model, "_resize_cache", None):
        resize_cache(0)
    return tokenizer


class Tokenizer:
    """A checkpoint's tokenizer.json, with the cache that tenants would share turned off."""

    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        self._tokenizer = read_without_cache(path)
        splitter = self._tokenizer.pre_tokenizer
        self._without_added = self._with_no_added_tokens(splitter)
        self._after_added = self._without_added
        # Mistral's puts its space before a text, and not again after each added token.
        self.spaces_only_the_start = getattr(splitter, "prepend_scheme", "") == "first"
        if self.spaces_only_the_start:
            unspaced = Metaspace(splitter.replacement, "never", splitter.split)
            self._after_added = self._with_no_added_tokens(unspaced)

        decoders = set(_decoder_types(self._tokenizer.decoder))
        self._decode = _decoding(decoders, path)
        # SentencePiece marks the start of a text with a space that is not part of it.
        self.marks_start_with_space = bool(decoders & {"Strip", "Metaspace"})
        self._added = self._tokenizer.get_added_tokens_decoder()
        self._added_ids = {str(added.content): token for token, added in self._added.items()}
        self._ordinary_added_ids = {
            text: token for text, token in self._added_ids.items() if not self._added[token].special
        }
        self._verbatim = {token: str(added.content) for token, added in self._added.items()}
        # Gemma adds runs of SentencePiece's space, which are spaces in a reply too.
        spaced = [
            token
            for text, token in self._ordinary_added_ids.items()
            if "\u2581" in text and self._decode is _from_sentencepiece
        ]
        self.has_added_spaces = bool(spaced)
        for token in spaced:
            del self._verbatim[token]
        self._special = re.compile(any_of(self.special_texts))
        names = self._tokenizer.get_vocab()
        self.size = max(names.values(), default=-1) + 1
        self.longest_token = max(map(len, names), default=1)
        self.special_names = _special_names(folder)
        self.end_tokens = frozenset(self._end_tokens(folder))

    def _with_no_added_tokens(self, splitter: Any) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.Tokenizer(self._tokenizer.model)  # which it shares
        tokenizer.normalizer = self._tokenizer.normalizer
        tokenizer.pre_tokenizer = splitter
        return tokenizer

    def as_at_first(self) -> "Tokenizer":
        """As it treated SentencePiece's spaces for receipts up to the third format."""
        earlier = copy(self)
        earlier._after_added = self._without_added
        earlier._verbatim = {token: text for text, token in self._added_ids.items()}
        return earlier

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if len(text) <= _SHORT_TEXT:
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
        # The batch call lets other threads run meanwhile, but first has to wake its own.
        (encoding,) = self._tokenizer.encode_batch_fast([text], False, add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    @property
    def special_texts(self) -> list[str]:
        return [str(added.content) for added in self._added.values() if added.special]

    def special_tokens_in(self, texts: Iterable[str]) -> dict[int, str]:
        """Each with a text that spells it out."""
        found = (
            (self._added_ids[name], text) for text in texts for name in self._special.findall(text)
        )
        return dict(found)

    def encode_marked(self, text: str, restore: Callable[[str], str]) -> list[int]:
        """Added tokens count only where they stand in `text`, before the rest is restored."""
        first = re.split(any_of(self._added_ids), text, maxsplit=1)[0]
        rest = text.removeprefix(first)
        later = _around(self._added_ids, rest, lambda part: _ids(self._after_added, restore(part)))
        return self._plainly(restore(first)) + later

    def encode_within_text(self, text: str) -> list[int]:
        """With no special token, and no space before it as SentencePiece puts before a text."""

        def unspaced(part: str) -> list[int]:
            return [one.id for one in self._tokenizer.model.tokenize(part.replace(" ", "\u2581"))]

        encode = unspaced if self.marks_start_with_space else self._plainly
        return _around(self._ordinary_added_ids, text, encode)

    def _plainly(self, text: str) -> list[int]:
        return _ids(self._without_added, text)

    def spelling_of(self, token: int) -> bytes:
        """A token as logprobs show it. A model may have more outputs than its tokenizer knows."""
        if added := self._verbatim.get(token):
            return added.encode()
        return self._decode(self._tokenizer.id_to_token(token) or "")

    def bytes_of(self, token: int) -> bytes:
        """What a token adds to a reply, which for a special token is nothing."""
        added = self._added.get(token)
        return b"" if added and added.special else self.spelling_of(token)

    def _end_tokens(self, folder: Path) -> Iterator[int]:
        for name in ("generation_config.json", "config.json"):
            settings = read_json(folder / name, optional=True)
            # A model that also sees has the settings of its text apart.
            stated = settings.get("eos_token_id", at(settings, "text_config", "eos_token_id"))
            ids = stated if isinstance(stated, list) else [stated]
            yield from (token for token in ids if isinstance(token, int))
        token = self._tokenizer.token_to_id(self.special_names.get("eos_token", ""))
        if token is not None:
            yield token


def _ids(tokenizer: tokenizers.Tokenizer, text: str) -> list[int]:
    tokens: list[int] = tokenizer.encode_batch_fast([text], False, False)[0].ids
    return tokens


def _around(added: dict[str, int], text: str, encode: Callable[[str], list[int]]) -> list[int]:
    first, *parts = re.split(f"({any_of(added)})", text)
    tokens = encode(first)
    for name, following in zip(parts[::2], parts[1::2], strict=True):
        tokens += [added[name], *encode(following)]
    return tokens


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of them that matches."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _special_names(folder: Path) -> dict[str, str]:
    """Such as {"eos_token": "</s>"}."""
    names = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        for key, value in read_json(folder / file, optional=True).items():
            text = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(text, str):
                names[key] = text
    return names


def _decoder_types(decoder: Any) -> Iterator[str]:
    pending = [json.loads(decoder.__getstate__())] if decoder else []
    while pending:
        yield (description := pending.pop())["type"]
        pending += description.get("decoders", [])


def _decoding(decoders: set[str], path: Path) -> Callable[[str], bytes]:
    if "ByteLevel" in decoders:
        return _from_byte_level
    if decoders & {"ByteFallback", "Metaspace"}:
        return _from_sentencepiece
    raise SetupError(f"{path}: only byte-level and SentencePiece tokenizers are supported")


def _byte_level_alphabet() -> dict[int, int]:
    """Bytes that print stand for themselves; the rest take the code points from 256 on."""
    hidden = [byte for byte in range(256) if byte == 0x20 or not chr(byte).isprintable()]
    return {256 + index: byte for index, byte in enumerate(hidden)}


_BYTE_OF_CHARACTER = _byte_level_alphabet()


def _from_byte_level(name: str) -> bytes:
    try:
        return name.translate(_BYTE_OF_CHARACTER).encode("latin-1")
    except UnicodeEncodeError:
        return name.encode()


def _from_sentencepiece(name: str) -> bytes:
    if match := _BYTE_TOKEN.fullmatch(name):
        return bytes.fromhex(match[1])
    return name.replace("\u2581", " ").encode()
