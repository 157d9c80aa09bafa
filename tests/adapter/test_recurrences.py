"""RWKV, xLSTM and RecurrentGemma over state slots."""

import copy

import pytest
import torch

from tests.conform import TOLERANCE, deviation
from tests.engine.harness import assert_matches, ids, paged
from tests.zoo import tiny_model

MODELS = {
    "rwkv": {"rescale_every": 1, "num_hidden_layers": 2},
    "xlstm": {"max_inference_chunksize": 16, "num_blocks": 1, "num_hidden_layers": 1, "eps": 0.01},
    "recurrent_gemma": {"num_hidden_layers": 3},
}


@pytest.mark.parametrize("model_type", MODELS)
def test_chunks_forks_and_rolled_back_guesses(model_type):
    model = tiny_model(model_type, **MODELS[model_type])
    engine, model = paged(model, max_batch_tokens=24, speculation="ngram"), copy.deepcopy(model)
    assert engine.report.replayed
    model.config.max_inference_chunksize = 1000  # with no cache, xLSTM rounds its state to bfloat16 between chunks
    assert_matches(engine, model, [ids(1), ids(5) * 9])
    for sample in engine.generate(ids(9), max_new_tokens=4, num_return_sequences=3, temperature=2, logprobs=True):
        assert deviation(model, ids(9), sample, greedy=False) < TOLERANCE


def test_n_gram_embeddings_reach_back_to_the_last_eos():
    model = tiny_model("qwen4_exp_text", ple_layer_ids=[1, 3], eos_token_id=2, ngram_vocab_size_base=101)
    with paged(model, max_batch_tokens=11, speculation="ngram") as engine:
        assert_matches(engine, model, [ids(1), [*ids(12), 2, *ids(5) * 4], ids(7)])


def test_keys_past_the_range_of_exp():
    model = tiny_model("rwkv", num_hidden_layers=2)
    model.rwkv.blocks[0].attention.key.weight.data *= 100
    assert_matches(paged(model), model)


def test_weights_that_the_model_rescales_can_be_trained():
    model = tiny_model("rwkv", **MODELS["rwkv"])
    engine = paged(model)
    with torch.no_grad():
        model.rwkv.blocks[1].attention.output.weight.neg_()
    assert_matches(engine, copy.deepcopy(model))
