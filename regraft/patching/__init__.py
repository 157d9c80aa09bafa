"""Puts an engine behind a live model's `generate`."""

import functools
import inspect
import logging
import operator
from typing import Any, Unpack

from torch import nn
from transformers import GenerationMixin

from regraft.adapter import compat
from regraft.adapter.check.own_model import unwrapped
from regraft.adapter.checkpoint.tokenizer import tokenizer_of
from regraft.adapter.lora.modules import base_of
from regraft.api import wrap
from regraft.engine.engine import Engine
from regraft.errors import UnsupportedModelError
from regraft.options import EngineKeywords
from regraft.patching.decoding import DecodingCall
from regraft.patching.limits import NotServedError, require_plain_call, require_plain_peft, served_by_all

_log = logging.getLogger("regraft")


def patch(model: nn.Module, tokenizer: Any = None, **options: Unpack[EngineKeywords]) -> Engine:
    """Make `model.generate` run on an engine, and return that engine. The arguments are those of `wrap`.

    `generate` keeps its arguments, defaults and return types. A call that the engine does not serve goes to
    transformers' own code. Patching again with the same arguments changes nothing; with others, it replaces the engine.
    """
    before = _patch_of(model := unwrapped(model))
    if before and before.engine.model is not None and before.options == options:
        if tokenizer is not None:
            before.engine.tokenizer = tokenizer_of(tokenizer)
        return before.engine
    engine = wrap(model, tokenizer, **options)
    if not engine.model.can_generate():
        raise UnsupportedModelError(f"{type(model).__name__} has no generate to patch. Use regraft.wrap and embed.")
    unpatch(model)
    base_of(engine.model).generate = _PatchedGenerate(engine, options)
    return engine


def unpatch(model: nn.Module) -> None:
    """Give the model its own `generate` back, and close the engine. Does nothing to a model that is not patched."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"unpatch takes the model that was patched, not a {type(model).__name__}.")
    if patched := _patch_of(model):
        patched.engine.close()
        patched.remove()


def _patch_of(model: Any) -> "_PatchedGenerate | None":
    """The patched model may be inside a wrapper, such as PEFT's, and so may its `generate`, as under FSDP2."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        generate = inspect.unwrap(vars(module).get("generate"), stop=lambda each: isinstance(each, _PatchedGenerate))  # type: ignore[arg-type]
        if isinstance(generate, _PatchedGenerate):
            return generate
    return None


class _PatchedGenerate:
    def __init__(self, engine: Engine, options: EngineKeywords) -> None:
        self.engine, self.options, self.model = engine, options, base_of(engine.model)
        self._stock, self._was_on_instance = self.model.generate, "generate" in vars(self.model)
        self._logged: set[str] = set()
        functools.update_wrapper(self, self._stock, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.engine.model is not None:  # closing the engine ends the patch
            try:
                if self.engine.is_in_step:
                    raise NotServedError("it comes from a logits processor of another call")
                require_plain_peft(self.engine.model)
                require_plain_call(self.model, self._stock, args, kwargs)
            except NotServedError as reason:
                self.note(reason)
            else:
                return GenerationMixin.generate(_Host(self), *args, **kwargs)
        return self._stock(*args, **kwargs)

    def note(self, reason: NotServedError) -> None:
        if str(reason) not in self._logged:
            self._logged.add(str(reason))
            _log.warning("regraft leaves this call of generate to transformers: %s.", reason)

    def remove(self) -> None:
        if vars(self.model).get("generate") is not self:  # a wrapper holds it, and reaches the stock method through it
            return
        if self._was_on_instance:
            self.model.generate = self._stock
        else:
            del self.model.generate

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model gets the stock method, and so needs no engine and no regraft."""
        return operator.getitem, ([self._stock], 0)


class _Host:
    """Stands for the model in transformers' `generate`, which prepares a call and then runs its class's `_sample`.

    The public way to replace that loop, `custom_generate`, loses the streamer and the tokenizer of `stop_strings`.
    """

    def __init__(self, patched: _PatchedGenerate) -> None:
        self._patched = patched

    def __getattr__(self, name: str) -> Any:
        return getattr(self._patched.model, name)

    def sample(self, input_ids: Any, synced_gpus: bool = False, **arguments: Any) -> Any:
        try:
            with served_by_all(synced_gpus, input_ids.device):
                call = DecodingCall(self._patched.engine, input_ids, **arguments)
        except NotServedError as reason:
            self._patched.note(reason)
        else:
            return call.run()
        return compat.sample(self._patched.model)(input_ids, synced_gpus=synced_gpus, **arguments)


setattr(_Host, compat.sample.name, _Host.sample)
