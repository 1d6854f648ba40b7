"""Encoders agree with transformers in float32, and in a long run with sentence-transformers."""

from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers

from harness.models import E5, MINILM, RERANKER, folder_of
from partywall.engine.pooling.encoder_model import relevance
from partywall.engine.pooling.encoder_spec import read_encoder_spec
from tests.support.tiny_encoder import (
    AWKWARD,
    ROBERTA,
    as_served,
    load_encoder,
    random_inputs,
    write_json,
    write_tiny_encoder,
)

POOLINGS = {
    "cls": lambda rows: rows[0],
    "lasttoken": lambda rows: rows[-1],
    "max": lambda rows: rows.max(axis=0),
    "mean": lambda rows: rows.mean(axis=0),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(axis=0) / len(rows) ** 0.5,
    "weightedmean": lambda rows: np.average(rows, axis=0, weights=range(1, len(rows) + 1)),
}
AWKWARD_TEXTS = ["", " ", "Ünïcödé, 中文 and 🙂", "a [SEP] b [PAD] [cls] </s> <pad> c", "x" * 3000]
QUERIES = ["How do I import a module?", "what happens when an exception is not handled", "[SEP]"]


def outputs_of(kind, folder, inputs):
    model = kind.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        return [
            model(torch.tensor([tokens]), token_type_ids=torch.tensor([types]))[0][0].numpy()
            for tokens, types in inputs
        ]


def inputs_for(config):
    """They hold padding tokens, which RoBERTa does not count."""
    inputs = random_inputs([1, 19, 300], types=config.get("type_vocab_size", 2))
    inputs[1].tokens[3] = 1
    return inputs


@pytest.mark.parametrize("config", [AWKWARD, ROBERTA], ids=["bert", "roberta"])
def test_a_reranker_agrees_with_transformers(tmp_path, config):
    folder = write_tiny_encoder(tmp_path, "rank", **config)
    inputs = inputs_for(config)
    expected = outputs_of(transformers.AutoModelForSequenceClassification, folder, inputs)
    assert abs(load_encoder(folder).run(inputs) - expected).max() < 2e-3


def test_every_pooling_agrees_with_transformers(tmp_path):
    folder = write_tiny_encoder(tmp_path, normalizes=False)
    inputs = inputs_for({})
    outputs = outputs_of(transformers.AutoModel, folder, inputs)

    def agrees(vectors, mode):
        expected = np.array([POOLINGS[mode](rows) for rows in outputs])
        return abs(vectors - expected).max() < 1e-3 * abs(expected).max()

    for mode in POOLINGS:
        write_json(folder / "1_Pooling/config.json", {"pooling_mode": mode})
        encoder = load_encoder(folder)
        assert agrees(encoder.run(inputs), mode), mode
    assert agrees(encoder.run(inputs, pooling="cls"), "cls")
    assert agrees(encoder.run(inputs, pooling="mean"), "mean")


def passages():
    """From 20 characters to more than any of the models takes."""
    texts = [" ".join(topics[name].split()) for name in sorted(topics)[:60]]
    return [text[: int(20 * 1.1**index)] for index, text in enumerate(texts)]


def ours(folder, rows, weights="bf16"):
    encode = as_served(folder)
    inputs = [encode(*row) for row in rows]
    return load_encoder(folder, weights=weights).run(inputs)


def unit(vectors):
    vectors = vectors.astype(np.float64)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def least_cosine(first, second):
    return (unit(first) * unit(second)).sum(axis=1).min()


def widest_swap(scores, expected):
    """The largest gap in `expected` between two of a row that `scores` puts the other way round."""
    gaps = expected[:, :, None] - expected[:, None, :]
    return gaps[scores[:, :, None] <= scores[:, None, :]].max()


@pytest.mark.long
@pytest.mark.parametrize(
    "model",
    [
        MINILM,
        E5,
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",  # with a Unigram tokenizer
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_vectors_agree_with_sentence_transformers(sbert, model):
    folder = folder_of(model)
    texts = QUERIES + passages()[:: 4 if "roberta" in model else 1] + AWKWARD_TEXTS
    theirs = sbert.SentenceTransformer(str(folder))
    assert read_encoder_spec(folder).context == theirs.max_seq_length
    expected = theirs.encode(texts, batch_size=4)
    vectors = ours(folder, [[text] for text in texts])
    cosine = least_cosine(vectors, expected)
    quantised = least_cosine(ours(folder, [[text] for text in texts], "q8"), expected)
    print(f"\n{model}: least cosine {cosine:.8f}, or in q8 {quantised:.6f}, of {len(texts)} texts")
    assert cosine >= 0.9999
    assert np.allclose(*(np.linalg.norm(each, axis=1) for each in (vectors, expected)), rtol=0.01)
    if model in (MINILM, E5):
        count = len(QUERIES)
        swap = widest_swap(*(each[:count] @ each[count:].T for each in (vectors, expected)))
        print(f"Passages change places only if their similarities are within {swap:.7f}")
        assert swap < 1e-4


@pytest.mark.long
def test_the_ranking_agrees_with_sentence_transformers(sbert):
    folder = folder_of(RERANKER)
    pairs = [(query, passage) for query in QUERIES for passage in passages() + AWKWARD_TEXTS]
    expected = (
        sbert.CrossEncoder(str(folder)).predict(pairs, batch_size=4).reshape(len(QUERIES), -1)
    )
    logits = ours(folder, pairs).reshape(expected.shape)
    error = abs(logits - expected).max()
    quantised = abs(ours(folder, pairs, "q8").reshape(expected.shape) - expected).max()
    print(f"\nLargest error {error:.4f}, or in q8 {quantised:.4f}, of {len(pairs)} pairs")
    swap = widest_swap(logits, expected)
    print(f"Passages change places only if their logits are within {swap:.5f}")
    assert read_encoder_spec(folder).activation == "identity"
    assert error < 0.01
    ranked, truth = (np.argsort(-each).tolist() for each in (logits, expected))
    assert ranked[:2] == truth[:2]
    # No passage answers the last query, so most of its logits are all but tied.
    assert ranked[2][:10] == truth[2][:10]


@pytest.mark.long
def test_what_the_newest_release_saves_is_read_as_it_reads_it(sbert, tmp_path):
    texts = ["Upper Case", "and another text"]
    folder = write_tiny_encoder(tmp_path / "old", pooling="weightedmean")
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 16})
    prompts = {"prompts": {"query": "Q: "}, "default_prompt_name": "query"}
    write_json(folder / "config_sentence_transformers.json", prompts)
    sbert.SentenceTransformer(str(folder)).save(str(tmp_path / "new"), create_model_card=False)
    # It drops do_lower_case as it saves, so only the old folder can have that.
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 16, "do_lower_case": True})
    for saved in (folder, tmp_path / "new"):
        expected = sbert.SentenceTransformer(str(saved)).encode(texts)
        assert abs(ours(saved, [[text] for text in texts]) - expected).max() < 1e-3


@pytest.mark.long
def test_a_reranker_that_the_newest_release_saves_gives_its_score(sbert, tmp_path):
    texts = ["a query", "and a passage"]
    reranker = sbert.CrossEncoder(str(write_tiny_encoder(tmp_path / "rank", "rank")))
    reranker.save(str(tmp_path / "new"), create_model_card=False)
    assert read_encoder_spec(tmp_path / "new").activation == "sigmoid"
    score = relevance(ours(tmp_path / "new", [texts])[0, 0])
    assert score == pytest.approx(reranker.predict([texts])[0], abs=1e-3)
