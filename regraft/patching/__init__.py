"""Puts an engine behind a live model's `generate`, or behind its `forward` if it does not generate."""

import inspect
from collections.abc import Iterator
from typing import Any, Unpack

from torch import nn
from transformers import PreTrainedModel

from regraft.adapter.check.own_model import unwrapped
from regraft.adapter.checkpoint.processor import processor_of
from regraft.adapter.checkpoint.tokenizer import tokenizer_of
from regraft.adapter.lora.modules import base_of
from regraft.api import wrap
from regraft.engine.engine import Engine
from regraft.errors import UnsupportedModelError
from regraft.options import EngineKeywords
from regraft.patching.forward import PatchedForward
from regraft.patching.generate import PatchedGenerate
from regraft.patching.method import PatchedMethod


def patch(model: nn.Module, tokenizer: Any = None, **options: Unpack[EngineKeywords]) -> Engine:
    """Make `model.generate` run on an engine, and return that engine. The arguments are those of `wrap`.

    Of a model that does not generate, it is `forward` that runs on the engine. `model` may then also be a
    SentenceTransformer or a CrossEncoder.

    The method keeps its arguments, defaults and return types. A call that the engine does not serve goes to
    transformers' own code. Patching again with the same arguments changes nothing; with others, or with
    `calibration`, it replaces the engine.
    """
    if any(kind.__module__.startswith("sentence_transformers.") for kind in type(model).__mro__):
        model, tokenizer = _encoder_in(model), getattr(model, "tokenizer", None) if tokenizer is None else tokenizer
    base = base_of(model := unwrapped(model))
    before = next((patched for patched in _patches_in(model) if patched.model is base), None)
    # Texts can be compared only by reading them, which would use an iterator up.
    is_comparable = before and options.get("calibration") is before.options.get("calibration") is None
    if before and is_comparable and before.engine.model is not None and before.options == options:
        if tokenizer is not None:
            before.engine.tokenizer, before.engine.processor = tokenizer_of(tokenizer), processor_of(tokenizer)
        return before.engine
    engine = wrap(model, tokenizer, **options)
    unpatch(model)
    kind = PatchedGenerate if engine.model.can_generate() else PatchedForward
    setattr(base, kind.name, kind(engine, options))
    return engine


def unpatch(model: nn.Module) -> None:
    """Give the model its own method back, and close the engine. Does nothing to a model that is not patched."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"unpatch takes the model that was patched, not a {type(model).__name__}.")
    for patched in list(_patches_in(model)):
        patched.engine.close()
        patched.remove()


def _patches_in(model: Any) -> Iterator[PatchedMethod]:
    """The patched model may be inside a wrapper, such as PEFT's, and so may its method, as under FSDP2."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        for name in (PatchedGenerate.name, PatchedForward.name):
            method = inspect.unwrap(vars(module).get(name), stop=lambda each: isinstance(each, PatchedMethod))  # type: ignore[arg-type]
            if isinstance(method, PatchedMethod):
                yield method


def _outermost_models(module: nn.Module) -> Iterator[Any]:
    if isinstance(base_of(module), PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _outermost_models(child)


def _encoder_in(outer: nn.Module) -> nn.Module:
    """The transformers model of an object from sentence-transformers."""
    models, name = list(dict.fromkeys(_outermost_models(outer))), type(outer).__name__
    if len(models) != 1:
        advice = " Patch each of them." if models else ""
        raise UnsupportedModelError(f"This {name} holds {len(models)} transformers models, not one.{advice}")
    if models[0].can_generate():
        raise UnsupportedModelError(
            f"This {name} calls the forward of a {type(models[0]).__name__}, of which patch serves only generate. "
            "Use regraft.wrap and engine.score."
        )
    return models[0]
