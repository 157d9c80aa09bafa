"""A checkpoint's multi-token-prediction heads, each as a paged model of one layer.

At row i, head k reads token i + k + 1 and the state that head k - 1 gave at that row, and predicts the token after
that one. The first reads the main model's last state. transformers' `MtpModel` is the definition.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import MtpLayerHC, MtpModel
from transformers.modeling_outputs import CausalLMOutput

from regraft.adapter import compat
from regraft.adapter.checkpoint.files import Checkpoint
from regraft.adapter.checkpoint.gguf.files import GgufCheckpoint
from regraft.adapter.checkpoint.mtp_heads import load_heads
from regraft.adapter.checkpoint.saved_adapter import base_and_adapter
from regraft.adapter.media.layers import Field, Place
from regraft.adapter.paged_model import PagedModel
from regraft.adapter.prepared_model import PreparedModel
from regraft.adapter.rewrite.modules import Rewrite
from regraft.adapter.rewrite.twin import override, twin
from regraft.adapter.sharding.sharded_model import ShardedModel
from regraft.cache.step import Step
from regraft.errors import CheckpointError, UnsupportedModelError, describe
from regraft.options import Mtp

_ADVICE = 'Leave speculation out, or use "ngram".'


class _Head(MtpModel):
    """One of the heads, as a language model that can be probed and checked like any other."""

    depth: int
    field: Field  # of a step's `media` input, which holds the previous states

    @classmethod
    def can_generate(cls) -> bool:
        return True

    def get_output_embeddings(self) -> nn.Module:
        return self.shared_head

    def get_decoder(self) -> nn.Module:
        return self.layers[self.depth]

    def previous_states(self, embeddings: Tensor) -> Tensor:
        """A stand-in for the checks, which have only token ids."""
        return torch.cat([embeddings.flip(-1)] * (self.field.width // embeddings.shape[-1]), -1)

    def forward(self, input_ids: Tensor, position_ids: Tensor | None = None, **unused: Any) -> CausalLMOutput:
        """`position_ids` are those of the main model's rows."""
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        embeddings, positions = self.embed_tokens(input_ids), position_ids + (self.depth + 1)
        previous = self.previous_states(embeddings)
        states = self.forward_layer(self.depth, previous, positions, None, inputs_embeds=embeddings)
        return CausalLMOutput(logits=compat.project_to_logits(self)(states), hidden_states=(states,))


def _from_step(original: Callable) -> Callable:
    def previous_states(self: _Head, embeddings: Tensor) -> Tensor:
        additions = Step.current().additions
        return additions.added(self.field, embeddings.new_zeros(())) if additions else original(self, embeddings)

    return previous_states


def _only_states(original: Callable) -> Callable:
    """A layer may return more, such as the keys that it chose, for the next one."""
    return lambda *args, **kwargs: out[0] if isinstance(out := original(*args, **kwargs), tuple) else out


def _read(choice: Mtp, main: PreparedModel, quantization: str | None) -> MtpModel:
    model = main.unpaged
    if not (name := choice.checkpoint.name if choice.checkpoint else model.config.name_or_path):
        raise UnsupportedModelError(
            f'speculation="mtp" reads heads from the model\'s checkpoint, and this {type(model).__name__} came from '
            f"none. {_ADVICE}"
        )
    if isinstance(choice.checkpoint, GgufCheckpoint):
        raise CheckpointError(f"Prediction heads are not read from GGUF files, such as {model.name_or_path}. {_ADVICE}")
    try:
        checkpoint = base_and_adapter(choice.checkpoint or Checkpoint(name))[0]
        heads = load_heads(checkpoint, model, main.backend.device)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except CheckpointError as error:
        raise CheckpointError(f"Cannot read prediction heads from {name!r}. {error} {_ADVICE}") from error
    except Exception as error:  # transformers builds them from the model's own layers, which may fail in any way
        raise UnsupportedModelError(
            f"Cannot build the prediction heads of {name!r} ({describe(error)}). {_ADVICE}"
        ) from error
    Rewrite(heads, main.backend, quantization)
    return heads


def paged_heads(choice: Mtp, main: PreparedModel, quantization: str | None) -> list[PagedModel]:
    """They share the main model's embedding and head. Each module's `field` takes its previous states."""
    heads = choice.weights.once((main.backend.device, main.dtype), lambda: _read(choice, main, quantization))
    # Such a head reads several streams and gives one, so no other can follow it.
    streams = heads.config.hc_count if isinstance(heads.layers[0], MtpLayerHC) else 1
    field = Field((Place(0, "previous_hidden_state"),), 1, (1, streams * heads.config.hidden_size))
    try:
        return [_paged(heads, depth, field, main) for depth in range(len(heads.layers) if streams == 1 else 1)]
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise UnsupportedModelError(
            f"The prediction heads cannot use the paged cache: {describe(error)}. {_ADVICE}"
        ) from error


def _paged(heads: MtpModel, depth: int, field: Field, main: PreparedModel) -> PagedModel:
    head = twin(heads)
    head.__class__, head.depth, head.field = _Head, depth, field
    head.layers = nn.ModuleList(layer if at == depth else nn.Identity() for at, layer in enumerate(head.layers))
    override(head.get_decoder().mtp_block, "forward", _only_states)
    # As `tie_with_main_model` does, but with no copy of the embedding's table.
    model = main.connected if isinstance(main, ShardedModel) else main.unpaged
    head.embed_tokens, head.shared_head = twin(model.get_input_embeddings()), model.get_output_embeddings()
    head.rotary_emb = getattr(model.get_decoder(), "rotary_emb", None)
    if hasattr(head.embed_tokens, "embed_norm"):
        head.embed_tokens.embed_norm = nn.Identity()
    paged = PagedModel(head, main.backend, main.dtype, main.vocabulary)
    for module in (paged.module, paged.wide_module):
        override(module, "previous_states", _from_step)
    return paged
