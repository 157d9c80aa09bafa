"""One stage of a pipeline: the model's own forward pass, in which other stages' layers hand their input on."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from regraft import torch_compat
from regraft.adapter.check.comparison import noise
from regraft.adapter.paged_model import StageEnd
from regraft.adapter.rewrite.twin import override, twin, widen
from regraft.errors import UnsupportedModelError
from regraft.kernels.backend import Backend
from regraft.parallel_linear.shards import Collectives, dealt
from regraft.torch_compat import buffers_of, modules_of, parameters_of

_ROWS = 61  # of the table that stands in for the embedding


class _AbsentEmbedding(nn.Module):
    """Gives a later stage something to compute on while it checks and records itself."""

    def __init__(self, like: Tensor, device: torch.device) -> None:
        super().__init__()
        self.weight = nn.Parameter(noise(_ROWS, like.shape[1], device=device).to(like.dtype), False)

    def forward(self, input: Tensor) -> Tensor:
        return functional.embedding(input % _ROWS, self.weight)


def _passing_on(original: Callable) -> Callable:
    return lambda self, *args, **kwargs: args[0] if args else kwargs["hidden_states"]


def _receiving(original: Callable) -> Callable:
    return lambda self, *args, **kwargs: self.stage.receive(original(self, *args, **kwargs))


def _sending(original: Callable) -> Callable:
    def call(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        hidden = original(self, *args, **kwargs)
        if not isinstance(hidden, Tensor):
            raise UnsupportedModelError("its layers return more than the hidden states")
        raise StageEnd(self.stage.send(hidden)[0].flatten(1))

    return call


def _without_hooks(module: Callable[[], Any], /, *args: Any, **kwargs: Any) -> Any:
    return module().forward(*args, **kwargs)


class PipelineStage:
    """A run of a model's layers. Only while it is `live` does it receive and send activations, in float32."""

    collectives: Collectives

    def __init__(self, model: Any, index: int, count: int) -> None:
        self.is_first, self.is_last, self._live = index == 0, index == count - 1, False
        lists = {name: each for name, each in model.named_modules() if isinstance(each, nn.ModuleList)}
        name = max(lists, key=lambda name: sum(each.numel() for each in lists[name].parameters()), default="")
        self._layers = [f"{name}.{at}" for at in range(len(lists.get(name, ())))]
        if len(self._layers) < count:
            raise ValueError(
                f"pipeline_parallel={count} is more than the {len(self._layers)} layers of {type(model).__name__}. "
                f"The sizes that work are 1 to {max(len(self._layers), 1)}."
            )
        (self._own,) = dealt(len(self._layers), count)[index]
        names = {id(module): name for name, module in model.named_modules()}
        self._embedding, head = names[id(model.get_input_embeddings())], names.get(id(model.get_output_embeddings()))
        self._absent = [layer for at, layer in enumerate(self._layers) if at not in self._own]
        self._absent += [self._embedding] * (not self.is_first) + ([head] if head and not self.is_last else [])
        self._prefixes = tuple(f"{name}." for name in self._absent)

    def holds(self, name: str) -> bool:
        """For the name of a module or a tensor."""
        return not f"{name}.".startswith(self._prefixes)

    def drop_others(self, model: Any, device: torch.device) -> None:
        """Other stages' layers keep their attributes, which the model's loop over them may read."""
        for name in self._absent:
            module = model.get_submodule(name)
            if name == self._embedding:
                model.set_submodule(name, _AbsentEmbedding(module.weight, device))
            elif name in self._layers:
                vars(module).update({table.name: {} for table in (modules_of, parameters_of, buffers_of)})
                override(module, "forward", _passing_on)
            else:
                model.set_submodule(name, nn.Identity())

    def connect(self, model: Any, collectives: Collectives) -> None:
        self.collectives = collectives
        for at, method, wrap, wanted in [
            (self._own[0] - 1, "forward", _receiving, not self.is_first),
            (self._own[-1], "__call__", _sending, not self.is_last),  # after its hooks
        ]:
            if wanted:
                layer = model.get_submodule(self._layers[at])
                vars(layer)["stage"] = self
                override(layer, method, wrap)

    def confine_hooks(self, model: Any) -> None:
        """A hook runs only on the stage that holds its module. On another it would be handed stand-in values."""
        for module in map(model.get_submodule, self._absent):
            vars(module)[torch_compat.compiled_call.name] = functools.partial(_without_hooks, weakref.ref(module))

    @contextlib.contextmanager
    def live(self) -> Iterator[None]:
        self._live = True
        try:
            yield
        finally:
            self._live = False

    def receive(self, like: Tensor) -> Tensor:
        def fetch(x: Tensor) -> Tensor:
            if not self._live:
                return x.clone()
            return self.collectives.group.receive(x.new_empty(x.shape, dtype=torch.float32)).to(x.dtype)

        return self.collectives.run("receive from the stage before", fetch, like, place="host")

    def send(self, hidden: Tensor) -> Tensor:
        def hand_on(x: Tensor) -> Tensor:
            copy = x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            if self._live:
                self.collectives.group.send_on(copy)
            return copy.to(x.dtype)

        return self.collectives.run("send to the next stage", hand_on, hidden, place="host")

    def check(self, model: Any, run: Callable[[Any], Tensor], backend: Backend) -> None:
        """That the hidden states are all that one layer hands to later ones. Whatever else could be is NaN here."""
        trial, order = widen(twin(model, "eager"), backend), list[int]()

        def watch(at: int, layer: nn.Module) -> None:
            def after(module: nn.Module, args: tuple, kwargs: dict, output: Any) -> Any:
                order.append(at)
                if any(isinstance(each, Mapping | list) and each for each in (*args, *kwargs.values())):
                    raise UnsupportedModelError("its layers share more than the hidden states")
                if not isinstance(output, Tensor):
                    raise UnsupportedModelError("its layers return more than the hidden states")
                if at == self._own[0] - 1:
                    return noise(*output.shape, device=output.device)
                return output * torch.nan if at < self._own[0] else output

            layer.register_forward_hook(after, with_kwargs=True)

        for at, name in enumerate(self._layers):
            watch(at, trial.get_submodule(name))
        if not self.is_first:
            trial.get_submodule(self._embedding).register_forward_hook(lambda module, args, out: out * torch.nan)
        if run(trial).isnan().any():
            raise UnsupportedModelError("its layers read the embeddings, or the outputs of layers before the last")
        if order != list(range(self._own.stop)):
            raise UnsupportedModelError("it does not run each of its layers once, in order")
