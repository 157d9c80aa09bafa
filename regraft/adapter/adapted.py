"""Takes a transformers model as far as it can go: rewritten, then paged if it passes the self-check."""

from typing import Any

import torch

from regraft.adapter import lengths
from regraft.adapter.changes import HookBridge, WeightWatch
from regraft.adapter.fallback import FallbackModel
from regraft.adapter.paged_model import PagedModel
from regraft.adapter.rewrite import Rewrite
from regraft.adapter.twin import twin
from regraft.errors import UnsupportedModelError, describe
from regraft.kernels import choose_backend
from regraft.kernels.backend import FLOAT_DTYPES


class Adapted:
    """With `owned`, nobody else needs the original weights, so the model is rewritten in place and they are freed."""

    def __init__(self, source: Any, backend: str, strict: bool, owned: bool) -> None:
        devices = {parameter.device for parameter in source.parameters()}
        embedding = source.get_input_embeddings()
        device = torch.device("cpu") if embedding.weight.is_meta else embedding.weight.device
        self.vocabulary, self.embedding_width = embedding.weight.shape
        self.dtype, self.backend = source.dtype, choose_backend(backend, device)
        self.trained_length = lengths.trained_length(source)
        self.has_position_table = lengths.has_position_table(source)
        head = source.get_output_embeddings()
        self.logit_width = getattr(head, "out_features", self.vocabulary)
        del embedding, head  # so that packing frees their weights

        model = source if owned else twin(source)
        self.rewrite = Rewrite(model, self.backend) if devices == {device} else None
        self.reason: str | None = None
        self.model: PagedModel | FallbackModel
        try:
            self.model = self._paged(model)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # the model's code may fail in any way on a packed row
            self.reason = describe(error)
            if strict:
                name = type(source).__name__
                raise UnsupportedModelError(
                    f"{name} cannot use the paged engine: {self.reason}. Without strict=True it runs on its own cache."
                ) from error
            self.model = FallbackModel(model, source, device)
        self.hooks = HookBridge(source, self.model.module)
        self.watch = WeightWatch(source)

    def _paged(self, model: Any) -> PagedModel:
        if self.rewrite is None:
            raise UnsupportedModelError("its weights are offloaded or on several devices")
        if model.config.is_encoder_decoder:
            raise UnsupportedModelError("it is an encoder-decoder model")
        if self.dtype not in FLOAT_DTYPES:
            raise UnsupportedModelError(f"its weights are {self.dtype}")
        return PagedModel(model, self.backend, self.dtype, self.vocabulary)
