"""A replayed step stops at a hooked module, calls the hook, and goes on."""

import collections

import pytest
import torch

from regraft.adapter.paged_model import PagedModel
from regraft.runtime.executor import Executor
from tests.adapter.test_updates import small, train, with_lora
from tests.engine.harness import GREEDY, assert_matches, gap, ids, paged
from tests.zoo import HIDDEN

DIRECTION = torch.linspace(-1, 1, HIDDEN)


def forbid_own_code(monkeypatch):
    monkeypatch.setattr(PagedModel, "forward", lambda *args: pytest.fail("the model's own code ran"))


def add_in_place(module, args, *output):
    (*args, *output)[-1].add_(DIRECTION)


def turn_back(module, args, kwargs):
    cos, sin = kwargs["position_embeddings"]
    return args, {"position_embeddings": None} | kwargs | {"position_embeddings": (cos, -sin)}  # in another order


def steering(model):
    first, last = model.model.layers
    return [
        first.register_forward_hook(lambda module, args, out: out + DIRECTION),
        last.self_attn.register_forward_hook(lambda module, args, out: (out[0].tanh(), *out[1:])),
        last.self_attn.register_forward_pre_hook(turn_back, with_kwargs=True),
    ]


def writing_in_place(model):
    """The norm's input is the residual too."""
    first, last = model.model.layers
    return [
        first.post_attention_layernorm.register_forward_pre_hook(add_in_place),
        last.mlp.register_forward_hook(add_in_place),
    ]


def at_both_ends(model):
    def negate(module, args, out):
        out.logits = -out.logits
        return out

    return [
        model.model.embed_tokens.register_forward_pre_hook(lambda module, args: args[0] // 2),
        model.lm_head.register_forward_hook(lambda module, args, out: out.roll(1, -1)),
        model.register_forward_hook(negate),
    ]


def routing(model):
    """Inside a mixture of experts, tensors have no axis for the batch, and some hold integers."""

    def other_experts(module, args, out):
        return out[0], out[1], (out[2] + 1) % 8

    return [model.model.layers[1].mlp.gate.register_forward_hook(other_experts)]


@pytest.mark.parametrize("attach", [steering, writing_in_place, at_both_ends, routing])
def test_hooks_that_change_tensors_are_replayed(attach, monkeypatch):
    engine = paged(model := small("qwen3_moe"), max_batch_tokens=11)
    before = assert_matches(engine, model)[1]
    handles = attach(model)
    assert gap(assert_matches(engine, model)[1].logprobs, before.logprobs) > 0.01
    assert engine.report.replayed
    forbid_own_code(monkeypatch)
    train(model)
    assert_matches(engine, model, tolerance=1e-4)
    for handle in handles:
        handle.remove()
    assert_matches(engine, model, tolerance=1e-4)
    attach(model)
    assert_matches(engine, model, tolerance=1e-4)


def test_a_hook_keeps_what_it_sees_in_the_models_own_form():
    engine, seen = paged(model := small("qwen3_moe").bfloat16()), collections.defaultdict(list)

    def keep(module, args, out):
        module.last_output = out
        seen[module].append((engine.rows, out))

    router, norm = model.model.layers[1].mlp.gate, model.model.layers[0].self_attn.q_norm
    with router.register_forward_hook(keep), norm.register_forward_hook(keep):
        completion = engine.generate(ids(5), max_new_tokens=4, ignore_eos=True, **GREEDY)
        assert engine.report.replayed
        assert [[row.position for row in rows] for rows, _ in seen[router]] == [[0, 1, 2, 3, 4], [5], [6], [7]]
        model(torch.tensor([ids(5) + completion.token_ids[:-1]]))
    (*logits, expected), (*queries, expected_queries) = (
        [out[0] for _, out in seen[router]],
        [out for _, out in seen[norm]],
    )
    assert {each.dtype for each in queries} == {torch.bfloat16}
    assert gap(torch.cat(queries, 1), expected_queries) < 0.1
    assert gap(torch.cat(logits), expected) < 0.1 * expected.std()


def set_a_field(layer):
    layer.post_attention_layernorm.variance_epsilon = 5.0


def write_to_a_weight(layer):
    layer.post_attention_layernorm.weight.data.fill_(3)


def update_a_dict(layer):
    layer.mlp.down_proj.scaling["default"] = 9.0


def write_to_a_packed_matrix(layer):
    layer.mlp.down_proj.base_layer.weight.data[:8].fill_(0.1)


@pytest.mark.parametrize("change", [set_a_field, write_to_a_weight, update_a_dict, write_to_a_packed_matrix])
def test_a_hook_that_changes_the_model_in_a_replayed_step(change):
    model = with_lora(small("llama", num_hidden_layers=1), init_lora_weights=False)
    engine, layer, armed = paged(model), model.get_base_model().model.layers[0], []
    layer.register_forward_pre_hook(lambda module, args: change(module) if armed else None)
    assert_matches(engine, model)
    assert engine.report.replayed
    armed.append(True)
    assert_matches(engine, model, tolerance=1e-4)
    assert "changes the model" in engine.report.replay_reason


def test_a_hook_that_sets_the_config():
    engine = paged(model := small("granite", num_hidden_layers=1))
    model.model.norm.register_forward_pre_hook(lambda *args: setattr(model.config, "logits_scaling", 0.25))
    assert_matches(engine, model)


def test_a_hook_that_writes_to_what_an_earlier_hook_kept():
    engine, kept = paged(model := small("llama")), []
    layer = model.model.layers[0]
    layer.post_attention_layernorm.register_forward_pre_hook(lambda module, args: kept.append(args[0]))
    layer.mlp.register_forward_hook(lambda module, args, out: add_in_place(module, [kept.pop()]))
    assert_matches(engine, model)
    assert "an earlier hook" in engine.report.replay_reason


def test_training_under_an_open_stream_is_no_hooks_doing():
    engine = paged(model := small("llama"))
    model.model.layers[0].register_forward_hook(lambda module, args, out: out + DIRECTION)
    stream = engine.stream(ids(5), max_new_tokens=4, ignore_eos=True)
    next(stream)
    train(model)
    list(stream)
    assert_matches(engine, model)
    assert engine.report.replayed


def test_a_hook_that_returns_another_shape():
    engine = paged(model := small("llama"))
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: DIRECTION)
    assert_matches(engine, model)
    assert "another kind of thing" in engine.report.replay_reason


def test_a_hook_that_raises_in_a_replayed_step():
    engine, steps = paged(model := small("jamba")), iter(range(3))
    with model.model.layers[1].register_forward_hook(lambda *args: [None][next(steps) // 2]), pytest.raises(IndexError):
        engine.generate(ids(5), max_new_tokens=5, ignore_eos=True)
    assert_matches(engine, model)


def test_scoring_under_a_hook_records_nothing(monkeypatch):
    engine = paged(model := small("llama"), max_batch_tokens=8)
    monkeypatch.setattr(Executor, "_record", lambda *args: pytest.fail("it was recorded again"))
    with model.model.layers[0].register_forward_hook(lambda module, args, out: -out):
        assert engine.score(ids(30)).logprobs
