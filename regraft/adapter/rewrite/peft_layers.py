"""Does ahead of packing what some of PEFT's layers do to a weight while they run."""

from typing import Any

from torch import nn

from regraft.adapter.rewrite.twin import is_plain
from regraft.errors import UnsupportedModelError
from regraft.torch_compat import parameters_of


def settle_peft_layers(model: nn.Module) -> None:
    """`model` is a twin, or the engine's own. No tensor that it shares is written."""
    for module in model.modules():
        if "merged_adapters" in vars(module):
            _settle(module)


def _settle(layer: Any) -> None:
    if layer.disable_adapters and layer.merged:
        notes = {name: value.copy() for name, value in vars(layer).items() if type(value) in (dict, list, set)}
        vars(layer).update(notes)  # to unmerge uses them up
        parameters = parameters_of(layer.get_base_layer())
        parameters.update({name: each.detach().clone() for name, each in parameters.items() if each is not None})
        layer.unmerge()
    elif "parameter_name" in vars(layer) and not (layer.disable_adapters or layer.merged):
        _merge_into_parameter(layer)


def _merge_into_parameter(layer: Any) -> None:
    """LoRA with `target_parameters`, which is how experts are adapted."""
    base, active = layer.get_base_layer(), [name for name in layer.active_adapters if name in layer.lora_A]
    weight = parameters_of(base)[layer.parameter_name]
    if not active or weight.is_meta:  # an offloaded weight is never packed
        return
    if not is_plain(weight):
        raise UnsupportedModelError(
            f"PEFT adapts {layer.parameter_name}, which is a {type(weight).__name__}. "
            "Save the adapter, and give it to Engine.load_adapter."
        )
    merged = sum(map(layer.get_delta_weight, active), weight.detach())
    parameters_of(base)[layer.parameter_name] = nn.Parameter(merged.detach(), requires_grad=False)
    layer.merged_adapters = active
