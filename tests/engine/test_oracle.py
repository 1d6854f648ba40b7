"""Agreement with transformers."""

from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers

from harness.models import folder_of
from partywall.runtimes.chat.prompts import PromptEncoder
from partywall.runtimes.job import Chat
from tests.support.engine import all_logits, digest_of, load, random_tokens
from tests.support.oracle import oracle
from tests.support.tiny import AWKWARD, BIASED, QWEN2, QWEN3, write_tiny_model

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CONVERSATIONS = [
    [("user", "Hi")],
    [("system", "Be brief."), ("user", "  Grüße, 世界 🌍\r\n\ttabs  and   spaces ")],
    [("user", "One"), ("assistant", ""), ("user", "1234567.89 {{ x }} {% y %}")],
]


@pytest.fixture(scope="module")
def encoder():
    return PromptEncoder(folder_of(), 49152)


def test_real_logits_are_closer_to_float32_than_bf16_is(real_model, encoder, long):
    text = "\n".join(topics[name] for name in ("execmodel", "import", "exceptions", "types"))
    length = 4000 if long else 300  # past one span of attention
    tokens = encoder.encode(text, 10**6).tokens[:length]
    assert len(tokens) == length
    exact = oracle(folder_of(), tokens, torch.float32)
    top, best = exact.log_softmax(-1).topk(3)

    def errors(logits):
        by_position = (logits - exact).abs_().amax(-1)
        return by_position, (logits.log_softmax(-1).gather(-1, best) - top).abs().max().item()

    ours, our_top = errors(torch.from_numpy(all_logits(real_model, tokens)))
    theirs, their_top = errors(oracle(folder_of(), tokens, torch.bfloat16))
    print(f"largest error in a logit: {ours.max():.3f}, bf16 {theirs.max():.3f}")
    print(f"in the top three logprobs: {our_top:.3f}, bf16 {their_top:.3f}")
    assert our_top <= min(0.15, their_top)
    for mine, other in zip(ours.split(500), theirs.split(500), strict=True):
        assert mine.max() <= other.max()
        assert mine.mean() <= other.mean()


@pytest.mark.parametrize(
    "config",
    [
        AWKWARD,
        AWKWARD | BIASED,
        QWEN3 | {"attention_bias": True},
        {"tie_word_embeddings": True, "num_key_value_heads": 4},
        {"num_key_value_heads": 1, "rope_scaling": LLAMA3_ROPE},
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        QWEN2,
        QWEN2 | {"tie_word_embeddings": True, "rope_theta": 1e6, "sliding_window": 64},
        QWEN3,
    ],
)
def test_other_shapes_agree(tmp_path, config):
    folder = write_tiny_model(tmp_path, **config)
    tokens = random_tokens(600, 0)
    exact = oracle(folder, tokens, torch.float32).numpy()
    assert np.abs(all_logits(load(folder), tokens) - exact).max() < 0.06


@pytest.mark.parametrize("stored", [{"dtype": np.float16}, {"dtype": np.float32}, {"shards": 3}])
def test_the_way_weights_are_stored_changes_nothing(tmp_path, tiny_model, stored):
    tokens = random_tokens(20, 0)
    other = load(write_tiny_model(tmp_path, **stored))
    assert digest_of(all_logits(other, tokens)) == digest_of(all_logits(tiny_model, tokens))


@pytest.mark.parametrize("turns", CONVERSATIONS)
def test_token_ids_equal_the_chat_templates(encoder, turns):
    messages = [{"role": role, "content": content} for role, content in turns]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder_of())
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert encoder.encode(Chat(messages), 2048).tokens == expected


def test_every_token_spells_what_the_tokenizer_decodes(encoder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder_of())
    expected = tokenizer.backend_tokenizer.decode_batch([[t] for t in range(49152)], False)
    spelled = [encoder.tokenizer.spelling_of(t).decode(errors="replace") for t in range(49152)]
    assert spelled == expected
