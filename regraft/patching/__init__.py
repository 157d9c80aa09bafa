"""Puts an engine behind a live model's `generate`."""

import inspect
from typing import Any, Unpack

from torch import nn

from regraft.adapter.check.own_model import unwrapped
from regraft.adapter.checkpoint.tokenizer import tokenizer_of
from regraft.adapter.lora.modules import base_of
from regraft.api import wrap
from regraft.engine.engine import Engine
from regraft.errors import UnsupportedModelError
from regraft.options import EngineKeywords
from regraft.patching.generate import PatchedGenerate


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
    base_of(engine.model).generate = PatchedGenerate(engine, options)
    return engine


def unpatch(model: nn.Module) -> None:
    """Give the model its own `generate` back, and close the engine. Does nothing to a model that is not patched."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"unpatch takes the model that was patched, not a {type(model).__name__}.")
    if patched := _patch_of(model):
        patched.engine.close()
        patched.remove()


def _patch_of(model: Any) -> PatchedGenerate | None:
    """The patched model may be inside a wrapper, such as PEFT's, and so may its `generate`, as under FSDP2."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        generate = inspect.unwrap(vars(module).get("generate"), stop=lambda each: isinstance(each, PatchedGenerate))  # type: ignore[arg-type]
        if isinstance(generate, PatchedGenerate):
            return generate
    return None
