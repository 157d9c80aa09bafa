"""What one rank holds of a model, and what must happen around the modules of which it holds a slice."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from regraft.adapter import compat
from regraft.adapter.rewrite.twin import is_plain, twin
from regraft.parallel_linear.shards import Cut, Shares
from regraft.torch_compat import buffers_of, parameters_of

Wrap = Callable[[Callable], Callable]


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))


def put(model: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, leaf = name.rpartition(".")
    owner = model.get_submodule(path)
    if leaf in buffers_of(owner):
        buffers_of(owner)[leaf] = tensor
    else:
        parameters_of(owner)[leaf] = tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, False)


def can_cut(module: Any, kind: type = nn.Linear, exact: bool = True) -> bool:
    if not (type(module) is kind if exact else isinstance(module, kind)) or "forward" in vars(module):
        return False
    return type(module.weight) is nn.Parameter or is_plain(module.weight)


def kind_of(module: nn.Module) -> tuple:
    """Modules of one kind compute alike, so one stands for all in a check."""
    numbers = [each for each in vars(module).items() if type(each[1]) in (int, float, bool) and "idx" not in each[0]]
    return type(module), *numbers, *((name, tensor.shape) for name, tensor in tensors_of(module).items())


class ShardPlan:
    """One rank's slices of a model. Keys are names in the model, which may be on the meta device.

    Attributes:
        cuts: The slice that this rank holds of each tensor that is not whole.
        settings: The sizes that a module's code reads, as they are on this rank.
        wraps: What goes around a module's `forward`, innermost first.
        wholes: One block of each kind as it was, without its tensors, for the self-check.
        limits: What must be true of the number of ranks.
        left: Why blocks of a class stay whole on every rank.
    """

    def __init__(self, model: Any, ranks: int, rank: int) -> None:
        self.ranks, self.rank = ranks, rank
        self.styles: dict[str, str] = dict(getattr(model, "tp_plan", None) or {})
        self.cuts: dict[str, Cut] = {}
        self.settings: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        self.wraps: dict[str, list[Wrap]] = collections.defaultdict(list)
        self.wholes: dict[str, nn.Module] = {}
        self.limits: dict[str, list[int]] = {}
        self.left: dict[str, str] = {}
        self._kinds: set[tuple] = set()

    def style(self, name: str, leaf: str = "weight") -> str | None:
        return compat.get_parameter_plan(f"{name}.{leaf}".lstrip("."), self.styles, is_weight=leaf == "weight")

    def divides(self, what: str, units: int, groups: int = 1) -> bool:
        """Whether ranks get equally many units, and either whole groups of them or equal parts of one."""
        sizes = [n for n in range(1, units + 1) if units % n == 0 and (groups % n == 0 or n % groups == 0)]
        self.limits[what] = sizes
        return self.ranks in sizes

    def cut(self, name: str, dim: int, shares: Shares) -> Cut:
        self.cuts[name] = Cut(dim, shares, self.rank)
        return self.cuts[name]

    def add_once(self, name: str, bias: Tensor | None) -> None:
        if bias is not None:
            self.cuts[name] = Cut(0, ((range(len(bias)),),) * self.ranks, self.rank, added_once=True)

    def by_outputs(self, name: str, linear: Any, shares: Shares, *wraps: Wrap) -> None:
        cut = self.cut(f"{name}.weight", 0, shares)
        if linear.bias is not None:
            self.cuts[f"{name}.bias"] = cut
        self.settings[name] |= {"out_features": cut.width, "cut": cut}
        self.wraps[name] += wraps

    def by_inputs(self, name: str, linear: Any, shares: Shares, *wraps: Wrap) -> None:
        cut = self.cut(f"{name}.weight", 1, shares)
        self.add_once(f"{name}.bias", linear.bias)
        self.settings[name] |= {"in_features": cut.width, "cut": cut}
        self.wraps[name] += wraps

    def resize(self, name: str, module: nn.Module, fields: str, whole: int, own: int) -> None:
        """Changes those of the space-separated `fields` that the module has, and that hold the whole size."""
        self.settings[name] |= {field: own for field in fields.split() if vars(module).get(field) == whole}

    def check_later(self, name: str, block: nn.Module) -> None:
        if (kind := kind_of(block)) not in self._kinds:
            self._kinds.add(kind)
            self.wholes[name] = hollow = twin(block, "eager")
            for key, tensor in tensors_of(hollow).items():
                put(hollow, key, torch.empty(tensor.shape, device="meta"))
