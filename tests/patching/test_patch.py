"""What patching does to the model object."""

import copy
import gc
import inspect
import pickle
import weakref

import peft
import pytest
import torch
import transformers

import regraft
from tests.zoo import tiny_model

IDS = torch.tensor([[5, 6, 7, 8]])


@pytest.fixture
def model():
    return tiny_model("llama", num_hidden_layers=1)


def output(model):
    return model.generate(IDS, max_new_tokens=6).tolist()


def test_unpatch_leaves_the_model_as_it_was(model):
    fields, signature, expected = set(vars(model)), inspect.signature(model.generate), output(model)
    engine = regraft.patch(model)
    assert inspect.signature(model.generate) == signature
    assert output(model) == expected
    assert engine.stats.generated_tokens == 6
    regraft.unpatch(model)
    regraft.unpatch(model)
    assert (set(vars(model)), engine.model, output(model)) == (fields, None, expected)


def test_patching_twice(model):
    first = regraft.patch(model)
    assert regraft.patch(model) is first
    with pytest.raises(TypeError, match="page_size"):
        regraft.patch(model, pagesize=8)
    second = regraft.patch(model, page_size=8)
    output(model)
    assert (first.model, second.stats.generated_tokens) == (None, 6)
    regraft.unpatch(model)
    assert "generate" not in vars(model)


def test_closing_the_engine_ends_the_patch(model):
    with regraft.patch(model) as engine:
        expected = output(model)
    assert output(model) == expected
    assert regraft.patch(model) is not engine


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_a_model_of_its_own(model, duplicate):
    engine = regraft.patch(model)
    other = duplicate(model)
    other.lm_head.weight.data.neg_()
    expected = output(other)
    assert engine.stats.generated_tokens == 0
    assert output(model) != expected
    assert b"regraft" not in pickle.dumps(model)
    own = regraft.patch(other)
    assert (output(other), own.stats.generated_tokens) == (expected, 6)


def test_save_pretrained(model, tmp_path):
    regraft.patch(model)
    model.save_pretrained(tmp_path)
    assert output(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)) == output(model)


def test_generate_follows_training(model):
    regraft.patch(model)
    before = output(model)
    model.train()(IDS, labels=IDS).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()
    assert before != output(model) == output(copy.deepcopy(model).eval())
    assert model.training


def test_a_peft_model(model):
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False, lora_alpha=64)
    base, model = output(model), peft.get_peft_model(model, config).eval()
    adapted = output(model)
    engine = regraft.patch(model)
    assert output(model) == adapted != base
    with model.disable_adapter():
        assert output(model) == base
    assert engine.stats.generated_tokens == 12
    mixed = model.generate(IDS.repeat(2, 1), max_new_tokens=6, adapter_names=["default", "__base__"])
    assert mixed.tolist() == adapted + base
    regraft.unpatch(model)
    assert engine.model is None


@pytest.mark.parametrize(
    ("kind", "fields", "served"),
    [
        ("Lora", {"init_lora_weights": False, "lora_alpha": 64}, True),
        ("Lora", {"init_lora_weights": False, "lora_alpha": 64, "alora_invocation_tokens": [7, 8]}, False),
        ("PromptTuning", {"num_virtual_tokens": 4}, False),
        ("PrefixTuning", {"num_virtual_tokens": 4}, False),
    ],
)
def test_peft_added_after_patch(model, kind, fields, served, caplog):
    def adapted(base):
        torch.manual_seed(0)
        return peft.get_peft_model(base, getattr(peft, f"{kind}Config")(task_type="CAUSAL_LM", **fields)).eval()

    plain, expected = output(model), output(adapted(copy.deepcopy(model)))
    engine = regraft.patch(model)
    model = adapted(model)
    assert output(model) == expected != plain
    assert (engine.stats.generated_tokens, "leaves this call" in caplog.text) == (6 * served, not served)
    if not served:
        with pytest.raises(regraft.UnsupportedModelError, match="changes the model's inputs"):
            regraft.patch(model)
    regraft.unpatch(model)
    assert engine.model is None


def test_a_patched_peft_model_gains_an_adapter_that_is_not_served(model, caplog):
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    regraft.patch(model)
    expected = output(model)
    model.add_adapter("other", peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[7, 8]))
    assert output(model) == expected
    assert "adapter that changes its inputs" in caplog.text


def test_parameters_that_are_empty_until_gathered(model, caplog):
    """As DeepSpeed's ZeRO-3 leaves them."""
    expected, norm = output(model), model.model.norm
    whole, norm.weight.ds_numel, norm.weight.data = norm.weight.data, norm.weight.numel(), torch.empty(0)
    engine = regraft.patch(model)

    def fetch(*args):
        norm.weight.data = whole

    fetch.__module__ = "deepspeed.utils.nvtx"
    norm.register_forward_pre_hook(fetch)
    assert (output(model), engine.stats.generated_tokens) == (expected, 0)
    assert "parameters are sharded" in caplog.text
    assert (output(model), engine.stats.generated_tokens) == (expected, 6)


def test_a_patched_model_is_collected():
    model = tiny_model("llama", num_hidden_layers=1)
    references = weakref.ref(model), weakref.ref(regraft.patch(model))
    del model
    gc.collect()
    assert [each() for each in references] == [None, None]


def test_a_generate_of_the_models_own_is_kept(model, caplog):
    own = model.generate = lambda ids, **options: ids
    regraft.patch(model)
    assert output(model) == IDS.tolist()
    assert "generate of its own" in caplog.text
    regraft.unpatch(model)
    assert model.generate is own


def test_what_cannot_be_patched(model):
    with pytest.raises(TypeError, match="use load"):
        regraft.patch("gpt2")
    with pytest.raises(TypeError, match="the model that was patched"):
        regraft.unpatch(regraft.patch(model))
