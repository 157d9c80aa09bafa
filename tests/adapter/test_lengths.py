"""How long a sequence may be, and that each request has its own rotary frequencies."""

import pytest
import torch
import transformers

import regraft
from tests.conform import TOLERANCE
from tests.engine.harness import (
    GREEDY,
    all_logprobs,
    assert_feature_matters,
    assert_matches,
    assert_scores_match,
    gap,
    ids,
    paged,
    shared_model,
)
from tests.zoo import tiny_model

YARN = {"factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 1e4}


@pytest.mark.parametrize("declared", [32, 128])
@pytest.mark.parametrize(("field", "kind"), [("rope_parameters", "rope_type"), ("rope_scaling", "type")])
def test_the_factor_of_yarn_applies_once(declared, field, kind):
    model = tiny_model("llama", max_position_embeddings=declared, **{field: {kind: "yarn", **YARN}})
    assert_feature_matters(model, shared_model("llama"))
    engine = paged(model)
    assert engine.max_length == 128
    assert_scores_match(engine, model, ids(128))
    completion = engine.generate(ids(125), **GREEDY)
    assert (len(completion.token_ids), completion.finish_reason) == (3, "length")
    with torch.no_grad():
        assert gap(engine.embed(ids(128), "last"), model.model(torch.tensor([ids(128)]))[0][:, 127]) < TOLERANCE


def test_overrides_extend_a_checkpoint(tmp_path):
    tiny_model("llama", max_position_embeddings=32).save_pretrained(tmp_path)
    rope = {"rope_type": "yarn", **YARN}
    engine = regraft.load(tmp_path, config_overrides={"rope_parameters": rope})
    assert engine.max_length == 128
    assert_scores_match(engine, tiny_model("llama", max_position_embeddings=32, rope_parameters=rope), ids(128))


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4},
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **YARN},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_other_fixed_scalings(rope):
    model = tiny_model("llama", rope_parameters=rope)
    assert_feature_matters(model, shared_model("llama"))
    assert_matches(paged(model), model, [ids(3), ids(90)])


def test_longrope_follows_the_length_of_each_request():
    def phi3(long_factor):
        factors = {"short_factor": [1.0] * 8, "long_factor": [long_factor] * 8}
        rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32, **factors}
        return tiny_model("phi3", original_max_position_embeddings=32, sliding_window=None, rope_parameters=rope)

    model = phi3(4.0)
    assert_feature_matters(model, phi3(1.0), length=33)
    engine, prompts = paged(model, page_size=4, max_batch_tokens=24), [ids(28), ids(5), ids(28) + ids(9), ids(32)]
    cold = engine.generate(prompts, max_new_tokens=12, **GREEDY)
    warm = engine.generate(prompts[0], max_new_tokens=12, **GREEDY)
    forked = engine.generate(ids(32), max_new_tokens=3, num_return_sequences=2, temperature=1, seed=0, logprobs=True)
    assert warm.cached_tokens == 24
    for completion in (*cold, warm, *forked):
        new = completion.token_ids
        steps = [all_logprobs(model, completion.prompt_token_ids + new[:at])[-1, new[at]] for at in range(len(new))]
        assert gap(completion.logprobs, steps) < TOLERANCE
    for length in (32, 33):
        assert_scores_match(engine, model, ids(length))


def test_dynamic_rope_equals_cached_generate_on_each_request_alone():
    def fresh():  # its frequencies remember the last sequence
        rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
        return tiny_model("llama", max_position_embeddings=16, rope_parameters=rope)

    assert_feature_matters(fresh(), shared_model("llama"))
    engine = paged(fresh(), page_size=4, max_batch_tokens=24)
    assert engine.max_length == 64
    prompts = [ids(40), ids(12), ids(40)[:25], ids(2), ids(40)]
    for prompt, completion in zip(prompts, engine.generate(prompts, max_new_tokens=10, **GREEDY), strict=True):
        stock = fresh().generate(
            torch.tensor([prompt]), max_new_tokens=10, output_logits=True, return_dict_in_generate=True
        )
        assert completion.token_ids == stock.sequences[0, len(prompt) :].tolist()
        assert gap(completion.logprobs, torch.cat(stock.logits).log_softmax(-1).amax(-1)) < TOLERANCE


def test_max_length_can_pass_the_trained_length_unless_positions_are_a_table():
    engine = paged(model := tiny_model("llama", max_position_embeddings=16), max_length=40)
    assert engine.max_length == 40
    assert_matches(engine, model)
    with pytest.raises(ValueError, match="512 positions; lower it"):
        paged(shared_model("gpt2"), max_length=513)


def test_a_prompt_of_65536_tokens():
    """With one layer, the last position needs only its own row of attention, so the reference is cheap."""
    length, rope = 1 << 16, {"rope_type": "yarn", **YARN, "original_max_position_embeddings": 1 << 14}
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "intermediate_size": 16}
    model, tokens = tiny_model("llama", max_position_embeddings=1 << 14, rope_parameters=rope, **sizes), ids(length)
    engine = paged(model, page_size=64)
    assert engine.max_length == length
    process, resident = pytest.importorskip("psutil").Process(), {}

    def note_memory(module, args):
        resident[engine.rows[0].position] = process.memory_info().rss

    with model.model.norm.register_forward_pre_hook(note_memory):
        actual = engine.embed(tokens, "last")
    assert max(resident.values()) - resident[512] < 64 << 20  # the cache is 8 MiB; one chunk's scores would be 128

    layer, cache = model.model.layers[0], transformers.DynamicCache()
    with torch.no_grad():
        hidden = layer.input_layernorm(model.model.embed_tokens(torch.tensor([tokens[:-1]])))
        keys, values = (each(hidden)[:, None] for each in (layer.self_attn.k_proj, layer.self_attn.v_proj))
        rotation = model.model.rotary_emb(hidden, torch.arange(length - 1)[None])
        cache.update(transformers.models.llama.modeling_llama.apply_rotary_pos_emb(keys, keys, *rotation)[1], values, 0)
        assert gap(actual, model.model(torch.tensor([tokens[-1:]]), cache=cache)[0][0]) < TOLERANCE
