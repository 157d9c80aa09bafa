"""Which calls of `generate` the engine serves. Whatever is not known to give the same result is not."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.generation import logits_process as hf

from regraft.adapter import compat
from regraft.adapter.changes.hooks import any_hooked
from regraft.adapter.check.gathered import ShardedError
from regraft.adapter.check.own_model import outer_additions
from regraft.adapter.lora.modules import base_of
from regraft.adapter.media.inputs import reads_media
from regraft.adapter.prepared_model import PreparedModel
from regraft.errors import UnsupportedModelError
from regraft.torch_compat import pre_hooks_of

_CACHES = ("cache", "past_key_values", "cache_params")
# `generate` adds these itself, and none of them changes its result.
_BOOKKEEPING = ("cache", "logits_to_keep", "tokenizer", "use_cache", "attention_mask", "position_ids")
_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")

# They treat each row by itself, or the engine knows how to take one row's part.
_ROW_BY_ROW = (
    hf.EpsilonLogitsWarper, hf.EtaLogitsWarper, hf.ExponentialDecayLengthPenalty, hf.ForcedBOSTokenLogitsProcessor,
    hf.ForcedEOSTokenLogitsProcessor, hf.InfNanRemoveLogitsProcessor, hf.LogitNormalization,
    hf.MinLengthLogitsProcessor, hf.MinNewTokensLengthLogitsProcessor, hf.MinPLogitsWarper,
    hf.NoBadWordsLogitsProcessor, hf.NoRepeatNGramLogitsProcessor, hf.PrefixConstrainedLogitsProcessor,
    hf.RepetitionPenaltyLogitsProcessor, hf.SequenceBiasLogitsProcessor, hf.SuppressTokensAtBeginLogitsProcessor,
    hf.SuppressTokensLogitsProcessor, hf.TemperatureLogitsWarper, hf.TopHLogitsWarper, hf.TopKLogitsWarper,
    hf.TopPLogitsWarper, hf.TypicalLogitsWarper, hf.WatermarkLogitsProcessor,
    hf.WhisperTimeStampLogitsProcessor,
)  # fmt: skip
# They hold a second sequence for each row.
_PAIRED = (
    hf.EncoderNoRepeatNGramLogitsProcessor,
    hf.EncoderRepetitionPenaltyLogitsProcessor,
    hf.UnbatchedClassifierFreeGuidanceLogitsProcessor,
)


class NotServedError(Exception):
    """Its message is the reason. Nothing has been done that transformers' code cannot go on from."""


def require_plain_peft(model: Any) -> None:
    """`model` may be a PeftModel, and have gained an adapter since it was patched."""
    try:
        base = base_of(model)
    except UnsupportedModelError:
        raise NotServedError("the model has a PEFT adapter that changes its inputs") from None
    if outer_additions(model, base):
        raise NotServedError("PEFT's model has a hook or a forward of its own")


@contextlib.contextmanager
def served_by_all(synced: bool, device: torch.device) -> Iterator[None]:
    """Raises NotServedError if the block finds the model sharded, or with `synced` raises on any rank.

    Under `synced_gpus`, transformers' loop on one rank waits in each step for that on all others.
    """
    served = torch.zeros((), device=device)
    try:
        yield
        served += 1
    except ShardedError:
        raise NotServedError("the model's parameters are sharded, and not all are gathered") from None
    finally:
        if synced:
            torch.distributed.all_reduce(served, torch.distributed.ReduceOp.MIN)
    if synced and not served:
        raise NotServedError("another rank leaves its call to transformers")


def require_plain_call(model: Any, stock: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """What can be told before `generate` has prepared the call."""
    function = getattr(stock, "__func__", None)
    # Such as Whisper's, which calls the usual one for each window of a sound.
    is_around_it = function is type(model).generate and function.__module__.startswith("transformers.models.")
    has_own_loop = any(loop(type(model)) is not loop(GenerationMixin) for loop in (compat.sample, compat.beam_search))
    if has_own_loop or not (function is GenerationMixin.generate or (is_around_it and reads_media(model))):
        raise NotServedError("the model has a generate of its own")
    preparer = getattr(model.prepare_inputs_for_generation, "__self__", None)
    if preparer is None or preparer is not model:
        raise NotServedError("the model's prepare_inputs_for_generation has been replaced")
    # PEFT hands this argument to its layers through hooks, which expect one row of the batch for each name.
    hooks = (hook for module in model.modules() for hook in pre_hooks_of(module).values())
    if any("adapter_names" in getattr(hook, "keywords", ()) for hook in hooks):
        raise NotServedError("it sets adapter_names")
    if any_hooked(model):
        raise NotServedError("the model has a forward hook, which may index the rows or positions of a batch")

    named = inspect.signature(stock).bind(*args, **kwargs).arguments
    others = named.get("kwargs", {})
    if (named | others).get("custom_generate") is not None or others.get("cache_implementation") == "paged":
        raise NotServedError("it asks for another decoding loop")
    if any(others.get(name) is not None for name in _CACHES):
        raise NotServedError("it was given a cache")
    config, _ = compat.prepare_generation_config(model)(named.get("generation_config"), **others)
    if (mode := config.get_generation_mode((named | others).get("assistant_model"))) not in _MODES:
        raise NotServedError(f"it asks for {mode.value.replace('_', ' ')}")
    if config.is_assistant:
        raise NotServedError("the model is another's assistant")


def other_inputs(model_inputs: Mapping[str, Any], takes_media: bool) -> list[str]:
    """The names of those that are set, beside the text. Only media are served."""
    unset = {name for name, x in model_inputs.items() if x is None or x is False or (isinstance(x, Mapping) and not x)}
    names = [name for name in model_inputs if name not in _BOOKKEEPING and name not in unset]
    if refused := [name for name in names if not takes_media or name.startswith("output_")]:
        raise NotServedError(f"it sets {refused[0]}")
    return names


def require_fixed_frequencies(prepared: PreparedModel, width: int) -> None:
    """For a paged model, and a batch that gets this wide with its padding."""
    if 0 < (original := prepared.model.rope_scaling.original) < width:  # type: ignore[union-attr]
        raise NotServedError(f"past {original} tokens, the rotary frequencies depend on the whole batch")


def require_row_by_row(processors: Sequence[Any], rows: int) -> None:
    """Rows advance apart from each other, so no processor sees the whole batch unless that is one row."""
    for processor in processors:
        name = getattr(processor, "__name__", type(processor).__name__)
        # The engine gives each row a copy of SynthID's processor, where the caller's own would keep its state.
        if isinstance(processor, (*_PAIRED, hf.SynthIDTextWatermarkLogitsProcessor, hf.WhisperNoSpeechDetection)):
            raise NotServedError(f"it uses {name}")
        if rows > 1 and type(processor) not in _ROW_BY_ROW:
            raise NotServedError(f"the logits processor {name} may need the whole batch at once")


def padding(inputs: Tensor, mask: Tensor | None, positions: Tensor | None) -> list[int]:
    """How many places at the left of each row of `inputs` [rows, width, ...] are padding."""
    rows, width = inputs.shape[:2]
    if mask is not None and mask.shape != (rows, width):
        raise NotServedError("its attention_mask has another shape than its input")
    kept = torch.ones(rows, width, dtype=torch.bool) if mask is None else mask.cpu() != 0
    counts = width - kept.sum(1, keepdim=True)
    own_positions = torch.arange(width) - counts
    if not torch.equal(kept, own_positions >= 0):
        raise NotServedError("its padding is not all on the left; set the tokenizer's padding_side to 'left'")
    if positions is not None and (positions.shape[-1] != width or ((positions.cpu() != own_positions) & kept).any()):
        raise NotServedError("it sets position_ids")
    return counts[:, 0].tolist()
