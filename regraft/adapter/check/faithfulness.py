"""Checks that the rewritten model gives what the user's model gives, before anything is paged."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from regraft.adapter import compat
from regraft.adapter.check import verify
from regraft.adapter.check.probe import quiet_about_kernels
from regraft.adapter.handover import take_over, without_sampling
from regraft.adapter.media.sources import decoder_inputs, probe_states
from regraft.adapter.paged_model import outputs_of
from regraft.adapter.rewrite.twin import is_plain, twin, widen
from regraft.errors import UnsupportedModelError, describe
from regraft.kernels.backend import Backend
from regraft.kernels.operations import MaskSpec, Weight
from regraft.parallel_linear import PackedTensor, ParallelLinear
from regraft.torch_compat import parameters_of


def _is_stock(function: Callable | None) -> bool:
    package = str(getattr(function, "__globals__", {}).get("__name__")).partition(".")[0]
    return function is None or package in ("transformers", "regraft")


def _configs(model: nn.Module) -> list[Any]:
    configs = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in configs if hasattr(config, compat.attention_name.name)}.values())


def require_stock_attention(model: nn.Module) -> None:
    """Paged attention takes the place of whichever function the config names, and only transformers' are known."""
    for name in {compat.attention_name(config) for config in _configs(model)}:
        if not _is_stock(ALL_ATTENTION_FUNCTIONS.get(name)):
            raise UnsupportedModelError(f"its attention function, registered as {name!r}, is not one of transformers'")


def forgetting(cache: Any, mask_specs: Collection[MaskSpec]) -> str | None:
    """The cause, if a cache that `generate` has made keeps fewer tokens than these masks attend to."""
    kept = {getattr(layer, "sliding_window", None) or 0 for layer in getattr(cache, "layers", ())} - {0}
    forgotten = kept - {mask_spec.window or mask_spec.chunk for mask_spec in mask_specs}
    if not forgotten:
        return None
    return f"the model's cache keeps {min(forgotten)} tokens, and its forward pass attends to more"


def require_whole_cache(model: Any, ids: Tensor, mask_specs: Collection[MaskSpec]) -> None:
    """Some readers of pictures have a window that only their cache knows of."""
    try:
        (model := twin(model)).generation_config = without_sampling(None)
        cache = take_over(model, {"input_ids": ids[None]}).state.get("cache")
    except Exception:  # its `generate` needs other inputs
        return
    if cause := forgetting(cache, mask_specs):
        raise UnsupportedModelError(cause)


def keep_weights_private(model: Any, backend: Backend) -> Any:
    """For a twin that is not rewritten. Some models rescale their linears in place when they first run."""
    for module in model.modules():
        weight = parameters_of(module).get("weight")
        if type(module) is nn.Linear and (is_plain(weight) or isinstance(weight, PackedTensor)):
            private = PackedTensor(getattr(weight, "weight", None) or Weight.plain(weight), backend, weight)
            private.writable = True
            parameters_of(module)["weight"] = private
    return model


def unpaged_outputs(model: Any, ids: Tensor, with_encoder: bool = True) -> Tensor:
    """ids [tokens] -> [tokens, width]. An encoder that is left out, or reads no text, has noise as its output."""
    with quiet_about_kernels():
        if model.config.is_encoder_decoder and not (with_encoder and model.main_input_name == "input_ids"):
            states = probe_states(model, ids.device).to(model.dtype)
            return model(**decoder_inputs(ids[None], states), use_cache=False)[0][0]
        if model.config.is_encoder_decoder:
            return torch.atleast_2d(model(input_ids=ids[None], decoder_input_ids=ids[None], use_cache=False)[0][0])
        return outputs_of(model, model.can_generate(), input_ids=ids[None])


def wide_twin(model: Any, backend: Backend) -> Any:
    """In float32, with transformers' plainest attention and experts."""
    model = keep_weights_private(widen(twin(model, "eager"), backend), backend)
    for config in _configs(model):
        if _is_stock(ALL_EXPERTS_FUNCTIONS.get(compat.experts_name(config))):
            compat.own_experts_name.set(config, "eager")
    return model


def wide_outputs(model: Any, backend: Backend, ids: Tensor, with_encoder: bool = True) -> Tensor:
    return unpaged_outputs(wide_twin(model, backend), ids, with_encoder)


def check_rewrite(original: Any, rewritten: Any, backend: Backend, vocabulary: int, rounded: bool) -> None:
    def check(seed: int) -> None:
        ids = verify.probe_ids(vocabulary, seed, backend.device)
        try:
            expected = wide_outputs(original, backend, ids)
        except Exception:  # it needs other inputs, or does not run in float32: there is nothing to compare with
            return
        if expected.isnan().any():
            return
        try:
            actual = wide_outputs(rewritten, backend, ids)
            verify.require_same_outputs("its output on the engine's linears", actual, expected, rounded)
        except (RuntimeError, AttributeError, TypeError, KeyError) as error:
            raise UnsupportedModelError(f"it does not run on the engine's linears ({describe(error)})") from error

    verify.on_any_probe(check)


class _RefusingWeights(TorchFunctionMode):
    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self._names = names

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        for argument in args if func in (functional.linear, torch.addmm) else ():
            if name := self._names.get(id(argument)):
                raise UnsupportedModelError(
                    f"Code of the model reaches {name} by a way that regraft cannot redirect, such as a global "
                    "variable in a class's method, so adapters and quantization would not apply. Reach it through "
                    "`self`."
                )
        return func(*args, **kwargs or {})


def require_no_way_back(source: nn.Module, rewritten: Any, ids: Tensor) -> None:
    """No linear of the user's may run in place of the engine's."""
    replaced = {name for name, module in rewritten.named_modules() if isinstance(module, ParallelLinear)}
    names = {id(module.weight): name for name, module in source.named_modules() if name in replaced}
    with _RefusingWeights(names):
        unpaged_outputs(twin(rewritten), ids)
