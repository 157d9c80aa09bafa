"""Gives a packed row's positions to code that takes a token's position to be its row, as most encoder-decoders do."""

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from regraft.adapter.lengths import UNLIMITED
from regraft.adapter.media.layers import owners_of, parameter_names
from regraft.adapter.rewrite.twin import override, twin
from regraft.cache.step import Step
from regraft.errors import UnsupportedModelError

Calls = dict[str, tuple[tuple, dict[str, Any], Any]]  # by a module's name: its arguments, its keywords and its result


def bias_by_distance(module: Any, compute_bias: Callable[..., Tensor]) -> Tensor:
    """[heads, 2 * reach + 1]: T5's bias for the keys around a query. Those beyond the reach share the last bucket."""
    reach = module.relative_attention_max_distance
    return compute_bias(1, 2 * reach + 1, past_seen_tokens=reach)[0, :, 0]


def _as_table(original: Callable) -> Callable:
    return lambda self, *args, **kwargs: bias_by_distance(self, original.__get__(self))


def adapt_biases(model: nn.Module, names: Collection[str]) -> None:
    """These modules hand attention a table in the place of a bias for each pair of tokens."""
    for name in names:
        override(model.get_submodule(name), "compute_bias", _as_table)


def _with_position_ids(original: Callable) -> Callable:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return original(self, *args, **kwargs | {"position_ids": Step.current().positions[None]})

    return forward


def _looked_up(original: Callable) -> Callable:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        def rows(args: tuple, kwargs: dict[str, Any]) -> Tensor:
            table = original(self, *args, **kwargs)  # a recording folds it into a constant, which follows the weights
            return table.flatten(0, -2)[step.positions].view(*table.shape[:-2], -1, table.shape[-1])

        step, (pad, usual, for_pads) = Step.current(), self.all_positions
        if not for_pads:
            return rows(*usual)
        assert step.ids is not None
        return torch.where((step.ids == pad)[:, None], rows(*for_pads), rows(*usual))

    return forward


class _AtLayers(Exception):
    pass


def _calls_before_layers(model: Any, layers: str, run: Callable[[Any, Tensor], Any], ids: Tensor) -> Calls:
    def stop(*_: Any) -> None:
        raise _AtLayers

    def note(name: str, module: nn.Module, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        calls[name] = args, kwargs, result

    calls: Calls = {}
    model = twin(model)
    next(model.get_submodule(layers).children()).register_forward_pre_hook(stop)
    for name, module in model.named_modules():
        module.register_forward_hook(functools.partial(note, name), with_kwargs=True)
    with contextlib.suppress(_AtLayers):
        run(model, ids)
    return calls


def adapt_decoder(model: Any, layers: str, run: Callable[[Any, Tensor], Any], ids: Tensor, length: int) -> bool:
    """Returns whether the decoder now has a table, which ends at `length`. `run` is its pass over some ids.

    Unless the decoder takes `position_ids`, the positions are in the modules whose result differs from row to row
    and not from text to text. Each is run for all positions, and the step's rows are taken from that.
    """
    for owner in map(model.get_submodule, reversed(owners_of(layers)[1:])):
        if "position_ids" in (names := parameter_names(owner)) and "decoder_input_ids" not in names:
            override(owner, "forward", _with_position_ids)
            return False
    calls = functools.partial(_calls_before_layers, model, layers, run)
    one, other = calls(ids), calls(ids.flip(0))
    found = [name for name, (_, _, rows) in one.items() if _is_by_position(rows, other[name][2], len(ids))]
    found = [name for name in found if not name.startswith(tuple(f"{each}." for each in found))]
    if not found:
        return False
    if length >= UNLIMITED:
        raise UnsupportedModelError(f"{found[0]} takes no position_ids, and the config states no greatest length")
    pad = getattr(model.config.get_text_config(decoder=True), "pad_token_id", None) or 0
    usual, for_pads = (calls(ids.new_full((length,), token)) for token in (int(ids[0]) + (ids[0] == pad).item(), pad))
    for name in found:
        treats_pads_apart = not torch.equal(usual[name][2], for_pads[name][2])
        if treats_pads_apart and not model.config.is_encoder_decoder:  # a prompt may have them anywhere
            raise UnsupportedModelError(f"{name} takes no position_ids, and does not count pad tokens")
        module = model.get_submodule(name)
        vars(module)["all_positions"] = pad, usual[name][:2], for_pads[name][:2] if treats_pads_apart else None
        override(module, "forward", _looked_up)
    return True


def _is_by_position(rows: Any, for_other_text: Any, tokens: int) -> bool:
    if not isinstance(rows, Tensor) or rows.ndim < 2 or rows.shape[:-1].numel() != tokens:
        return False
    return torch.equal(rows, for_other_text)
