"""Takes new values in a live model's old tensors into the engine's copies, with no new probe or self-check."""

from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor, nn

from regraft.adapter.changes.contents import is_dense
from regraft.adapter.changes.watch import Changes, ModelWatch
from regraft.adapter.rewrite.twin import is_plain
from regraft.kernels.backend import Backend
from regraft.kernels.derived import Derived, renew
from regraft.kernels.operations import Weight
from regraft.parallel_linear import PackedTensor
from regraft.torch_compat import buffers_of, parameters_of


def _tensors_of(model: nn.Module) -> Iterator[Tensor | None]:
    """In the same order for every twin."""
    for module in model.modules():
        yield from (*parameters_of(module).values(), *buffers_of(module).values())


def followed_tensors(twin: nn.Module, watch: ModelWatch) -> set[int]:
    """The ids of the tensors whose new values need no rebuild. `twin` has not been rewritten yet."""
    if watch.has_engine_weights:
        return set()
    tensors = [each for each in _tensors_of(twin) if each is not None and is_dense(each) and each.is_floating_point()]
    # Zeros hide from the self-check whatever they multiply. Only for Hugging Face's code is that known from tests.
    return {id(tensor) for tensor in tensors if not watch.has_foreign_code or tensor.any()}


def widened_copies(narrow: nn.Module, wide: nn.Module) -> list[Derived]:
    """What `widen` has made of a twin's tensors."""
    return [
        Derived.copy_of(source, target.weight if isinstance(target, PackedTensor) else target)
        for source, target in zip(_tensors_of(narrow), _tensors_of(wide), strict=True)
        if source is not None and target is not None and target is not source and is_plain(source)
    ]


class Updates:
    """The copies that a prepared model has of the user's tensors.

    Each of `stages` may read what the earlier ones hold. `running` are the twins whose code runs.
    """

    def __init__(
        self,
        followed: set[int],
        stages: Sequence[list[Derived]],
        running: Iterable[nn.Module],
        watch: ModelWatch,
        backend: Backend,
    ) -> None:
        self._followed, self._stages, self._watch, self._backend = followed, stages, watch, backend
        modules = [module for model in running for module in model.modules()]
        self._packed = [
            each for module in modules for each in parameters_of(module).values() if type(each) is PackedTensor
        ]
        self._fields = [vars(module) for module in modules] if watch.has_foreign_code else []
        targets = (each.target for stage in stages for each in stage)
        self._holds_addresses = backend.name != "cpu" or any(type(x) is Weight and not x.packed for x in targets)

    def suffice_for(self, changes: Changes) -> bool:
        if not changes.only_values or (changes.moved and self._holds_addresses):
            return False
        return self._followed.issuperset(map(id, changes.tensors)) and not self._model_keeps_copies()

    def take(self, tensors: list[Tensor]) -> set[int]:
        """Returns the ids of all tensors and weights that have new values."""
        changed = set(map(id, tensors))
        for stage in self._stages:
            renew(stage, changed, self._backend)
        return changed

    def follow(self, tensors: list[Tensor]) -> None:
        """Takes up what a hook has just written. The user may undo that unseen, so the next call takes them again."""
        self._watch.forget(tensors)
        self.take(tensors)

    def _model_keeps_copies(self) -> bool:
        """Its code may have rescaled a weight, or put aside something that it computed from one."""
        if any(tensor.was_written for tensor in self._packed):
            return True
        if not self._fields:
            return False
        known = set(map(id, self._watch.tensors))
        kept = (id(each) for fields in self._fields for each in fields.values() if isinstance(each, Tensor))
        return self._watch.has_bookkeeping or not known.issuperset(kept)
