"""How long a sequence may be, and whether its length changes the rotary frequencies."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from regraft.adapter.rewrite.twin import override, twin
from regraft.errors import UnsupportedModelError
from regraft.layers.rotary import RopeScaling, rotate_by_request

UNLIMITED = 1 << 20
_FIELDS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")


def _rope_settings(config: Any) -> list[dict[str, Any]]:
    """They are flat, or nested by the type of layer."""
    settings = getattr(config, "rope_parameters", None) or {}
    return [settings] if "rope_type" in settings else [each for each in settings.values() if isinstance(each, dict)]


def _declared(config: Any) -> int:
    lengths = (getattr(config, name, None) for name in _FIELDS)
    return next((length for length in lengths if isinstance(length, int) and length > 0), UNLIMITED)


def trained_length(model: Any) -> int:
    config = model.config.get_text_config(decoder=True)
    length = declared = _declared(config)
    for rope in _rope_settings(config):
        factor = rope.get("factor") or 1
        if rope.get("rope_type") == "yarn":  # the declared length may already include the factor
            length = max(length, int(factor * (rope.get("original_max_position_embeddings") or declared)))
        elif rope.get("rope_type") == "dynamic":
            length = max(length, int(factor * declared))
    return length - position_offsets(model)[-1]


def has_position_table(model: Any) -> bool:
    """Whether positions past the trained length have no meaning at all."""
    declared = _declared(model.config.get_text_config(decoder=True))
    tensors = (*model.named_parameters(), *model.named_buffers())
    tables = [tensor for name, tensor in tensors if tensor.ndim == 2 and ("pos" in name or "wpe" in name)]
    return any(declared <= len(table) <= declared + 2 for table in tables)


def position_offsets(model: Any) -> list[int]:
    """What the first position may be called. RoBERTa counts from the padding row of its table."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return [0] if padding is None else [0, padding + 1]


def _on_host(module: nn.Module) -> nn.Module | None:
    """A twin with copies of the module's buffers, unless those are on the host."""
    buffers = {
        name: each for name, each in module.named_buffers(recurse=False, remove_duplicate=False) if not each.is_cpu
    }
    if not buffers:
        return None
    copy = twin(module)
    for name, buffer in buffers.items():
        setattr(copy, name, buffer.cpu())
    return copy


def _by_request(original: Callable) -> Callable:
    def forward(self: nn.Module, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        return rotate_by_request(original.__get__(vars(self)["_on_host"] or self), x, *args, **kwargs)

    return forward


def adapt_rotary(model: nn.Module) -> RopeScaling:
    found = set()
    for module in model.modules():
        if "rope_type" not in vars(module) or not hasattr(module, "config"):
            continue
        config: Any = module.config
        own = set()
        for rope in _rope_settings(config):
            if "dynamic" in rope["rope_type"]:
                own.add(RopeScaling(config.max_position_embeddings, dynamic=True))
            elif rope["rope_type"] == "longrope" or (rope["rope_type"] != "default" and "long_mscale" in rope):
                own.add(RopeScaling(rope["original_max_position_embeddings"]))
        if own:
            vars(module)["_on_host"] = _on_host(module)
            override(module, "forward", _by_request)
        found |= own
    if len(found) > 1:
        raise UnsupportedModelError("its layers change their rotary frequencies at different lengths")
    return found.pop() if found else RopeScaling()
