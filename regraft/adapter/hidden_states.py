"""The states between a model's layers, as its own `output_hidden_states=True` collects them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from regraft.adapter.rewrite.twin import twin
from regraft.cache.step import Step
from regraft.kernels.operations import EffectCallback


def side_by_side(states: Sequence[Tensor]) -> Tensor:
    """Each layer's [1, tokens, ...] -> [tokens, all their widths]"""
    return torch.cat([state[0].flatten(1) for state in states], 1)


def last_state_keywords(model: Any) -> dict[str, Any]:
    """Ask for the state that prediction heads read. With hyper-connections, that is before the streams are mixed."""
    has_streams = hasattr(model.get_decoder(), "hyper_connection_mixer")
    return {"output_hidden_states": -1} | ({"tie_last_hidden_states": False} if has_streams else {})


def reporting_twin(module: nn.Module, report: Callable[[Tensor], None], only_last: bool = False) -> Any:
    """A twin of a paged model's module, each of whose steps gives `report` its states side by side."""
    keywords = last_state_keywords(module) if only_last else {"output_hidden_states": True}

    def keep(rows: Tensor) -> Tensor:
        report(rows.clone())
        return rows[:, :1]

    def after(module: nn.Module, args: tuple, output: Any) -> None:
        states = output.hidden_states[-1:] if only_last else output.hidden_states
        Step.current().backend.run(EffectCallback("hidden states", keep, place="after"), side_by_side(states))

    model = twin(module)
    model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | keywords), with_kwargs=True)
    model.register_forward_hook(after)
    return model
