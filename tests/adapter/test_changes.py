"""A wrapped model stays the user's: it can be trained, edited and hooked between calls."""

import collections
import copy
import random
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from transformers.integrations.neftune import neftune_post_forward_hook

import regraft
from regraft.adapter.changes.watch import ModelWatch
from regraft.adapter.rewrite.quantizing import Packer
from tests.adapter.edits import Steered
from tests.conform import TOLERANCE, deviation
from tests.engine.harness import (
    GREEDY,
    assert_feature_matters,
    assert_idle,
    assert_matches,
    assert_scores_match,
    either_mode,
    gap,
    ids,
    paged,
    shared_model,
    unpaged,
)
from tests.zoo import tiny_model

TEXT = torch.tensor([ids(20)])


@pytest.mark.parametrize("model_type", ["jamba", "gpt_neo", unpaged("bloom")])
def test_the_model_is_left_as_it_was(model_type):
    model = tiny_model(model_type, attention_dropout=0.5)
    logits, state, config = model(TEXT).logits, copy.deepcopy(model.state_dict()), model.config.to_dict()
    classes = [type(module) for module in model.modules()]
    engine = either_mode(model.train())
    for _ in range(2):
        assert_matches(engine, shared_model(model_type))  # with no dropout
    assert all(module.training for module in model.modules())
    assert [type(module) for module in model.modules()] == classes
    assert (model.config.to_dict(), model.config._attn_implementation) == (config, "eager")
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    outputs = model.eval()(TEXT, labels=TEXT)
    assert torch.equal(outputs.logits, logits)
    outputs.loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def fused_step(model):
    model(TEXT, labels=TEXT).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.01, fused=True).step()


def replace_parameter(model):
    model.lm_head.weight = nn.Parameter(-model.lm_head.weight.detach())


def replace_module(model):
    model.model.layers[0].mlp = nn.Identity()


@torch.no_grad()
def write_in_place(model):
    model.model.layers[0].self_attn.k_proj.weight.mul_(2)


CHANGES = {
    "a fused step": fused_step,
    "load_state_dict": lambda model: model.load_state_dict(tiny_model("llama", seed=1).state_dict()),
    "a round trip through bfloat16": lambda model: model.model.layers[0].self_attn.q_proj.bfloat16().float(),
    "a replaced parameter": replace_parameter,
    "a replaced module": replace_module,
    "a write in place": write_in_place,
    "a setting": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    "rotary frequencies": lambda model: model.model.rotary_emb.inv_freq.mul_(0.25),
    "the config": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "a larger vocabulary": lambda model: model.resize_token_embeddings(600),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_next_call_matches_the_changed_model(change):
    engine = paged(model := tiny_model("llama"), page_size=4)
    stale = assert_matches(engine, model)[1]
    CHANGES[change](model)
    assert deviation(model, ids(29), stale) > 2e-4
    assert assert_matches(engine, model, tolerance=1e-4)[1].cached_tokens == 0


def test_a_pruned_weight_follows_its_original():
    model = tiny_model("llama")
    linear = prune.l1_unstructured(model.model.layers[0].mlp.up_proj, "weight", 0.5)
    engine = paged(model)
    with torch.no_grad():
        linear.weight_orig.neg_()
    assert_matches(engine, model)


def test_training_can_diverge_and_be_rolled_back():
    engine = either_mode(model := tiny_model("llama"))
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.fill_(torch.nan)
    with warnings.catch_warnings(action="ignore"), pytest.raises(FloatingPointError, match="check its weights"):
        engine.generate([5])
    model.load_state_dict(shared_model("llama").state_dict())
    assert_matches(engine, model)
    assert engine.report.mode == "paged"


def test_another_dtype():
    engine = paged(model := tiny_model("llama"))
    before = engine.score(ids(20)).logprobs
    model.to(torch.bfloat16)
    assert engine.score(ids(20)).logprobs == paged(model).score(ids(20)).logprobs != before


def test_a_frozen_engine_takes_up_changes_on_refresh_and_hooks_at_once():
    engine = paged(model := tiny_model("llama"), frozen=True)
    model.model.layers[0].mlp.up_proj.weight.data.neg_()
    assert_matches(engine, shared_model("llama"))
    engine.refresh()
    assert_matches(engine, model)
    assert engine._loop.lifecycle.builds == 1
    with model.model.norm.register_forward_hook(lambda module, args, out: -out):
        assert_matches(engine, model)


def test_a_change_to_any_one_element_is_found():
    model, choices = tiny_model("jamba").bfloat16(), random.Random(0)
    for tensor in model.state_dict().values():
        watch, bits = ModelWatch(model), tensor.view(torch.int16).view(-1)
        assert not watch.changes()
        bits.numpy()[choices.randrange(len(bits))] ^= 1
        assert watch.changes()


def test_weights_made_under_inference_mode():
    with torch.inference_mode():
        engine = paged(model := tiny_model("llama"))
        model.load_state_dict(tiny_model("llama", seed=1).state_dict())
        assert_matches(engine, model)


@pytest.mark.parametrize("undone", [False, True])
def test_a_write_during_a_rebuild(monkeypatch, undone):
    engine, pack = paged(model := tiny_model("llama")), Packer.pack
    first, last = (model.model.layers[index].mlp.up_proj.weight for index in (0, -1))

    def pack_and_write(packer, module, *arguments):
        packed = pack(packer, module, *arguments)
        if module.weight is first:
            first.data.neg_(), last.data.neg_()
        return packed

    with monkeypatch.context() as patches:
        patches.setattr(Packer, "pack", pack_and_write)
        engine.refresh()
    if undone:
        first.data.neg_(), last.data.neg_()
    assert_matches(engine, model)


def test_writes_all_through_a_build_are_not_taken_for_the_models_own():
    watch = ModelWatch(model := tiny_model("llama"))
    model.lm_head.weight.data.add_(1)
    watch.settle(lambda: model.lm_head.weight.data.add_(1))
    assert watch.changes()


def test_weights_whose_memory_is_freed_are_refused_and_not_read():
    engine = paged(model := tiny_model("llama"))
    weight = model.lm_head.weight
    values = weight.detach().clone()
    weight.untyped_storage().resize_(0)
    with pytest.raises(regraft.UnsupportedModelError, match=r"lm_head\.weight has been freed"):
        engine.generate([5])
    weight.untyped_storage().resize_(values.nbytes)
    weight.data.copy_(values)
    assert_matches(engine, model)


@pytest.mark.parametrize("model_type", ["jamba", "gpt_oss", "gpt2", "gemma3n_text", "qwen3_next"])
def test_memory_that_moves_under_a_stream(model_type):
    engine = paged(model := tiny_model(model_type))
    expected = engine.generate(ids(20), max_new_tokens=6, **GREEDY)
    stream = engine.stream(ids(20), max_new_tokens=6, temperature=0, logprobs=True)
    next(stream)
    for tensor in (*model.parameters(), *model.buffers()):  # as `share_memory` does, with the old memory spoilt
        old, tensor.data = tensor.data, tensor.data.clone()
        old.fill_(7)
    assert gap(list(stream)[-1].completion.logprobs, expected.logprobs) < TOLERANCE


class Counting(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.shapes = inner, []

    def forward(self, x):
        self.shapes.append(x.shape)
        return self.inner(x)


def test_what_a_model_or_its_hooks_note_down_is_no_change():
    model = tiny_model("llama")
    mlp = model.model.layers[0].mlp = Counting(model.model.layers[0].mlp)
    mlp.register_forward_hook(lambda module, args, out: setattr(module, "last_output", out))
    mlp.outputs = []
    mlp.register_forward_hook(lambda module, args, out: module.outputs.append(out))
    engine = paged(model)
    for _ in range(3):
        assert_matches(engine, model)
    assert engine._loop.lifecycle.builds == 1


def test_data_that_changed_under_a_hook_still_counts_when_the_hook_is_gone():
    model = tiny_model("llama", num_hidden_layers=2)
    steered = model.model.norm = Steered(model.model.norm)
    engine = paged(model)
    with steered.register_forward_hook(lambda *args: None):
        assert_matches(engine, model)
        steered.vector.add_(torch.linspace(-1, 1, 64))
        assert_matches(engine, model)
    assert_matches(engine, model)


def test_what_a_hook_sets_anywhere_reaches_the_forward_pass():
    engine = paged(model := tiny_model("llama", num_hidden_layers=2))
    layer, linear = model.model.layers[1], model.model.layers[0].mlp.down_proj
    with (
        layer.register_forward_pre_hook(lambda *args: setattr(layer.input_layernorm, "variance_epsilon", 5.0)),
        layer.register_forward_hook(lambda *args: setattr(layer.input_layernorm, "variance_epsilon", 1e-6)),
        linear.register_forward_pre_hook(lambda *args: setattr(linear.weight, "data", -linear.weight.data)),
        linear.register_forward_hook(lambda *args: setattr(linear.weight, "data", -linear.weight.data)),
    ):
        assert_matches(engine, model)
    assert_matches(engine, model)


def test_a_hook_finds_its_module_in_eval_mode():
    model = tiny_model("llama").train()
    model.model.embed_tokens.neftune_noise_alpha = 5.0
    model.model.embed_tokens.register_forward_hook(neftune_post_forward_hook)
    assert_matches(paged(model), shared_model("llama"))
    assert model.model.embed_tokens.training


def test_a_write_to_the_weights_of_a_loaded_engine_is_refused(tmp_path):
    tiny_model("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    model = regraft.load(tmp_path, backend="cpu").model
    for module in (model.lm_head, model.model.embed_tokens):
        with pytest.raises(RuntimeError, match="cannot be changed"):
            module.weight.data[3].zero_()
        with pytest.raises(RuntimeError, match="cannot be changed"):
            module.weight.data = torch.zeros(module.weight.shape)
        with pytest.raises(RuntimeError, match="cannot be changed"):
            module.weight = nn.Parameter(torch.zeros(module.weight.shape))


def test_using_the_model_is_no_change():
    engine = paged(model := tiny_model("llama"), page_size=4)
    assert_matches(engine, model)
    model.train()(TEXT, labels=TEXT).loss.backward()
    model.eval().generate(TEXT, max_new_tokens=2)
    fused_step(tiny_model("llama"))
    assert assert_matches(engine, model)[1].cached_tokens == 28


@pytest.mark.parametrize("model_type", ["llama", "jamba", "mpt", unpaged("bloom")])
def test_hooks_apply_from_the_next_call_until_they_are_removed(model_type):
    engine = either_mode(model := tiny_model(model_type), page_size=4, max_batch_tokens=11)
    replayed = engine.report.replayed
    assert_matches(engine, model)
    linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
    with (
        linears[0].register_forward_hook(lambda module, args, out: out + module.weight[0, 0].sign()),
        linears[-2].register_forward_pre_hook(lambda module, args, kwargs: ((2 * args[0],), kwargs), with_kwargs=True),
    ):
        assert_feature_matters(model, shared_model(model_type))
        for _ in range(2):
            assert assert_matches(engine, model)[1].cached_tokens == 0
        assert engine.report.replayed == replayed
    assert_matches(engine, model)
    assert engine.report.replayed == replayed


@pytest.mark.parametrize("model_type", ["llama", unpaged("bloom")])
def test_a_hook_knows_whose_rows_it_sees_and_never_sees_a_probe(model_type):
    model, prompts = tiny_model(model_type), [ids(30), ids(4)]
    seen = collections.defaultdict(dict)

    def keep(module, args, out):
        for row, values in zip(engine.rows, out[0], strict=True):
            seen[module][row] = values

    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    with embedding.register_forward_hook(keep), head.register_forward_hook(keep):
        engine = either_mode(model, max_batch_tokens=11)
        engine.refresh()
        assert not seen
        completions = engine.generate(prompts, max_new_tokens=3, **GREEDY)
    assert engine.rows == []
    assert len(seen[embedding]) == 30 + 4 + 2 * 2
    for index, completion in enumerate(completions):
        tokens = torch.tensor(prompts[index] + completion.token_ids[:-1])
        assert gap(torch.stack([seen[embedding][index, at] for at in range(len(tokens))]), embedding(tokens)) == 0
        logits = model(tokens[None]).logits[0]
        assert (
            max(gap(values, logits[row.position]) for row, values in seen[head].items() if row[0] == index) < TOLERANCE
        )


def test_a_hook_on_a_module_that_a_kernel_absorbs_is_obeyed():
    model_type, name = "deepseek_v3", "model.layers.1.self_attn.kv_b_proj"
    engine, strict = regraft.wrap(model := tiny_model(model_type)), paged(model)
    with model.get_submodule(name).register_forward_hook(lambda module, args, out: out.tanh()):
        assert_feature_matters(model, shared_model(model_type))
        with pytest.warns(UserWarning, match=f"{name} has a hook"):
            assert_scores_match(engine, model, ids(20))
        with pytest.raises(regraft.UnsupportedModelError, match=f"{name} has a hook"):
            strict.generate([5])
    for each in (engine, strict):
        assert_matches(each, model)
        assert each.report.mode == "paged"


def test_global_hooks_meet_the_users_modules_and_never_a_probe():
    model, calls = shared_model("llama"), []
    target, kinds = model.model.layers[1].mlp, set(map(type, model.modules()))

    def double(module, args, out):
        calls.extend([module] if type(module) in kinds else [])
        return 2 * out if module is target else None

    with nn.modules.module.register_module_forward_hook(double):
        engine = paged(model)
        assert not calls
        stale = assert_matches(engine, model)[1]
    assert set(calls) <= set(model.modules())
    assert deviation(model, ids(29), stale) > 10 * TOLERANCE
    assert_matches(engine, model)


def test_a_hook_that_raises_or_calls_the_engine_leaves_it_usable():
    engine = paged(model := tiny_model("jamba"))
    with (
        model.model.layers[2].register_forward_hook(lambda *args: engine.generate([1])),
        pytest.raises(RuntimeError, match="Use a second engine"),
    ):
        engine.generate(ids(5))
    assert_idle(engine)
    assert_matches(engine, model)
