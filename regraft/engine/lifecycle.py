"""What an engine builds from its model, and keeps up to date as the model or its adapters change."""

import dataclasses
import gc
import weakref
from collections.abc import Collection
from typing import Any

from regraft.adapter.changes.watch import Changes
from regraft.adapter.check.precision import true_float32
from regraft.adapter.lora.files import LoraFile
from regraft.adapter.paged_model import PagedModel
from regraft.adapter.prepared_model import PreparedModel
from regraft.adapter.rewrite.modules import return_freed_memory
from regraft.errors import UnsupportedModelError, warn
from regraft.options import EngineOptions
from regraft.runtime.counters import Counters
from regraft.runtime.fallback import FallbackStepper
from regraft.runtime.ranks import SingleRank
from regraft.runtime.stepper import Stepper

AnyStepper = Stepper | FallbackStepper


class Lifecycle:
    """A model, its adapters and the stepper that runs them. Only the holder of the loop's lock changes it.

    With `owned`, nobody else holds the model, so the first build may rewrite it in place.
    """

    def __init__(self, model: Any, options: EngineOptions, owned: bool) -> None:
        self.model, self.options, self.counters = model, options, Counters()  # the model is None once closed
        self.stepper: AnyStepper | None = None
        self.builds, self.was_edited = 0, False
        self._owned, self.adapters = owned, dict[str, LoraFile]()
        self._warned_of: str | None = None

    def require_open(self) -> None:
        if self.model is None:
            raise RuntimeError("This engine is closed. Make a new one with regraft.load or regraft.wrap.")

    @true_float32()
    def build(self, checked: Collection[str] = (), prepared: PreparedModel | None = None) -> AnyStepper:
        """`checked` names the adapters that have passed their check on this very model, which may be `prepared`."""
        self.require_open()
        options, owned, ranks = self.options, self._owned and not self.builds, SingleRank()
        self.builds += 1
        if prepared is None:
            prepared, ranks = self._prepare(options, owned, self.adapters, checked)
        if isinstance(prepared.model, PagedModel):
            self.stepper = Stepper(prepared, prepared.model, options, self.counters, ranks, self._owned)
        elif options.cache_dtype:
            raise UnsupportedModelError(f"cache_dtype needs the paged cache, and here {prepared.reason}. Leave it out.")
        else:
            self.stepper = FallbackStepper(prepared, prepared.model, options, self.counters)
        return_freed_memory()
        if (reason := prepared.reason) and reason != self._warned_of:
            self._warned_of = reason
            warn(f"regraft runs {type(self.model).__name__} in fallback mode, on its own cache: {reason}.")
        return self.stepper

    def drop_stepper(self) -> None:
        model = self.stepper and weakref.ref(self.stepper.prepared.model.module)
        self.stepper = None
        # Cycles may hold the packed weights: a wrapper on an instance, or a failed request and its traceback.
        if model and model():
            gc.collect()

    def update(self, changes: Changes) -> None:
        """Takes up new values in the model's old tensors. If that fails or is cut short, there is no stepper."""
        stepper, self.stepper = self.stepper, None
        assert stepper is not None
        changed = stepper.prepared.update(changes)
        if isinstance(stepper, Stepper):
            stepper.executor.renew(changed)
            if not stepper.prepared.passes_again(stepper.executor.proves_rows_independent):
                return
        self.stepper = stepper

    @true_float32()
    def set_adapters(self, adapters: dict[str, LoraFile]) -> None:
        """Builds with these adapters, on the weights that are packed. If that fails, the earlier adapters stay."""
        before, stepper = self.adapters, self.stepper
        checked = [name for name, adapter in adapters.items() if before.get(name) is adapter]
        prepared = stepper.prepared.with_adapters(adapters, checked) if stepper else None
        del stepper
        self.drop_stepper()
        try:
            self.adapters = adapters
            if isinstance(built := self.build(checked, prepared), Stepper) and adapters:
                built.executor.try_adapters()
        except BaseException:
            self.adapters, self.stepper = before, None
            raise

    @true_float32()
    def fall_back(self, error: Exception) -> None:
        """Leaves the paged steps, which cannot take some media, on the weights that are packed."""
        if isinstance(self.stepper, Stepper):
            prepared = self.stepper.prepared.in_fallback_mode(error, self.adapters)
            self.stepper = None
            self.build(prepared=prepared)

    def close(self) -> None:
        self.drop_stepper()
        self.options = dataclasses.replace(self.options, speculation=None)  # it holds a proposer's weights

    def _prepare(self, *arguments: Any) -> tuple[PreparedModel, SingleRank]:
        return PreparedModel(self.model, *arguments), SingleRank()
