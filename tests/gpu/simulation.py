"""CUDA graphs on a CPU, with their restrictions.

A capture runs no kernel and changes no tensor. A replay runs none of the captured Python: it repeats each operation
and launch on the very tensors, with the very numbers, that it had in the capture.
"""

import contextlib
import functools
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from regraft.kernels.triton.interpreting import interpreting
from regraft.runtime.stepper import Stepper

aten = torch.ops.aten


class HostAccessError(AssertionError):
    """Not a RuntimeError, so that the engine does not go on without graphs."""


class _Conversions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.cpu, torch.tensor, torch.as_tensor):
            raise HostAccessError(func.__name__)
        return func(*args, **kwargs or {})


class Graph(TorchDispatchMode):
    def __init__(self, work):
        super().__init__()
        self.steps, self.addresses, self.replays = [], set(), 0
        launch = InterpretedFunction.run

        def keep_launch(*args, **kwargs):
            self._keep(functools.partial(launch, *args, **kwargs), args)

        with mock.patch.object(InterpretedFunction, "run", keep_launch), _Conversions(), self:
            work()

    def __call__(self):
        self.replays += 1
        with interpreting():
            for step in self.steps:
                step()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(func.tags))
        if waits or func is aten.lift_fresh.default:
            raise HostAccessError(str(func))
        if func._schema.is_mutable:
            self._keep(lambda: func(*args, **kwargs), args)
            return args[0]
        result = func(*args, **kwargs)

        def again():
            for target, fresh in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                target.copy_(fresh)

        if not (func.is_view or func is aten._unsafe_view.default or "empty" in func.__name__):
            self._keep(again, args)
        return result

    def _keep(self, step, args):
        self.steps.append(step)
        self.addresses.update(arg.untyped_storage().data_ptr() for arg in tree_leaves(args) if isinstance(arg, Tensor))


class Capturer:
    description = "simulated graphs"

    def capture(self, work, room):
        return Graph(work)


@contextlib.contextmanager
def counting_calls():
    """Gives the names of the operators, kernels and graphs that the host calls. What those do inside is not listed."""
    found, depth = [], [0]

    def counted(name, function):
        def call(*args, **kwargs):
            found.extend([name] * (not depth[0]))
            depth[0] += 1
            try:
                return function(*args, **kwargs)
            finally:
                depth[0] -= 1

        return call

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return (func if func.is_view else counted(str(func), func))(*args, **kwargs or {})

    with (
        mock.patch.object(InterpretedFunction, "run", counted("kernel", InterpretedFunction.run)),
        mock.patch.object(Graph, "__call__", counted("graph", Graph.__call__)),
        Operators(),
    ):
        yield found


@contextlib.contextmanager
def without_reads_by_the_host():
    """While a step is launched or its sampling starts. On a GPU, PyTorch itself reports whatever waits for it."""

    class Guard(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func in (Tensor.tolist, Tensor.item, Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.nonzero):
                raise HostAccessError(func.__name__)
            return func(*args, **kwargs or {})

    def guarded(function):
        def call(*args):
            if not torch.cuda.is_available():
                with Guard():
                    return function(*args)
            torch.cuda.set_sync_debug_mode("error")
            try:
                return function(*args)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return call

    with mock.patch.multiple(Stepper, _launch=guarded(Stepper._launch), _start_results=guarded(Stepper._start_results)):
        yield
