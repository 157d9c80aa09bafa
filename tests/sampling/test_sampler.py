import math
import random

import numpy as np
import pytest
import torch
from transformers.generation import logits_process as hf

from regraft.kernels import choose_backend
from regraft.kernels.draws import DrawRow
from regraft.sampling.generation import Choice
from regraft.sampling.sampler import choose, start, token_scores
from tests.sampling.samples import resolved, started

WARPERS = {
    "temperature": hf.TemperatureLogitsWarper,
    "top_h": hf.TopHLogitsWarper,
    "top_k": hf.TopKLogitsWarper,
    "top_p": hf.TopPLogitsWarper,
    "min_p": hf.MinPLogitsWarper,
    "typical_p": hf.TypicalLogitsWarper,
    "epsilon_cutoff": hf.EpsilonLogitsWarper,
    "eta_cutoff": hf.EtaLogitsWarper,
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def choose_on_device(logits, generations):
    return start(logits, generations, choose_backend("torch", logits.device)).wait()


@pytest.fixture(params=["auto", "torch"])
def backend(request):
    """`tests/kernels/triton/test_draws.py` holds the Triton sampler to these."""
    return choose_backend(request.param, torch.device(DEVICE))


@pytest.fixture
def chooser(backend):
    return lambda logits, generations: start(logits.to(DEVICE), generations, backend).wait()


def random_logits(*shape, scale=2.0, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)) * scale


def probabilities(logits, options):
    scores = logits.double()[None]
    for name, warper in WARPERS.items():
        if name in options:
            scores = warper(options[name])(None, scores)
    return scores[0].softmax(0)


def assert_chi_squared(tokens, expected):
    counts = torch.bincount(torch.tensor(tokens), minlength=len(expected)).double()
    assert counts[expected == 0].sum() == 0
    expected = expected * len(tokens)
    rare = expected < 5
    counts, expected = (torch.cat([each[~rare], each[rare].sum()[None]]) for each in (counts, expected))
    counts, expected = counts[expected > 0], expected[expected > 0]
    statistic = ((counts - expected) ** 2 / expected).sum()
    assert len(counts) > 2
    assert torch.special.gammaincc(torch.tensor((len(counts) - 1) / 2).double(), statistic / 2) > 1e-3


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 7},
        {"top_p": 0.7},
        {"min_p": 0.1},
        {"temperature": 1.7, "top_k": 20, "top_p": 0.9, "min_p": 0.05},
        {"temperature": 1.5, "top_k": 30, "typical_p": 0.7},
        {"top_h": 0.8, "top_p": 0.95, "epsilon_cutoff": 0.003, "eta_cutoff": 0.02},
    ],
    ids=lambda config: "+".join(config) or "plain",
)
def test_frequencies_follow_transformers_warpers(chooser, config):
    logits, count = random_logits(60, scale=1.5), 1500
    settings = resolved(config, vocab_size=60, do_sample=True, seed=1)
    choices = chooser(logits.expand(count, -1), [started(settings, index=index) for index in range(count)])
    assert_chi_squared([choice.token for choice in choices], probabilities(logits, config))

    with_logprobs = resolved(config, vocab_size=60, do_sample=True, seed=1, logprobs=True)
    told = chooser(logits.expand(20, -1), [started(with_logprobs, index=index) for index in range(20)])
    tokens, expected = [choice.token for choice in choices[:20]], probabilities(logits, config).log()
    assert [choice.token for choice in told] == tokens
    assert [choice.sampled_logprob for choice in told] == pytest.approx(expected[tokens].tolist(), abs=1e-5)


def test_successive_positions_are_independent_and_a_processor_comes_before_the_temperature():
    logits = random_logits(6, scale=0.5)
    settings = resolved(vocab_size=6, temperature=2.0, seed=3, logits_processor=lambda _, s: s + torch.eye(6)[0])
    generation = started(settings, room=2400)
    while generation.finish_reason is None:
        generation.accept(choose(logits[None], [generation])[0])
    single = ((logits + torch.eye(6)[0]) / 2).double().softmax(0)
    pairs = [6 * a + b for a, b in zip(generation.token_ids[::2], generation.token_ids[1::2], strict=True)]
    assert_chi_squared(pairs, torch.outer(single, single).flatten())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("vocab_size", [5, 1025, 50257])
def test_each_draw_is_the_quantile_of_transformers_distribution(backend, vocab_size, dtype):
    """Checks far more sharply than frequencies can, at real sizes, and with the ties that bfloat16 has."""
    rng = random.Random(0)
    uniforms = [0.0, 1 - 2**-53, *(rng.random() for _ in range(6))]
    for seed in range(24):
        logits = random_logits(vocab_size, scale=rng.choice([0.01, 1, 4]), seed=seed).to(dtype).float()
        logits[[0, -1]] = -math.inf
        values = {"temperature": [0.3, 1.9], "top_k": [1, 3, 50, 700], "top_p": [0.0, 0.31, 0.93], "min_p": [0.02, 1.0]}
        options = {name: rng.choice(choices) for name, choices in values.items() if rng.random() < 0.5}
        settings = resolved(vocab_size=vocab_size, do_sample=True, logprobs=True, **options)
        expected = probabilities(logits, options)
        running = expected.cumsum(0)
        filters = settings.inverse_temperature, settings.top_k, settings.top_p, settings.min_p
        drawn = backend.draw(logits.expand(8, -1).to(DEVICE), [DrawRow(uniform, *filters) for uniform in uniforms])
        for numbers, uniform in zip(drawn.wait(), uniforms, strict=True):
            token, logprob = int(numbers[0]), numbers[4]
            assert expected[token] > 0, options
            assert running[token] - expected[token] - 1e-4 <= uniform <= running[token] + 1e-4, options
            assert logprob == pytest.approx(expected[token].log().item(), abs=1e-4), options


def test_a_row_is_bit_identical_in_any_batch(chooser):
    logits = random_logits(70, 3001, scale=3).bfloat16()
    kinds = [{}, {"temperature": 0.8}, {"temperature": 1, "top_k": 40}, {"temperature": 1, "top_p": 0.9}]
    kinds += [{"temperature": 1, "min_p": 0.1, "repetition_penalty": 1.4}]
    generations = [started(resolved(logprobs=True, seed=5, **kinds[row % 5]), index=row) for row in range(70)]
    together = chooser(logits, generations)
    assert all(isinstance(choice, Choice) for choice in together)
    assert together == [chooser(logits[row : row + 1], [generations[row]])[0] for row in range(70)]
    assert together == chooser(logits.flip(0), generations[::-1])[::-1]


def test_seeds():
    def first_tokens(seed, places, shared_seed=True):
        settings = resolved(temperature=1, seed=seed)
        generations = [
            started(settings, index=index, sample=sample, shared_seed=shared_seed) for index, sample in places
        ]
        return [choice.token for choice in choose(torch.zeros(len(places), 50_000), generations)]

    prompts, samples = [(index, 0) for index in range(8)], [(0, sample) for sample in range(8)]
    assert len(set(first_tokens(0, prompts))) == 8
    assert first_tokens(0, prompts) == first_tokens(0, prompts) != first_tokens(-(2**70), prompts)
    assert len(set(first_tokens(0, prompts, shared_seed=False))) == 1
    assert len(set(first_tokens(0, samples, shared_seed=False))) == 8
    before = torch.get_rng_state(), random.getstate()
    assert first_tokens(None, prompts) != first_tokens(None, prompts)
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()


def test_logprobs_are_the_models_own_and_the_logits_are_left_alone(chooser):
    logits = random_logits(3, 5000)
    original = logits.clone()
    in_place = resolved(temperature=0.3, top_logprobs=4, logits_processor=lambda _, scores: scores.neg_())
    first, second, third = chooser(logits, [started(each) for each in (in_place, resolved(logprobs=True), resolved())])
    expected = original.double().log_softmax(1)
    assert torch.equal(logits, original)
    assert first.logprob == pytest.approx(expected[0, first.token].item(), abs=1e-5)
    assert list(first.top_logprobs) == expected[0].topk(4).indices.tolist()
    assert list(first.top_logprobs.values()) == pytest.approx(expected[0].topk(4).values.tolist(), abs=1e-5)
    assert second == Choice(expected[1].argmax().item(), pytest.approx(expected[1].max().item(), abs=1e-5))
    assert third == Choice(expected[2].argmax().item())


def test_a_token_that_is_not_left_to_chance_has_a_sampled_logprob_of_zero(chooser):
    def bias(wanted, others):
        return lambda _, scores: scores + torch.where(torch.arange(50) == 3, wanted, others).to(scores.device)

    kinds = [{"temperature": 0}, {"top_k": 1}, {"logits_processor": bias(math.inf, 0.0)}]
    kinds += [{"logits_processor": bias(0.0, -math.inf)}, {"logprobs": False}, {}]
    generations = [started(resolved(**{"temperature": 2, "logprobs": True, **kind})) for kind in kinds]
    *certain, unasked, drawn = chooser(random_logits(6, 50), generations)
    assert [choice.sampled_logprob for choice in certain] == [0.0] * 4
    assert unasked == Choice(unasked.token)
    assert drawn.sampled_logprob < 0


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_k": 5, "top_p": 0.9, "top_logprobs": 2}])
def test_a_fault_fails_only_its_row(chooser, options):
    logits = random_logits(9, 50)
    logits[0, 7], logits[1, 7], logits[2], logits[8, :40] = math.nan, math.inf, -math.inf, -math.inf
    processors = [None] * 3 + [lambda _, s: 1 / 0, lambda _, s: None, lambda _, s: s * math.nan]
    processors += [
        lambda _, s: s - math.inf,
        lambda _, s: s.index_fill(1, torch.tensor([3]).to(s.device), math.inf),
        None,
    ]
    results = chooser(logits, [started(resolved(logits_processor=each, **options)) for each in processors])
    errors = [FloatingPointError] * 3 + [ZeroDivisionError, TypeError] + [FloatingPointError] * 2
    assert [type(result) for result in results] == [*errors, Choice, Choice]
    assert "bfloat16" in str(results[0])
    assert "every token" in str(results[6])
    assert results[7].token == 3
    assert results[8].token >= 40


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_fault_among_rows_that_want_only_tokens(temperature):
    logits = random_logits(4, 50).bfloat16()
    logits[0, 7], logits[1, 7], logits[2], logits[3, 9] = math.nan, math.inf, -math.inf, 99
    generations = [started(resolved(temperature=temperature)) for _ in logits]
    pending = start(logits.to(DEVICE), generations, choose_backend("torch", torch.device(DEVICE)))
    launched, results = [pending.ids()], pending.wait()
    assert [type(result) for result in results[:3]] == [FloatingPointError] * 3
    assert results[3] == Choice(9)
    assert all(0 <= token < 50 for token in launched[0].tolist())  # the next step has already read them


def test_remove_invalid_values_lets_nan_through(chooser):
    logits = torch.tensor([[math.nan, 1.0, 2.0]])
    assert chooser(logits, [started(resolved({"remove_invalid_values": True}, vocab_size=3))]) == [Choice(2)]


@pytest.mark.parametrize("temperature", [1e-320, 1e-8, 1e300])
def test_extreme_temperatures(chooser, temperature):
    with np.errstate(all="raise"):
        choices = chooser(torch.tensor([[-math.inf, 90.0, -90.0]]), [started(resolved(temperature=temperature))])
    assert choices[0].token in ({1} if temperature < 1 else {1, 2})


def test_no_rows(chooser):
    assert chooser(torch.zeros(0, 9), []) == []


def test_token_scores(backend, monkeypatch):
    monkeypatch.setattr("regraft.sampling.sampler.backend_for", lambda device: backend)
    score = token_scores
    logits = random_logits(70, 700).bfloat16().to(DEVICE)
    targets = [logits[row].argmax().item() if row % 2 else row for row in range(70)]
    logprobs, is_greedy, _ = map(list, zip(*score(logits, targets), strict=True))
    assert logprobs == pytest.approx(logits.double().log_softmax(1)[range(70), targets].tolist(), abs=1e-5)
    assert is_greedy == (logits.argmax(1) == torch.tensor(targets, device=DEVICE)).tolist()
    assert score(logits[:0], []) == []
    logits[69, 0] = math.nan
    with pytest.raises(FloatingPointError, match="bfloat16"):
        score(logits, targets)


@pytest.mark.parametrize("with_a_processor", [False, True])
def test_biases_and_penalties(chooser, with_a_processor):
    """The prompt counts for the repetition penalty alone. A caller's processor puts the row on the other path."""
    options = {
        "repetition_penalty": 2.0,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.25,
        "logit_bias": {0: -1, 5: 2},
    }
    extra = {"logits_processor": lambda _, scores: scores} if with_a_processor else {}
    settings = resolved(vocab_size=6, temperature=1, seed=0, logprobs=True, **options, **extra)
    generations = [started(settings, prompt=(0, 1, 1), index=index) for index in range(60)]
    for generation in generations:
        for token in (1, 2, 2):
            generation.accept(Choice(token))
    expected = torch.tensor([-1.0, 2 / 2 - 0.75, 3 / 2 - 1, 0.0, 1.0, 1.0]).log_softmax(0)
    choices = chooser(torch.tensor([0.5, 2.0, 3.0, 0.0, 1.0, -1.0]).expand(60, -1), generations)
    assert {each.token: each.sampled_logprob for each in choices} == pytest.approx(
        dict(enumerate(expected.tolist())), abs=1e-5
    )
