"""Sampling options with every default filled in, from the checkpoint or from a call to `model.generate`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from regraft.errors import RequestError, describe
from regraft.sampling import constraints, processors
from regraft.sampling.call_grammar import CallGrammar
from regraft.sampling.parameters import Processor, Sampling, checked, given_fields

Criterion = Callable[[torch.Tensor, Any], Any]
# (generation, token, raw_logits[vocabulary], scores[vocabulary]). Both are float32 and the observer's to keep.
Observer = Callable[[Any, int, torch.Tensor, torch.Tensor], None]

_CACHE_SIZE = 256

_INHERITED = """max_new_tokens min_new_tokens repetition_penalty no_repeat_ngram_size eos_token_id stop_strings
    num_return_sequences num_beams""".split()
_OF_BEAMS = ("length_penalty", "early_stopping")
# Fields that ask for another decoding loop, each with the value at which it does nothing.
_NOT_SERVED = {
    "num_beam_groups": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "dola_layers": None,
    "constraints": None,
    "force_words_ids": None,
    "max_time": None,
}


@dataclass(frozen=True, kw_only=True, eq=False)
class ResolvedSampling:
    """Everything that decides a request's tokens. Many requests share one instance."""

    max_new_tokens: int | None = None
    max_length: int | None = None  # of prompt plus output
    num_return_sequences: int | None = None
    eos_token_ids: frozenset[int] = frozenset()  # those that end the output
    stop_strings: tuple[str, ...] = ()
    skip_special_tokens: bool = True
    logprobs: bool = False
    top_logprobs: int = 0
    seed: int | None = None
    adapter: str | None = None
    given: Sampling | None = None  # what the caller asked for; None in a call to `model.generate`

    # A row passes through its processors, then through these filters, which apply only when sampling.
    make_processors: processors.Factory | None = None
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False

    stopping_criteria: tuple[Criterion, ...] = ()
    observer: Observer | None = None

    @property
    def constraint(self) -> constraints.Constraint | None:
        return self.make_processors if isinstance(self.make_processors, constraints.Constraint) else None

    @functools.cached_property
    def needs_only_tokens(self) -> bool:
        """Whether nothing reads the logits but the choice of a token."""
        return not (self.logprobs or self.make_processors or self.stopping_criteria or self.observer)

    @functools.cached_property
    def highest_biased(self) -> int:
        """The greatest id in `logit_bias`, or -1."""
        return max(dict((self.given and self.given.logit_bias) or ()), default=-1)

    @functools.cached_property
    def inverse_temperature(self) -> float:
        """Kept finite and positive in float32, since neither 0 * inf nor -inf * 0 is a number."""
        return min(max(1 / self.temperature, 1e-30), 1e30)

    def refusal(self, prompt_length: int) -> str | None:
        """Why a prompt of this length cannot be continued, if it cannot."""
        if self.max_length is None or prompt_length < self.max_length:
            return None
        limit = f"generation_config.max_length={self.max_length}"
        return f"its {prompt_length} tokens leave no room under {limit}; pass max_new_tokens"

    @classmethod
    def stock(cls, logits_processor: Iterable[Processor], samples_per_prompt: int, **fields: Any) -> ResolvedSampling:
        """Settings that apply the processors which `model.generate` has prepared for its batch.

        A generation stands for row `index * samples_per_prompt + sample` of that batch.
        """
        chain, filters = list(logits_processor), dict[str, Any]()
        # An observer is owed the scores that warpers produce, and beams add them up.
        if fields["do_sample"] and not fields.get("observer") and "num_beams" not in fields:
            chain, filters = processors.split_filters(chain)
        make = processors.from_batch(chain, samples_per_prompt) if chain else None
        return cls(make_processors=make, **fields, **filters)


class SamplingDefaults:
    """Fills the unset fields of a Sampling from a `generation_config`, and follows later edits of that object."""

    def __init__(self, generation_config: Any, tokenizer: Any, vocab_size: int) -> None:
        self._config = generation_config
        self._has_tokenizer = tokenizer is not None
        self._vocab_size = vocab_size
        self._grammars = constraints.Grammars(tokenizer, vocab_size)
        # The config's fields as last seen, and what was resolved from them. One attribute, so they change together.
        self._memo: tuple[dict[str, Any], dict[tuple, ResolvedSampling]] = ({}, {})

    def resolve(self, sampling: Sampling, calls: CallGrammar | None = None) -> ResolvedSampling:
        config, cache = self._memo
        current = getattr(self._config, "__dict__", {})
        if current != config:
            config = {name: list(value) if isinstance(value, list) else value for name, value in current.items()}
            cache = {}
            self._memo = (config, cache)
        if sampling.logits_processor:  # these need not be hashable, and the cache must not keep them alive
            return self._build(sampling, calls, config)
        if (settings := cache.get((sampling, calls))) is None:
            if len(cache) >= _CACHE_SIZE:
                cache.clear()
            settings = cache[sampling, calls] = self._build(sampling, calls, config)
        return settings

    def _build(self, sampling: Sampling, calls: CallGrammar | None, config: Mapping[str, Any]) -> ResolvedSampling:
        given: dict[str, Any] = given_fields(sampling) | ({"tool_choice": calls} if calls else {})
        do_sample = _samples(config, given)
        # Greedy decoding never reads the filters, so whatever a checkpoint has in them is no fault.
        options = _inherited(config, given, [*_INHERITED, *(processors.FILTERS if do_sample else ())]) | given
        if has_beams := options.get("num_beams", 1) > 1:
            options = _inherited(config, given, _OF_BEAMS) | options
        _refuse_other_loops({**config, **options}, do_sample)
        self._refuse_impossible(options, given, do_sample)

        _refuse_for_beams(options, given, has_beams)

        samples = options.get("num_return_sequences")
        eos = tuple(token for token in options.get("eos_token_id", ()) if token < self._vocab_size)
        if constrained := any(name in given for name in constraints.KINDS):
            if clash := next((name for name in ("ignore_eos", "min_new_tokens") if given.get(name)), None):
                raise RequestError(f"Structured output ends with an EOS token when it is complete. Leave {clash} out.")
            options |= dict.fromkeys(name for name in constraints.OVERRULED if name not in given)
            eos = self._grammars.ends(eos)
        fields = {**config, **dict.fromkeys(processors.ONLY_FROM_CALLER), **options}
        recipe = processors.ProcessorChain.of(fields, eos, do_sample, self._vocab_size)
        own_filters = processors.FILTERS if do_sample and not recipe.includes_filters else ()
        try:
            recipe.try_out()
        except Exception as error:
            raise RequestError(
                f"transformers cannot apply the checkpoint's {', '.join(recipe.checkpoint_fields)} "
                f"({describe(error)}). Correct engine.model.generation_config."
            ) from error
        make = recipe if recipe.options else None
        return ResolvedSampling(
            max_new_tokens=options.get("max_new_tokens"),
            max_length=None if "max_new_tokens" in options else config.get("max_length"),
            # Many checkpoints spell out the default of 1, which must not change the shape of the result.
            num_return_sequences=samples if samples != 1 or "num_return_sequences" in given else None,
            eos_token_ids=frozenset(() if sampling.ignore_eos else eos),
            stop_strings=options.get("stop_strings", ()),
            skip_special_tokens=sampling.skip_special_tokens is not False,
            logprobs=bool(sampling.logprobs or sampling.top_logprobs),
            top_logprobs=min(sampling.top_logprobs or 0, self._vocab_size),
            seed=sampling.seed,
            adapter=sampling.adapter,
            given=sampling,
            make_processors=self._grammars.constrain(given, eos, make) if constrained else make,
            do_sample=do_sample,
            **{name: options[name] for name in (*own_filters, "num_beams", *_OF_BEAMS) if name in options},
        )

    def _refuse_impossible(self, options: Mapping[str, Any], given: Mapping[str, Any], do_sample: bool) -> None:
        named = {"eos_token_id": given.get("eos_token_id", ()), "logit_bias": dict(given.get("logit_bias", ()))}
        for name, tokens in named.items():
            if outside := [token for token in tokens if token >= self._vocab_size]:
                raise RequestError(
                    f"{name} {outside[0]} is outside the vocabulary. Use ids from 0 to {self._vocab_size - 1}."
                )
        if options.get("stop_strings") and not self._has_tokenizer:
            raise RequestError("stop_strings needs a tokenizer. Give one to regraft.wrap, or stop on eos_token_id.")
        if options.get("num_return_sequences", 1) > 1 and not do_sample and options.get("num_beams", 1) == 1:
            raise RequestError(
                f"num_return_sequences={options['num_return_sequences']} would repeat one greedy output. "
                "Pass do_sample=True or a positive temperature."
            )


def _refuse_for_beams(options: Mapping[str, Any], given: Mapping[str, Any], has_beams: bool) -> None:
    if not has_beams:
        if idle := [name for name in _OF_BEAMS if given.get(name) not in (None, getattr(ResolvedSampling, name))]:
            raise RequestError(f"{idle[0]} applies only to a beam search. Pass num_beams, or leave it out.")
    elif (samples := options.get("num_return_sequences", 1)) > options["num_beams"]:
        raise RequestError(f"num_return_sequences={samples} is above num_beams={options['num_beams']}. Lower it.")
    elif clash := next((name for name in constraints.KINDS if name in given), None):
        raise RequestError(f"{clash} does not work with a beam search. Pass num_beams=1.")


def _samples(config: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    if given.get("do_sample") is False or given.get("temperature") == 0:
        return False
    if "temperature" in given:
        return True
    if not given.get("do_sample", config.get("do_sample")):
        return False
    return _inherited(config, given, ["temperature"]).get("temperature", 1.0) > 0


def _inherited(config: Mapping[str, Any], given: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    options = {}
    for name in names:
        if name not in given and (value := config.get(name)) is not None:
            if processors.is_off(name, value):
                value = 1 if name == "top_p" else 0
            elif name == "eos_token_id" and isinstance(value, int | list):  # a negative id stands for none
                ids = [value] if isinstance(value, int) else value
                value = [token for token in ids if not (isinstance(token, int) and token < 0)]
            try:
                options[name] = checked(name, value)
            except RequestError as error:
                raise RequestError(f"In the checkpoint's generation_config, {error} Pass {name} yourself.") from None
    return options


def _refuse_other_loops(config: Mapping[str, Any], do_sample: bool) -> None:
    top_k = config.get("top_k")
    is_contrastive = not do_sample and not (isinstance(top_k, int) and top_k <= 1)
    for name, neutral in _NOT_SERVED.items():
        if config.get(name) not in (None, neutral) and (name != "penalty_alpha" or is_contrastive):
            raise RequestError(
                f"The checkpoint's generation_config sets {name}={config[name]!r}, which the engine does not serve. "
                f"Set engine.model.generation_config.{name} = None to go without it, or use transformers' generate."
            )
