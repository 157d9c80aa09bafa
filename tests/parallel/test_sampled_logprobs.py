"""`sampled_logprobs` reaches the ranks that choose no tokens. The function without `test_` runs on every rank."""

import regraft
from tests.sampling.test_sampled_logprobs import FILTERED, assert_drawn_as_in_transformers, samples
from tests.zoo import tiny_model


def sampled():
    with regraft.wrap(tiny_model("llama", num_hidden_layers=1), tensor_parallel=2) as engine:
        return samples(engine, FILTERED)


def test_every_rank_has_them(two):
    assert_drawn_as_in_transformers(tiny_model("llama", num_hidden_layers=1), two.same(sampled), FILTERED)
