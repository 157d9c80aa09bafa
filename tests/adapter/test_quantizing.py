import copy

import pytest
import torch

import regraft
from regraft.adapter.rewrite.quantizing import quantized_in
from regraft.errors import UnsupportedModelError
from regraft.kernels.cpu import levels
from tests.conform import TOLERANCE, deviation
from tests.zoo import tiny_model

PROMPTS = [list(range(20, 41)), [7, 8], list(range(300, 260, -1))]
GREEDY = {"max_new_tokens": 6, "temperature": 0, "logprobs": True, "progress": False}
native = pytest.mark.skipif(not levels.available(), reason=levels.NOT_BUILT)


def loaded(model, folder, **options):
    model.save_pretrained(folder)
    return regraft.load(folder, device="cpu", dtype=model.dtype, **options)


def bits_of(engine):
    weights = {name: quantized_in(each) for name, each in engine.model.named_parameters(remove_duplicate=False)}
    return {name: weight.format.bits for name, weight in weights.items() if weight}


def dequantized(model, engine):
    reference = copy.deepcopy(model)
    reference.load_state_dict({name: tensor.clone() for name, tensor in engine.model.state_dict().items()})
    return reference


@pytest.mark.parametrize("model_type", ["llama", "granitemoe", "gpt2", "gpt_oss"])
def test_the_answer_is_that_of_the_dequantised_model(tmp_path, model_type):
    model = tiny_model(model_type)
    engine = loaded(model, tmp_path, quantization="int4", backend="torch")
    reference = dequantized(model, engine)
    for prompt, completion in zip(PROMPTS, engine.generate(PROMPTS, **GREEDY), strict=True):
        assert deviation(reference, prompt, completion) < TOLERANCE
    for name in bits_of(engine):
        original, held = model.get_parameter(name), reference.get_parameter(name)
        assert 0 < (held - original).norm() < 0.15 * original.norm()  # errors that cancel are each a little larger


@native
@pytest.mark.parametrize(
    ("model_type", "quantization", "nats"),
    [
        ("llama", "int4", 0.3),
        ("granitemoe", "int8", 0.3),
        ("jamba", "int8", 0.3),
        ("gemma3_text", "int4", 0.3),
        ("granitemoe", "fp8", 0.05),
    ],
)
def test_native_kernels_replay_and_are_batch_invariant(tmp_path, model_type, quantization, nats):
    # With every expert chosen, a rounded input cannot change the choice.
    model = tiny_model(model_type, **{"num_experts_per_tok": 8} if model_type in ("granitemoe", "jamba") else {})
    engine = loaded(model, tmp_path, quantization=quantization, max_batch_tokens=16, prefix_cache=False)
    assert (engine.report.mode, engine.report.replayed, engine.report.batch_invariant) == ("paged", True, True)
    reference, wrapped = dequantized(model, engine), regraft.wrap(model, quantization=quantization)
    for prompt, completion in zip(PROMPTS, engine.generate(PROMPTS, **GREEDY), strict=True):
        assert deviation(reference, prompt, completion) < nats  # the kernels round their inputs, for integers to 8 bits
        assert wrapped.generate(prompt, **GREEDY).logprobs == completion.logprobs


def test_routers_stay_and_the_head_has_eight_bits(tmp_path):
    model = tiny_model("jamba", num_experts=16, tie_word_embeddings=True).bfloat16()
    engine = loaded(model, tmp_path, quantization="int4")
    bits = bits_of(engine)
    assert bits.pop("lm_head.weight") == bits.pop("model.embed_tokens.weight") == 8
    assert min(bits.values()) == 4
    assert any("experts.down_proj" in name for name in bits)
    routers = [name for name, _ in model.named_parameters() if "router" in name]
    assert routers
    assert not bits.keys() & routers
    assert engine.report.replaced["int4 weights"] == list(bits.values()).count(4)
    before = engine.generate(PROMPTS[0], **GREEDY)
    engine.refresh()
    assert engine.generate(PROMPTS[0], **GREEDY).logprobs == before.logprobs


def test_wrap_leaves_the_model_alone_and_follows_its_changes():
    model = tiny_model("llama")
    before = copy.deepcopy(model.state_dict())
    engine = regraft.wrap(model, quantization="int8")
    first = engine.generate(PROMPTS[0], **GREEDY)
    assert all(
        type(each) is torch.Tensor and torch.equal(each, before[name]) for name, each in model.state_dict().items()
    )
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.neg_()
    second = engine.generate(PROMPTS[0], **GREEDY)
    assert second.logprobs == regraft.wrap(model, quantization="int8").generate(PROMPTS[0], **GREEDY).logprobs
    assert second.logprobs != first.logprobs


@pytest.mark.parametrize("value", ["fp4", 4, True, ["int4"]])
def test_an_unknown_format_is_refused(value):
    with pytest.raises(ValueError, match="quantization must be 'int8' or 'int4' or 'fp8', not"):
        regraft.load("any", quantization=value)


def test_a_model_with_nothing_to_quantise_is_refused():
    model = tiny_model("llama").double()
    with pytest.raises(UnsupportedModelError, match=r"None of the weights of LlamaForCausalLM .*not plain float32"):
        regraft.wrap(model, quantization="int8")
