"""`sampled_logprobs` through an engine, against transformers' warpers on the model's own uncached forward."""

import pickle
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers.generation import logits_process as hf

import regraft
from regraft.runtime.ranks import ManyRanks
from regraft.sampling.sampler import backend_for
from tests.conform import TOLERANCE
from tests.engine.harness import either_mode, gap, ids, paged, shared_engine, shared_model
from tests.sampling.samples import resolved, started
from tests.zoo import tiny_model

FILTERED = {"repetition_penalty": 1.3, "temperature": 0.7, "top_k": 40, "top_p": 0.8, "min_p": 0.1}
WARPERS = {
    "repetition_penalty": hf.RepetitionPenaltyLogitsProcessor,
    "temperature": hf.TemperatureLogitsWarper,
    "top_k": hf.TopKLogitsWarper,
    "top_p": hf.TopPLogitsWarper,
    "min_p": hf.MinPLogitsWarper,
}


def samples(engine, options, logprobs=True):
    common = {"max_new_tokens": 8, "num_return_sequences": 2, "seed": 0, "ignore_eos": True, "progress": False}
    return engine.generate(ids(9), logprobs=logprobs, **common, **options)


@torch.no_grad()
def assert_drawn_as_in_transformers(model, completions, options):
    warp = hf.LogitsProcessorList(kind(options[name]) for name, kind in WARPERS.items() if name in options)
    for completion in completions:
        tokens = torch.tensor([completion.prompt_token_ids + completion.token_ids])
        logits = model(tokens, use_cache=False).logits
        places = enumerate(completion.token_ids, len(completion.prompt_token_ids))
        expected = [warp(tokens[:, :at], logits[:, at - 1]).log_softmax(-1)[0, token] for at, token in places]
        assert gap(completion.sampled_logprobs, expected) < TOLERANCE < gap(completion.logprobs, expected)


@pytest.mark.parametrize("options", [{"temperature": 1.6}, FILTERED], ids=["temperature", "filtered"])
def test_paged(options):
    engine = shared_engine("llama")
    told, untold = samples(engine, options), samples(engine, options, logprobs=False)
    assert_drawn_as_in_transformers(shared_model("llama"), told, options)
    assert [(each.token_ids, each.sampled_logprobs) for each in untold] == [(each.token_ids, None) for each in told]


def test_greedy_tokens_are_certain():
    completion = shared_engine("llama").generate(ids(9), max_new_tokens=3, temperature=0, logprobs=True)
    assert completion.sampled_logprobs == [0.0] * 3


@pytest.mark.never_paged
def test_fallback_mode():
    with either_mode(model := shared_model("bloom")) as engine:
        assert engine.report.mode == "fallback"
        assert_drawn_as_in_transformers(model, samples(engine, FILTERED), FILTERED)


def test_speculation():
    model, options = tiny_model("llama", num_hidden_layers=1), {"temperature": 0.3, "top_k": 3}
    with paged(model, speculation=regraft.Draft(model)) as engine:
        assert_drawn_as_in_transformers(model, samples(engine, options), options)
        assert engine.stats.accepted_tokens


@pytest.mark.parametrize("top", [0, 1, 5])
def test_choices_fit_the_room_that_ranks_reserve(top):
    """What does not fit costs every step a second collective."""
    ranks = mock.Mock(rank=0, sampler=0, stages=1)
    settings = resolved(vocab_size=70_000, temperature=1, logprobs=True, top_logprobs=top)
    logits = torch.zeros(1, 70_000)
    logits[:, 2**16 :] = 50  # the ids that take the most bytes
    ManyRanks(SimpleNamespace(ranks=ranks, stage=None)).sample(
        logits.expand(64, -1), [started(settings)] * 64, backend_for(logits.device), ()
    )
    message, room = ranks.control.post.call_args.args
    assert len(pickle.dumps(message)) <= room
