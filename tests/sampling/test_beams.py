"""Beam search, in the engine's methods and under `patch`, against transformers'."""

import collections
import copy
import functools
import random

import pytest
import torch

import regraft
from regraft.runtime import beams
from tests.conform import TOLERANCE, deviation
from tests.engine.harness import assert_idle, either_mode, ids, paged, shared_engine, shared_model
from tests.media import harness as media
from tests.text.toy_tokenizers import byte_level
from tests.zoo import tiny_model

PROMPTS = [ids(3), ids(9), ids(22)]


def stock(model, inputs, **options):
    """Each output's new tokens, up to its EOS."""
    inputs = inputs if isinstance(inputs, dict) else {"input_ids": torch.tensor([inputs])}
    output = model.generate(**inputs, **options, return_dict_in_generate=True)
    lengths, new = (output.beam_indices >= 0).sum(1), output.sequences[:, -output.beam_indices.shape[1] :]
    return [row[:length].tolist() for row, length in zip(new, lengths, strict=True)]


def assert_same(engine, model, prompts=PROMPTS, **options):
    options = {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 9} | options
    completions = engine.generate(prompts, **options, logprobs=True, progress=False)
    assert [each.token_ids for each in completions] == [x for one in prompts for x in stock(model, one, **options)]
    assert_idle(engine)
    return completions


@functools.cache
def frequent_tokens(model_type):
    outputs = (
        stock(shared_model(model_type), each, num_beams=4, num_return_sequences=4, max_new_tokens=8) for each in PROMPTS
    )
    return [
        token for token, _ in collections.Counter(x for rows in outputs for row in rows for x in row[2:]).most_common(6)
    ]


def random_options(seed):
    choose = random.Random(seed).choice
    return {
        "num_beams": choose([2, 3, 5]),
        "length_penalty": choose([-1.0, 0.0, 1.0, 2.0]),
        "early_stopping": choose([False, True, "never"]),
        "eos_token_id": random.Random(seed).sample(frequent_tokens("llama"), choose([1, 3, 5])),
        "no_repeat_ngram_size": choose([0, 2]),
        "repetition_penalty": choose([1.0, 1.4]),
        "min_new_tokens": choose([0, 4]),
    }


@pytest.mark.parametrize("seed", range(10))
def test_any_options(seed):
    completions = assert_same(shared_engine("llama"), shared_model("llama"), **(options := random_options(seed)))
    for each in completions:
        assert deviation(shared_model("llama"), each.prompt_token_ids, each, greedy=False) < TOLERANCE
        assert each.finish_reason == ("eos" if each.token_ids[-1] in options["eos_token_id"] else "length")


@pytest.mark.parametrize("model_type", ["gemma2", "jamba", "qwen3_next", "deepseek_v3"])
def test_windows_hybrids_and_latents(model_type):
    assert_same(shared_engine(model_type), shared_model(model_type))


@pytest.mark.parametrize("model_type", ["qwen3_5", "t5"])
def test_with_media_or_a_source(model_type):
    assert_same(media.shared_engine(model_type), media.shared_model(model_type), [media.request(model_type)])


@pytest.mark.parametrize("model_type", ["llama", "jamba"])
@pytest.mark.parametrize("limits", [{"max_requests": 1}, {"max_requests": 4}, {"cache_tokens": 32}])
def test_with_less_room_than_the_beams_need(model_type, limits):
    assert_same(paged(shared_model(model_type), page_size=4, **limits), shared_model(model_type))


@pytest.mark.never_paged
@pytest.mark.parametrize("model_type", ["bloom", "recurrent_gemma"])
def test_in_fallback_mode(model_type):
    engine = either_mode(shared_model(model_type), max_requests=7)
    assert engine.report.mode == "fallback"
    reference = copy.deepcopy(shared_model(model_type))
    reference.generation_config.use_cache = False  # transformers does not reorder RecurrentGemma's state
    assert_same(engine, reference, max_new_tokens=5)


def test_the_prompt_is_computed_once_and_each_token_once():
    engine, rows = paged(model := copy.deepcopy(shared_model("llama"))), []
    with model.model.norm.register_forward_hook(lambda _, args, out: rows.append(out.shape[1])):
        engine.generate(ids(40), num_beams=4, max_new_tokens=6)
    assert rows == [40, 4, 4, 4, 4, 4]


def test_beside_other_requests_and_with_the_checkpoints_own_beams():
    model = tiny_model("llama")
    model.generation_config.update(num_beams=3, length_penalty=2.0, forced_bos_token_id=7, max_new_tokens=6)
    first, second = paged(model).generate([[5], [5]], [regraft.Sampling(), regraft.Sampling(num_beams=1)])
    assert [first.token_ids] == stock(model, [5])
    assert second.token_ids == model.generate(torch.tensor([[5]]), num_beams=1, length_penalty=1.0)[0, 1:].tolist()


@pytest.mark.parametrize("step", [1, 2, 5])
def test_an_interrupt_loses_nothing_of_another_calls_search(monkeypatch, step):
    engine, calls, branch = shared_engine("jamba"), iter(range(1, 1000)), beams.Searches._branch

    def interrupted(*args):
        if next(calls) == step:
            raise KeyboardInterrupt
        branch(*args)

    monkeypatch.setattr(beams.Searches, "_branch", interrupted)
    requests, _ = engine.request_builder().generate(PROMPTS[1], num_beams=3, max_new_tokens=8)
    with engine.submit(requests) as submission:
        with pytest.raises(KeyboardInterrupt):
            engine.generate(PROMPTS[0], num_beams=2, max_new_tokens=8)
        (update,) = submission
    assert [update.request.result().token_ids] == stock(
        shared_model("jamba"), PROMPTS[1], num_beams=3, max_new_tokens=8
    )
    assert_idle(engine)


def test_sampled_beams_are_drawn_as_transformers_draws_them():
    model, count = shared_model("llama"), 600
    options = {"num_beams": 2, "do_sample": True, "temperature": 1.5, "top_k": 8, "max_new_tokens": 1}
    ours = shared_engine("llama").generate([PROMPTS[0]] * count, **options, seed=0, progress=False)
    torch.manual_seed(0)
    theirs = model.generate(torch.tensor([PROMPTS[0]] * count), **options)[:, -1].tolist()
    ours, theirs = collections.Counter(each.token_ids[0] for each in ours), collections.Counter(theirs)
    assert len(ours) > 2
    assert max(abs(ours[token] - theirs[token]) for token in ours | theirs) < 0.08 * count


def test_renormalize_logits():
    model = copy.deepcopy(media.shared_model("marian"))
    prompts, plain = [media.request("marian", seed) for seed in range(3)], copy.deepcopy(model)
    model.generation_config.renormalize_logits = True
    found = assert_same(paged(model), model, prompts, no_repeat_ngram_size=1)
    assert found != assert_same(paged(plain), plain, prompts, no_repeat_ngram_size=1)


def test_stop_strings():
    tokenizer = byte_level()
    model = tiny_model("llama", vocab_size=len(tokenizer))
    engine, prompt = paged(model, tokenizer), tokenizer("the cat").input_ids
    plain = engine.generate(prompt, num_beams=3, max_new_tokens=8)
    stop = next(
        text for token in plain.token_ids[2:] if (text := tokenizer.decode([token])).isascii() and text.isalpha()
    )
    options = {"num_beams": 3, "max_new_tokens": 8, "stop_strings": stop, "length_penalty": 0.0}
    found = engine.generate(prompt, **options)
    assert [found.token_ids] == stock(model, prompt, **options, tokenizer=tokenizer)
    assert found.finish_reason == "stop"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_beams": 0}, "from 1 to 256"),
        ({"num_beams": 2, "num_return_sequences": 3}, "above num_beams=2"),
        ({"num_beams": 2, "regex": "a+"}, "regex does not work with a beam search"),
        ({"length_penalty": 2.0}, "only to a beam search"),
        ({"num_beams": 2, "early_stopping": "soon"}, '"never"'),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(regraft.RequestError, match=cause):
        shared_engine("llama").generate(ids(3), **options)


def test_a_search_streams_one_piece_and_its_processors_errors_reach_its_caller():
    engine = shared_engine("llama")
    (piece,) = engine.stream(ids(3), num_beams=2, max_new_tokens=4)
    assert [piece.token_ids] == stock(shared_model("llama"), ids(3), num_beams=2, max_new_tokens=4)
    with pytest.raises(ZeroDivisionError):
        engine.generate(ids(3), num_beams=2, logits_processor=lambda row, scores: scores + 1 // (5 - row.shape[1]))
    assert_idle(engine)


@functools.cache
def patched(model_type):
    return regraft.patch(copy.deepcopy(shared_model(model_type)), max_requests=8)


def only_two_outputs(batch, row):
    return [7 + batch, 30] if len(row) == 22 else [9]


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        *(("llama", seed) for seed in range(5)),
        ("granitemoehybrid", {"num_beams": 3}),
        ("llama", {"num_beams": 3, "prefix_allowed_tokens_fn": only_two_outputs}),
    ],
)
def test_under_patch(model_type, options):
    engine, options = patched(model_type), random_options(options) if isinstance(options, int) else options
    rows = torch.tensor([[0] * (22 - len(each)) + each for each in PROMPTS])
    options = options | {"attention_mask": (rows != 0).long(), "max_new_tokens": 9, "num_return_sequences": 2}
    steps = engine.stats.steps
    assert torch.equal(engine.model.generate(rows, **options), shared_model(model_type).generate(rows, **options))
    assert engine.stats.steps > steps
    options |= {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    actual, expected = engine.model.generate(rows, **options), shared_model(model_type).generate(rows, **options)
    assert (type(actual), actual.keys()) == (type(expected), expected.keys())
    # Beams that only fill a place tie, and are in any order.
    names = ["sequences", "sequences_scores"]
    for name in names if "prefix_allowed_tokens_fn" in options else [*names, "beam_indices", "scores", "logits"]:
        torch.testing.assert_close(actual[name], expected[name], rtol=0, atol=TOLERANCE)
    assert_idle(engine)
