"""A text, or a pair of texts, to an encoder's input. It keeps nothing from one call to the next.

As in sentence-transformers, a special token's text becomes that token. It can affect only the
result of the input that holds it.
"""

from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import normalizers

from partywall.engine.checkpoint import read_json
from partywall.engine.pooling.encoder_spec import EncoderSpec
from partywall.engine.tokenizer import read_without_cache
from partywall.errors import SetupError

_SHORT_TEXT = 500  # characters
# transformers lets these keys of tokenizer_config.json override a BertNormalizer's.
_NORMALIZER_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


class EncoderInput(NamedTuple):
    """Token ids, and for each one its type, which tells the two texts of a pair apart."""

    tokens: list[int]
    types: list[int]


class EncoderTokenizer:
    """A checkpoint's tokenizer.json, with the cache that tenants would share turned off.

    Nothing in it changes after it is made, so any number of threads may use it.
    """

    def __init__(self, folder: Path, spec: EncoderSpec) -> None:
        path = folder / "tokenizer.json"
        settings = read_json(folder / "tokenizer_config.json", optional=True)
        self._tokenizer = read_without_cache(path)
        _adjust_normalizer(self._tokenizer, settings, lower_case=spec.lower_case)
        self._prompt = spec.prompt
        inputs = settings.get("model_input_names")
        omits_types = isinstance(inputs, list) and "token_type_ids" not in inputs
        self._has_types = spec.network.types.outputs > 1 and not omits_types

        largest = max(self._tokenizer.get_vocab().values(), default=0)
        if largest >= spec.vocabulary:
            raise SetupError(
                f"{path} has the token id {largest}, but config.json's vocab_size is "
                f"{spec.vocabulary}"
            )
        if not self._tokenizer.num_special_tokens_to_add(False):
            raise SetupError(f"{path} adds no special tokens, which an encoder needs")

    def encode(self, text: str, pair: str | None = None) -> EncoderInput:
        """It never truncates: the library's own truncation is a setting that calls would share."""
        first = self._prompt + text
        if len(first) + len(pair or "") <= _SHORT_TEXT:
            encoding = self._tokenizer.encode(first, pair)
        else:
            # The batch call lets other threads run meanwhile, but first has to wake its own.
            whole = first if pair is None else (first, pair)
            (encoding,) = self._tokenizer.encode_batch_fast([whole])
        tokens = encoding.ids
        types = encoding.type_ids if self._has_types else [0] * len(tokens)
        return EncoderInput(tokens, types)


def _adjust_normalizer(
    tokenizer: tokenizers.Tokenizer, settings: dict[str, Any], *, lower_case: bool
) -> None:
    normalizer = tokenizer.normalizer
    if isinstance(normalizer, normalizers.BertNormalizer):
        for key, attribute in _NORMALIZER_KEYS.items():
            if isinstance(settings.get(key), bool):
                setattr(normalizer, attribute, settings[key])
    if lower_case:
        following = [] if normalizer is None else [normalizer]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *following])
