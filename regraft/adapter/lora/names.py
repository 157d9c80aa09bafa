"""Gives an adapter the names of the model that it is loaded on.

It may have been trained under transformers 4, which had other names and a linear for each expert, or on the whole of a
multimodal model. The conversions of a checkpoint's own keys say where each module has gone.
"""

import collections
import dataclasses
import re
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import core_model_loading as core

from regraft.adapter.checkpoint.keys import Keys, is_inside, towers_of
from regraft.adapter.lora.files import TOKEN_ROWS, LoraFile, Part
from regraft.errors import CheckpointError, UnsupportedModelError
from regraft.torch_compat import modules_of

_LANGUAGE_MODEL = re.compile(r"(?:model\.)?(?:language|text)_model\.(?:model\.)?")
_EXPERT = re.compile(r"\.(\d+)\.[^.]+$")


class _Place(NamedTuple):
    module: str
    leaf: str
    pattern: str | None = None  # of the converter that the tensor goes through


class Names:
    """The modules and parameters of a whole model, which is not kept."""

    def __init__(self, model: Any) -> None:
        self._keys, self._towers = Keys(model), towers_of(model)
        self._ties = dict(getattr(model, "all_tied_weights_keys", None) or {})
        modules = dict(model.named_modules(remove_duplicate=False))
        self._modules = set(modules)
        self._linears = {name for name, each in modules.items() if hasattr(each, "in_features")}
        self._leaves = {name for name, each in modules.items() if not (modules_of(each) or isinstance(each, nn.Conv1d))}
        # The language model's names may begin at any of the models that nest around it.
        bodies = [name for name, each in modules.items() if name and hasattr(each, "can_generate")]
        bodies = [name for name in bodies if not is_inside(name, self._towers) and not model.config.is_encoder_decoder]
        self._bodies = ["", *(f"{name}." for name in bodies)]

    def fit(self, adapter: LoraFile) -> LoraFile:
        """The adapter under this model's names, less any change to a tower that cannot differ between requests."""
        if adapter.is_fitted:
            return adapter
        fitted = dataclasses.replace(adapter, factors={}, saved={}, origins={}, is_fitted=True)
        experts = collections.defaultdict[_Place, list](list)
        for (name, nesting), parts in adapter.factors.items():
            if (place := self._place(adapter, name, "weight", self._linears)) is None:
                fitted.left_out = name
                continue
            if place.pattern:
                experts[place._replace(pattern=None)].append((name, place.pattern, parts))
                continue
            fitted.factors[place.module, nesting if place.leaf == "weight" else place.leaf] = parts
            fitted.origins[place.module] = name
            if place.leaf != "weight":
                fitted.origins[f"{place.module}.{place.leaf}"] = f"{name}.weight"
        for (module, leaf, _), members in experts.items():
            fitted.factors[module, leaf] = self._stack(adapter, f"{module}.{leaf}", members)
            fitted.origins[f"{module}.{leaf}"] = None
        for name, parts in adapter.saved.items():
            for leaf, part in parts.items():
                if (
                    place := self._place(adapter, name, "weight" if leaf == TOKEN_ROWS else leaf, self._leaves)
                ) is None:
                    fitted.left_out = name
                    continue
                if place.pattern:
                    raise _converted(adapter, part)
                self._require_vocabulary(adapter, place, part)
                fitted.saved.setdefault(place.module, {})[leaf if leaf == TOKEN_ROWS else place.leaf] = part
        self._follow_ties(fitted)
        return fitted

    def _place(self, adapter: LoraFile, name: str, leaf: str, served: set[str]) -> _Place | None:
        """None for a tower's module that is not `served`. A tensor with no place keeps its name, and is refused."""
        own = _LANGUAGE_MODEL.match(name)
        tail = name[own.end() :] if own else name.removeprefix("model.")
        for spelling in (name, *(body + tail for body in self._bodies)):
            target, pattern = self._keys.target(f"{spelling}.{leaf}")
            module, _, new_leaf = target.rpartition(".")
            if spelling in self._modules:
                module, new_leaf, pattern = spelling, leaf, None
            if is_inside(module, self._towers) and (pattern or module not in served):
                return None
            if module in self._modules:
                return _Place(module, new_leaf, pattern)
        # A multimodal checkpoint may have been loaded as its language model alone.
        names = (*adapter.saved, *(name for name, _ in adapter.factors))
        is_tower = not own and not self._towers and any(map(_LANGUAGE_MODEL.match, names))
        return None if is_tower else _Place(name, leaf)

    def _require_vocabulary(self, adapter: LoraFile, place: _Place, part: Part) -> None:
        shape, needed = part.tensor.shape, self._keys.shapes.get(f"{place.module}.{place.leaf}", ())
        is_table = not re.search(r"\.\d+\.", place.module) and len(shape) == 2 and part.rows is None
        if is_table and shape[1:] == needed[1:] and shape[0] != needed[0]:
            raise CheckpointError(
                f"The adapter {adapter.source!r} does not fit this model: {part.key} has {shape[0]} rows, and the "
                f"model has {needed[0]}. If it changes the vocabulary, pass the adapter itself to regraft.load."
            )

    def _follow_ties(self, adapter: LoraFile) -> None:
        """PEFT writes an embedding in place, so that a tied head follows. Only `modules_to_save` are copies."""
        copied = tuple(adapter.config.get("modules_to_save") or ())
        for target, source in self._ties.items():
            head, table = (name.removesuffix(".weight") for name in (target, source))
            for leaf, part in adapter.saved.get(table, {}).items():
                if leaf in ("weight", TOKEN_ROWS) and not table.endswith(copied) and not head.endswith(copied):
                    adapter.saved.setdefault(head, {}).setdefault(leaf, part)

    def _stack(
        self, adapter: LoraFile, target: str, members: list[tuple[str, str, dict[str, Part]]]
    ) -> dict[str, Part]:
        """The factors of single experts' linears as PEFT has them for the stacked parameter, with their scaling.

        Where linears are joined, each takes its own share of the rank. One that the adapter leaves out gets zeros.
        """
        converter, first = self._keys.converter_of[members[0][1]], members[0][2]["down"]
        steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
        if steps not in ([(core.MergeModulelist, 0)], [(core.MergeModulelist, 0), (core.Concatenate, 1)]):
            raise _converted(adapter, first)
        (count, columns, depth), joined = self._keys.shapes[target], list(converter.source_patterns)
        rank, width = max(len(parts["down"].tensor) for _, _, parts in members), columns // len(joined)
        down, up = (
            torch.zeros(count, len(joined), rank, depth),
            torch.zeros(len(joined), width, len(joined), rank, count),
        )
        for name, pattern, parts in members:
            if extra := parts.keys() - {"down", "up"}:
                raise _converted(adapter, parts[extra.pop()])
            number, at, own = _EXPERT.search(name), joined.index(pattern), len(parts["down"].tensor)
            if number is None or int(number[1]) >= count:
                raise adapter.misfit(parts["down"], f"belongs to none of the model's {count} experts")
            adapter.require_shape(parts["down"], own, depth)
            adapter.require_shape(parts["up"], width, own)
            down[int(number[1]), at, :own] = parts["down"].tensor
            up[at, :, at, :own, int(number[1])] = parts["up"].tensor.float() * adapter.scaling(name, own)
        return {"down": Part(first.key, down.view(-1, depth)), "up": Part(first.key, up.view(columns, -1))}


def _converted(adapter: LoraFile, part: Part) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"The adapter {adapter.source!r} has {part.key}, for a weight that transformers now holds in another form, and "
        "load_adapter cannot convert it. Merge the adapter under the version of transformers that trained it."
    )
