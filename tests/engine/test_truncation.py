"""`truncation` against the tokenizer's own."""

import itertools

import pytest
import torch

import regraft
from tests.conform import TOLERANCE
from tests.encoders import letter_tokenizer, tiny_encoder
from tests.engine.harness import gap, ids, paged, scores_of, shared_model

TEXTS = ["Ab", "The cat", "A graft is made", "A cutting is made", "Then both are bound with tape"]
STRATEGIES = ["longest_first", "only_first", "only_second"]


@pytest.mark.parametrize(("side", "limit"), [("right", 16), ("left", 17)])
@torch.no_grad()
def test_classify_cuts_pairs_as_the_tokenizer_does(side, limit):
    model = tiny_encoder("bert", "ForTokenClassification")
    tokenizer = letter_tokenizer(truncation_side=side, model_max_length=limit)
    engine = paged(model, tokenizer)
    for strategy, text, other in itertools.product(STRATEGIES, TEXTS, [None, *TEXTS]):
        pair = {"text": text, "text_pair": other}
        try:
            expected = model(**tokenizer(**pair, truncation=strategy, return_tensors="pt")).logits[0]
        except Exception:
            with pytest.raises(regraft.RequestError, match=r"Prompt 0: truncation=.* cannot cut"):
                engine.classify(pair, truncation=strategy)
        else:
            assert gap(engine.classify(pair, truncation=strategy)[0], expected) < TOLERANCE


@torch.no_grad()
def test_embed_cuts_to_the_engines_length():
    engine = paged(model := tiny_encoder("bert"), tokenizer := letter_tokenizer(), max_length=12)
    expected = model(**tokenizer(TEXTS, truncation=True, max_length=12, padding=True, return_tensors="pt"))[0][:, 0]
    assert gap(engine.embed(TEXTS, "first", truncation=True, progress=False), expected) < TOLERANCE
    with pytest.raises(regraft.RequestError, match=r"Prompts 2, 3, 4|Prompt 2: .*shorten it"):
        engine.embed(TEXTS, "first", truncation=False)
    with pytest.raises(regraft.RequestError, match=r"Prompt 1: .*cuts only text"):
        engine.embed([ids(12), ids(13)], "first", truncation=True)
    with pytest.raises(regraft.RequestError, match="truncation must be"):
        engine.embed(TEXTS, "first", truncation="left")


@pytest.mark.parametrize("side", ["right", "left"])
def test_score(side):
    model, tokenizer = shared_model("llama"), letter_tokenizer(truncation_side=side)
    engine, plain = paged(model, tokenizer, max_length=16), {"add_special_tokens": False}
    expected = scores_of(model, tokenizer.encode(TEXTS[4], truncation=True, max_length=16))
    assert gap(engine.score(TEXTS[4], truncation=True).logprobs, expected) < TOLERANCE
    for strategy, text, end in [(True, 4, 3), ("only_first", 4, 1), ("only_second", 1, 4), (True, 0, 1)]:
        pair = tokenizer(TEXTS[text], TEXTS[end], truncation=strategy, max_length=16, **plain)
        score = engine.score(TEXTS[text], f" {TEXTS[end]}", truncation=strategy, **plain)
        assert gap(score.logprobs, scores_of(model, pair.input_ids)[-sum(pair.token_type_ids) :]) < TOLERANCE
    assert len(engine.score(TEXTS[4], [" a", " b", ""], truncation=True, progress=False)) == 3
    assert len(engine.score(TEXTS[4], ids(5), truncation="only_first").logprobs) == 5
    with pytest.raises(regraft.RequestError, match=r"Prompt 1: .*cuts only text"):
        engine.score([ids(3), ids(16)], ids(2), truncation=True)
