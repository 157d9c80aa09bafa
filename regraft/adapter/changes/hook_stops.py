"""Stops in a recorded step, at which the user's hooks run.

Each tensor that a hook is given leaves the recording through a callback, as a row for each token. It comes back
through another, since the hook may have written to it, and so does each tensor that the hook may replace.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from regraft.adapter.changes.contents import is_dense
from regraft.adapter.changes.hook_guard import memory_of
from regraft.adapter.changes.hooks import HookBridge, Site
from regraft.cache.step import Step
from regraft.kernels.operations import EffectCallback
from regraft.replay import UnrecordableError
from regraft.torch_compat import tree_flatten, tree_leaves, tree_unflatten

SIZES = (3, 2), (5, 4)  # tokens and logit rows of the two steps that show which axes grow
_SETTINGS = (type(None), bool, int, float, str, torch.dtype)

Handed = tuple[tuple, dict, Any]  # a module's arguments, its keywords, and its output or None


class _Layout(NamedTuple):
    """A tensor as the model's own code has it."""

    dtype: torch.dtype
    axis: int  # the one that grows
    per_row: int  # the length of that axis for each token, or logit row
    others: tuple[int, ...]  # the lengths of the other axes

    def to_rows(self, tensor: Tensor) -> Tensor:
        return tensor.movedim(self.axis, 0).reshape(tensor.shape[self.axis] // self.per_row, -1)

    def from_rows(self, rows: Tensor) -> Tensor:
        return rows.reshape(-1, *self.others).movedim(0, self.axis)


class _Seen(NamedTuple):
    site: Site
    leaves: list
    tree: Any
    at_logit_rows: bool


def _layout(site: Site, small: Any, large: Any) -> Any:
    """What stands for one leaf of a hook's arguments in steps of any size."""
    if isinstance(small, _SETTINGS) and small == large:
        return small
    if isinstance(small, Tensor) and isinstance(large, Tensor) and small.ndim == large.ndim:
        axes = [axis for axis in range(small.ndim) if small.shape[axis] != large.shape[axis]]
        for few, many in zip(*SIZES, strict=True) if len(axes) == 1 else ():
            (axis,), per_row = axes, small.shape[axes[0]] // few
            if (small.shape[axis], large.shape[axis]) == (per_row * few, per_row * many):
                return _Layout(small.dtype, axis, per_row, (*small.shape[:axis], *small.shape[axis + 1 :]))
    raise UnrecordableError(f"a hook on {site} is given a {type(small).__name__} that has no row for each token")


class _Stop:
    """One call of the hooks at a site."""

    def __init__(self, small: _Seen, large: _Seen, bridge: HookBridge, earlier: Sequence["_Stop"]) -> None:
        site = self._site = small.site
        if (site, small.tree) != (large.site, large.tree):
            raise UnrecordableError(f"what a hook on {site} is given changes with the number of tokens")
        self._bridge, self._tree, self._at_logit_rows = bridge, small.tree, small.at_logit_rows
        self._earlier = earlier
        self._template = [_layout(site, *pair) for pair in zip(small.leaves, large.leaves, strict=True)]
        firsts: dict[int, int] = {}
        # For the place of each tensor among the leaves: the first that holds the same tensor.
        self._firsts = {at: firsts.setdefault(id(x), at) for at, x in enumerate(small.leaves) if isinstance(x, Tensor)}
        self._distinct = list(firsts.values())
        if len({small.leaves[at].untyped_storage().data_ptr() for at in self._distinct}) < len(firsts) or not firsts:
            raise UnrecordableError(f"a hook on {site} is given no tensor, or two that share memory")
        self._given: list = list(self._template)
        self._returned: list = self._given
        self.rehearsing = True  # the hooks are not called

    def record(self, handed: Handed) -> Handed:
        """In the step that is traced, in place of the hooks."""
        leaves, tree = tree_flatten(handed)
        run, name = Step.current().backend.run, f"a hook on {self._site}"
        rows = {at: self._template[at].to_rows(leaves[at]) for at in self._distinct}

        def taken(at: int, replaced: bool) -> Tensor:
            callback = EffectCallback(name, functools.partial(self._take, at, replaced))
            return self._template[at].from_rows(run(callback, rows[self._firsts[at]]))

        for at in self._distinct:
            run(EffectCallback(name, functools.partial(self._give, at)), rows[at])
        inputs = len(tree_leaves(handed[:2]))
        replacements = {at: taken(at, True) for at in self._firsts if (at >= inputs) == self._site.after}
        for at in self._distinct:
            if all(stride or size == 1 for size, stride in zip(leaves[at].shape, leaves[at].stride(), strict=True)):
                leaves[at].copy_(taken(at, False))
        return tree_unflatten([replacements.get(at, leaf) for at, leaf in enumerate(leaves)], tree)

    def _give(self, at: int, rows: Tensor) -> Tensor:
        layout = self._template[at]
        # A copy, as the hook may keep it.
        self._given[at] = layout.from_rows(rows).to(layout.dtype, memory_format=torch.contiguous_format, copy=True)
        if at == self._distinct[-1]:
            self._returned = self._given = [self._given[self._firsts.get(at, at)] for at in range(len(self._given))]
            if not self.rehearsing:
                self._call_hooks()
        return rows[:, :1]

    def _call_hooks(self) -> None:
        bridge, site = self._bridge, self._site
        returned, tree = tree_flatten(bridge.call(site, self._at_logit_rows, *tree_unflatten(self._given, self._tree)))
        if tree == self._tree and all(map(_can_replace, returned, self._given)):
            self._returned = returned
        else:
            bridge.why_not_replayed = f"a hook on {site} returns another kind of thing than it is given"
        if (written := bridge.take_memory_written()) and any(written & stop.memory() for stop in self._earlier):
            bridge.why_not_replayed = f"a hook on {site} writes to a tensor that an earlier hook was given"

    def memory(self) -> set[int]:
        """Of the tensors that the step has taken back from here."""
        return {memory_of(each) for each in (*self._given, *self._returned) if is_dense(each)}

    def _take(self, at: int, replaced: bool, rows: Tensor) -> Tensor:
        return self._template[at].to_rows((self._returned if replaced else self._given)[at]).to(rows)


def _can_replace(new: Any, old: Any) -> bool:
    if not (isinstance(new, Tensor) and isinstance(old, Tensor)):
        return type(new) is type(old) and new == old
    return new.shape == old.shape and (
        new.dtype == old.dtype or new.dtype.is_floating_point == old.dtype.is_floating_point
    )


@contextlib.contextmanager
def _intercepting(
    model: nn.Module, sites: Sequence[Site], function: Callable[[Site, Handed], Handed]
) -> Iterator[None]:
    def hook(site: Site, module: nn.Module, args: tuple, kwargs: dict, output: Any = None) -> Any:
        args, changed, output = function(site, (args, kwargs if site.with_kwargs else {}, output))
        return output if site.after else (args, changed if site.with_kwargs else kwargs)

    with contextlib.ExitStack() as handles:
        for site in sites:
            module = model.get_submodule(site.name)
            register = module.register_forward_hook if site.after else module.register_forward_pre_hook
            handles.enter_context(register(functools.partial(hook, site), with_kwargs=True))
        yield


class HookStops:
    """The stops of one recording.

    `rehearse(tokens, logit_rows)` runs a step of `model`, a twin with no hooks that computes in the model's own dtype.
    """

    def __init__(self, bridge: HookBridge, model: nn.Module, rehearse: Callable[[int, int], Any]) -> None:
        self._sites, steps = bridge.sites, list[list[_Seen]]()

        def note(site: Site, handed: Handed) -> Handed:
            leaves, tree = tree_flatten(handed)
            steps[-1].append(_Seen(site, leaves, tree, Step.current().head_input is not None))
            return handed

        with _intercepting(model, self._sites, note):
            for size in SIZES:
                steps.append([])
                rehearse(*size)
        self._stops: list[_Stop] = []
        for small, large in zip(*steps, strict=True):
            self._stops.append(_Stop(small, large, bridge, tuple(self._stops)))

    def recording(self, model: nn.Module) -> contextlib.AbstractContextManager:
        """Around one traced step of a twin with no hooks."""
        stops = iter(self._stops)
        return _intercepting(model, self._sites, lambda site, handed: next(stops).record(handed))

    def end_rehearsals(self) -> None:
        for stop in self._stops:
            stop.rehearsing = False
