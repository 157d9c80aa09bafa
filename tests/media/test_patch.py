"""A patched `generate` with media or an encoder, against the stock one."""

import copy
import functools

import pytest
import torch

import regraft
from tests.conform import TOLERANCE
from tests.media.harness import request, shared_model
from tests.media_zoo import batched

TYPES = ["llava", "qwen3_vl", "gemma3", "paligemma", "qwen3_5", "qwen2_audio", "whisper", "t5", "bart"]


@functools.cache
def patched(model_type):
    return regraft.patch(copy.deepcopy(shared_model(model_type)))


def batch_of(model_type, seeds=(0, 1, 0)):
    requests = [request(model_type, seed, question) for question, seed in enumerate(seeds)]
    return batched(model_type, shared_model(model_type), requests)


def both(model_type, inputs, served=True, **options):
    engine, options = patched(model_type), {"max_new_tokens": 6} | options
    steps, actual = engine.stats.steps, engine.model.generate(**inputs, **options)
    expected = shared_model(model_type).generate(**inputs, **options)
    assert (engine.stats.steps > steps) == served
    assert type(actual) is type(expected)
    assert torch.equal(getattr(actual, "sequences", actual), getattr(expected, "sequences", expected))
    return actual, expected


@pytest.mark.parametrize("model_type", TYPES)
def test_a_padded_batch_greedy_and_with_beams(model_type):
    actual, expected = both(model_type, batch_of(model_type), return_dict_in_generate=True, output_logits=True)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=0, atol=TOLERANCE)
    both(model_type, batch_of(model_type, (2, 1)), num_beams=3, num_return_sequences=2)
    assert patched(model_type)._loop.lifecycle.builds == 1


@pytest.mark.parametrize("model_type", ["qwen3_vl", "paligemma", "t5"])
@pytest.mark.parametrize("num_beams", [1, 2])
def test_the_cache_that_is_returned(model_type, num_beams):
    outputs = both(model_type, batch_of(model_type), return_dict_in_generate=True, num_beams=num_beams)
    actual, expected = (getattr(each.cache, "self_attention_cache", each.cache).layers[-1].keys for each in outputs)
    assert actual.shape == expected.shape
    if num_beams == 1:  # the last beams tie, and are in any order
        torch.testing.assert_close(actual[:, :, -8:], expected[:, :, -8:], rtol=0, atol=TOLERANCE)


def test_a_source_that_is_padded_on_the_left_encoded_or_embedded():
    model, inputs = shared_model("bart"), batch_of("bart")
    both("bart", {name: value.flip(1) for name, value in inputs.items()})
    both("bart", inputs | {"decoder_input_ids": torch.tensor([[1, 9, 20]] * 3)})
    with torch.no_grad():
        mask = {"attention_mask": inputs["attention_mask"]}
        both("bart", mask | {"encoder_outputs": model.get_encoder()(**inputs)})
        both("bart", mask | {"inputs_embeds": model.get_input_embeddings()(inputs["input_ids"])})


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("t5", {"output_attentions": True, "return_dict_in_generate": True}),
        ("t5", {"output_hidden_states": True, "return_dict_in_generate": True}),
        ("t5", {"encoder_no_repeat_ngram_size": 1}),
        ("llava", {"output_hidden_states": True, "return_dict_in_generate": True}),
        ("llava", {"output_scores": True, "return_dict_in_generate": True, "eos_token_id": 5}),
        ("mllama", {}),
    ],
)
def test_what_is_not_served_goes_to_transformers(model_type, options):
    actual, expected = both(model_type, batch_of(model_type), served=False, **options)
    assert not options.get("return_dict_in_generate") or actual.keys() == expected.keys()


def test_bad_media_get_transformers_own_error():
    inputs = request("llava") | {"pixel_values": torch.zeros(2, 3, 16, 16)}
    with pytest.raises(ValueError, match="do not match"):
        patched("llava").model.generate(**inputs, max_new_tokens=2)
