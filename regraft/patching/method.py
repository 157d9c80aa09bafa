"""A method of a live model that `patch` has replaced."""

import functools
import logging
import operator
from typing import Any, ClassVar

from regraft.adapter.lora.modules import base_of
from regraft.adapter.rewrite.interposed import Interposed
from regraft.engine.engine import Engine
from regraft.options import EngineKeywords
from regraft.patching.limits import NotServedError

_log = logging.getLogger("regraft")


class PatchedMethod(Interposed):
    """It is set on the instance under `name`, and leaves the calls that it does not serve to the stock method."""

    name: ClassVar[str]

    def __init__(self, engine: Engine, options: EngineKeywords) -> None:
        self.engine, self.options, self.model = engine, options, base_of(engine.model)
        super().__init__(self.model, self.name)
        self._logged: set[str] = set()
        functools.update_wrapper(self, self.stock, updated=())  # type: ignore[arg-type]

    def note(self, reason: NotServedError) -> None:
        if str(reason) not in self._logged:
            self._logged.add(str(reason))
            _log.warning("regraft leaves this call of %s to transformers: %s.", self.name, reason)

    def remove(self) -> None:
        if vars(self.model).get(self.name) is not self:  # a wrapper holds it, and reaches the stock method through it
            return
        if self.was_on_instance:
            setattr(self.model, self.name, self.stock)
        else:
            delattr(self.model, self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model gets the stock method, and so needs no engine and no regraft."""
        return operator.getitem, ([self.stock], 0)
