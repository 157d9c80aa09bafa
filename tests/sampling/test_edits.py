"""Biases and penalties through an engine, against the model's own uncached forward."""

import collections
import math

import pytest
import torch
from transformers import LlamaForCausalLM

from regraft import RequestError
from tests.engine.harness import all_logprobs, either_mode, ids, paged, shared_model
from tests.zoo import tiny_model

EDITS = {"logit_bias": {7: 7.0, "9": 2.5, 11: -math.inf}, "presence_penalty": 0.4, "frequency_penalty": 0.9}


def expected_tokens(model, prompt, count):
    output = []
    for _ in range(count):
        scores = all_logprobs(model, prompt + output)[-1].clone()
        for token, bias in EDITS["logit_bias"].items():
            scores[int(token)] += bias
        for token, uses in collections.Counter(output).items():
            scores[token] -= EDITS["presence_penalty"] + uses * EDITS["frequency_penalty"]
        output.append(int(scores.argmax()))
    return output


@pytest.mark.parametrize("processor", [None, lambda input_ids, scores: scores], ids=["in the kernel", "in PyTorch"])
def test_a_bias_and_the_penalties_choose_the_tokens(processor):
    model, prompt = shared_model("llama"), [*ids(6), 7, 7]
    settings = {"max_new_tokens": 10, "temperature": 0, "ignore_eos": True, "logits_processor": processor}
    output = list(either_mode(model).generate(prompt, **settings, **EDITS).token_ids)
    assert output == expected_tokens(model, prompt, 10)
    assert 1 < output.count(7) < 10


@pytest.mark.parametrize(
    "fields",
    [
        {"logit_bias": {10**6: 1}},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {"9" * 5000: 1}},
        {"logit_bias": {1: 1, "1": 2}},
        {"logit_bias": {1: math.nan}},
        {"logit_bias": {1: math.inf}},
        {"presence_penalty": math.nan},
        {"frequency_penalty": "1"},
    ],
)
def test_a_bad_value_is_refused_by_name(fields):
    with pytest.raises(RequestError, match=next(iter(fields))):
        either_mode(shared_model("llama")).generate(ids(3), **fields)


def test_a_bias_past_the_logits_that_a_model_returns_is_refused():
    class Cut(LlamaForCausalLM):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.logits = output.logits[..., :500]
            return output

    engine = paged(Cut(tiny_model("llama", vocab_size=6000).config))
    with pytest.raises(RequestError, match="logit_bias 5999 is outside"):
        engine.generate(ids(3), max_new_tokens=2, logit_bias={5999: 100})


def test_a_processor_may_use_one_buffer_for_all_rows():
    engine, prompts = either_mode(shared_model("llama")), [ids(4, seed) for seed in range(3)]
    buffer, settings = torch.empty(0), {"max_new_tokens": 4, "temperature": 0, "progress": False}
    reused = engine.generate(prompts, logits_processor=lambda _, scores: torch.mul(scores, 1, out=buffer), **settings)
    assert [each.token_ids for each in reused] == [each.token_ids for each in engine.generate(prompts, **settings)]
