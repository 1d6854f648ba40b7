"""A checkpoint's templates and tokenizer, against what transformers makes of the same files."""

import json
import sys

import numpy
import pytest
import tokenizers
import transformers

from harness.installing import installed
from harness.models import GRANITE, MIXTURE, SMOLLM3
from partywall.engine.checkpoint import fetch_description
from partywall.engine.detokenizer import Detokenizer
from partywall.errors import RequestError
from partywall.runtimes.chat.grammar import lark_for
from partywall.runtimes.chat.prompts import PromptEncoder
from partywall.runtimes.chat.tool_calls import with_arguments_parsed
from partywall.runtimes.job import Chat
from partywall.runtimes.output_format import FREE_TEXT, OutputFormat, Schema, Tool
from tests.support.chat_families import FAMILIES
from tests.support.clients import user
from tests.support.forms import PLACE, TOOLS, TWO_CITIES
from tests.support.scripted import write_model_with
from tests.support.tiny import TEMPLATE, write_tiny_model

WITH_TOOLS = OutputFormat((Tool("get_time", "The time in a city.", Schema(PLACE)),))
TEXTS = [
    "Hello,  world!\n\n\tdef f():\n        return 1234567  ",
    " It's née 🌍 in 東京, ＡＢ 𐍈 \x00\r\n",  # noqa: RUF001
    'a <think> b</think>\n{"c": [1.5]} <tool_call>\n',
]


def theirs(tokenizer, messages, wanted, **options):
    tools = TOOLS if wanted.tools else None
    return tokenizer.apply_chat_template(
        with_arguments_parsed(messages), tools=tools, add_generation_prompt=True, **options
    )["input_ids"]


def ours(encoder, messages, wanted, **options):
    return encoder.encode(Chat(messages, wanted, template_options=options), 2**20).tokens


def template(name):
    return f"{name}: {{{{ tools | tojson }}}} <tool_call>{TEMPLATE}"


def write_templates(folder, in_config, files):
    write_tiny_model(folder)
    listed = [{"name": name, "template": template(f"listed {name}")} for name in in_config]
    stated = template("stated") if in_config == ["default"] else listed or None
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": stated}))
    (folder / "additional_chat_templates").mkdir()
    for name in files:
        inner = "" if name == "chat_template" else "additional_chat_templates/"
        (folder / f"{inner}{name}.jinja").write_text(template(f"file {name}"))
    return folder


@pytest.mark.parametrize(
    ("in_config", "files"),
    [
        (["default", "tool_use", "rag"], []),
        (["default", "rag"], []),
        (["default"], ["chat_template"]),
        (["default", "tool_use"], ["chat_template"]),
        (["default", "tool_use"], ["chat_template", "rag"]),
        (["default", "tool_use"], ["chat_template", "tool_use"]),
        (["default", "tool_use"], ["default"]),
        ([], ["chat_template", "default"]),
    ],
    ids=str,
)
def test_the_template_is_the_one_that_transformers_picks(tmp_path, in_config, files):
    folder = write_templates(tmp_path, in_config, files)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    for wanted in (FREE_TEXT, WITH_TOOLS):
        assert ours(PromptEncoder(folder), user("a"), wanted) == theirs(
            tokenizer, user("a"), wanted
        )


def test_where_transformers_finds_no_default(tmp_path):
    def opening(encoder, wanted):
        return b"".join(map(encoder.tokenizer.spelling_of, ours(encoder, user("a"), wanted)))

    encoder = PromptEncoder(write_templates(tmp_path / "a", ["default"], ["tool_use"]))
    assert opening(encoder, FREE_TEXT).startswith(b"stated:")
    assert opening(encoder, WITH_TOOLS).startswith(b"file tool_use:")
    encoder = PromptEncoder(write_templates(tmp_path / "b", ["tool_use"], []))
    assert opening(encoder, WITH_TOOLS).startswith(b"listed tool_use:")
    with pytest.raises(RequestError, match="only for requests with `tools`"):
        opening(encoder, FREE_TEXT)


def test_the_end_of_a_turn_may_be_stated_only_for_a_model_s_text(tmp_path):
    write_tiny_model(tmp_path)
    (tmp_path / "config.json").write_text('{"text_config": {"eos_token_id": [0]}}')
    assert PromptEncoder(tmp_path).tokenizer.end_tokens == {0, 2}


@pytest.mark.long
@pytest.mark.parametrize(
    "name", ["gemma-4", "qwen3.5", "glm-4.7", "ministral-3", "qwen3-coder", "granite-4.0"]
)
def test_a_tool_loop_is_rendered_as_transformers_renders_it(tmp_path, name):
    family = FAMILIES[name]
    folder = write_model_with(tmp_path, family.template, family.specials)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    loop = [message | {"content": message["content"] or ""} for message in TWO_CITIES]
    for messages in (loop, loop[:4]):
        for thinks in (True, False):
            expected = theirs(tokenizer, messages, WITH_TOOLS, enable_thinking=thinks)
            assert (
                ours(PromptEncoder(folder), messages, WITH_TOOLS, enable_thinking=thinks)
                == expected
            )


def sentencepiece_folder(folder, name):
    """From the vocabularies that llama.cpp tests with. Mistral 7B's is of Llama 2's kind."""
    source = installed("llamacpp-source")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [str(source / "gguf-py"), *sys.path])
        from gguf import GGUFReader

    fields = GGUFReader(source / f"models/ggml-vocab-{name}.gguf").fields
    tokens = fields["tokenizer.ggml.tokens"].contents()
    vocabulary = {text: token for token, text in enumerate(tokens)}
    if name == "gemma-4":
        family = FAMILIES[name]
        merges = [tuple(one.split(" ")) for one in fields["tokenizer.ggml.merges"].contents()]
        tokenizer = transformers.GemmaTokenizer(vocab=vocabulary, merges=merges)
        # As Gemma 3 has them.
        runs = [character * size for character in "\n\u2581" for size in range(2, 32)]
        tokenizer.add_tokens([tokenizers.AddedToken(run, normalized=False) for run in runs])
    else:
        family = FAMILIES["mistral-nemo"]
        scores = dict(zip(tokens, fields["tokenizer.ggml.scores"].contents(), strict=True))
        merges = transformers.tokenization_utils_base.generate_merges(vocabulary, scores)
        tokenizer = transformers.LlamaTokenizer(vocab=vocabulary, merges=merges)
    tokenizer.add_special_tokens({"extra_special_tokens": family.specials})
    tokenizer.chat_template = family.template
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.long
@pytest.mark.parametrize(
    ("source", "family"),
    [
        (GRANITE, "granite-4.0"),
        (MIXTURE, "granite-3.3"),
        (SMOLLM3, "smollm3"),
        ("gemma-4", "gemma-4"),
        ("llama-spm", "mistral-nemo"),
    ],
)
def test_a_real_tokenizer_encodes_decodes_and_follows_a_grammar(tmp_path, source, family):
    is_on_hub = "/" in source
    folder = (
        fetch_description(source, None) if is_on_hub else sentencepiece_folder(tmp_path, source)
    )
    encoder = PromptEncoder(folder)
    mine = encoder.tokenizer
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ends = {tokenizer.eos_token_id}
    if is_on_hub:
        ends.add(transformers.GenerationConfig.from_pretrained(folder).eos_token_id)
    assert mine.end_tokens == ends

    for text in TEXTS:
        tokens = tokenizer.encode(text)
        assert encoder.encode(text, 2048).tokens == tokens
        stream = Detokenizer([], drop_first_space=mine.marks_start_with_space)
        assert "".join(stream.push(mine.bytes_of(t)) for t in tokens) == tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        for wanted in (FREE_TEXT, WITH_TOOLS):
            expected = theirs(tokenizer, user(text), wanted)
            assert ours(encoder, user(text), wanted) == expected
            # A caller's special token takes the prompt down another path, to the same tokens.
            escaped = ours(encoder, user(f"{text}\n\ufdd0"), wanted)
            assert escaped == theirs(tokenizer, user(f"{text}\n\ufdd0"), wanted)

    (letter,) = mine.encode_within_text("a")
    pairs = [[letter, token] for token in range(mine.size)]
    decoded = tokenizer.backend_tokenizer.decode_batch(pairs, False)
    assert [f"a{mine.spelling_of(t).decode(errors='replace')}" for _, t in pairs] == decoded

    # The grammar lets the model write its calls in the very tokens that it was trained on.
    prompt = encoder.encode(Chat(user("a"), WITH_TOOLS, "none"), 2**20)
    matcher = encoder.grammars.compile(lark_for(WITH_TOOLS, prompt.style, prompt.thinking))
    nothing = numpy.zeros(encoder.vocabulary, numpy.float32)
    for token in tokenizer.encode(f"So  𐍈.{FAMILIES[family].calls}", add_special_tokens=False):
        assert matcher.applied_to(nothing)[token] == 0, mine.spelling_of(token)
        matcher.take(token)
    assert matcher.applied_to(nothing)[tokenizer.eos_token_id] == 0
