"""What transformers' loop leaves behind and the engine has no use for: a cache, and the logits of rows that stopped."""

import copy
import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from regraft.adapter.changes.watch import ModelWatch
from regraft.adapter.media.encoder import LoopInputs, stock_passes
from regraft.adapter.paged_model import outputs_of
from regraft.adapter.rewrite.twin import twin


@dataclass(frozen=True)
class Transcript:
    """Everything that transformers would have fed to the model in a finished call."""

    prompts: Tensor  # ids [rows, width], or embeddings [rows, width, hidden]
    pads: list[int]  # at the left of each row
    new_tokens: Tensor  # [rows, count], without the last column, which is never fed
    media: dict[str, Any] | None = None  # all other inputs, if there are media or an encoder's states

    def row(self, model: Any, row: int) -> dict[str, Any]:
        """The model's input for one row, without its padding at the left."""
        name, inputs = self._inputs(model, slice(row, row + 1))
        return {name: inputs[:, self.pads[row] :]}

    def last_logits(self, model: Any, row: int, count: int) -> Tensor:
        """[count, vocabulary]: those that predict the row's last `count` columns."""
        given = self.row(model, row)
        if "logits_to_keep" in inspect.signature(type(model).forward).parameters:
            given["logits_to_keep"] = count
        return outputs_of(model, True, **given)[-count:].float()

    @torch.no_grad()
    def filled(self, model: Any, cache: Any) -> Any:
        model = twin(model)  # hooks that came after the call have no part in its cache
        if self.media is not None:
            stock_passes(model, LoopInputs(self.prompts, self.media | {"cache": cache}), self.new_tokens)
            return cache
        model.generation_config = GenerationConfig()
        name, inputs = self._inputs(model, slice(None))
        mask = torch.arange(inputs.shape[1]) >= torch.tensor(self.pads)[:, None]
        given = {name: inputs, "attention_mask": mask.long().to(inputs.device)}
        model.generate(**given, cache=cache, max_new_tokens=1, synced_gpus=False)  # no other rank takes part
        return cache

    def _inputs(self, model: Any, rows: slice) -> tuple[str, Tensor]:
        prompts, new_tokens = self.prompts[rows], self.new_tokens[rows]
        if prompts.is_floating_point():
            return "inputs_embeds", torch.cat([prompts, model.get_input_embeddings()(new_tokens)], 1)
        return "input_ids", torch.cat([prompts, new_tokens], 1)


def filled_on_first_use(cache: Any, model: Any, watch: ModelWatch, transcript: Transcript) -> Any:
    """Most callers never look at the cache in a returned dictionary, and to fill it takes a forward pass."""

    updates = watch.updates

    def fill() -> Any:
        if watch.updates != updates or watch.changes():
            raise RuntimeError(
                "The model has changed since the patched generate that returned this cache, which is computed on "
                "first use. Use it before the change, as with `len(cache)`."
            )
        return transcript.filled(model, copy.deepcopy(cache))

    stand_in: Any = object.__new__(_unfilled(type(cache)))  # type: ignore[arg-type]
    object.__setattr__(stand_in, "fill", fill)
    return stand_in


@functools.cache
def _unfilled(kind: type) -> type:
    def __getattribute__(self: Any, name: str) -> Any:
        if name == "__class__":
            return kind
        fields = object.__getattribute__(self, "__dict__")
        fields.update(vars(fields["fill"]()) | fields)
        del fields["fill"]
        self.__class__ = kind
        return getattr(self, name)

    return type(kind.__name__, (kind,), {"__getattribute__": __getattribute__})
