"""Puts linears, embeddings and experts on the backend's kernels, checking each kind against the original."""

import collections
import ctypes
import dataclasses
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from regraft import progress
from regraft.adapter import compat
from regraft.adapter.check.comparison import EXACT, noise, require_close
from regraft.adapter.checkpoint.activation_scales import plain_type, round_like
from regraft.adapter.checkpoint.stored import StoredTensor, leave_files
from regraft.adapter.rewrite import quantizing
from regraft.adapter.rewrite.quantizing import matrices_held, quantized_in, rows_held, tolerance_for
from regraft.adapter.rewrite.rebinding import Rebinder, carry_over
from regraft.adapter.rewrite.twin import is_plain, override, own_code, twin
from regraft.errors import CheckpointError, describe
from regraft.kernels.backend import FLOAT_DTYPES, Backend
from regraft.kernels.derived import Derived
from regraft.kernels.operations import Weight
from regraft.layers.experts import GroupedExperts, weight_names
from regraft.parallel_linear.modules import ParallelLinear, embedding_class, linear_class
from regraft.parallel_linear.packed_tensor import float_parameter, stand_in
from regraft.torch_compat import modules_of, parameters_of

TRIM_EVERY = 64 << 20  # bytes packed


def return_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MiB for itself, which would double the footprint of a packed model."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _run_grouped(original: Callable) -> Callable:
    def forward(self: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
        return self.grouped(self, *args, *kwargs.values())

    return forward


def _holds_floats(tensor: Any) -> bool:
    return (is_plain(tensor) or isinstance(tensor, StoredTensor)) and tensor.dtype in FLOAT_DTYPES


def is_experts(module: nn.Module) -> bool:
    return all(flag in vars(module) for flag in ("has_gate", "has_bias", "is_transposed"))


class Rewrite:
    """Rewrites a model in place. It remains an ordinary transformers model, with its own attention and cache.

    With `live`, the original parameters will change, and `derived` lists what has been made of them.
    """

    def __init__(self, model: Any, backend: Backend, quantization: str | None = None, live: bool = False) -> None:
        self.derived: list[Derived] = []
        self._live = live
        self.replaced: collections.Counter[str] = collections.Counter()
        self.left: dict[str, str] = {}  # why, by class
        self.error = 0.0
        self._backend, self._plan = backend, getattr(model, "tp_plan", None) or {}
        self._checked: set[tuple] = set()
        self._untrimmed, self._packer = 0, quantizing.Packer(model, backend, quantization)
        places: dict[int, list[str]] = collections.defaultdict(list)
        for name, module in model.named_modules(remove_duplicate=False):
            places[id(module)].append(name)
        for module in model.modules():
            if "trainable_tokens_delta" in modules_of(module):  # PEFT's layer asks its base's type, and never calls it
                places.pop(id(module.base_layer), None)
        uses = collections.Counter(id(tensor) for _, tensor in model.named_parameters(remove_duplicate=False))
        # Keyed by id, so these are kept alive. All other parameters are freed as soon as they are packed.
        self._tied = {id(tensor): tensor for tensor in model.parameters() if uses[id(tensor)] > 1}
        self._packed: dict[tuple[int, bool], Weight] = {}
        # A replaced module outlives its replacement's arrival if something else holds it, say a list or a wrapper.
        self._outliving: weakref.WeakKeyDictionary[nn.Module, nn.Module] = weakref.WeakKeyDictionary()
        originals = weakref.WeakValueDictionary(enumerate(model.modules()))
        rewrites = {"linears": self._linear, "experts": self._experts, "embeddings": self._embedding}
        for kind, rewrite in rewrites.items():  # a tied embedding reads the packed head
            for names in progress.counted(f"packing {kind}", places.values()):
                self._apply(rewrite, model, names)
            self._packer.scratch.release()
        self._tied, self._packed, self.sources = {}, {}, self._packer.sources
        self._rebind(model)
        for module in itertools.chain(originals.values(), model.modules()):
            leave_files(module)
        self.replaced.update(quantizing.count_quantized(model))
        return_freed_memory()

    def _apply(self, rewrite: Callable[[Any, str | None], nn.Module | None], model: Any, names: list[str]) -> None:
        module = model.get_submodule(names[0])
        try:
            replacement = rewrite(module, names[0])
        except (MemoryError, CheckpointError):
            raise
        except Exception as error:  # the module's own code still gives the right answer
            self.left[type(module).__name__] = describe(error)
            return
        if replacement is not None:
            self._outliving[module] = carry_over(module, replacement)
            for name in names:
                model.set_submodule(name, replacement)
        if self._untrimmed > TRIM_EVERY:
            self._untrimmed = 0
            return_freed_memory()

    def _rebind(self, model: nn.Module) -> None:
        rebind = Rebinder(self._outliving.items())
        for module in model.modules() if self._outliving else ():
            vars(module).update({name: rebind(value) for name, value in vars(module).items()})
        self._outliving.clear()

    def _pack(self, module: nn.Module, name: str, transposed: bool) -> Weight:
        self._follow(module, name, weight := self._packer.pack(module, name, transposed), transposed)
        return weight

    def _follow(self, module: nn.Module, name: str, copy: Tensor | Weight | None, transposed: bool = False) -> None:
        if self._live and copy is not None:
            self.derived.append(Derived.copy_of(getattr(module, name), copy, transposed))

    def _style(self, name: str) -> str | None:
        return compat.get_parameter_plan(f"{name}.weight", self._plan)

    def _can_replace(self, module: nn.Module, exact: bool, *weights: str) -> bool:
        tensors = [tensor for tensor in map(parameters_of(module).get, weights) if not quantized_in(tensor)]
        if not exact:
            reason = "a subclass has behaviour of its own"
        elif "quantization_scheme" in vars(module):
            reason = "compressed-tensors has given it a forward of its own"
        elif not all(map(_holds_floats, tensors)):
            reason = "its weights are not plain float32, bfloat16 or float16 tensors"
        else:
            return True
        self.left[type(module).__name__] = reason
        return False

    def _is_new(self, *kind: Any) -> bool:
        return kind not in self._checked

    def _passed(self, error: float, *kind: Any) -> None:
        self._checked.add(kind)
        self.error = max(self.error, error)

    def _linear(self, module: Any, name: Any) -> nn.Module | None:
        if isinstance(module, ParallelLinear):  # from an earlier rewrite; its bias may have changed since
            module.operation = dataclasses.replace(module.operation, bias=float_parameter(module.bias))
            self.replaced[type(module).__name__] += 1
        if not isinstance(module, nn.Linear | Conv1D):
            return None
        if not self._can_replace(module, plain_type(module) in (nn.Linear, Conv1D), "weight"):
            return None
        transposed = isinstance(module, Conv1D)
        matrix = module.weight
        weight = self._packed.get((id(matrix), transposed)) or self._pack(module, "weight", transposed)
        self._untrimmed += matrix.nbytes
        style = self._style(name)
        replacement = linear_class(style)(module, weight, self._backend, style, transposed)
        kind = type(module), matrix.shape, weight.kind[0], module.bias is None
        if self._is_new(*kind):
            x = noise(2, weight.depth, device=matrix.device)
            columns = torch.linspace(0, weight.columns - 1, 64, dtype=torch.float64, device="cpu").long()
            bias = None if module.bias is None else module.bias[columns].float()
            expected = functional.linear(x, rows_held(weight, self._backend, matrix, transposed, columns), bias)
            tolerance = tolerance_for(weight, self._backend) if quantized_in(replacement.weight) else EXACT
            actual = replacement.forward(x)[:, columns]
            self._passed(require_close("the packed product", actual, expected, tolerance), *kind)
        if id(module.weight) in self._tied:
            self._packed[id(module.weight), transposed] = weight
        self._follow(module, "bias", replacement.operation.bias)
        round_like(module, replacement)
        self.replaced[type(replacement).__name__] += 1
        return replacement.eval()

    def _embedding(self, module: Any, name: Any) -> nn.Module | None:
        if not isinstance(module, nn.Embedding):
            return None
        packed = self._packed.get((id(parameters_of(module).get("weight")), False))
        exact = type(module) is nn.Embedding and module.max_norm is None
        if not packed and module.max_norm is None and self._must_own(parameters_of(module).get("weight")):
            packed = self._pack(module, "weight", False)
            self._untrimmed += module.weight.nbytes
            if id(module.weight) in self._tied:
                self._packed[id(module.weight), False] = packed
        if not self._can_replace(module, exact, "weight"):
            if packed and module.max_norm is None:
                parameters_of(module)["weight"] = stand_in(packed, self._backend, module.weight)
            return None
        if not packed:
            leave_files(module)
        style, table = self._style(name), packed or Weight.plain(module.weight.contiguous())
        self._follow(module, "weight", None if packed else table)
        replacement = embedding_class(style)(module, table, self._backend, style)
        ids = torch.tensor([[0, table.columns // 2, table.columns - 1]], device=module.weight.device)
        expected = rows_held(table, self._backend, module.weight, False, ids[0]).to(module.weight.dtype)
        require_close("the lookup", replacement.forward(ids)[0].float(), expected.float())
        self.replaced[type(replacement).__name__] += 1
        return replacement.eval()

    def _must_own(self, table: Any) -> bool:
        """Codes need the backend's layout. A CPU recording holds a table's address, and `share_memory` frees any."""
        return bool(quantized_in(table)) or (self._backend.name == "cpu" and _holds_floats(table) and table.ndim == 2)

    def _experts(self, module: Any, name: Any) -> None:
        if "grouped" in vars(module):
            self.replaced["GroupedExperts"] += 1
            return
        if not is_experts(module) or not self._can_replace(module, True, *weight_names(module)):
            return
        finders = compat.apply_gate, compat.apply_post_expert_norm
        grouped = GroupedExperts.pack(module, self._backend, self._pack, *finders)
        self._untrimmed += grouped.up.weight.data.nbytes + grouped.down.weight.data.nbytes
        kind = type(module), grouped.up.weight.data.shape, grouped.down.weight.kind[0]
        if self._is_new(*kind):
            self._passed(self._check_experts(module, grouped), *kind)
        for each, operation in zip(weight_names(module), (grouped.up, grouped.down), strict=True):
            self._follow(module, f"{each}_bias", operation.bias)
        grouped.take_over_weights(module)
        module.grouped = grouped
        override(module, "forward", _run_grouped)
        self.replaced["GroupedExperts"] += 1

    def _check_experts(self, module: Any, grouped: GroupedExperts) -> float:
        """Against the module's own loop over its first experts, in float32."""
        up, device = grouped.up.weight, self._backend.device
        count = min(up.groups, 2 if up.columns * up.depth < 1 << 24 else 1)
        sample = twin(module)
        for name, weight in zip(weight_names(module), (up, grouped.down.weight), strict=True):
            parameters_of(sample)[name] = matrices_held(weight, getattr(module, name), module.is_transposed, count)
        for part in sample.modules():
            for name, tensor in part.named_parameters(recurse=False, remove_duplicate=False):
                parameters_of(part)[name] = (tensor[:count] if part is sample and tensor.ndim == 3 else tensor).float()
        hidden, weights = noise(3, up.depth, device=device), noise(3, count, device=device).abs()
        ids = torch.stack([torch.arange(count, device=device).roll(row) for row in range(3)])
        expected = own_code(module)(sample, hidden, ids, weights)
        tolerance = tolerance_for(up, self._backend)
        return require_close("the grouped product", grouped(sample, hidden, ids, weights), expected, tolerance)
