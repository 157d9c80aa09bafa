import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import regraft
from regraft.adapter.rewrite.quantizing import count_quantized
from tests.adapter.packers import compressed_floats, save_packed
from tests.engine.harness import GREEDY, assert_idle, ids, outcome
from tests.runtime.mtp_checkpoints import assert_stock_proposals, save_with_heads, stock_heads, watch_proposals
from tests.zoo import tiny_model

TWO_LAYERS = {"num_hidden_layers": 2}
HYBRID = TWO_LAYERS | {"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": []}
SMALL_STEPS = {"page_size": 4, "max_batch_tokens": 24}
SAMPLED = {"temperature": 0.7, "seed": 1, "logprobs": True, "progress": False}


def heads_of(engine):
    return engine._loop.stepper._proposer._heads


def declare(model, **fields):
    """For transformers, which needs to be told what regraft finds in the tensors."""
    model = copy.deepcopy(model)
    vars(model.config).update(fields)
    return model


@pytest.mark.parametrize(
    ("model_type", "count", "overrides", "undeclared"),
    [
        ("deepseek_v3", 3, TWO_LAYERS | {"num_mtp_layers": 3}, {}),
        ("ernie4_5_moe", 1, TWO_LAYERS | {"num_mtp_layers": 1, "moe_layer_start_index": 0}, {}),
        ("mellum", 1, {"num_mtp_layers": 1}, {}),
        ("qwen3_next", 1, HYBRID, {"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"]}),
    ],
)
def test_proposals_are_those_of_transformers(model_type, count, overrides, undeclared, tmp_path, monkeypatch):
    """With prompts in chunks, shorter than the heads are many, forked, and parting at or near the end of a page."""
    model = save_with_heads(tmp_path, model_type, count, **overrides)
    engine = regraft.wrap(model, speculation="mtp", **SMALL_STEPS)
    seen = watch_proposals(engine, monkeypatch)
    engine.generate([ids(1), ids(36) + ids(3)], max_new_tokens=6, num_return_sequences=2, **SAMPLED)
    for shared in (36, 33):
        prompts = [ids(36)[:shared] + ids(5, seed) for seed in range(2)]
        assert 24 <= engine.generate(prompts, max_new_tokens=3, **GREEDY)[1].cached_tokens <= shared
    assert max(len(draft) for _, draft in seen) == count
    model = declare(model, **undeclared)
    assert_stock_proposals(model, stock_heads(model), seen)
    assert_idle(engine)
    assert not any(head.cache.pages_in_use for head in heads_of(engine))


@pytest.mark.parametrize(
    ("model_type", "count", "overrides"),
    [("glm4_moe", 2, TWO_LAYERS | {"num_mtp_layers": 2}), ("qwen3_next", 1, HYBRID)],
)
def test_good_heads_save_steps_and_change_no_output(model_type, count, overrides, tmp_path, monkeypatch):
    model = save_with_heads(tmp_path, model_type, count, gain=0.005, **overrides)
    plain = regraft.wrap(model, page_size=4)
    engine = regraft.wrap(model, speculation="mtp", cache_tokens=80, **SMALL_STEPS)
    assert engine.report.batch_invariant
    assert engine.options.speculation == "mtp"
    expected, actual = (each.generate([ids(9)], max_new_tokens=40, **GREEDY) for each in (plain, engine))
    assert outcome(actual) == outcome(expected)
    assert engine.stats.steps < 0.8 * plain.stats.steps
    prompts = [ids(1), ids(20), ids(22)]
    for sampling in (GREEDY, SAMPLED | {"num_return_sequences": 2}):
        expected, actual = (each.generate(prompts, max_new_tokens=30, **sampling) for each in (plain, engine))
        assert outcome(actual) == outcome(expected)
    assert 0 < engine.stats.accepted_tokens < engine.stats.proposed_tokens
    assert engine.stats.preemptions
    assert_idle(engine)


def test_proposals_after_acceptance_and_preemption(tmp_path, monkeypatch):
    model = save_with_heads(tmp_path, "glm4_moe", 2, gain=0.02, num_mtp_layers=2, **TWO_LAYERS)
    engine = regraft.wrap(model, speculation="mtp", cache_tokens=32, **SMALL_STEPS)
    seen = watch_proposals(engine, monkeypatch)
    engine.generate([ids(7), ids(9)], max_new_tokens=20, **GREEDY)
    assert engine.stats.preemptions
    assert 0 < engine.stats.accepted_tokens < engine.stats.proposed_tokens
    seen = [(tokens, draft) for tokens, draft in seen if draft]  # one that waits for room is asked again
    assert len({tokens[0] for tokens, _ in seen if len(tokens) > 22}) == 2
    assert_stock_proposals(model, stock_heads(model), seen)


def test_a_recurrent_model_reuses_a_prefix_that_ends_with_a_page(tmp_path):
    """A head's last row in that page reads a token of the next."""
    engine = regraft.wrap(save_with_heads(tmp_path, "qwen3_next", **HYBRID), speculation="mtp")
    completions = engine.generate([ids(48) + ids(20, seed) for seed in range(3)], max_new_tokens=2, **GREEDY)
    assert [each.cached_tokens for each in completions] == [0, 32, 32]


def test_quantised_heads(tmp_path, monkeypatch):
    model = save_with_heads(tmp_path, "glm4_moe", gain=0.001, **TWO_LAYERS)
    saved = load_file(tmp_path / "model.safetensors")

    def save(folder):
        model.config.save_pretrained(folder)
        save_file(saved, folder / "model.safetensors")

    monkeypatch.setattr(model, "save_pretrained", save)
    packed, plain = save_packed(model, tmp_path, compressed_floats("FP8_DYNAMIC", "float-quantized"))
    stored = regraft.load(packed, speculation="mtp")
    # transformers looks for heads only after the published number of layers.
    monkeypatch.setattr(type(model), "_keys_to_ignore_on_load_unexpected", [r"model\.layers\.2\."])
    reference = AutoModelForCausalLM.from_pretrained(plain)
    held = dict(heads_of(stored)[0].model.module.named_parameters())
    for name, expected in stock_heads(reference).layers.named_parameters(prefix="layers"):
        assert torch.equal(held[name].clone(), expected), name
    for engine in (stored, regraft.load(plain, speculation="mtp", quantization="int8")):
        assert count_quantized(heads_of(engine)[0].model.module.layers).total() == 10
        engine.generate(ids(9), max_new_tokens=20)
        assert engine.stats.accepted_tokens > 5


def test_heads_are_read_once_and_follow_the_models_weights(tmp_path, monkeypatch):
    model = save_with_heads(tmp_path, "glm4_moe", **TWO_LAYERS)
    engine, stock = regraft.wrap(model, speculation="mtp"), stock_heads(model)
    stock.layers = copy.deepcopy(stock.layers)
    (tmp_path / "model.safetensors").unlink()
    engine.refresh()
    seen = watch_proposals(engine, monkeypatch)
    for table in (model.lm_head.weight.data, model.model.embed_tokens.weight.data):
        table.copy_(table.flip(0))
    engine.generate(ids(9), max_new_tokens=4)
    assert_stock_proposals(model, stock, seen)


def test_heads_that_cannot_be_read_are_named(tmp_path):
    with pytest.raises(regraft.UnsupportedModelError, match="came from none"):
        regraft.wrap(tiny_model("llama"), speculation="mtp")
    model = save_with_heads(tmp_path, "glm4_moe", **TWO_LAYERS)
    tensors, projection = load_file(file := tmp_path / "model.safetensors"), "model.layers.2.eh_proj.weight"
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}
    for damaged, cause in [
        ({key: x for key, x in tensors.items() if ".layers.2." not in key}, "It has none"),
        ({key: x for key, x in tensors.items() if key != projection}, "lacks layers.0.eh_proj.weight"),
        (tensors | {projection: torch.zeros(3, 3)}, r"eh_proj.weight .* has shape \[3, 3\]"),
        (tensors | {"model.layers.2.eh_proj.bias": torch.zeros(64)}, "no place for .*eh_proj.bias"),
    ]:
        save_file(damaged, file)
        with pytest.raises(regraft.CheckpointError, match=f"Cannot read prediction heads .*{cause}"):
            regraft.wrap(model, speculation="mtp")
