"""The modules that only media pass through, each with a memory of what it gave for the media that it has seen."""

import contextlib
import hashlib
import itertools
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from regraft.adapter.check.comparison import MismatchError
from regraft.adapter.media.layers import owners_of
from regraft.adapter.rewrite.twin import override
from regraft.layers.lora import selected
from regraft.torch_compat import tree_flatten, tree_unflatten

MEMORY_BYTES = 1 << 28
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)


def digest(*items: Any) -> bytes:
    """A name for tensors by their content, and for plain values."""
    total = hashlib.sha256()
    for item in items:
        if isinstance(item, Tensor):
            total.update(repr((item.shape, item.dtype)).encode())
            total.update(item.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            total.update(repr((item,)).encode())
    return total.digest()


class _Tree(NamedTuple):
    """A call's arguments, or its result."""

    leaves: list[Any]
    structure: Any

    @classmethod
    def of(cls, value: Any) -> "_Tree":
        return cls(*tree_flatten(value))

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    @property
    def value(self) -> Any:
        return tree_unflatten(self.leaves, self.structure)

    def holding(self, tensors: Iterable[Tensor]) -> "_Tree":
        new = iter(tensors)
        return _Tree([next(new) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves], self.structure)

    def split(self, sizes: Callable[[Tensor], list[int] | int]) -> list["_Tree"]:
        """Along each tensor's first axis."""
        return [self.holding(parts) for parts in zip(*(x.split(sizes(x)) for x in self.tensors), strict=True)]

    def has_rows(self, count: int) -> bool:
        return all(tensor.shape[:1] == (count,) for tensor in self.tensors)


def _joined(trees: Sequence[_Tree]) -> _Tree:
    """In new memory, since the model's code may write to it."""
    if len(trees) == 1:
        return trees[0].holding(map(Tensor.clone, trees[0].tensors))
    return trees[0].holding(map(torch.cat, zip(*(tree.tensors for tree in trees), strict=True)))


def _shares(tensors: Sequence[Tensor]) -> list[int]:
    """How a call's first axis divides among pictures: evenly, or as a grid of patches for each of them says."""
    rows = {len(tensor) if tensor.ndim else 0 for tensor in tensors}
    for grid in tensors:
        is_grid = len(rows) == 2 and grid.ndim == 2 and not grid.is_floating_point()
        if is_grid and rows == {len(grid), int(grid.prod(1).sum())}:
            return grid.prod(1).tolist()
    return [1] * rows.pop() if len(rows) == 1 else []


class TowerMemory:
    """The results that were used last, up to `MEMORY_BYTES`."""

    def __init__(self) -> None:
        self.results: OrderedDict[bytes, _Tree] = OrderedDict()
        self._bytes, self.in_use = 0, True

    @contextlib.contextmanager
    def unused(self) -> Iterator[None]:
        try:
            self.in_use = False
            yield
        finally:
            self.in_use = True

    def clear(self) -> None:
        self.results, self._bytes = OrderedDict(), 0

    def find(self, key: bytes) -> _Tree | None:
        if key in self.results:
            self.results.move_to_end(key)
        return self.results.get(key)

    def keep(self, key: bytes, result: _Tree) -> None:
        if key not in self.results and (size := sum(each.nbytes for each in result.tensors)) <= MEMORY_BYTES:
            self.results[key], self._bytes = _joined([result]), self._bytes + size
        while self._bytes > MEMORY_BYTES and self.results:
            self._bytes -= sum(each.nbytes for each in self.results.popitem(last=False)[1].tensors)


class Tower:
    """Runs a module only on the pictures or sounds that it has not seen, and checks it on first use.

    `stock` gives the module as the user has it. The check also shows whether a call's items can be run apart.
    """

    def __init__(self, name: str, memory: TowerMemory, stock: Callable[[], Any], tolerance: float) -> None:
        self._name, self.memory, self._stock, self._tolerance = name, memory, stock, tolerance
        self._checked: set[bytes] = set()  # the kinds of call
        self._separable: dict[bytes, bool] = {}
        self._by_row: set[bytes] = set()  # those whose results have one row for each item

    def __call__(self, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        def run(call: _Tree, module: Callable[..., Any] = forward) -> _Tree:
            args, kwargs = call.value
            return _Tree.of(module(*args, **kwargs))

        call = _Tree.of((args, kwargs))
        plain = [leaf.ndim if isinstance(leaf, Tensor) else leaf for leaf in call.leaves]
        kind = digest(self._name, selected.get(), str(call.structure), *(x for x in plain if isinstance(x, _PLAIN)))
        if not self.memory.in_use or not all(isinstance(leaf, _PLAIN) for leaf in plain):
            return self._whole(run, call, kind).value
        has_items = len(shares := _shares(call.tensors)) > 1 and self._separable.get(kind, True)
        if has_items and (result := self._by_item(run, call, kind, shares)):
            return result.value
        if (result := self.memory.find(key := digest(kind, *call.tensors))) is not None:
            return _joined([result]).value
        self._keep(key, result := self._whole(run, call, kind))
        return result.value

    def _keep(self, key: bytes, result: _Tree) -> None:
        if all(isinstance(leaf, (Tensor, *_PLAIN)) for leaf in result.leaves):
            self.memory.keep(key, result)

    def _whole(self, run: Callable[..., _Tree], call: _Tree, kind: bytes) -> _Tree:
        if kind in self._checked:
            return run(call)
        expected = run(_joined([call]), self._stock())
        if not self._agree(result := run(call), expected):
            raise MismatchError(f"{self._name} gives other features on the engine's kernels than on its own")
        self._checked.add(kind)
        return result

    def _by_item(self, run: Callable[..., _Tree], call: _Tree, kind: bytes, shares: list[int]) -> _Tree | None:
        """None if the call must run whole."""
        items = call.split(lambda tensor: 1 if len(tensor) == len(shares) else shares)
        keys = [digest(kind, *item.tensors) for item in items]
        if kind not in self._separable:
            if len(set(keys)) == 1:  # equal items would hide a tower that mixes them, as some mix a film's frames
                return None
            self._separable[kind] = self._ends_as_alone(run, result := run(call), items[-1])
            if not self._separable[kind]:
                return None
            self._checked.add(kind)
            self._keep(digest(kind, *call.tensors), result)
            if result.has_rows(len(items)):
                self._by_row.add(kind)
                for key, part in zip(keys, result.split(lambda _: 1), strict=True):
                    self._keep(key, part)
            return result
        known = {key: found for key in keys if (found := self.memory.find(key))}
        if new := {key: item for key, item in zip(keys, items, strict=True) if key not in known}:
            if self.memory.find(digest(kind, *call.tensors)):
                return None
            # Where an item's rows are not known to be one, as when a tower drops its padding, it must run alone.
            together = run(_joined([*new.values()])) if kind in self._by_row else None
            if together and not together.has_rows(len(new)):
                return None
            known |= zip(new, together.split(lambda _: 1) if together else map(run, new.values()), strict=True)
        for key in new:
            self._keep(key, known[key])
        try:
            return _joined([known[key] for key in keys])
        except (ValueError, RuntimeError):  # the parts of different calls need not fit each other
            return None

    def _ends_as_alone(self, run: Callable[..., _Tree], result: _Tree, last: _Tree) -> bool:
        """Whether the last rows of a call's result are what its last item gives alone, on the user's module."""
        try:
            alone = run(_joined([last]), self._stock())
            pairs = zip(result.tensors, alone.tensors, strict=True)
            # A tensor that does not grow with the items is not made of their parts.
            return self._agree(result.holding([x[len(x) - len(own) or len(x) :] for x, own in pairs]), alone)
        except (ValueError, RuntimeError, IndexError, TypeError):
            return False

    def _agree(self, actual: _Tree, expected: _Tree) -> bool:
        if [each.shape for each in actual.tensors] != [each.shape for each in expected.tensors]:
            return False
        pairs = ((a.float(), b.float()) for a, b in zip(actual.tensors, expected.tensors, strict=True))
        return not any((ours - theirs).norm() > self._tolerance * theirs.norm() for ours, theirs in pairs)


def _through_tower(original: Callable) -> Callable:
    return lambda self, /, *args, **kwargs: self.tower(original.__get__(self), args, kwargs)


def tower_names(model: nn.Module, called: Collection[str], layers: str) -> list[str]:
    """The outermost modules with weights that a pass over text has not `called`."""
    ancestors = {owner for name in called for owner in owners_of(name)}
    used = {id(model.get_submodule(name)) for name in itertools.chain(called, ancestors)}

    def search(owner: nn.Module, path: str) -> Iterator[str]:
        for name, child in owner.named_children():
            if id(child) in used or type(child).forward is nn.Module.forward:
                yield from search(child, f"{path}{name}.") if path + name != layers else ()
            elif next(child.parameters(), None) is not None:
                yield path + name

    return list(search(model, ""))


def install(module: nn.Module, tower: Tower) -> None:
    if "tower" not in vars(module):  # it may have two names
        vars(module)["tower"] = tower
        override(module, "__call__", _through_tower)
