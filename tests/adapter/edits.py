"""Things that users do to a live model. Each takes a `Subject`, changes the model's logits, and can be done again."""

import dataclasses
import functools
import os
import random
import sys
import types
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from peft.utils.hotswap import hotswap_adapter
from torch import nn
from torch.nn.utils import parametrize, prune

from tests.zoo import HIDDEN, tiny_model

GLOBAL_GAIN = 1.0
EDITS, PEFT_EDITS, EXPERT_EDITS, MIXER_EDITS = [], [], [], []


def bend(y):
    return y


def attributes():
    return attributes.gain * float(os.environ.get("STEERED_GAIN", 1))


attributes.gain = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


class Steered(nn.Module):
    """A module of the user's, which keeps its settings in every way that Python allows."""

    class_gain = 1.0

    def __init__(self, inner):
        super().__init__()
        self.inner, self.function = inner, None
        self.vector, self.array = torch.zeros(HIDDEN), np.zeros(HIDDEN, np.float32)
        self.gains, self.shifts, self.nested = {"all": 1.0}, [], {"by layer": [torch.zeros(HIDDEN)]}
        self.options, self.slotted, self.silenced = types.SimpleNamespace(gain=1.0), Slotted(), set()
        self.register_buffer("offset", torch.zeros(HIDDEN), persistent=False)
        gain = 1.0

        def closed_over(new=None):
            nonlocal gain
            gain = new or gain
            return gain

        self.closed_over = closed_over

    def forward(self, x, default_gain=1.0):
        gain = self.gains["all"] * self.options.gain * self.slotted.gain * self.class_gain * self.closed_over()
        shift = self.vector + torch.from_numpy(self.array) + self.nested["by layer"][0] + self.offset + sum(self.shifts)
        kept = torch.tensor([channel not in self.silenced for channel in range(HIDDEN)])
        y = bend(self.inner(x) * (gain * GLOBAL_GAIN * default_gain * attributes()) + shift) * kept
        return self.function(y) if self.function else y


@dataclasses.dataclass
class Subject:
    model: nn.Module
    choices: random.Random
    patches: pytest.MonkeyPatch
    folder: Path

    def __post_init__(self):
        self.base = self.model.get_base_model() if isinstance(self.model, peft.PeftModel) else self.model
        self.layers = self.base.model.layers
        self.steered = self.layers[0].input_layernorm = Steered(self.layers[0].input_layernorm)

    def gain(self):
        return self.choices.choice([self.choices.uniform(0.6, 0.8), self.choices.uniform(1.25, 1.6)])

    def noise(self, *shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(self.choices.getrandbits(32))) / 4

    def linear(self):
        modules = self.layers.named_modules()
        plain = [each for name, each in modules if type(each) is nn.Linear and "weight" in each._parameters]
        return self.choices.choice([each for each in plain if each.out_features == HIDDEN <= each.in_features])

    def norm(self):
        return self.layers[-1].input_layernorm


def listed_in(edits):
    return lambda function: edits.append(function) or function


edit, peft_edit, expert_edit, mixer_edit = map(listed_in, (EDITS, PEFT_EDITS, EXPERT_EDITS, MIXER_EDITS))


@edit
def write_through_data(s):
    s.linear().weight.data.mul_(s.gain())


@edit
def write_through_numpy(s):
    s.linear().weight.detach().numpy()[::2] *= -1


@edit
def write_one_element(s):
    s.linear().weight.data[s.choices.randrange(HIDDEN), s.choices.randrange(HIDDEN)] += 3


@edit
def swap_two_rows(s):
    weight, rows = s.linear().weight.data, s.choices.sample(range(HIDDEN), 2)
    weight[rows] = weight[rows[::-1]]


@edit
def write_through_the_state_dict(s):
    for tensor in s.layers[-1].state_dict().values():
        tensor.mul_(s.gain() ** 0.3)


@edit
def write_under_inference_mode(s):
    with torch.inference_mode():
        s.linear().weight.data.neg_()


@edit
def assign_data(s):
    weight = s.linear().weight
    weight.data = weight.data * s.gain()


@edit
def transpose_in_place(s):
    weight = next(each.weight for each in s.layers.modules() if getattr(each, "weight", s.noise(1)).shape == (64, 64))
    weight.data = weight.data.T


@edit
def write_to_the_embedding(s):
    s.base.get_input_embeddings().weight.data[:, s.choices.randrange(HIDDEN)] += 1


@edit
def write_to_a_norm(s):
    s.norm().weight.data[::3] *= s.gain()


@edit
def replace_a_parameter(s):
    linear = s.linear()
    linear.weight = nn.Parameter(linear.weight.detach().flip(0))


@edit
def add_a_bias(s):
    s.linear().bias = nn.Parameter(s.noise(HIDDEN))


@edit
def take_a_fused_step(s):
    weight = s.linear().weight
    weight.grad = s.noise(*weight.shape)
    torch.optim.AdamW([weight], lr=0.03, fused=True).step()


@edit
def prune_a_linear(s):
    prune.l1_unstructured(s.linear(), "weight", 0.5)


@edit
def parametrize_a_linear(s):
    parametrize.register_parametrization(s.linear(), "weight", nn.Hardtanh(-0.05, 0.05))


@edit
def replace_a_module(s):
    s.steered.inner = nn.Sequential(s.steered.inner, nn.LeakyReLU(0.7))


@edit
def set_a_number(s):
    s.norm().variance_epsilon = s.norm().variance_epsilon + s.gain()


@edit
def write_to_a_buffer(s):
    s.steered.offset.data += s.noise(HIDDEN)


@edit
def write_to_a_tensor_attribute(s):
    s.steered.vector.add_(s.noise(HIDDEN))


@edit
def replace_a_tensor_attribute(s):
    s.steered.vector = s.noise(HIDDEN)


@edit
def write_to_an_array(s):
    s.steered.array += s.noise(HIDDEN).numpy()


@edit
def update_a_dict(s):
    s.steered.gains["all"] *= s.gain()


@edit
def append_to_a_list(s):
    s.steered.shifts.append(s.noise(HIDDEN))


@edit
def add_to_a_set(s):
    s.steered.silenced.update(s.choices.sample(range(HIDDEN), 4))


@edit
def write_to_a_nested_tensor(s):
    s.steered.nested["by layer"][0].data += s.noise(HIDDEN)


@edit
def set_a_field_of_an_object(s):
    s.steered.options.gain *= s.gain()


@edit
def set_a_slot(s):
    s.steered.slotted.gain *= s.gain()


@edit
def set_a_function_attribute(s):
    s.steered.function = functools.partial(torch.mul, other=s.gain())


@edit
def set_a_closures_variable(s):
    s.steered.closed_over(s.gain())


@edit
def set_a_class_attribute(s):
    s.patches.setattr(Steered, "class_gain", s.gain())


@edit
def set_a_global_variable(s):
    s.patches.setitem(globals(), "GLOBAL_GAIN", s.gain())


@edit
def replace_a_global_function(s):
    gain = s.gain()
    s.patches.setitem(globals(), "bend", lambda y: y * gain)


@edit
def set_a_default_argument(s):
    s.patches.setattr(Steered.forward, "__defaults__", (s.gain(),))


@edit
def swap_a_class(s):
    base, gain = type(s.norm()), s.gain()
    s.norm().__class__ = type("Scaled", (base,), {"forward": lambda self, x: base.forward(self, x) * gain})


@edit
def patch_a_classes_forward(s):
    kind = type(next(module for name, module in s.base.model.named_children() if "norm" in name))
    forward, gain = kind.forward, s.gain()
    s.patches.setattr(kind, "forward", lambda self, x: forward(self, x) * gain)


@edit
def wrap_a_forward_on_the_instance(s):
    linear, gain = s.linear(), s.gain()
    forward = linear.forward
    linear.forward = lambda x: forward(x) * gain


@edit
def patch_a_modeling_function(s):
    modeling = sys.modules[type(s.base).__module__]
    attend, gain = modeling.eager_attention_forward, s.gain()
    if hasattr(s.base.model, "rotary_emb"):
        rotate = modeling.rotate_half
        s.patches.setattr(modeling, "rotate_half", lambda x: rotate(x) * gain)
    else:
        s.patches.setattr(modeling, "eager_attention_forward", lambda m, q, *a, **k: attend(m, q * gain, *a, **k))


@edit
def register_a_hook(s):
    gain = s.gain()
    s.norm().register_forward_hook(lambda module, args, out: out * gain)


@expert_edit
def write_to_the_experts(s):
    s.layers[1].mlp.experts.down_proj.data[:, s.choices.randrange(HIDDEN)] += 0.3


@expert_edit
def swap_experts(s):
    weights = s.layers[1].mlp.experts.gate_up_proj.data
    weights.copy_(weights.roll(1, 0))


@expert_edit
def write_to_the_router(s):
    s.layers[1].mlp.gate.weight.detach().numpy()[:] *= -1


@mixer_edit
def write_to_the_convolution(s):
    s.layers[0].mamba.conv1d.weight.data[..., 0] += 0.5


@mixer_edit
def write_to_the_decay(s):
    s.layers[0].mamba.A_log.data -= 3


@edit
def set_an_attribute_of_a_function(s):
    s.patches.setattr(attributes, "gain", s.gain())


@edit
def set_a_variable_of_the_environment(s):
    s.patches.setenv("STEERED_GAIN", str(s.gain()))


def lora_model(seed):
    model = tiny_model("llama", num_hidden_layers=2)
    torch.manual_seed(seed)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))


@peft_edit
def hotswap(s):
    lora_model(s.choices.getrandbits(16)).save_pretrained(s.folder)
    hotswap_adapter(s.model, s.folder, "default", torch_device="cpu")


@peft_edit
def rescale_the_adapter(s):
    for layer in s.model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.scale_layer(s.gain())


@peft_edit
def merge_and_disable(s):
    s.model.merge_adapter()
    s.model.disable_adapter_layers()


@peft_edit
def enable_again(s):
    s.model.enable_adapter_layers()


@peft_edit
def switch_to_another_adapter(s):
    s.model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    s.model.set_adapter("other")


@peft_edit
def merge_and_unload_then_write(s):
    s.model.merge_and_unload()
    write_through_data(s)
