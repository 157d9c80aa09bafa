"""One rank's part of a model: planned on the whole, taken from it or from a checkpoint, and connected to the others."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from regraft.adapter.checkpoint.stored import parts_of
from regraft.adapter.lora.names import Names
from regraft.adapter.rewrite.twin import override, twin, wrap_outside
from regraft.adapter.sharding.digests import CheckpointFiles
from regraft.adapter.sharding.plan import put, tensors_of
from regraft.adapter.sharding.planner import plan_slices
from regraft.adapter.sharding.ranks import Ranks
from regraft.adapter.sharding.reading import slice_codes
from regraft.adapter.sharding.stages import PipelineStage
from regraft.errors import UnsupportedModelError
from regraft.kernels.backend import Backend
from regraft.parallel_linear import PackedTensor
from regraft.parallel_linear.shards import Collectives, Cut


def _only_when_connected(original: Callable) -> Callable:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "collectives" not in vars(self):
            raise RuntimeError("This model holds only one rank's part of the weights. Use the engine's methods.")
        return original(self, *args, **kwargs)

    return forward


class Shard:
    """One rank's part of `model`, which is whole and may be on the meta device. Sizes here are of the whole."""

    def __init__(self, ranks: Ranks, model: Any) -> None:
        if model.config.is_encoder_decoder or model.main_input_name != "input_ids":
            raise UnsupportedModelError(f"{type(model).__name__} cannot use the paged engine, and so cannot be split.")
        self.ranks, self.parameters = ranks, sum(each.numel() for each in model.parameters())
        self.vocabulary, self.hidden_size = model.get_input_embeddings().weight.shape
        self.logit_width = getattr(model.get_output_embeddings(), "out_features", self.vocabulary)
        self.stage = PipelineStage(model, ranks.stage, ranks.stages) if ranks.stages > 1 else None
        self.plan = plan_slices(model, ranks.slices, ranks.slice, ranks.whole_experts, self.holds)
        cuts = self.plan.cuts.values()
        self.head_widths = {width for cut in cuts if cut.size == self.logit_width for width in cut.widths}
        self.head_widths.discard(self.logit_width)
        ties = getattr(model, "all_tied_weights_keys", None) or {}
        self._borrowed = {name for tie in ties.items() if any(map(self.holds, tie)) for name in tie}
        self.names, self.checkpoint = Names(model), CheckpointFiles([])

    def finish_loading(self, model: Any, device: torch.device, paths: Sequence[Path]) -> None:
        """Shrinks a model that has been filled from these files, and leaves itself on that."""
        self.shrink(model, device)
        self.checkpoint, model.loaded_shard = CheckpointFiles(paths), self

    def holds(self, name: str) -> bool:
        return self.stage is None or self.stage.holds(name)

    def skips(self, name: str, job: Any) -> bool:
        """Whether the loader need not run `job`, which is transformers' conversion for this parameter."""
        return not self._needs(name) and len(job.target_patterns) == 1

    def keep(self, name: str, whole: Tensor) -> Tensor:
        """This rank's part of a parameter. Of one that is still in its file, nothing else is read."""
        if not self._needs(name):
            return torch.zeros((0, *whole.shape[1:]) if whole.ndim else (), dtype=whole.dtype, device="cpu")
        if (cut := self.plan.cuts.get(name)) is None:
            return whole
        if isinstance(whole, PackedTensor):
            return slice_codes(name, whole, cut)
        return cut.take(whole) if cut.added_once else parts_of(whole, cut.dim, cut.shares[cut.rank])

    def make_room(self, model: Any, name: str, own: Tensor) -> None:
        """transformers fills a parameter only with a tensor of its shape."""
        put(model, name, torch.empty_like(own, device="meta"))

    def shrink(self, model: Any, device: torch.device) -> None:
        """In place, for a twin or a model that the loader has filled. Slices are ordinary tensors of their own."""
        if self.stage:
            self.stage.drop_others(model, device)
        taken: dict[tuple[int, Cut], Tensor] = {}  # so that tied weights stay tied
        for name, tensor in tensors_of(model).items():
            if (cut := self.plan.cuts.get(name)) and self.holds(name) and tensor.shape[cut.dim] == cut.size:
                if (id(tensor), cut) not in taken:
                    taken[id(tensor), cut] = torch.nn.Parameter(cut.take(tensor.detach()), False)
                put(model, name, taken[id(tensor), cut])
        for name, settings in self.plan.settings.items():
            if self.holds(name):
                vars(model.get_submodule(name)).update(settings)
        override(model, "forward", _only_when_connected)

    def connect(self, model: Any, backend: Backend) -> Any:
        """A twin of the rewritten part, with collectives around its modules, and so around their adapters too."""
        model, ranks = twin(model), self.ranks
        vars(model)["collectives"] = None
        connected = set[int]()  # a module may have several names
        for name, wraps in self.plan.wraps.items():
            if wraps and self.holds(name) and id(module := model.get_submodule(name)) not in connected:
                connected.add(id(module))
                vars(module).update(
                    collectives=Collectives(backend, ranks.tensor), cut=self.plan.settings.get(name, {}).get("cut")
                )
                for wrap in wraps:
                    wrap_outside(module, wrap)
        if self.stage:
            self.stage.connect(model, Collectives(backend, ranks.pipe))
        return model

    def _needs(self, name: str) -> bool:
        return self.holds(name) or name in self._borrowed
