"""A model whose forward pass takes one packed row of requests, and keeps its past in the paged cache."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from regraft.adapter import attention, lengths
from regraft.adapter.changes.hooks import noting_calls
from regraft.adapter.changes.updates import widened_copies
from regraft.adapter.check import verify
from regraft.adapter.check.choices import check_choices
from regraft.adapter.check.comparison import EXACT, INTEGERS, MismatchError
from regraft.adapter.check.probe import NAME as PROBING
from regraft.adapter.check.probe import Probe, quiet_about_kernels
from regraft.adapter.check.row_check import require_independent_rows
from regraft.adapter.media import sources
from regraft.adapter.media.inputs import reads_media
from regraft.adapter.media.layers import (
    Additions,
    Field,
    around_layers,
    list_of_layers,
    parameter_names,
    with_additions,
)
from regraft.adapter.media.rows import MediaRows, fields_of, media_input
from regraft.adapter.mixers import adapt_mixers
from regraft.adapter.own_attention.observing import OwnAttention, observe
from regraft.adapter.own_attention.routing import route
from regraft.adapter.positions import adapt_biases, adapt_decoder
from regraft.adapter.rewrite.quantizing import count_quantized
from regraft.adapter.rewrite.twin import twin, widen, wrap_outside
from regraft.attention_backends.paged import AttentionCall
from regraft.cache.specs import CacheSpecs
from regraft.cache.step import Step
from regraft.cache.storage import Memory, ProbeStorage
from regraft.errors import UnsupportedModelError
from regraft.kernels.backend import Backend
from regraft.kernels.batch import Segment
from regraft.kernels.operations import TakeRows
from regraft.layers.lora import selected, selecting
from regraft.parallel_linear import PackedTensor


def body_of(model: Any) -> nn.Module:
    """The part that returns the last hidden states."""
    body = model.base_model
    return getattr(model, "model", model) if body is model and model.can_generate() else body


class StageEnd(Exception):
    """Leaves the forward pass after the last layer of a pipeline's stage, with its output [tokens, width]."""


def outputs_of(model: Any, head: bool, **inputs: Any) -> Tensor:
    """[tokens, width]: logits, or without the head the last hidden states."""
    try:
        return model(**inputs, use_cache=False).logits[0] if head else body_of(model)(**inputs, use_cache=False)[0][0]
    except StageEnd as end:
        return end.args[0]


def _hidden_states(model: Any, ids: Tensor) -> Tensor:
    with quiet_about_kernels():
        return outputs_of(model, False, input_ids=ids[None])


def _has_written_weights(model: nn.Module) -> bool:
    return any(isinstance(each, PackedTensor) and each.was_written for each in model.parameters())


def pad_token_of(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "pad_token_id", None)


def rounds_inputs(model: nn.Module, backend: Backend, dtype: torch.dtype) -> bool:
    """Whether the products of a rewritten model round their inputs, even in float32."""
    return backend.rounds_inputs(dtype) or (backend.rounds_for_codes and bool(count_quantized(model)))


def _on_logit_rows(original: Callable) -> Callable:
    def forward(self: nn.Module, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        step = Step.current()
        step.head_input, adapters = step.backend.run(TakeRows(), step.logit_rows, hidden[0]), selected.get()
        if isinstance(adapters, Tensor):
            adapters = step.backend.run(TakeRows(), step.logit_rows, adapters)
        with selecting(adapters):
            return original(self, step.head_input[None], *args, **kwargs)

    return forward


class PagedModel:
    """A twin of a model whose attention and mixers run on the paged cache.

    Raises, naming the cause, for a model that does not pass the probe and the self-check.
    """

    head_input_width = 0
    has_position_table = False  # that `adapt_decoder` has found, or a rule of attention holds
    source_may_be_padded = False  # whether an encoder's attention is of the kind that padding does not change

    @classmethod
    def of(cls, model: Any, backend: Backend, dtype: torch.dtype, vocabulary: int) -> "PagedModel":
        """On transformers' attention interface, or failing that, on the attention code that the model has itself."""
        try:
            return cls(model, backend, dtype, vocabulary)
        except UnsupportedModelError:
            ids = verify.probe_ids(vocabulary, 0, backend.device)
            own = None if model.config.is_encoder_decoder else observe(model, backend, _hidden_states, ids)
            if own is None:
                raise
        return cls(model, backend, dtype, vocabulary, own)

    def __init__(
        self, model: Any, backend: Backend, dtype: torch.dtype, vocabulary: int, own: OwnAttention | None = None
    ) -> None:
        self.backend, self.dtype, self.has_head = backend, dtype, model.can_generate()
        self._offset = 0
        self.rounded = rounds_inputs(model, backend, dtype)
        self.has_source = bool(model.config.is_encoder_decoder)
        probe = Probe.of(model, backend)
        ids = verify.probe_ids(vocabulary, 0, backend.device)
        if own:
            route(probe.model, own.routes, PROBING)
        unrouted = widen(twin(model, "eager"), backend) if own else None
        if self.has_source:
            probe.source_length, self.probe_states = sources.PROBE_STATES, sources.probe_states(model, backend.device)
            self.source_may_be_padded = sources.uses_interface(model.get_encoder())
        stock_outputs = functools.partial(self._stock_outputs, probe, unrouted)
        with noting_calls(probe.model) as stock_calls:
            expected = stock_outputs(ids)
        rescales = _has_written_weights(probe.model)
        if rescales:  # once, in its own dtype, for all of the twins below
            with quiet_about_kernels():
                outputs_of(model := twin(model), self.has_head, **self.text_inputs(ids[None], dtype))
        # With NaN, the check of the whole shows little. A rule may have been read from a buffer, such as a mask.
        buffers = (each for name in (own.routes if own else ()) for each in model.get_submodule(name).buffers(False))
        self.takes_updates = not (rescales or expected.isnan().any() or any(map(Tensor.is_floating_point, buffers)))
        self.mask_specs = {seen.mask_spec for seen in probe.attention}
        self.causal = all(mask_spec.causal or mask_spec.cross for mask_spec in self.mask_specs)
        if self.has_head and not self.causal:
            raise UnsupportedModelError("its attention sees later tokens, so nothing can be cached")
        calls = attention.plan_calls(probe.attention, backend)

        self.module = twin(model, attention.NAME)
        if own:
            route(self.module, own.routes, attention.NAME)
        changed = attention.adapt_attention(self.module, probe, calls)
        kinds = ["latent attention calls" if call.latent else "attention calls" for call in calls]
        self.replaced = collections.Counter(kinds + adapt_mixers(self.module, stock_calls))
        if not self.replaced:
            raise UnsupportedModelError("it does not call transformers' attention interface, nor attend as that does")
        joins_media = probe.attention and reads_media(model) and not own
        self.layers = list_of_layers(model, probe.attention[0].name) if joins_media else None
        adapt_biases(self.module, {probe.names[id(x.biased_by)] for x in probe.attention if x.biased_by})
        if self.has_source:
            self._adapt_decoder(ids)
        elif self.layers:
            around_layers(self.module, self.layers, with_additions)
        elif probe.attention and not any("position_ids" in parameter_names(each) for each in (model, body_of(model))):
            self._adapt_positions(list_of_layers(model, probe.attention[0].name), ids)
        self._has_biased_keys = bool(own and any(each.rule.by_key is not None for each in own.routes.values()))
        self.has_position_table |= self._has_biased_keys
        # Such code slices tables by its count of rows, in other ways past their ends. A recording drops those slices.
        self.most_traced = lengths.trained_length(model) - 1 if own else lengths.UNLIMITED
        self.rope_scaling = lengths.adapt_rotary(self.module)
        if self.has_head and (head := self.module.get_output_embeddings()) is not None:
            wrap_outside(head, _on_logit_rows)
        self.wide_module = widen(twin(self.module), backend)
        self.derived = [each for call in calls if call.latent for each in call.latent.derived]
        self.derived += widened_copies(self.module, self.wide_module)

        errors = list(verify.check_attention(probe.attention, calls, backend, self.rounded))
        errors += [verify.check_function(seen, backend) for seen in probe.functions.values()]
        self._calls: list[AttentionCall] = calls
        with noting_calls(self.wide_module) as paged_calls:
            specs = self._check_whole(stock_outputs, ids, expected, vocabulary, errors)
        self.absorbed = stock_calls - paged_calls | changed  # kernels do their work, so their hooks cannot fire
        self.absorbed |= own.absorbed if own else set()
        self.given_masks = own.given_masks if own else set()  # modules whose pre-hooks would change a mask in vain
        if self.has_source:  # a hook would see no encoder, and cross-attention on a stand-in for its states
            self.absorbed = {name for name, _ in model.named_modules()}
        forward = functools.partial(self.forward, head=self.has_head)
        errors += check_choices(probe, forward, self.wide_module, backend, vocabulary, self.rounded)
        self.error = max(errors)
        self.specs = CacheSpecs([dataclasses.replace(spec, dtype=dtype) for spec in specs.paged], specs.states)
        self._calls = [dataclasses.replace(call, dtype=dtype) for call in calls]

    def narrow_cache(self, name: str) -> None:
        """From now on keys and values are cached in 8 bits, but not those among which an indexer chooses."""
        dtype = self.backend.cache_dtype(name)
        if self._has_biased_keys or all(call.chooses for call in self._calls):
            raise UnsupportedModelError("This model caches no keys that can be rounded. Leave cache_dtype out.")
        self._calls = [x if x.chooses else dataclasses.replace(x, narrow_dtype=dtype) for x in self._calls]
        forward = functools.partial(self.forward, head=self.has_head, module=self.wide_module)
        storage = ProbeStorage(self.backend, 3, verify.TOKENS)
        self._run_packed(forward, torch.zeros(verify.TOKENS, dtype=torch.long, device=self.backend.device), storage)
        self.specs, self.rounded = storage.specs, True

    def most_keys(self, max_length: int) -> int:
        """That one request has in a layer: those of its tokens, or of its source."""
        return max(max_length, sources.MOST_STATES * self.has_source)

    def _adapt_decoder(self, ids: Tensor) -> None:
        if not (self.layers and any(mask_spec.cross for mask_spec in self.mask_specs)):
            raise UnsupportedModelError("its decoder does not read the encoder through the attention interface")
        self._adapt_positions(self.layers, ids)

    def _adapt_positions(self, layers: str | None, ids: Tensor) -> None:
        def run(model: Any, ids: Tensor) -> None:
            model(**self.text_inputs(ids[None], self.dtype), use_cache=False)

        if layers:
            self.has_position_table = adapt_decoder(self.module, layers, run, ids, lengths.trained_length(self.module))

    def text_inputs(self, ids: Tensor, dtype: torch.dtype) -> dict[str, Any]:
        """The model's own arguments for ids [1, tokens]. An encoder-decoder gets noise as its encoder's states."""
        return sources.decoder_inputs(ids, self.probe_states.to(dtype)) if self.has_source else {"input_ids": ids}

    def _stock_outputs(self, probe: Probe, unrouted: Any, ids: Tensor) -> Tensor:
        """Where the probe's model follows learnt rules, `unrouted` has the model's own attention code."""
        run = functools.partial(outputs_of, head=self.has_head, **self.text_inputs(ids[None], torch.float32))
        watched = probe.watch(run)
        return watched if unrouted is None else run(model=unrouted)

    def forward(
        self, memory: Memory, inputs: Mapping[str, Tensor], head: bool, module: Any = None, fields: Sequence[Field] = ()
    ) -> Tensor:
        """One step, which gives [logit rows, width]. `module` may be `wide_module`, or a twin. The inputs are:

        ids [tokens], or in their place embeddings [tokens, hidden].
        positions [tokens].
        rope_lengths [tokens], if the rotary frequencies depend on the length: the length that decides each token's.
        adapters [tokens], if a request has one: the number of each token's LoRA adapter.
        media [tokens, width], if there are `fields`: what media add to the layers' arguments.
        token_types [tokens], if a request of an encoder has any but 0.
        logit_rows [logit rows]: the rows whose outputs are wanted.
        """
        positions, logit_rows = inputs["positions"], inputs["logit_rows"]
        rope_lengths = inputs.get("rope_lengths", positions)
        step = Step(self.backend, memory, positions, rope_lengths, logit_rows, self._calls, inputs.get("ids"))
        step.additions = Additions(fields, inputs["media"]) if fields else None
        embedded, module = inputs.get("embeddings"), self.module if module is None else module
        if self.has_source:  # its keys are in the cache, so any states will do, if an adapter finds one for each token
            states = self.probe_states[:1].to(module.dtype).expand(len(positions), -1)
            given = sources.decoder_inputs(inputs["ids"][None], states)
        else:
            given = {"input_ids": inputs["ids"][None]} if embedded is None else {"inputs_embeds": embedded[None]}
            given["position_ids"] = (positions + self._offset if self._offset else positions)[None]
        if "token_types" in inputs:
            given["token_type_ids"] = inputs["token_types"][None]
        with step.running(), selecting(inputs["adapters"][:, None] if "adapters" in inputs else selected.get()):
            out = outputs_of(module, head, **given)
            if len(step.attention_pages) != len(self._calls):
                raise UnsupportedModelError("the number of its attention calls changes from step to step")
            if step.head_input is None:
                return self.backend.run(TakeRows(), logit_rows, out)
            return torch.cat([out, step.head_input], 1) if self.head_input_width else out

    def write_sources(
        self, memory: Memory, states: Sequence[Tensor], pages: Sequence[Sequence[Sequence[int]]], module: Any
    ) -> None:
        """Stores cross-attention's keys and values for the encoder's `states`, [length, width] for each request."""
        ends = itertools.accumulate(map(len, states))
        memory.batch.fill([Segment(end - len(x), len(x), 0) for end, x in zip(ends, states, strict=True)], pages)
        zero = torch.zeros(1, dtype=torch.long, device=self.backend.device)  # the decoder needs some token to run on
        step = Step(self.backend, memory, zero, zero + 1, zero, self._calls, zero, writes_sources=True)
        with step.running():
            module(**sources.decoder_inputs(zero[None], torch.cat(list(states)).to(module.dtype)), use_cache=False)

    def outputs_with(self, found: MediaRows | sources.Source, token: int) -> Tensor:
        """[2, vocabulary]: the logits after a prompt and after one more token, from a step for each."""
        device, media = self.backend.device, found if isinstance(found, MediaRows) else None
        ids = [*(found.ids if isinstance(found, MediaRows) else found.start), token]
        states = None if isinstance(found, MediaRows) else found.states
        source = 1 if states is None else len(states)
        storage, outputs = ProbeStorage(self.backend, 1, max(len(ids), source)), []
        module = twin(self.module)  # without the user's hooks
        if states is not None:
            self.write_sources(storage, [states], [storage.table(0)], module)
        for start, end in itertools.pairwise([0, len(ids) - 1, len(ids)]):
            _, numbers = verify.fill(storage, [(0, start, end - start)], device, source)
            inputs = {
                "ids": torch.tensor(ids[start:end], device=device),
                "positions": torch.tensor(media.positions_between(start, end), device=device) if media else numbers,
                "rope_lengths": torch.full_like(numbers, end),
                "logit_rows": numbers[-1:] - start,
                "media": media_input(chunks := [(media, start, end)], fields := fields_of(chunks), device),
            }
            outputs.append(self.forward(storage, inputs, True, module, fields))
        return torch.cat(outputs)[:, : -self.head_input_width or None]

    def append_head_input(self) -> int:
        """From now on each row of logits is followed by the head's input. Returns the width of that."""
        head = self.module.get_output_embeddings()
        if not hasattr(head, "in_features"):
            raise UnsupportedModelError(f"Medusa needs a linear head, and the model's is a {type(head).__name__}.")
        self.head_input_width = head.in_features
        return self.head_input_width

    @property
    def positions_depend_on_tokens(self) -> bool:
        """Whether a step's positions need more than the count of cached tokens."""
        return bool(self._offset)

    def positions(self, tokens: list[int], start: int, end: int) -> Sequence[int]:
        """A model that counts from its padding row gives that row to pad tokens, and does not count them."""
        padding = self._offset - 1
        if not self._offset or padding not in tokens:
            return range(start, end)
        counts = itertools.accumulate(token != padding for token in tokens[:end])
        return [-1 if token == padding else count - 1 for token, count in zip(tokens, counts, strict=False)][start:]

    def require_independent_rows(self, vocabulary: int, count: int) -> None:
        ids = verify.probe_ids(vocabulary, 0, self.backend.device)
        with self._in_float32() as forward:
            tolerance = INTEGERS if self.rounded else EXACT
            require_independent_rows(forward, self.wide_module, self.backend, ids, count, tolerance)

    def wide_outputs(self, ids: Tensor) -> Tensor:
        """What the self-check compares: the outputs for `ids` in float32, from steps that hold other requests too."""
        with self._in_float32() as forward:
            return self._run_packed(forward, ids, ProbeStorage(self.backend, 3, verify.TOKENS))

    def _run_packed(self, forward: Callable[..., Tensor], ids: Tensor, storage: ProbeStorage) -> Tensor:
        decoder = self.wide_module.get_decoder() if self.has_source else self.wide_module
        if self.has_source:
            others = torch.full_like(self.probe_states, torch.nan)
            pages = [storage.table(request) for request in (1, 0, 2)]
            self.write_sources(storage, [others, self.probe_states, others], pages, self.wide_module)
        return verify.run_packed(forward, decoder.get_input_embeddings(), ids, storage, self.causal)

    @contextlib.contextmanager
    def _in_float32(self) -> Iterator[Callable[..., Tensor]]:
        calls, self._calls = (
            self._calls,
            [dataclasses.replace(call, dtype=torch.float32, narrow_dtype=None) for call in self._calls],
        )
        try:
            yield functools.partial(self.forward, head=self.has_head, module=self.wide_module)
        finally:
            self._calls = calls

    def _check_whole(
        self, stock_outputs: Callable, ids: Tensor, expected: Tensor, vocabulary: int, errors: list[float]
    ) -> CacheSpecs:
        forward = functools.partial(self.forward, head=self.has_head, module=self.wide_module)
        attempts = list(itertools.product(verify.SEEDS, reversed(lengths.position_offsets(self.module))))
        for seed, self._offset in attempts:
            if seed:
                ids = verify.probe_ids(vocabulary, seed, self.backend.device)
                expected = stock_outputs(ids)
            storage = ProbeStorage(self.backend, 3, verify.TOKENS)
            actual = self._run_packed(forward, ids, storage)
            if actual.isnan().any() and not expected.isnan().any():
                raise MismatchError("one request's values leak into another's when they share a step")
            try:
                errors.append(verify.require_same_outputs("its packed output", actual, expected, self.rounded))
                return storage.specs
            except UnsupportedModelError:
                if (seed, self._offset) == attempts[-1]:
                    raise
        raise AssertionError("the last attempt returns or raises")
