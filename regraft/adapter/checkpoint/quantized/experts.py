"""Checkpoints whose experts are stored apart where the model, or their own scales, have them stacked."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as core
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from regraft.adapter.checkpoint.keys import Keys
from regraft.adapter.checkpoint.tensor_files import Reader
from regraft.errors import UnsupportedModelError

_SCALES = "_scale_inv"


def unstack_experts(checkpoint: str, model: Any, keys: Keys, readers: dict[str, Reader], is_split: bool) -> None:
    """Gives each expert linears of its own, as transformers does for quantised models such as Llama 4."""
    owners = {keys.target(key)[0].partition(".0.gate_proj.")[0] for key in readers if ".0.gate_proj." in key}
    owners |= {f"{keys.prefix}.{name}" for name in owners} | {name.removeprefix(f"{keys.prefix}.") for name in owners}
    added: dict[str, torch.Size] = {}
    for path, module in list(model.named_modules()):
        if path in owners and (patch := MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__)):
            if is_split:
                raise UnsupportedModelError(
                    f"{checkpoint!r} stores the experts of {path} apart, so it cannot be split."
                )
            with torch.device("meta"):
                linears = patch["module_name"](model.config.get_text_config()).to(model.dtype)
            model.set_submodule(path, linears)
            added |= {f"{path}.{name}": tensor.shape for name, tensor in linears.state_dict().items()}
    if added:  # `add` reads every key that is known, so it is called once
        keys.shapes |= added
        keys.add(*added.popitem())


def stack_experts(model: Any, keys: Keys, readers: dict[str, Reader]) -> None:
    """transformers saves a model that it has quantised with the codes in their first layout, but not the scales."""
    stems = (key.removesuffix(_SCALES) for key in readers if key.endswith(_SCALES))
    lone = {keys.target(stem)[0]: stem for stem in stems if stem not in readers and not stem.endswith(".weight")}
    jobs: dict[str, Any] = {}
    for key in sorted((key for key in readers if keys.target(key)[0] in lone), key=core.dot_natural_key):
        keys.add_to(jobs, key, readers.pop(key))
    for target, job in jobs.items():
        readers[lone[target]] = functools.partial(_converted, job, target, model)


def _converted(job: Any, target: str, model: Any) -> Tensor:
    tensor = job.convert(target, model=model, config=model.config)[target]
    return tensor[0] if isinstance(tensor, list) else tensor
