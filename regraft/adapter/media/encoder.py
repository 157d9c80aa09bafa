"""Turns a processor's output into what the paged steps need, with the model's own towers, projector and positions."""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.modeling_outputs import BaseModelOutput

from regraft.adapter import compat, switch
from regraft.adapter.check import verify
from regraft.adapter.check.comparison import EXACT
from regraft.adapter.check.precision import true_float32
from regraft.adapter.check.probe import quiet_about_kernels, use_eager_attention
from regraft.adapter.computed.indexers import needs_eager_name
from regraft.adapter.handover import take_over, without_sampling
from regraft.adapter.media import towers
from regraft.adapter.media.layers import Place
from regraft.adapter.media.rows import MediaRows, media_rows
from regraft.adapter.media.sources import MOST_STATES, Source, encode_texts
from regraft.adapter.media.watching import LayerCalls, LayerWatcher
from regraft.adapter.paged_model import PagedModel
from regraft.adapter.rewrite.twin import twin
from regraft.errors import UnsupportedModelError

_OF_DECODER = ("position_ids", "inputs_embeds")
_TOKENS = 13  # no other axis of a layer's argument is likely to have this size


class LoopInputs(NamedTuple):
    """What `generate` hands to its decoding loop."""

    ids: Tensor  # [rows, tokens]; of an encoder-decoder, the decoder's
    inputs: dict[str, Any]  # the model's others


class MediaEncoder:
    """A twin of a paged model that runs all that comes before the decoder's layers. Only the loop's holder calls it.

    `stock` gives a twin on the user's own weights and attention, with which each tower is compared on first use.
    Its methods raise UnsupportedModelError if the steps could not give the model's answer.
    """

    def __init__(self, paged: PagedModel, unpaged: Any, stock: Callable[[], Any], vocabulary: int) -> None:
        if paged.layers is None:
            raise UnsupportedModelError("media can join only a list of layers that call the attention interface")
        self._paged, self.layers, self._vocabulary, self._checked = paged, paged.layers, vocabulary, set[Any]()
        self._stock = stock
        self.module = model = twin(unpaged, switch.NAME)
        for attention in model.modules():
            for indexer in filter(needs_eager_name, attention.children()):  # the switch would refuse its indices
                use_eager_attention(indexer)
                use_eager_attention(attention)
        self._watcher, self.memory = LayerWatcher(model, paged.layers), towers.TowerMemory()
        self._rounded = paged.rounded or paged.dtype != torch.float32

        ids = verify.probe_ids(vocabulary, 0, paged.backend.device).repeat(2)[None, :_TOKENS]
        called: list[str] = []
        with contextlib.ExitStack() as hooks, quiet_about_kernels():
            for name, module in model.named_modules():
                hooks.enter_context(module.register_forward_pre_hook(lambda *_, name=name: called.append(name)))
            usual = self._watcher.watch(model, paged.text_inputs(ids, model.dtype) | {"use_cache": False}, True)
        self._axes = {place: axis for place, x in usual.arguments.items() if (axis := _token_axis(x)) is not None}
        self.towers = towers.tower_names(model, called, paged.layers)
        for name in self.towers:
            own = functools.partial(lambda name: stock().get_submodule(name), name)
            tolerance = verify.ROUNDED_MODEL if self._rounded else EXACT
            towers.install(model.get_submodule(name), towers.Tower(name, self.memory, own, tolerance))
        self.before_layers = called[: next(at for at, name in enumerate(called) if name.startswith(f"{paged.layers}."))]

    def prepare(self, batch: Mapping[str, Any], generation_config: Any) -> LoopInputs:
        """Runs the model's `generate` up to its loop. Raises ValueError, or what the model does, for bad inputs."""
        return self._prepare(self.module, batch, generation_config)

    def run_stock(self, batch: Mapping[str, Any], generation_config: Any) -> None:
        """Raises whatever the user's model does for these inputs."""
        start = self._prepare(model := self._stock(), batch, generation_config)
        stock_passes(model, start, start.ids[:, :0])

    def _prepare(self, model: Any, batch: Mapping[str, Any], generation_config: Any) -> LoopInputs:
        model.generation_config = without_sampling(generation_config)
        taken = take_over(
            model, {name: self._on_device(x) if isinstance(x, Tensor) else x for name, x in batch.items()}
        )
        if taken.model is not model or taken.eos:
            raise UnsupportedModelError("its generate chooses an inner language model, or EOS tokens of its own")
        return LoopInputs(taken.ids, taken.state)

    def _on_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._paged.backend.device, self._paged.dtype if tensor.is_floating_point() else None)

    def encode_texts(self, texts: Sequence[list[int] | Tensor]) -> list[Tensor]:
        """The encoder's states, [length, width] for each."""
        like = self._on_device(torch.empty(0))
        with self.memory.unused():  # the cache remembers a text's keys and values
            return encode_texts(self.module.get_encoder(), texts, like, self._paged.source_may_be_padded)

    def encode(self, inputs: Tensor, model_inputs: Mapping[str, Any], name: str, config: Any) -> dict[str, Any]:
        """The step of `generate` that runs the encoder or the towers. It spares an encoder the padding of texts."""
        given = {key for key, value in model_inputs.items() if value is not None and not key.startswith("decoder_")}
        if self._paged.source_may_be_padded and name == "input_ids" and given <= {"attention_mask", "use_cache"}:
            mask = torch.ones_like(inputs) if "attention_mask" not in given else model_inputs["attention_mask"]
            lengths = (mask != 0).sum(1)
            if lengths.all() and torch.equal(
                mask != 0, torch.arange(mask.shape[1], device=mask.device) < lengths[:, None]
            ):
                texts = [row[:length] for row, length in zip(inputs.tolist(), lengths.tolist(), strict=True)]
                states = [pad(own, (0, 0, 0, inputs.shape[1] - len(own))) for own in self.encode_texts(texts)]
                return {**model_inputs, "encoder_outputs": BaseModelOutput(last_hidden_state=torch.stack(states))}
        return compat.prepare_encoder(self.module)(inputs, dict(model_inputs), name, config)

    def rows_of(self, start: LoopInputs, rows: Sequence[int]) -> list[MediaRows | Source]:
        """What each of these rows needs beside its tokens."""
        ids, inputs = start.ids, {name: x for name, x in start.inputs.items() if name != "cache"}
        given = self.module.prepare_inputs_for_generation(ids, is_first_iteration=True, **inputs | {"use_cache": False})
        given.pop("logits_to_keep", None)  # some models would spare their last layers the other tokens
        calls = self._watcher.watch(self.module, given)
        mask = inputs.get("decoder_attention_mask" if self._paged.has_source else "attention_mask")
        mask = torch.ones_like(ids) if mask is None else mask
        if mask.shape != ids.shape or not ids.shape[1]:
            raise UnsupportedModelError("its generate does not hand token ids to the decoder beside the media")
        if not mask[:, -1].any():  # the model's own answer, which the check needs, follows the last column
            raise ValueError("all rows end in padding; pad on the left, or to the longest row")
        kept = {row: mask[row].nonzero()[:, 0] for row in rows}
        found: Any = (self._sources if self._paged.has_source else self._media)(start, mask, calls, kept)
        # The longest first, since padding changes some models' own answer.
        for row, each in sorted(zip(rows, found, strict=True), key=lambda pair: -len(kept[pair[0]])):
            layout = (tuple(each.values), bool(each.spans)) if isinstance(each, MediaRows) else ()
            kind = frozenset(name for name, value in inputs.items() if value is not None), layout
            if kind not in self._checked and mask[row, -1]:
                self._check(LoopInputs(ids, inputs | {"cache": copy.deepcopy(start.inputs.get("cache"))}), row, each)
                self._checked.add(kind)
        return found

    def _media(self, start: LoopInputs, mask: Tensor, calls: LayerCalls, kept: dict[int, Tensor]) -> list[MediaRows]:
        ids = start.ids.where(start.ids < self._vocabulary, 0)
        positions = torch.arange(ids.shape[1], device=ids.device) if calls.positions is None else calls.positions
        axes = positions.long().expand(-1 if positions.ndim == 3 else 1, *ids.shape)[-3:]  # a fourth counts the tokens
        if any(len(axes[:, row, at[-1]].unique()) > 1 for row, at in kept.items()):
            raise ValueError("a prompt ends inside a picture; end it with the marker that the processor writes")
        positions = axes[-1]
        inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": mask, "use_cache": False}
        both = calls.arguments, self._watcher.watch(self.module, inputs).arguments, self._axes
        return [
            media_rows(*both, row, at, ids[row, at].tolist(), positions[row, at].tolist()) for row, at in kept.items()
        ]

    def _sources(self, start: LoopInputs, mask: Tensor, calls: LayerCalls, kept: dict[int, Tensor]) -> list[Source]:
        states = start.inputs["encoder_outputs"][0]
        seen = calls.arguments.get(Place(0, "encoder_attention_mask"))
        if states.ndim != 3 or (seen is not None and (seen.ndim != 4 or seen.shape[3] != states.shape[1])):
            raise UnsupportedModelError("its decoder does not attend to the encoder's states as they are")
        if not mask.all() or any(start.inputs.get(f"decoder_{name}") is not None for name in _OF_DECODER):
            raise ValueError("the decoder's first tokens are padded, or come with positions or embeddings")
        sources = []
        for row, at in kept.items():
            own = states[row] if seen is None else states[row][seen[row % len(seen), 0, -1] == 0]
            if not 0 < len(own) <= MOST_STATES:
                raise ValueError(f"the encoder makes {len(own)} states of it, and the engine takes 1 to {MOST_STATES}")
            sources.append(Source(start.ids[row, at].tolist(), states=own))
        return sources

    def _check(self, start: LoopInputs, row: int, found: MediaRows | Source) -> None:
        """Compares two paged steps, the prompt and one more token, with the same on the model's own cache."""
        token = verify.probe_ids(self._vocabulary, 0, start.ids.device)[:1]
        with quiet_about_kernels(), true_float32():
            expected = stock_passes(self.module, start, token.expand(len(start.ids), 1))[:, row]
            actual = self._paged.outputs_with(found, int(token))
        verify.require_same_outputs("with media, its packed output", actual, expected, self._rounded)


def stock_passes(model: Any, start: LoopInputs, tokens: Tensor) -> Tensor:
    """The last logits of the prompts, and then of `tokens` [rows, count] if there are any, on the model's own cache."""
    ids, inputs = start.ids, start.inputs | {"use_cache": True}
    outputs = model(**model.prepare_inputs_for_generation(ids, is_first_iteration=True, **inputs))
    logits = [outputs.logits[:, -1]]
    if count := tokens.shape[1]:
        for _ in range(count):
            inputs = compat.update_model_kwargs(model)(outputs, inputs, model.config.is_encoder_decoder)
        given = model.prepare_inputs_for_generation(torch.cat([ids, tokens], 1), next_sequence_length=count, **inputs)
        logits.append(model(**given).logits[:, -1])
    return torch.stack(logits)


def _token_axis(value: Any) -> int | None:
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return value.shape.index(_TOKENS) if is_float and value.shape.count(_TOKENS) == 1 else None
