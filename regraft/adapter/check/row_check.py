"""Checks that, outside the kernels, a model treats each row by itself, also when a step has many.

The self-check's few tokens cannot show code that mixes distant ones. A long step is therefore made of copies of a short
one's rows, in random order. No kernel runs in it: each hands back copies of what it gave for the short step.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from regraft.adapter.check import verify
from regraft.adapter.check.comparison import EXACT
from regraft.cache.storage import ProbeStorage
from regraft.errors import UnsupportedModelError
from regraft.kernels import operations as ops
from regraft.kernels.backend import Backend, recorder
from regraft.torch_compat import tree_leaves, tree_map_only

_FEWEST_ROWS = 1024
_ELEMENTS = 1 << 21  # in the hidden states of the long step, if that gives more rows
# They read nothing but their inputs, so they can run if those are laid out in another way than by token.
_STATELESS = (ops.Linear, ops.GroupedLinear, ops.Lookup, ops.Callback)


def rows_to_check(width: int, longest: int) -> int:
    return min(longest, max(_FEWEST_ROWS, _ELEMENTS // width))


class _Rehearsal:
    def __init__(self, order: Tensor, tolerance: float) -> None:
        self.order, self.is_long, self._tolerance = order, False, tolerance
        self._calls: collections.deque[tuple[Any, Any]] = collections.deque()

    def kernel(self, operation: ops.Operation, execute: Callable, inputs: tuple[Tensor, ...]) -> Tensor:
        if isinstance(operation, ops.TakeRows):
            self._call(lambda: (), inputs[1], axis=0, can_run=False)
            return execute(*inputs)
        return self._call(lambda: execute(*inputs), inputs, axis=0, can_run=isinstance(operation, _STATELESS))

    def mixer(self, own_mixer: Callable, forward: Callable, arguments: dict[str, Any]) -> Any:
        def execute() -> Any:
            token = recorder.set(None)
            try:
                return own_mixer(forward, arguments)
            finally:
                recorder.reset(token)

        return self._call(execute, arguments, axis=1, can_run=False)

    def _call(self, execute: Callable[[], Any], inputs: Any, axis: int, can_run: bool) -> Any:
        if not self.is_long:
            kept, outputs = tree_map_only(Tensor, Tensor.clone, inputs), execute()
            self._calls.append((kept, tree_map_only(Tensor, Tensor.clone, outputs)))
            return outputs
        spread = functools.partial(self._spread, axis)
        expected, outputs = tree_map_only(Tensor, spread, self._calls.popleft()) if self._calls else (None, None)
        if self.agree(inputs, expected):
            return outputs
        if can_run:
            return execute()
        raise _mixes_rows()

    def _spread(self, axis: int, short: Tensor) -> Tensor:
        """A token may have several rows in a row, one for each head or expert."""
        if short.ndim <= axis or not short.numel() or short.shape[axis] % verify.TOKENS:
            return short
        return short.unflatten(axis, (verify.TOKENS, -1)).index_select(axis, self.order).flatten(axis, axis + 1)

    def agree(self, actual: Any, expected: Any) -> bool:
        ours, theirs = ([x for x in tree_leaves(each) if isinstance(x, Tensor)] for each in (actual, expected))
        return len(ours) == len(theirs) and all(map(self._is_close, ours, theirs))

    def _is_close(self, actual: Tensor, expected: Tensor) -> bool:
        if actual.shape != expected.shape:
            return False
        if torch.equal(actual, expected):
            return True
        kept = expected > -1e30
        error, size = ((x.float().where(kept, 0)).abs().max() for x in (actual.float() - expected.float(), expected))
        return bool(error <= self._tolerance * size)


def _mixes_rows() -> UnsupportedModelError:
    return UnsupportedModelError("outside attention, a token's values depend on distant tokens or on its row's number")


def require_independent_rows(
    forward: Callable[..., Tensor],
    model: nn.Module,
    backend: Backend,
    ids: Tensor,
    count: int,
    tolerance: float = EXACT,
) -> None:
    """`forward` runs `model`, and takes the arguments of `PagedModel.forward`."""
    order = torch.randint(verify.TOKENS, (count,), generator=torch.Generator().manual_seed(0), device="cpu")
    rehearsal, storage = _Rehearsal(order.to(ids.device), tolerance), ProbeStorage(backend, 1, verify.TOKENS)
    _, positions = verify.fill(storage, [(0, 0, verify.TOKENS)], ids.device)
    last = torch.arange(max(count - verify.TOKENS, 0), count, device=ids.device)
    mixers = [(fields, fields["own_mixer"]) for fields in map(vars, model.modules()) if "own_mixer" in fields]
    token = recorder.set(rehearsal.kernel)
    try:
        for fields, mixer in mixers:
            fields["own_mixer"] = functools.partial(rehearsal.mixer, mixer)
        expected = forward(storage, verify.probe_inputs(ids, positions) | {"logit_rows": positions})
        rehearsal.is_long = True
        actual = forward(storage, verify.probe_inputs(ids, rehearsal.order) | {"logit_rows": last})
    finally:
        recorder.reset(token)
        for fields, mixer in mixers:
            fields["own_mixer"] = mixer
    if not rehearsal.agree(actual, expected[rehearsal.order[last]]):
        raise _mixes_rows()
