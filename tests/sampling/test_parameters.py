import math

import numpy as np
import pytest
import torch

from regraft.errors import RequestError
from regraft.sampling.parameters import Sampling, per_prompt

BAD_VALUES = {
    "max_new_tokens": [0, -1, 2.5, "8", True],
    "min_new_tokens": [-1],
    "do_sample": ["false", 1],
    "temperature": [-0.1, math.nan, math.inf, "1", True, 10**400],
    "top_k": [-1, 0.9],
    "top_p": [1.1, -0.1, math.nan],
    "min_p": [2],
    "repetition_penalty": [0, -1.0],
    "no_repeat_ngram_size": [-2],
    "eos_token_id": [-1, "</s>", [2, None], [[2]]],
    "stop_strings": ["", ["a", ""], [7], b"a"],
    "num_return_sequences": [0],
    "logits_processor": [3, [len, None], int],
    "seed": [0.5, "1"],
    "logprobs": [5],
    "top_logprobs": [-1, True],
}


@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_bad_value_is_refused_by_name(name):
    for value in BAD_VALUES[name]:
        with pytest.raises(RequestError, match=f"^{name} must be"):
            Sampling(**{name: value})


def test_a_minimum_above_the_maximum_is_refused():
    with pytest.raises(RequestError, match="min_new_tokens=9 is above max_new_tokens=8"):
        Sampling(min_new_tokens=9, max_new_tokens=8)


def test_equal_options_in_other_forms_are_equal():
    one = Sampling(
        top_k=np.int64(5), temperature=1, eos_token_id=torch.tensor([2]), stop_strings="ab", logprobs=np.True_
    )
    other = Sampling(top_k=5, temperature=1.0, eos_token_id=2, stop_strings=["ab"], logprobs=True)
    assert one == other
    assert hash(one) == hash(other)
    assert repr(Sampling(top_k=5)) == "Sampling(top_k=5)"


def test_one_for_all_one_per_prompt_or_keywords():
    own = [Sampling(seed=1), Sampling(seed=2, top_k=9)]
    assert per_prompt(None, {"seed": 1}, 2) == ([own[0]] * 2, True)
    assert per_prompt(own[1], {"top_k": 3, "seed": None}, 1) == ([Sampling(seed=2, top_k=3)], True)
    assert per_prompt(iter(own), {}, 2) == (own, False)
    assert per_prompt(own, {"seed": 7}, 2) == ([Sampling(seed=7), Sampling(seed=7, top_k=9)], True)
    assert per_prompt(None, {}, 0) == ([], True)


@pytest.mark.parametrize(
    ("sampling", "keywords", "message"),
    [
        (None, {"temprature": 1}, "'temprature' .did you mean 'temperature'"),
        (None, {"max_tokens": 1}, "'max_tokens' .did you mean 'max_new_tokens'"),
        (None, {"num_beam_groups": None}, "'num_beam_groups'"),
        ([Sampling()], {}, "1 Samplings for 2 prompts"),
        ([Sampling(), {}], {}, r"sampling\[1\]"),
        ({"top_k": 1}, {}, "keywords"),
        ("a second prompt", {}, "one list"),
    ],
)
def test_bad_calls(sampling, keywords, message):
    with pytest.raises(RequestError, match=message):
        per_prompt(sampling, keywords, 2)
