"""An engine as a checkpoint, and as a pickle."""

import copy
import dataclasses
import os
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from regraft.adapter.checkpoint.files import Checkpoint
from regraft.adapter.checkpoint.keys import listed
from regraft.adapter.checkpoint.tokenizer import with_own_template
from regraft.adapter.saving.folder import copy_sentence_files, replacing, write_model
from regraft.engine.loop import Loop
from regraft.errors import UnsupportedModelError, warn
from regraft.options import EngineOptions, Mtp, ProposerWeights


class Origin(NamedTuple):
    """Where an engine from `load` comes from. `reload` takes the engine options."""

    checkpoint: Checkpoint
    files: list[tuple]  # each one's path, size and time, as they were read
    reload: Callable[..., Any]


def save(
    loop: Loop, model: Any, parts: tuple[Any, Any], origin: Origin | None, folder: str | os.PathLike, shard_size: Any
) -> None:
    """`parts` are the tokenizer and the processor."""
    options, (tokenizer, processor) = loop.lifecycle.options, parts
    is_own_copy = origin is not None or options.quantization is not None
    if options.ranks > 1:
        raise UnsupportedModelError("save_pretrained runs on one rank. Make an engine with no parallelism for it.")
    if is_own_copy and getattr(model, "peft_config", None):
        raise UnsupportedModelError(
            "save_pretrained does not merge an adapter. Load the model with PEFT, call merge_and_unload(), and give "
            "the result to regraft.wrap."
        )
    loop.prepare(force=True)
    if adapters := list(loop.lifecycle.adapters):
        warn(f"The adapters from load_adapter ({', '.join(adapters)}) are no part of the model, and are not saved.")
    checkpoint = origin.checkpoint if origin else _checkpoint_in_folder(model.name_or_path)
    is_origin = checkpoint is not None and checkpoint.lies_in(folder)
    if checkpoint and checkpoint.left_out:
        cause = f"load has left out {listed(checkpoint.left_out, 2)} of {checkpoint.name!r}"
        if is_origin:
            raise FileExistsError(f"{cause}, and saving over it would lose them. Name another folder.")
        warn(f"{cause}, so they are not saved.")
    with replacing(folder, is_origin) as new:
        if is_own_copy:
            prepared = loop.stepper.prepared
            loop.between_steps(lambda: write_model(prepared.rewritten, model, new, shard_size))
        else:
            model.save_pretrained(new, max_shard_size=shard_size)
        if tokenizer is not None:
            (with_own_template(tokenizer) if processor else tokenizer).save_pretrained(new)
        if processor:
            _with_tokenizer(processor, tokenizer).save_pretrained(new)
        if checkpoint:
            copy_sentence_files(checkpoint, new)


def _checkpoint_in_folder(name: str) -> Checkpoint | None:
    return Checkpoint(name) if os.path.isdir(name) else None


def _with_tokenizer(processor: Any, tokenizer: Any) -> Any:
    """A processor writes its own tokenizer's files, and its own chat template."""
    if tokenizer is None or not hasattr(processor, "tokenizer"):
        return processor
    if (template := getattr(processor, "chat_template", None)) and template != tokenizer.chat_template:
        warn("The tokenizer's chat template is not saved, as the processor has another. Set both.")
    (processor := copy.copy(processor)).tokenizer = with_own_template(tokenizer)
    return processor


def pickled(loop: Loop, kind: type, model: Any, parts: tuple[Any, Any], origin: Origin | None) -> tuple:
    """For `__reduce__`. It holds all that decides the engine's results, and nothing that use changes."""
    prepared, lifecycle = loop.prepare(force=True).prepared, loop.lifecycle
    options = {each.name: getattr(lifecycle.options, each.name) for each in dataclasses.fields(EngineOptions)}
    if isinstance(proposer := options["speculation"], Mtp | ProposerWeights):  # without the weights that it has read
        options["speculation"] = "mtp" if isinstance(proposer, Mtp) else dataclasses.replace(proposer)
    if origin is None:
        return _wrapped, (kind, model, parts, options), lifecycle.adapters
    if lifecycle.was_edited or prepared.hooks.active:
        raise pickle.PicklingError(
            "This engine is pickled as its checkpoint's name, and its model has been edited or has hooks. "
            "Load the model with transformers and use regraft.wrap."
        )
    settings = getattr(model, "generation_config", None)
    return _loaded, (origin.reload, origin.files, parts, options, settings), lifecycle.adapters


def _wrapped(kind: type, model: Any, parts: tuple[Any, Any], options: dict[str, Any]) -> Any:
    return kind(model, parts[0], EngineOptions.of(options), owned=False, processor=parts[1])


def _loaded(
    reload: Callable[..., Any], files: list, parts: tuple[Any, Any], options: dict[str, Any], settings: Any
) -> Any:
    engine = reload(**options)
    if engine._origin.files != files:  # noqa: SLF001
        engine.close()
        raise pickle.UnpicklingError("The engine's checkpoint has changed since it was loaded. Load it again.")
    engine.tokenizer, engine.processor = parts
    if settings is not None:
        engine.model.generation_config = settings
    return engine
