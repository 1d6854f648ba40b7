"""From a GGUF file's vocabulary to the tokenizer.json that it was most nearly made from.

A file names its way of splitting text, and does not describe it. So only known names are taken.
"""

from enum import IntEnum
from typing import NamedTuple

from partywall.engine.gguf.file_header import damaged, quoted
from partywall.engine.gguf.typed_metadata import GgufMetadata
from partywall.json_values import Json

_SPACE = "\u2581"
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_DIGITS = {"type": "Digits", "individual_digits": True}
_NO_LETTER = r"[^\r\n\p{L}\p{N}]?"
_WORDS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_NO_LETTER}\p{{L}}+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_NO_LETTER}{_UPPER}*{_LOWER}+|{_NO_LETTER}{_UPPER}+{_LOWER}*"
_USUAL_IN_SENTENCEPIECE = {"unknown": 0, "bos": 1, "eos": 2}
_LONGEST_PIECE = 256  # characters. The time to find a piece's merges grows with its square.


class TokenKind(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


SPECIAL = (TokenKind.UNKNOWN, TokenKind.CONTROL)
ADDED = (*SPECIAL, TokenKind.USER_DEFINED)


class ByteLevelStyle(NamedTuple):
    """What a value of `tokenizer.ggml.pre` stands for."""

    splitters: list[Json]
    prefers_whole_words: bool = False  # to merging, where the vocabulary has them
    composes: bool = False  # to Unicode's NFC
    adds_bos: bool = False  # unless the file says


def _split(words: str, digits: int, after_signs: str = r"\r\n") -> list[Json]:
    rest = rf" ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    pattern = {"Regex": rf"{words}|\p{{N}}{{1,{digits}}}|{rest}"}
    split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    return [split, _BYTES | {"use_regex": False}]


_STYLES = {
    **dict.fromkeys(
        ["llama-bpe", "llama3", "llama-v3"],
        ByteLevelStyle(_split(_WORDS, 3), prefers_whole_words=True, adds_bos=True),
    ),
    "smaug-bpe": ByteLevelStyle(_split(_WORDS, 3), prefers_whole_words=True),  # SmolLM3's
    "dbrx": ByteLevelStyle(_split(_WORDS, 3)),  # Granite 4's
    "tekken": ByteLevelStyle(
        _split(_CASED_WORDS, 1, r"\r\n/"), prefers_whole_words=True, adds_bos=True
    ),
    **dict.fromkeys(
        ["qwen2", "deepseek-r1-qwen"], ByteLevelStyle(_split(_WORDS, 1), composes=True)
    ),
    **dict.fromkeys(["smollm", "starcoder", "refact"], ByteLevelStyle([_DIGITS, _BYTES])),
    "gpt-2": ByteLevelStyle([_BYTES]),
}


class GgufVocabulary(NamedTuple):
    """A file's tokens, without those at the end that only pad its embedding."""

    texts: list[str]
    kinds: list[int]
    stated: GgufMetadata  # under tokenizer.ggml

    def named(self, role: str) -> int | None:
        """Such as the `bos` token. Some files write -1, signed or not, for none."""
        token = self.stated.get(f"{role}_token_id", int)
        if token is None and self.stated.get("model", str) == "llama":
            token = _USUAL_IN_SENTENCEPIECE.get(role)
        if token is None or token in (-1, 2**32 - 1):
            return None
        if token not in range(len(self.texts)):
            raise self.stated.unsupported(f"{role}_token_id", "there is no such token")
        return token


def vocabulary_in(metadata: GgufMetadata) -> GgufVocabulary:
    stated = metadata.under("tokenizer.ggml")
    if stated.require("model", str) not in ("gpt2", "llama"):
        raise stated.unsupported("model", "the embedded engine reads gpt2 and llama")
    texts = stated.array("tokens", str)
    kinds = stated.array("token_type", int, len(texts))
    if not set(kinds) <= set(TokenKind):
        raise stated.unsupported("token_type")
    while kinds and kinds[-1] == TokenKind.UNUSED:
        del kinds[-1], texts[-1]
    if stated.get("model", str) == "llama":  # the converter wrote these with plain spaces
        texts = [
            text.replace(" ", _SPACE) if kind == TokenKind.USER_DEFINED else text
            for text, kind in zip(texts, kinds, strict=True)
        ]
    if len(distinct := set(texts)) < len(texts) or "" in distinct:
        raise damaged(metadata.file, "it has a token twice, or an empty one")
    return GgufVocabulary(texts, kinds, stated)


def tokenizer_of(vocabulary: GgufVocabulary, architecture: str) -> Json:
    texts, kinds, stated = vocabulary
    for key in ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces"):
        stated.allow_only(key, False)
    for key in ("precompiled_charsmap", "suppress_tokens"):
        stated.allow_only(key, [])
    if stated.get("model", str) == "llama":
        parts = _sentencepiece(vocabulary)
    else:
        parts = _byte_level(vocabulary, architecture)
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [
        {"id": token, "content": texts[token], **flags, "special": kind in SPECIAL}
        for token, kind in enumerate(kinds)
        if kind in ADDED
    ]
    return {"version": "1.0", "added_tokens": added, **parts}


def _own_ids(vocabulary: GgufVocabulary) -> dict[str, int]:
    """As in most originals, tokens that were added at the end are not the model's own.

    That lets a GGUF file be the draft of a checkpoint, whose own tokens must be the same.
    """
    end = len(vocabulary.kinds)
    while end and vocabulary.kinds[end - 1] in ADDED:
        end -= 1
    return {text: token for token, text in enumerate(vocabulary.texts[:end])}


def _byte_level(vocabulary: GgufVocabulary, architecture: str) -> Json:
    stated = vocabulary.stated
    if (name := stated.require("pre", str)) not in _STYLES:
        raise stated.unsupported("pre", f"the embedded engine reads {', '.join(_STYLES)}")
    # The converter cannot tell Granite 3's from Refact's, but it does not set digits apart.
    is_granite = name == "refact" and architecture.startswith("granite")
    style = _STYLES["gpt-2" if is_granite else name]
    stated.allow_only("add_space_prefix", False)
    ids = _own_ids(vocabulary)
    merges = stated.array("merges", str)
    for merge in merges:
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids or " " in right:
            raise damaged(stated.file, f"the merge {quoted(merge)} is not of its tokens")
    # Text is quicker, but there the library takes such a merge for a comment.
    needs_pairs = any(merge.startswith("#version") for merge in merges)
    composes = stated.get("normalizer.nfc", bool, style.composes)
    return {
        "normalizer": {"type": "NFC"} if composes else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": style.splitters},
        "post_processor": _post_processor(vocabulary, adds_bos=style.adds_bos),
        "decoder": _BYTES,
        "model": {
            "type": "BPE",
            "ignore_merges": style.prefers_whole_words,
            "vocab": ids,
            "merges": [merge.split(" ") for merge in merges] if needs_pairs else merges,
        },
    }


def _sentencepiece(vocabulary: GgufVocabulary) -> Json:
    stated = vocabulary.stated
    stated.allow_only("pre", "default")
    stated.allow_only("normalizer.nfc", False)
    if vocabulary.kinds.count(TokenKind.BYTE) != 256:
        raise stated.unsupported("model", "it must have a token for each byte")
    spaced = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
    unspaced = {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}
    decoders: list[Json] = [unspaced, {"type": "ByteFallback"}, {"type": "Fuse"}]
    parts: Json = {"normalizer": spaced}
    if (scheme := _prepend_scheme(vocabulary)) != "never":
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    if scheme == "first":
        splitter = {"replacement": _SPACE, "prepend_scheme": scheme, "split": False}
        parts = {"pre_tokenizer": {"type": "Metaspace", **splitter}}
    elif scheme == "always":
        steps = [{"type": "Prepend", "prepend": _SPACE}, spaced]
        parts = {"normalizer": {"type": "Sequence", "normalizers": steps}}
    ids = _own_ids(vocabulary)
    merges = _merges(vocabulary, ids)
    return parts | {
        "post_processor": _post_processor(vocabulary, adds_bos=True),
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": ids, "merges": merges},
    }


def _prepend_scheme(vocabulary: GgufVocabulary) -> str:
    """Llama 2's puts a space after each special token too. Mistral's, known by [INST], does not."""
    stated = vocabulary.stated
    stated.allow_only("metaspace.prepend_scheme", "always", "first", "never")
    if not stated.get("add_space_prefix", bool, True):
        return "never"
    usual = "first" if "[INST]" in vocabulary.texts else "always"
    return stated.get("metaspace.prepend_scheme", str, usual)


def _merges(vocabulary: GgufVocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """Every way to make a piece from two others, with the best pieces first."""
    found = []
    for piece, score in _scored_pieces(vocabulary, ids):
        if len(piece) > _LONGEST_PIECE:
            raise damaged(vocabulary.stated.file, f"it has a token of {len(piece)} characters")
        for cut in range(1, len(piece)):
            if (left := piece[:cut]) in ids and (right := piece[cut:]) in ids:
                found.append((-score, -len(piece), ids[left], left, right))
    return [(left, right) for *_, left, right in sorted(found)]


def _scored_pieces(vocabulary: GgufVocabulary, ids: dict[str, int]) -> list[tuple[str, float]]:
    """No special token is among them, so no text can merge into one."""
    texts, kinds, stated = vocabulary
    scores = stated.array("scores", float, len(stated.array("tokens", str)))
    normal = [token for token in ids.values() if kinds[token] == TokenKind.NORMAL]
    if len({scores[token] for token in normal}) == 1:
        # It was converted without its scores. Ids are in their order, but runs of spaces come last.
        scores = [-token if text.strip(_SPACE) else -len(texts) for token, text in enumerate(texts)]
    # SentencePiece scores these 0, above all others. The converter overwrites that.
    defined = [text for text, token in ids.items() if kinds[token] == TokenKind.USER_DEFINED]
    return [(texts[token], scores[token]) for token in normal] + [(text, 0) for text in defined]


def _post_processor(vocabulary: GgufVocabulary, *, adds_bos: bool) -> Json:
    """What surrounds a prompt that goes through no template."""
    used = {}

    def around(role: str, by_default: bool) -> list[Json]:
        token = vocabulary.named(role)
        if not vocabulary.stated.get(f"add_{role}_token", bool, by_default) or token is None:
            return []
        text = vocabulary.texts[token]
        used[text] = {"id": text, "ids": [token], "tokens": [text]}
        return [{"SpecialToken": {"id": text, "type_id": 0}}]

    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    single = [*around("bos", adds_bos), first, *around("eos", False)]
    pair = [*single, second]
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": used}
