"""Any other recurrent mixer: the model's own code, once for each request, with its state in our slots."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from regraft.cache.step import Step
from regraft.torch_compat import tree_map, tree_map_only

StateName = tuple[str, int]


class MixerCache:
    """What a mixer asks of transformers' caches, for one layer and one request. A state is absent at position 0."""

    def __init__(self, states: dict[StateName, Tensor]) -> None:
        self.states = states

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.states.get(("conv", state_idx))

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, state_idx: int = 0, conv_kernel_size: int | None = None
    ) -> Tensor:
        """Returns the earlier inputs followed by these, and keeps the last of them."""
        kept, earlier = conv_kernel_size or inputs.shape[-1], self.get_conv_state(layer_idx, state_idx)
        if earlier is None:
            inputs = functional.pad(inputs, (max(kept - inputs.shape[-1], 0), 0))
        else:
            inputs, kept = torch.cat([earlier.to(inputs.dtype), inputs], -1), earlier.shape[-1]
        self.states["conv", state_idx] = inputs[..., -kept:]
        return inputs

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.states.get(("recurrent", state_idx))

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.states["recurrent", state_idx] = state
        return state

    def get_linear_cache(self, layer_idx: int) -> Tensor | None:
        return self.get_recurrent_state(layer_idx)

    def set_linear_cache(self, layer_idx: int, state: Tensor) -> None:
        self.update_recurrent_state(state, layer_idx)

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        """Positions are the engine's to count."""


def take_rows(arguments: Any, tokens: int, rows: slice | Tensor) -> Any:
    """Index every tensor of [1, tokens, ...] among the arguments."""
    return tree_map_only(Tensor, lambda x: x[:, rows] if x.shape[:2] == (1, tokens) else x, arguments)


@dataclass
class OwnMixer:
    """Learns the shapes and dtypes of its mixer's states in its first call."""

    templates: dict[StateName, Tensor] | None = None

    def __call__(self, forward: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        step = Step.current()
        tokens, outputs = len(step.positions), []
        slots = self._slots(step)
        for segment in step.memory.batch.segments:
            cache = MixerCache({})
            if segment.source_slot >= 0:
                assert self.templates is not None
                for name, like in self.templates.items():
                    stored = slots[name][segment.source_slot, : like.numel()]
                    cache.states[name] = stored.view(like.shape).to(like.dtype, copy=True)
            outputs.append(forward(**take_rows(arguments, tokens, segment.rows) | {"cache": cache}))
            if self.templates is None:
                self.templates = {name: torch.empty_like(state, device="meta") for name, state in cache.states.items()}
                slots = self._slots(step)
            for name, state in cache.states.items():
                slots[name][segment.target_slot, : state.numel()] = state.flatten()
        lengths = [(1, segment.length) for segment in step.memory.batch.segments]

        def join(*parts: Any) -> Any:
            per_token = isinstance(parts[0], Tensor) and [part.shape[:2] for part in parts] == lengths
            return torch.cat(parts, 1) if per_token and parts[0].shape[2:] == parts[-1].shape[2:] else None

        return tree_map(join, *outputs)

    def _slots(self, step: Step) -> dict[StateName, Tensor]:
        return {name: step.next_states(1, like.numel()).data for name, like in (self.templates or {}).items()}
