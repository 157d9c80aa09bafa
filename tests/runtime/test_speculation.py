import copy
import gc
import random

import pytest
import torch
from safetensors.torch import save_file

import regraft
from tests.conform import TOLERANCE, deviation
from tests.zoo import HIDDEN, VOCAB, tiny_model

OPTIONS = {"max_new_tokens": 40, "logprobs": True, "progress": False}


def looping(model_type, **overrides):
    """With few tokens to choose from, the output soon repeats itself, and guesses are often right."""
    model = tiny_model(model_type, **overrides)
    model.generation_config.suppress_tokens = list(range(6, VOCAB))
    return model


def prompts():
    rng = random.Random(0)
    return [[rng.randrange(3, 6) for _ in range(length)] for length in (1, 20, 45)]


def noisy_copy(model):
    draft = copy.deepcopy(model)
    with torch.no_grad():
        for parameter in draft.parameters():
            parameter.mul_(1 + 0.03 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0)))
    return draft


def save_heads(folder, heads=3, width=HIDDEN):
    generator, tensors = torch.Generator().manual_seed(0), {}
    for head in range(heads):
        output = torch.zeros(VOCAB, width)
        output[3:6] = torch.randn(3, width, generator=generator)
        tensors[f"{head}.0.linear.weight"] = torch.randn(width, width, generator=generator) / 8
        tensors[f"{head}.0.linear.bias"] = torch.randn(width, generator=generator)
        tensors[f"{head}.1.weight"] = output
    save_file(tensors, folder / "medusa_lm_head.safetensors")
    return tensors


@pytest.mark.parametrize("model_type", ["llama", "granitemoe", "jamba", "gemma3_text"])
@pytest.mark.parametrize("proposer", ["ngram", "draft", "medusa"])
def test_output_is_identical_greedy_or_sampled(model_type, proposer, tmp_path):
    model = tiny_model(model_type) if proposer == "draft" else looping(model_type)
    save_heads(tmp_path)
    choice = {"ngram": "ngram", "draft": regraft.Draft(noisy_copy(model)), "medusa": regraft.Medusa(tmp_path)}[proposer]
    plain, engine = (
        regraft.wrap(model, page_size=4),
        regraft.wrap(model, speculation=choice, page_size=4, max_batch_tokens=24),
    )
    for sampling in ({"temperature": 0}, {"temperature": 0.7, "seed": 1, "num_return_sequences": 2}):
        expected, actual = (each.generate(prompts(), **OPTIONS, **sampling) for each in (plain, engine))
        assert [(each.token_ids, each.logprobs) for each in actual] == [(e.token_ids, e.logprobs) for e in expected]
    stats = engine.stats
    assert 0 < stats.accepted_tokens < stats.proposed_tokens
    assert stats.pages_in_use == stats.states_in_use == 0


def test_sampled_frequencies_are_the_models():
    """The second token is the first that a proposal can decide."""
    model, samples = looping("llama"), 1500
    engine = regraft.wrap(model, speculation=regraft.Draft(noisy_copy(model)), max_requests=4)
    model.generation_config.suppress_tokens = None
    keep = torch.full((VOCAB,), -torch.inf).index_fill(0, torch.arange(3, 6), 0)
    drawn = engine.generate(
        [[4, 5]] * samples,
        max_new_tokens=3,
        temperature=4.0,
        seed=0,
        logits_processor=lambda ids, scores: scores + keep,
        progress=False,
    )
    with torch.no_grad():
        logits = model(torch.tensor([[4, 5, first] for first in range(3, 6)])).logits[:, 1:, 3:6]
    chances = (logits / 4).softmax(-1)
    expected = (samples * chances[0, 0][:, None] * chances[:, 1]).flatten()
    counts = torch.tensor([3 * (each.token_ids[0] - 3) + each.token_ids[1] - 3 for each in drawn]).bincount(minlength=9)
    assert engine.stats.proposed_tokens > 100
    assert ((counts - expected) ** 2 / expected).sum() < 26.1  # chi-squared with 8 degrees of freedom, p = 0.001


@pytest.mark.parametrize("model_type", ["llama", "jamba"])
def test_a_right_draft_saves_steps_and_stops_at_eos(model_type):
    model = tiny_model(model_type)
    engine = regraft.wrap(model, speculation=regraft.Draft(model))
    whole = engine.generate([7, 8, 9], **OPTIONS)
    assert deviation(model, [7, 8, 9], whole) < TOLERANCE
    assert engine.stats.accepted_tokens == engine.stats.proposed_tokens
    assert engine.stats.steps < 12
    end = whole.token_ids.index(whole.token_ids[11])
    assert (
        engine.generate([7, 8, 9], eos_token_id=whole.token_ids[end], **OPTIONS).token_ids == whole.token_ids[: end + 1]
    )


def test_a_wrong_draft_is_rarely_asked():
    engine = regraft.wrap(tiny_model("llama"), speculation=regraft.Draft(tiny_model("llama", seed=1)))
    engine.generate([7, 8, 9], max_new_tokens=300)
    assert 0 < engine.stats.proposed_tokens < 25


@pytest.mark.parametrize("output", ["own", "the model's", "lm_head.weight", "1.1.weight"])
def test_medusa_heads_read_the_state_that_gave_the_last_token(output, tmp_path, monkeypatch):
    model, heads = tiny_model("llama"), save_heads(tmp_path)
    if output != "own":
        shared = {} if output == "the model's" else {output: torch.randn(VOCAB, 64)}
        blocks = {key: tensor for key, tensor in heads.items() if "linear" in key}
        save_file(blocks | shared, tmp_path / "medusa_lm_head.safetensors")
        heads |= dict.fromkeys(["0.1.weight", "1.1.weight"], shared.get(output, model.lm_head.weight))
    engine, drafts = regraft.wrap(model, speculation=regraft.Medusa(tmp_path)), []
    proposer = engine._loop.stepper._proposer
    monkeypatch.setattr(proposer, "judge", lambda request, *counts: drafts.append(request.draft))
    engine.generate([7, 8, 9], max_new_tokens=8)
    with torch.no_grad():
        hidden = model.model(torch.tensor([[7, 8, 9]]))[0][0, -1]
    blocks = [heads[f"{i}.0.linear.weight"] @ hidden + heads[f"{i}.0.linear.bias"] for i in range(2)]
    guesses = [heads[f"{i}.1.weight"] @ (hidden + torch.nn.functional.silu(blocks[i])) for i in range(2)]
    assert drafts[0] == [guess.argmax().item() for guess in guesses]


@pytest.mark.parametrize("choice", [regraft.Draft, regraft.Medusa])
def test_a_rebuilt_engine_needs_no_files_and_a_new_one_reads_them(choice, tmp_path):
    model, speculation = tiny_model("llama", num_hidden_layers=1), choice(tmp_path)
    model.save_pretrained(tmp_path)
    save_heads(tmp_path)
    engine = regraft.wrap(model, speculation=speculation)
    expected = engine.generate([7, 8, 9], **OPTIONS)
    for path in tmp_path.glob("*.safetensors"):
        path.unlink()
    engine.refresh()
    assert engine.generate([7, 8, 9], **OPTIONS).logprobs == expected.logprobs
    assert engine.stats.proposed_tokens
    with pytest.raises(regraft.CheckpointError, match="safetensors"):
        regraft.wrap(model, speculation=speculation)


@pytest.mark.parametrize("longrope", [False, True])
def test_requests_that_are_computed_again(longrope):
    """A small pool preempts them, and LongRoPE changes all their keys at position 32."""
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model = tiny_model(
        "phi3", **({"rope_parameters": rope, "original_max_position_embeddings": 32} if longrope else {})
    )
    engine = regraft.wrap(model, speculation=regraft.Draft(model), cache_tokens=80)
    short = [[token] * 5 for token in range(7, 12)]
    expected = regraft.wrap(model).generate(short, **OPTIONS)
    assert [each.token_ids for each in engine.generate(short, **OPTIONS)] == [each.token_ids for each in expected]
    assert engine.stats.preemptions or longrope
    assert engine.stats.accepted_tokens


@pytest.mark.never_paged
def test_fallback_mode_cannot_speculate():
    with pytest.raises(regraft.UnsupportedModelError, match="Speculation needs a paged"):
        regraft.wrap(tiny_model("bloom"), speculation="ngram")


def test_what_cannot_be_met_raises(tmp_path):
    model = tiny_model("llama")
    with pytest.raises(ValueError, match="speculation must be"):
        regraft.wrap(model, speculation="lookup")
    with pytest.raises(ValueError, match="same tokenizer"):
        regraft.wrap(model, speculation=regraft.Draft(tiny_model("llama", vocab_size=300)))
    with pytest.raises(regraft.CheckpointError, match="medusa_lm_head"):
        regraft.wrap(model, speculation=regraft.Medusa(tmp_path))
    save_heads(tmp_path, width=32)
    with pytest.raises(regraft.CheckpointError, match=r"0\.0\.linear"):
        regraft.wrap(model, speculation=regraft.Medusa(tmp_path))


def test_a_call_that_leaves_during_anothers_step_frees_the_draft_models_cache():
    model = tiny_model("jamba")
    engine = regraft.wrap(model, speculation=regraft.Draft(copy.deepcopy(model)))
    streams = [engine.stream([5] * 20, max_new_tokens=50, ignore_eos=True)]
    next(streams[0]), next(streams[0])

    def leave(input_ids, scores):
        streams.clear()
        gc.collect()
        return scores

    engine.generate([7], max_new_tokens=3, ignore_eos=True, logits_processor=leave)
    cache = engine._loop.stepper._proposer._cache
    assert (cache.pages_in_use, cache.states_in_use) == (0, 0)
