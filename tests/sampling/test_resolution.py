import copy

import pytest
import torch
import transformers
from transformers import GenerationConfig, WatermarkingConfig

from regraft.errors import RequestError
from regraft.sampling.parameters import Sampling
from regraft.sampling.resolution import ResolvedSampling, SamplingDefaults
from regraft.sampling.sampler import choose
from tests.sampling.samples import resolved, run, started
from tests.sampling.test_sampler import choose_on_device

PROMPT = [7] * 6


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=None)
    return transformers.GPT2LMHeadModel(config).eval()


def stock_tokens(model, prompt=PROMPT, **options):
    ids = torch.tensor([prompt])
    return model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **options)[
        0, len(prompt) :
    ].tolist()


def test_the_three_defaults_that_differ_from_generate():
    assert started(resolved(), room=77).limit == 77
    assert (resolved(temperature=0.5).do_sample, resolved(temperature=0.5).top_k) == (True, 0)
    assert not resolved(temperature=0.5, do_sample=False).do_sample
    assert not resolved({"do_sample": True}, temperature=0).do_sample
    assert not resolved({"temperature": 0.5}).do_sample


def test_the_checkpoint_fills_only_unset_fields():
    config = {"eos_token_id": [5, 6], "max_new_tokens": 5, "top_k": 3, "top_p": 0.5}
    settings = resolved(config, max_new_tokens=20, temperature=0.7, top_p=1)
    assert (settings.eos_token_ids, settings.max_new_tokens, settings.top_k, settings.top_p) == ({5, 6}, 20, 3, 1)
    assert resolved(config).max_new_tokens == 5
    assert not resolved(config, ignore_eos=True).eos_token_ids
    assert not resolved(config, eos_token_id=[]).eos_token_ids


def test_the_checkpoints_max_length_counts_the_prompt():
    assert started(resolved({"max_length": 10}), PROMPT).limit == 4
    assert started(resolved({"max_length": 5}, max_new_tokens=20), PROMPT).limit == 20
    with pytest.raises(RequestError, match="max_length=6; pass max_new_tokens") as caught:
        started(resolved({"max_length": 6}), PROMPT, index=4)
    assert caught.value.indices == [4]


def test_a_spelt_out_default_does_not_make_the_result_a_list():
    assert resolved({"num_return_sequences": 1}).num_return_sequences is None
    assert resolved(num_return_sequences=1).num_return_sequences == 1
    assert resolved({"num_return_sequences": 3, "do_sample": True}).num_return_sequences == 3


def test_equal_samplings_share_settings_until_the_config_is_edited():
    config = GenerationConfig(eos_token_id=[5])
    defaults = SamplingDefaults(config, None, 64)
    assert defaults.resolve(Sampling(top_k=2)) is defaults.resolve(Sampling(top_k=2))
    config.eos_token_id.append(6)
    assert defaults.resolve(Sampling(top_k=2)).eos_token_ids == {5, 6}
    assert SamplingDefaults(None, None, 64).resolve(Sampling()).max_new_tokens is None


@pytest.mark.parametrize(
    ("config", "options", "named"),
    [
        ({"num_beams": 4, "num_beam_groups": 2}, {}, "num_beam_groups=2"),
        ({"guidance_scale": 2.0}, {}, "guidance_scale"),
        ({"penalty_alpha": 0.6}, {}, "penalty_alpha"),
        ({"token_healing": True}, {}, "token_healing"),
        ({"max_time": 3.0}, {}, "max_time"),
        ({"top_k": -1}, {"do_sample": True}, "generation_config, top_k"),
        ({"bad_words_ids": [[9999]]}, {}, "bad_words_ids"),
        ({}, {"eos_token_id": 512}, "eos_token_id 512"),
        ({}, {"stop_strings": "a"}, "needs a tokenizer"),
        ({}, {"num_return_sequences": 2}, "do_sample=True"),
    ],
)
def test_what_cannot_be_served_raises_by_name(config, options, named):
    with pytest.raises(RequestError, match=named):
        resolved(config, **options)


@pytest.mark.parametrize(
    "config",
    [
        {"top_k": -1, "top_p": -1, "min_p": 7, "temperature": -1, "typical_p": -1},
        {"top_k": 50.0, "top_p": "0.9", "temperature": "hot"},
        {"penalty_alpha": 0.6, "top_k": 1},
        {"no_repeat_ngram_size": -1, "encoder_no_repeat_ngram_size": -1, "min_new_tokens": -1, "min_length": -1},
        {"eos_token_id": [-1, 63]},
    ],
    ids=lambda config: next(iter(config)),
)
def test_a_greedy_call_passes_over_what_generate_does_not_read(model, config):
    for fields in ({"do_sample": False}, {"temperature": 0}):
        settings = resolved(config | {"do_sample": True}, vocab_size=64, max_new_tokens=8, **fields)
        assert run(model, [started(settings, PROMPT)]) == [stock_tokens(model, max_new_tokens=8)]


def test_sampling_passes_over_values_that_generate_takes_for_off():
    settings = resolved({"do_sample": True, "top_p": 7, "typical_p": 2, "epsilon_cutoff": -1, "eta_cutoff": 1})
    assert (settings.do_sample, settings.top_p, settings.make_processors) == (True, 1, None)


def test_a_config_with_all_of_transformers_defaults_spelt_out_needs_no_processor():
    settings = resolved(GenerationConfig._get_default_generation_params(), temperature=1)
    assert settings.make_processors is None


@pytest.mark.parametrize("chooser", [choose, choose_on_device])
def test_penalties_mixed_in_one_batch_give_the_ids_of_generate(model, chooser):
    favourite = stock_tokens(model, max_new_tokens=1)[0]
    cases = [
        {},
        {"repetition_penalty": 1.3},
        {"no_repeat_ngram_size": 2},
        {"eos_token_id": favourite},
        {"eos_token_id": [favourite, 9], "min_new_tokens": 4},
        {"repetition_penalty": 3.0, "logits_processor": [transformers.RepetitionPenaltyLogitsProcessor(0.5)]},
    ]
    generations = [started(resolved(vocab_size=64, max_new_tokens=12, **case), PROMPT) for case in cases]
    expected = [stock_tokens(model, max_new_tokens=12, **case) for case in cases]
    assert run(model, generations, chooser) == expected
    assert len(set(map(tuple, expected[:5]))) == 5


@pytest.mark.parametrize(
    "config",
    [
        {"sequence_bias": [[[7, 9], 5.0]]},
        {"encoder_repetition_penalty": 0.01},
        {"encoder_no_repeat_ngram_size": 2},
        {"bad_words_ids": [[7, 7]]},
        {"min_length": 9, "eos_token_id": 7},
        {"forced_bos_token_id": 5, "begin_suppress_tokens": [5]},
        {"forced_eos_token_id": 5},
        {"exponential_decay_length_penalty": (2, 9.0), "eos_token_id": 5},
        {"suppress_tokens": [7]},
        {"begin_suppress_tokens": [7]},
        {"watermarking_config": WatermarkingConfig(bias=9.0)},
    ],
    ids=lambda config: next(iter(config)),
)
def test_other_checkpoint_fields_give_the_ids_of_generate(model, config):
    prompt = [7] if "forced_bos_token_id" in config else PROMPT
    expected = stock_tokens(model, prompt, max_new_tokens=8, **copy.deepcopy(config))
    assert expected != stock_tokens(model, prompt, max_new_tokens=8)
    assert run(model, [started(resolved(config, vocab_size=64, max_new_tokens=8), prompt)]) == [expected]


BATCH = torch.tensor([[0, 0, 0, 7, 9], [3, 4, 5, 6, 7], [0, 0, 0, 0, 11]])


def run_as_patched(model, observer=None, chooser=choose, **options):
    def loop(model, input_ids, logits_processor, stopping_criteria, generation_config, **_):
        settings = ResolvedSampling.stock(
            logits_processor,
            1,
            stopping_criteria=tuple(stopping_criteria),
            do_sample=generation_config.do_sample,
            max_new_tokens=generation_config.max_new_tokens,
            seed=0,
            observer=observer,
        )
        rows = [
            started(settings, row[row != 0].tolist(), index=at, context=row.tolist())
            for at, row in enumerate(input_ids)
        ]
        return run(model, rows, chooser)

    return model.generate(BATCH, attention_mask=BATCH != 0, pad_token_id=0, custom_generate=loop, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.5, "sequence_bias": [[[0], 0.2]]},
        {"encoder_repetition_penalty": 0.01},
        {"encoder_no_repeat_ngram_size": 1},
        {"prefix_allowed_tokens_fn": lambda row, ids: [20 + row + len(ids)]},
        {"eos_token_id": [7, 9], "min_new_tokens": 2},
        {"stopping_criteria": [lambda ids, scores: (ids[:, -1] == 7) & (ids.shape[1] > 7)], "eos_token_id": 63},
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.parametrize("chooser", [choose, choose_on_device])
def test_stock_processors_and_criteria_apply_to_each_row_of_a_padded_batch(model, options, chooser):
    expected = model.generate(BATCH, attention_mask=BATCH != 0, pad_token_id=0, max_new_tokens=6, **options)
    actual = run_as_patched(model, chooser=chooser, max_new_tokens=6, **options)
    assert [row + [0] * (expected.shape[1] - 5 - len(row)) for row in actual] == expected[:, 5:].tolist()


def test_the_observer_sees_the_scores_of_generate_and_changes_no_token(model):
    options = {"do_sample": True, "temperature": 0.3, "top_k": 9, "top_p": 0.8, "min_p": 0.1, "max_new_tokens": 4}
    seen = []
    tokens = run_as_patched(model, lambda *arguments: seen.append(arguments), **options)
    assert tokens == run_as_patched(model, **options)
    assert [token for generation, token, _, _ in seen if generation.index == 1] == tokens[1]
    outputs = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(BATCH, attention_mask=BATCH != 0, pad_token_id=0, **options, **outputs)
    torch.testing.assert_close(torch.stack([raw for _, _, raw, _ in seen[:3]]), expected.logits[0])
    torch.testing.assert_close(torch.stack([scores for _, _, _, scores in seen[:3]]), expected.scores[0])
