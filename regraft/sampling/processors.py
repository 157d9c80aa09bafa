"""Builds the chain of transformers' logits processors for one request."""

from __future__ import annotations

import copy
import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers.generation import logits_process as hf

from regraft.adapter import compat
from regraft.sampling.edits import Bias, RuledOut, UsePenalties
from regraft.sampling.parameters import Processor


@dataclass(frozen=True)
class Target:
    """The request that a chain is built for."""

    index: int
    sample: int
    context: Sequence[int]  # the ids in front of the new tokens
    limit: int  # the most new tokens
    device: torch.device
    continues_text: bool = True  # whether the output follows on from the prompt's text, or starts one
    row: int = 0  # its place among the call's requests that have the same processors from the caller
    source: Sequence[int] = (0,)  # the ids that an encoder has read, or with no encoder the context


Factory = Callable[[Target], list[Processor]]

# What the sampler does itself, faster than transformers' warpers, in the order in which they apply.
FILTERS = ("temperature", "top_k", "top_p", "min_p")

# Each table maps a field to the value at which it does nothing.
_FROM_SAMPLING = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_new_tokens": 0, "logits_processor": ()}
# transformers has none of these, so they do nothing in a checkpoint.
ONLY_FROM_CALLER = {"logit_bias": (), "presence_penalty": 0, "frequency_penalty": 0}
_FROM_CHECKPOINT = {
    "sequence_bias": [],
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "bad_words_ids": [],
    "min_length": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "remove_invalid_values": False,
    "exponential_decay_length_penalty": None,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "watermarking_config": None,
}
_FILTERS = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
_RARE_WARPERS = {"top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
_POSITIVE = (0, math.inf)
# `generate` applies these only between two bounds, and takes any other number for "off".
_IN_EFFECT = {
    "top_p": (-math.inf, 1),
    "typical_p": (-math.inf, 1),
    "epsilon_cutoff": (0, 1),
    "eta_cutoff": (0, 1),
    **dict.fromkeys("no_repeat_ngram_size encoder_no_repeat_ngram_size min_length min_new_tokens".split(), _POSITIVE),
}


def is_off(name: str, value: Any) -> bool:
    """Whether the value is a number outside the range in which `generate` applies the field."""
    if name not in _IN_EFFECT or not isinstance(value, int | float):
        return False
    low, high = _IN_EFFECT[name]
    return not low < value < high


def _active(fields: Mapping[str, Any], neutral: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: fields[name] for name in neutral if fields.get(name) is not None}
    return {name: value for name, value in given.items() if value != neutral[name] and not is_off(name, value)}


# These search the whole vocabulary for their tokens at every step, which takes as long as a small model's layers.
_RULING_OUT: dict[type, Callable[[Any], tuple[Any, range]]] = {
    hf.MinLengthLogitsProcessor: lambda x: (x.eos_token_id, range(x.min_length)),
    hf.MinNewTokensLengthLogitsProcessor: lambda x: (x.eos_token_id, range(x.prompt_length_to_skip + x.min_new_tokens)),
    hf.SuppressTokensLogitsProcessor: lambda x: (x.suppress_tokens, range(sys.maxsize)),
    hf.SuppressTokensAtBeginLogitsProcessor: lambda x: (
        x.begin_suppress_tokens,
        range(x.begin_index, x.begin_index + 1),
    ),
}


def _quicker(processor: Any) -> Processor:
    if type(processor) not in _RULING_OUT:
        return processor
    tokens, lengths = _RULING_OUT[type(processor)](processor)
    return RuledOut(tokens.long().flatten().tolist(), lengths)


@dataclass(frozen=True)
class ProcessorChain:
    """The fields that need a processor. Called with a Target, it builds them in the order of `generate`."""

    options: Mapping[str, Any]
    eos: Sequence[int]
    vocab_size: int
    includes_filters: bool  # something comes after or between the FILTERS, so transformers has to apply those too
    fewest_kept: int = 1  # by a filter. A beam needs a token that does not end it

    @classmethod
    def of(cls, fields: Mapping[str, Any], eos: Sequence[int], do_sample: bool, vocab_size: int) -> ProcessorChain:
        options = _active(fields, _FROM_SAMPLING | ONLY_FROM_CALLER) | _active(fields, _FROM_CHECKPOINT)
        if fields.get("min_new_tokens") is not None:
            options.pop("min_length", None)
        rare = _active(fields, _RARE_WARPERS) if do_sample else {}
        has_beams = (fields.get("num_beams") or 1) > 1
        includes_filters = do_sample and bool(rare or "watermarking_config" in options or has_beams)
        if includes_filters:
            options |= rare | _active(fields, _FILTERS)
        if has_beams and fields.get("renormalize_logits"):  # with one beam it changes no choice
            options["renormalize_logits"] = True
        return cls(options, eos, vocab_size, includes_filters, max(len(eos) + 1, 2) if has_beams else 1)

    @property
    def checkpoint_fields(self) -> list[str]:
        """The fields in use that a Sampling cannot set, and that nothing has checked."""
        return [name for name in self.options if name in _FROM_CHECKPOINT or name in _RARE_WARPERS]

    def try_out(self) -> None:
        """Raises what the checkpoint's processors would raise at the first token."""
        if fields := self.checkpoint_fields:
            recipe = ProcessorChain({name: self.options[name] for name in fields}, self.eos, self.vocab_size, False)
            scores = torch.zeros(1, self.vocab_size, dtype=torch.float32, device="cpu")
            for processor in recipe(Target(0, 0, [0], 1, scores.device)):
                processor(torch.zeros(1, 1, dtype=torch.long, device="cpu"), scores.clone())

    def __call__(self, target: Target) -> list[Processor]:
        chain = self._built(self._before_callers(target))
        callers = [_callers_for_row(each, target) for each in self.options.get("logits_processor", ())]
        for own in callers:
            # As in generate, the caller's processor takes the place of a built-in one of its type.
            same = (at for at, other in enumerate(chain) if type(other) is type(own))
            built_in = [at for at in same if not any(chain[at] is each for each in callers)]
            if built_in:
                chain[built_in[0]] = own
            else:
                chain.append(own)
        return [*map(_quicker, chain), *self._built(self._after_callers(target))]

    def _built(self, makers: Mapping[str, Callable[[Any], Processor | None]]) -> list[Processor]:
        made = [make(self.options[name]) for name, make in makers.items() if name in self.options]
        return [processor for processor in made if processor is not None]

    def _before_callers(self, target: Target) -> dict[str, Callable[[Any], Processor | None]]:
        length, device, eos = len(target.context), target.device, list(self.eos)
        begin = length + (length <= 1 and "forced_bos_token_id" in self.options)
        for_uses = UsePenalties(
            self.options.get("presence_penalty", 0), self.options.get("frequency_penalty", 0), length
        )

        def on_prompt(kind: Any) -> Callable[[Any], Processor | None]:
            return lambda value: kind(value, torch.tensor([target.source], device=device)) if target.source else None

        return {
            "sequence_bias": hf.SequenceBiasLogitsProcessor,
            "logit_bias": Bias,
            "encoder_repetition_penalty": on_prompt(hf.EncoderRepetitionPenaltyLogitsProcessor),
            "repetition_penalty": hf.RepetitionPenaltyLogitsProcessor,
            "presence_penalty": lambda _: for_uses,
            "frequency_penalty": lambda _: None if "presence_penalty" in self.options else for_uses,
            "no_repeat_ngram_size": hf.NoRepeatNGramLogitsProcessor,
            "encoder_no_repeat_ngram_size": on_prompt(hf.EncoderNoRepeatNGramLogitsProcessor),
            "bad_words_ids": lambda words: hf.NoBadWordsLogitsProcessor(words, eos or None),
            "min_length": lambda least: RuledOut(eos, range(least)),
            "min_new_tokens": lambda least: RuledOut(eos, range(length + least)),
            "forced_bos_token_id": hf.ForcedBOSTokenLogitsProcessor,
            "forced_eos_token_id": lambda ids: hf.ForcedEOSTokenLogitsProcessor(length + target.limit, ids, device),
            "remove_invalid_values": lambda _: hf.InfNanRemoveLogitsProcessor(),
            "exponential_decay_length_penalty": lambda decay: hf.ExponentialDecayLengthPenalty(decay, eos, length),
            "suppress_tokens": lambda ids: hf.SuppressTokensLogitsProcessor(ids, device=device),
            "begin_suppress_tokens": lambda ids: hf.SuppressTokensAtBeginLogitsProcessor(ids, begin, device=device),
        }

    def _after_callers(self, target: Target) -> dict[str, Callable[[Any], Processor | None]]:
        def keeping(kind: Any) -> Callable[[Any], Processor]:
            return functools.partial(kind, min_tokens_to_keep=self.fewest_kept)

        return {
            "temperature": hf.TemperatureLogitsWarper,
            "top_h": hf.TopHLogitsWarper,
            "top_k": keeping(hf.TopKLogitsWarper),
            "top_p": keeping(hf.TopPLogitsWarper),
            "min_p": keeping(hf.MinPLogitsWarper),
            "typical_p": keeping(hf.TypicalLogitsWarper),
            "epsilon_cutoff": keeping(hf.EpsilonLogitsWarper),
            "eta_cutoff": keeping(functools.partial(hf.EtaLogitsWarper, device=target.device)),
            "watermarking_config": lambda config: config.construct_processor(self.vocab_size, target.device),
            "renormalize_logits": lambda _: hf.LogitNormalization(),
        }


def repairs_logits(chain: Sequence[Processor]) -> bool:
    """Whether the chain holds the processor of `remove_invalid_values`."""
    return any(isinstance(processor, hf.InfNanRemoveLogitsProcessor) for processor in chain)


def split_filters(chain: Sequence[Any]) -> tuple[list[Processor], dict[str, Any]]:
    """Takes from the end of a prepared chain the warpers that are among the FILTERS, and returns their values."""
    kinds = (hf.TemperatureLogitsWarper, hf.TopKLogitsWarper, hf.TopPLogitsWarper, hf.MinPLogitsWarper)
    rest, filters = list(chain), {}
    for name, kind in reversed(list(zip(FILTERS, kinds, strict=True))):
        last = rest[-1] if rest else None
        is_plain = getattr(last, "filter_value", -math.inf) == -math.inf and getattr(last, "min_tokens_to_keep", 1) == 1
        if type(last) is kind and is_plain:
            filters[name] = getattr(rest.pop(), name)
    return rest, filters


def from_batch(chain: Sequence[Processor], samples: int) -> Factory:
    """Serves single rows with a chain that `generate` has prepared for a whole batch."""
    chain = list(map(_quicker, chain))
    return lambda target: [_for_row(each, target.index * samples + target.sample, target) for each in chain]


def _callers_for_row(processor: Any, target: Target) -> Processor:
    """As `_for_row`, for a processor that the caller made, whose rows need not be the prompts."""
    if type(processor) in (hf.EncoderRepetitionPenaltyLogitsProcessor, hf.EncoderNoRepeatNGramLogitsProcessor):
        return processor
    return _for_row(processor, target.row, target)


def _for_row(processor: Any, row: int, target: Target) -> Processor:
    """The processor itself, or its part for one row if it holds something for each row of the batch."""
    kind = type(processor)
    if kind is hf.RepetitionPenaltyLogitsProcessor and isinstance(processor.prompt_ignore_length, torch.Tensor):
        return kind(processor.penalty, int(processor.prompt_ignore_length[row]))
    if kind is hf.PrefixConstrainedLogitsProcessor:
        return kind(lambda _, ids: compat.prefix_function(processor)(row // compat.prefix_beams(processor), ids), 1)
    if kind is hf.EncoderRepetitionPenaltyLogitsProcessor:
        narrowed = copy.copy(processor)
        narrowed.encoder_input_ids = torch.tensor([target.source], device=target.device)
        return narrowed
    if kind is hf.EncoderNoRepeatNGramLogitsProcessor:
        return kind(processor.ngram_size, torch.tensor([target.source], device=target.device))
    if kind is hf.SynthIDTextWatermarkLogitsProcessor:  # remembers the tokens that it has seen
        return copy.deepcopy(processor)
    return processor
