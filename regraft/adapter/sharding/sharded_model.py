"""`PreparedModel` for one rank's part. It has no fallback, since the model's own cache knows nothing of ranks."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from regraft.adapter.changes.hooks import HookBridge
from regraft.adapter.changes.watch import ModelWatch
from regraft.adapter.check import verify
from regraft.adapter.check.comparison import EXACT
from regraft.adapter.lora.files import LoraFile
from regraft.adapter.paged_model import PagedModel, outputs_of
from regraft.adapter.prepared_model import PreparedModel
from regraft.adapter.rewrite.peft_layers import settle_peft_layers
from regraft.adapter.rewrite.twin import twin
from regraft.adapter.sharding.check import check_blocks
from regraft.adapter.sharding.lora import slice_adapter
from regraft.adapter.sharding.ranks import Ranks
from regraft.adapter.sharding.shard import Shard
from regraft.errors import RankError, UnsupportedModelError, describe
from regraft.options import EngineOptions
from regraft.parallel_linear.shards import Collectives

_ROUNDED_BLOCK = 0.1  # when products round their inputs; a wrong slice gives errors of about 1


class ShardedModel(PreparedModel):
    """One rank's shard, prepared. It is `loaded` if the loader has read only that, and else cut from a twin."""

    def __init__(
        self,
        ranks: Ranks,
        loaded: Shard | None,
        source: Any,
        options: EngineOptions,
        owned: bool,
        adapters: Mapping[str, LoraFile],
        checked: Collection[str],
    ) -> None:
        self.shard = shard = loaded or Shard(ranks, source)
        watch, local = (None, source) if owned else (ModelWatch(source), twin(source))
        settle_peft_layers(local)
        if loaded is None:
            shard.shrink(local, source.device)
        own_adapters = {name: slice_adapter(shard, adapter) for name, adapter in adapters.items()}
        try:
            super().__init__(local, dataclasses.replace(options, strict=True), True, own_adapters, checked, watch)
        except UnsupportedModelError as error:
            if isinstance(error.__cause__, RankError):
                raise error.__cause__ from None
            if getattr(self, "reason", None) is None:
                raise
            remedy = "Try tensor_parallel alone, or one rank" if shard.stage else "Run it on one rank"
            message = f"{type(source).__name__} cannot be split over ranks: {self.reason}. {remedy}."
            raise UnsupportedModelError(message) from error.__cause__
        self.parameters, self.unpaged = shard.parameters, source  # a part does not run by itself
        self.hooks = HookBridge(source, self.model.module)
        if shard.stage:
            shard.stage.confine_hooks(self.model.module)

    def with_adapters(self, adapters: Mapping[str, LoraFile], checked: Collection[str]) -> None:
        """The ranks must compare their adapters, and cut them."""

    @property
    def absorbed(self) -> list[str]:
        """The modules of this part whose place a kernel takes."""
        return list(self._absorbed)

    def watch_absorbed(self, source: Any, names: Collection[str]) -> UnsupportedModelError | None:
        """`names` are those of all stages, so that a hook makes every rank stale. Returns the refusal of one."""
        self._absorbed = {name: each for name, each in source.named_modules() if name in names}
        if not (hooked := self._hooked()):
            return None
        return UnsupportedModelError(
            f"{hooked[0]} has a hook, and on several ranks a kernel takes that module's place. Remove the hook, or "
            "run the model on one rank."
        )

    def _try_out(self, model: Any) -> None:
        """One rank cannot run alone."""

    def _may_mix_distant_rows(self) -> bool:
        """A stage's check gives it inputs that do not follow from the tokens."""
        return self.shard.stage is None and super()._may_mix_distant_rows()

    def _check_adapter(self, model: Any, name: str) -> None:
        super()._check_adapter(self.shard.connect(model, self.backend), name)

    def _paged(self, model: Any) -> PagedModel:
        shard, rewrite = self.shard, self.rewrite
        if model.config.is_encoder_decoder:
            raise UnsupportedModelError("it is an encoder-decoder model")
        if rewrite is None:
            return super()._paged(model)
        self.vocabulary, self.logit_width = shard.vocabulary, shard.logit_width
        self.connected = model = shard.connect(model, self.backend)
        ids = torch.arange(verify.TOKENS, device=self.backend.device)[None] * 37 % (self.vocabulary // 3 + 1)
        run = functools.partial(self._run, ids + self.vocabulary // 8)
        if shard.stage:
            try:
                shard.stage.check(model, run, self.backend)
            except (KeyError, IndexError, AttributeError, ValueError) as error:
                raise UnsupportedModelError(f"a stage does not run without the others ({describe(error)})") from error
        if shard.ranks.slices > 1:
            rounded = self.backend.rounds_inputs(self.dtype) or any("weights" in kind for kind in rewrite.replaced)
            collectives = Collectives(self.backend, shard.ranks.tensor)
            gap = check_blocks(shard.plan, model, run, collectives, _ROUNDED_BLOCK if rounded else EXACT)
            rewrite.error = max(rewrite.error, gap)
            rewrite.left |= {name: f"it is whole on every rank, as {why}" for name, why in shard.plan.left.items()}
        return super()._paged(model)

    def _run(self, ids: Tensor, model: Any) -> Tensor:
        out = outputs_of(model, model.can_generate(), input_ids=ids)
        has_logits = model.can_generate() and (self.shard.stage is None or self.shard.stage.is_last)
        if has_logits and out.shape[1] in self.shard.head_widths:
            raise UnsupportedModelError("it reads the head's weight without calling the head")
        return out
