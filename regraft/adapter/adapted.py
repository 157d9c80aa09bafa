"""Takes a transformers model as far as it can go: rewritten, then paged if it passes the self-check."""

from collections.abc import Mapping
from typing import Any

import torch

from regraft.adapter import lengths
from regraft.adapter.changes import HookBridge, WeightWatch, is_hooked
from regraft.adapter.fallback import FallbackModel
from regraft.adapter.lora import add_adapters
from regraft.adapter.lora_files import LoraFile
from regraft.adapter.paged_model import PagedModel
from regraft.adapter.quantising import require_quantised
from regraft.adapter.rewrite import Rewrite
from regraft.adapter.twin import twin
from regraft.errors import UnsupportedModelError, describe
from regraft.kernels import choose_backend
from regraft.kernels.backend import FLOAT_DTYPES


def _token_embedding(model: Any) -> Any:
    name = type(model).__name__
    try:
        embedding = model.get_input_embeddings()
    except NotImplementedError:  # custom code need not say which it is
        size = getattr(model.config, "vocab_size", None)
        embedding = next((each for each in model.modules() if getattr(each, "num_embeddings", 0) == size), None)
    reads_text = model.main_input_name == "input_ids"
    if not reads_text or getattr(getattr(embedding, "weight", None), "ndim", 0) != 2:
        raise UnsupportedModelError(
            f'{name} does not read tokens, as the engine needs. Use model.set_attn_implementation("regraft") instead.'
        )
    if embedding.weight.is_meta and not any("_hf_hook" in vars(module) for module in model.modules()):
        raise UnsupportedModelError(f"{name} is on the meta device, with no weights. Load them, or use regraft.load.")
    return embedding


class Adapted:
    """With `owned`, nobody else needs the original weights, so the model is rewritten in place and they are freed."""

    def __init__(
        self,
        source: Any,
        backend: str,
        strict: bool,
        owned: bool,
        adapters: Mapping[str, LoraFile] | None = None,
        quantization: str | None = None,
    ) -> None:
        devices = {parameter.device for parameter in source.parameters()}
        embedding = _token_embedding(source)
        device = torch.device("cpu") if embedding.weight.is_meta else embedding.weight.device
        self.vocabulary, self.embedding_width = embedding.weight.shape
        self.dtype, self.backend = source.dtype, choose_backend(backend, device)
        self.trained_length = lengths.trained_length(source)
        self.has_position_table = lengths.has_position_table(source)
        head = source.get_output_embeddings()
        self.logit_width = getattr(head, "out_features", self.vocabulary)
        del embedding, head  # so that packing frees their weights

        model = source if owned else twin(source)
        self.rewrite = Rewrite(model, self.backend, quantization) if devices == {device} else None
        if quantization:
            require_quantised(model, self.rewrite.left if self.rewrite else None)
        self.parameters = sum(parameter.numel() for parameter in source.parameters())
        self.adapters = {name: number for number, name in enumerate(adapters or ())}
        if adapters:
            add_adapters(model := twin(model), list(adapters.values()), self.backend, self.dtype)
        self.reason: str | None = None
        self.model: PagedModel | FallbackModel
        self._absorbed: dict[str, torch.nn.Module] = {}
        try:
            self.model = self._paged(model)
            self._absorbed = {name: each for name, each in source.named_modules() if name in self.model.absorbed}
            if hooked := self._hooked():
                raise UnsupportedModelError(f"{hooked[0]} has a hook, and a kernel would take that module's place")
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
        self.watch, self._hooked_before = WeightWatch(source), self._hooked()

    def is_stale(self) -> bool:
        return self.watch.changed() or self._hooked() != self._hooked_before

    def _hooked(self) -> list[str]:
        return [name for name, module in self._absorbed.items() if is_hooked(module)]

    def _paged(self, model: Any) -> PagedModel:
        if self.rewrite is None:
            raise UnsupportedModelError("its weights are offloaded or on several devices")
        if model.config.is_encoder_decoder:
            raise UnsupportedModelError("it is an encoder-decoder model")
        if self.dtype not in FLOAT_DTYPES:
            raise UnsupportedModelError(f"its weights are {self.dtype}")
        return PagedModel(model, self.backend, self.dtype, self.vocabulary)
