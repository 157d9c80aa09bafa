"""Whatever stands around a `forward` or in its place: adapters and quantisation apply, or the engine says why not."""

import copy
import functools
import gc
import types
import weakref

import accelerate
import peft
import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask
from transformers.models.llama import modeling_llama

import regraft
from regraft.adapter.paged_model import PagedModel
from tests.conform import TOLERANCE, deviation
from tests.engine.harness import GREEDY, assert_matches, assert_scores_match, either_mode, ids, paged
from tests.zoo import tiny_model

KEPT = {}


def llama():
    return tiny_model("llama", num_hidden_layers=2)


def closure(module):
    forward = module.forward
    module.forward = lambda *args, **kwargs: forward(*args, **kwargs)


def method(module):
    forward = type(module).forward
    module.forward = types.MethodType(lambda self, *args, **kwargs: forward(self, *args, **kwargs), module)


def notebook_cell(module):
    exec("old = module.forward\nmodule.forward = lambda *a, **k: old(*a, **k)", {"module": module})


def mixed_precision(module):
    """What `Accelerator.prepare` does."""
    module.forward = types.MethodType(torch.autocast("cpu")(module.forward.__func__), module)
    module.forward = types.MethodType(accelerate.utils.convert_outputs_to_fp32(module.forward.__func__), module)


def accelerate_hook(module):
    accelerate.hooks.add_hook_to_module(module, accelerate.hooks.ModelHook())


def everywhere(wrap):
    def wrap_all(model):
        for module in model.modules():
            wrap(module)

    return wrap_all


WRAPPERS = {
    "a closure": closure,
    "a notebook's globals": notebook_cell,
    "mixed precision": mixed_precision,
    "torch.compile": lambda model: setattr(model, "forward", torch.compile(model.forward)),
    "methods everywhere": everywhere(method),
    "accelerate's hooks everywhere": everywhere(accelerate_hook),
}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    model, folder = llama(), tmp_path_factory.mktemp("adapter")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, modules_to_save=["lm_head"])
    model = peft.get_peft_model(model, config)
    model.lm_head.modules_to_save["default"].weight.data.neg_()
    model.save_pretrained(folder)
    return model, folder


@pytest.fixture(scope="module")
def quantized_scores():
    return paged(llama(), quantization="int8").score(ids(20)).logprobs


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_adapters_and_quantisation_apply_under_a_wrapper(wrapper, tuned, quantized_scores):
    WRAPPERS[wrapper](model := llama())
    engine = paged(model)
    engine.load_adapter(tuned[1], "tuned")
    assert_matches(engine, llama())
    assert deviation(tuned[0], ids(9), engine.generate(ids(9), adapter="tuned", max_new_tokens=4, **GREEDY)) < TOLERANCE
    assert paged(model, quantization="int8").score(ids(20)).logprobs == pytest.approx(quantized_scores, abs=1e-3)


def test_old_packed_weights_are_freed_under_a_wrapper():
    closure(model := llama())
    engine = paged(model)
    old = weakref.ref(engine._loop.stepper.prepared.model.module.lm_head.operation.weight)
    gc.disable()
    try:
        engine.refresh()
        assert old() is None
    finally:
        gc.enable()


class Around(nn.Module):
    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, x):
        return self.function(self.inner(x))


class ThroughAGlobal(Around):
    def forward(self, x):
        return KEPT["mlp"](x)


def test_code_that_leads_back_to_the_users_modules_is_right_or_refused(tuned, monkeypatch):
    model = llama()
    monkeypatch.setitem(KEPT, "mlp", model.model.layers[0].mlp)
    model.model.layers[0].mlp = ThroughAGlobal(KEPT["mlp"], None)
    assert_matches(paged(model), model)
    with pytest.raises(regraft.UnsupportedModelError, match=r"reaches model\.layers\.0\.mlp\.inner\.gate_proj"):
        paged(model, quantization="int8")


def shifted(distance, y):
    return y + functional.pad(y, (0, 0, distance, 0))[:, :-distance]


@pytest.mark.parametrize(
    "function",
    [
        functools.partial(shifted, 16),
        functools.partial(shifted, 400),
        lambda y: torch.cat([y[:, :100], -y[:, 100:]], 1),
    ],
)
def test_a_module_that_mixes_distant_tokens_is_not_packed(function):
    model = llama()
    model.model.layers[1].mlp = Around(model.model.layers[1].mlp, function)
    with pytest.warns(UserWarning, match="distant tokens"):
        engine = regraft.wrap(model)
    assert_scores_match(engine, model, ids(450))


@pytest.mark.parametrize("model_type", ["jamba", "deepseek_v3", "lfm2", "minimax", "llama4_text"])
def test_a_module_that_keeps_to_its_rows_stays_paged(model_type):
    model = tiny_model(model_type)
    model.lm_head = Around(model.lm_head, torch.tanh)
    assert paged(model).report.mode == "paged"


@pytest.mark.parametrize("model_type", ["llama", "granitemoe", "gpt_oss", "jamba", "qwen3_next"])
def test_a_stock_model_is_spared_the_long_step(model_type, monkeypatch):
    """That step would double the time in which a real MoE model loads."""
    long_steps = []
    monkeypatch.setattr(PagedModel, "require_independent_rows", lambda *args: long_steps.append(args))
    model = tiny_model(model_type)
    paged(model)
    assert not long_steps
    model.lm_head = Around(model.lm_head, torch.tanh)
    paged(model)
    assert long_steps


def test_a_patched_linear_class_is_obeyed(monkeypatch):
    model, forward = llama(), nn.Linear.forward
    engine = paged(model), either_mode(model)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: forward(self, x.clamp(-1, 1)))
    with pytest.raises(regraft.UnsupportedModelError, match="on the engine's linears differs"):
        engine[0].generate([5])
    with pytest.warns(UserWarning, match="on the engine's linears differs"):
        assert_matches(engine[1], model)


def test_an_attention_function_of_the_users_is_obeyed(monkeypatch):
    def sharper(module, query, *args, **kwargs):
        return modeling_llama.eager_attention_forward(module, 2 * query, *args, **kwargs)

    monkeypatch.setitem(AttentionInterface._global_mapping, "sharper", sharper)
    monkeypatch.setitem(AttentionMaskInterface._global_mapping, "sharper", eager_mask)
    engine = paged(model := llama()), either_mode(model)
    model.set_attn_implementation("sharper")
    with pytest.warns(UserWarning, match="registered as 'sharper'"):
        assert_matches(engine[1], model)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_pefts_lora_on_experts(backend):
    base = tiny_model("qwen3_moe", num_hidden_layers=2)
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj", "mlp.gate.weight"]
    config = peft.LoraConfig(r=4, init_lora_weights=False, target_modules=["q_proj"], target_parameters=targets)
    model = peft.get_peft_model(copy.deepcopy(base), config).eval()
    state, engine = copy.deepcopy(model.state_dict()), paged(model, backend=backend)
    assert_matches(engine, model)
    with model.disable_adapter():
        assert_matches(engine, base)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


class ReadsTheWeight(Around):
    def forward(self, x):
        return x * self.inner.weight


def test_an_adapter_that_would_not_apply_is_refused(tmp_path):
    model = llama()
    model.model.norm = ReadsTheWeight(model.model.norm, None)
    saved = peft.get_peft_model(
        copy.deepcopy(model), peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["inner"])
    )
    saved.base_model.model.model.norm.inner.modules_to_save["default"].weight.data.neg_()
    saved.save_pretrained(tmp_path)
    engine = paged(model)
    with pytest.raises(regraft.UnsupportedModelError, match="With the adapter 'norm'"):
        engine.load_adapter(tmp_path, "norm")
    assert_matches(engine, model)


def test_code_that_tells_a_module_from_its_copy(monkeypatch):
    model, forward = llama(), modeling_llama.LlamaMLP.forward
    ablated = model.model.layers[1].mlp
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: forward(self, x) * (self is not ablated))
    with pytest.warns(UserWarning, match="tells its modules from copies"):
        engine = regraft.wrap(model.train())
    with model.model.norm.register_forward_hook(lambda module, args, out: -out):
        assert_matches(engine, model)
    assert all(module.training for module in model.modules())
    with pytest.raises(regraft.UnsupportedModelError, match="cannot take adapters or quantization"):
        regraft.wrap(model, quantization="int8")


class Experiment:
    def __init__(self, module):
        self.inner, self.gain, self.records = module.forward, 1.0, []
        module.forward = self.forward

    def forward(self, x):
        return self.inner(x) * self.gain


def test_a_wrapper_shares_its_state_with_hooks_and_its_records_are_no_change():
    experiment = Experiment((model := llama()).model.layers[1].mlp)
    engine = paged(model)
    experiment.records.append("a result")
    assert_matches(engine, model)
    assert engine._loop.lifecycle.builds == 1
    with model.model.layers[0].register_forward_pre_hook(lambda *args: setattr(experiment, "gain", -2.0)):
        assert_matches(engine, model)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_torchscript_modules():
    model = llama()
    model.model.norm = torch.jit.trace(model.model.norm, torch.ones(1, 2, 64))
    model.model.layers[0].mlp.act_fn = torch.jit.script(nn.GELU())
    assert_matches(either_mode(model), model)


def test_a_merged_adapter_that_is_disabled_stays_merged_for_the_user():
    config = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False, use_dora=True)
    model = peft.get_peft_model(llama(), config).eval()
    model.merge_adapter()
    with model.disable_adapter():
        assert_matches(paged(model), llama())
    model.unmerge_adapter()
    with model.disable_adapter():
        assert_matches(paged(llama()), model)


def test_what_is_set_on_pefts_own_model_does_nothing_or_is_refused(tuned):
    engine = paged(model := copy.deepcopy(tuned[0]))
    closure(model)
    assert_matches(engine, model)
    with model.register_forward_hook(print), pytest.raises(regraft.UnsupportedModelError, match="get_base_model"):
        engine.generate([5])
    forward = model.forward
    model.forward = lambda input_ids: forward(input_ids.flip(1))
    with pytest.raises(regraft.UnsupportedModelError, match="changes its output"):
        engine.generate([5])
