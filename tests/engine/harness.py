"""What the end-to-end tests share. The reference is always the model's own uncached forward pass."""

import functools
import random
import warnings

import pytest
import torch

import regraft
from tests.conform import TOLERANCE, deviation
from tests.zoo import VOCAB, tiny_model

GREEDY = {"temperature": 0, "logprobs": True, "progress": False}


def unpaged(*arguments):
    """A test's parameters, with which its engines are in fallback mode."""
    return pytest.param(*arguments, marks=pytest.mark.never_paged)


def ids(length, seed=0):
    choices = random.Random(f"{length} {seed}")
    return [choices.randrange(3, VOCAB - 16) for _ in range(length)]


@functools.cache
def shared_model(model_type):
    """For tests that leave it as it is."""
    return tiny_model(model_type)


@functools.cache
def shared_engine(model_type):
    return paged(shared_model(model_type), page_size=4, max_batch_tokens=24)


def paged(model, tokenizer=None, **options):
    return regraft.wrap(model, tokenizer, strict=True, **options)


def either_mode(model, tokenizer=None, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "regraft runs")
        return regraft.wrap(model, tokenizer, **options)


@torch.no_grad()
def all_logprobs(model, tokens):
    """[tokens, vocabulary]"""
    return model(torch.tensor([tokens], device=model.device), use_cache=False).logits[0].float().log_softmax(-1).cpu()


def scores_of(model, tokens):
    """The log-probability of each token after the first."""
    return all_logprobs(model, tokens)[range(len(tokens) - 1), tokens[1:]]


def gap(actual, expected):
    actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
    assert actual.shape == expected.shape
    return (actual - expected).abs().nan_to_num(torch.inf).max().item()


def assert_feature_matters(model, without, length=30):
    assert gap(all_logprobs(model, ids(length)), all_logprobs(without, ids(length))) > 10 * TOLERANCE


def assert_idle(engine):
    assert (engine.stats.pages_in_use, engine.stats.states_in_use) == (0, 0)


def assert_matches(engine, model, prompts=None, new_tokens=6, tolerance=TOLERANCE):
    prompts = prompts or [ids(3), ids(29)]
    completions = engine.generate(prompts, max_new_tokens=new_tokens, ignore_eos=True, **GREEDY)
    for prompt, completion in zip(prompts, completions, strict=True):
        assert len(completion.token_ids) == new_tokens
        assert deviation(model, prompt, completion) < tolerance
    assert_idle(engine)
    return completions


def assert_scores_match(engine, model, tokens):
    assert gap(engine.score(tokens).logprobs, scores_of(model, tokens)) < TOLERANCE


def outcome(completions):
    return [(completion.token_ids, completion.logprobs) for completion in completions]
