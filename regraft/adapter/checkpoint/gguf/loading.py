"""From a GGUF checkpoint to a plain transformers model and its tokenizer."""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from regraft.adapter import compat
from regraft.adapter.checkpoint.files import override_config
from regraft.adapter.checkpoint.gguf.config import read_config
from regraft.adapter.checkpoint.gguf.files import GgufCheckpoint
from regraft.adapter.checkpoint.gguf.reader import FLOATS, GgufFile
from regraft.adapter.checkpoint.gguf.tensors import Tensors
from regraft.adapter.checkpoint.gguf.tokenizer import read_generation_config, read_tokenizer
from regraft.adapter.checkpoint.keys import Keys, listed
from regraft.adapter.checkpoint.loading import DEQUANTIZED, finish, named_dtype, stream
from regraft.adapter.checkpoint.model_classes import declared_class, on_meta
from regraft.adapter.checkpoint.tensor_files import reading
from regraft.errors import CheckpointError

_QUANTIZATION_VERSION = 2


def load_gguf(
    checkpoint: GgufCheckpoint,
    *,
    dtype: str | torch.dtype = "auto",
    device: torch.device,
    config_overrides: Mapping[str, Any] | None = None,
    auto_float32: bool = False,
    choose_shard: Callable[[Any], Any] | None = None,
    for_packing: bool = False,
    keep_codes: bool = True,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase | None]:
    """As `load_model`. Without `keep_codes`, every weight is dequantised."""
    dtype, paths = named_dtype(dtype), checkpoint.paths()
    file = GgufFile(paths)
    with reading(file.path):
        config = read_config(file)
        tokenizer = read_tokenizer(file)
    version = file.metadata.get("general.quantization_version", _QUANTIZATION_VERSION)
    if version != _QUANTIZATION_VERSION and any(each.type not in FLOATS for each in file.tensors.values()):
        raise file.unsupported(f"blocks of quantization_version {version}")
    override_config(config, config_overrides or {})
    if dtype == "auto":
        dtype = torch.float32 if auto_float32 else _own_dtype(file)
    model_class = declared_class(checkpoint, config)
    config.name_or_path, config.architectures = str(file.path), [model_class.__name__]

    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        with reading(file.path):
            model = on_meta(model_class, config, dtype)
            model.generation_config = read_generation_config(file, config)
        file.metadata = {"general.architecture": file.metadata["general.architecture"]}  # frees the vocabulary
        tensors = Tensors(file, model, device, keep_codes)
        _require_match(file, model, tensors)
        shard = choose_shard(model) if choose_shard else None
        readers: Any = {name: functools.partial(tensors.read, name) for name in tensors.sources}
        info = stream(checkpoint, model, Keys(model, []), readers, device, shard, for_packing and not shard)
        finish(checkpoint, model, info, device)
    compat.weight_conversions.set(model, None)  # so that save_pretrained writes the usual names
    setattr(model, DEQUANTIZED, dict(collections.Counter(tensors.dequantized.values())))
    if shard:
        shard.finish_loading(model, device, paths)
    return model.eval(), tokenizer


def _own_dtype(file: GgufFile) -> torch.dtype:
    """That of most weights. bfloat16 is finer than any quantised type, and halves the cache."""
    sizes = collections.Counter[str]()
    for tensor in file.tensors.values():
        sizes[tensor.type] += torch.Size(tensor.shape).numel()
    dtype = FLOATS.get(sizes.most_common(1)[0][0], torch.bfloat16)
    return torch.float32 if dtype == torch.float64 else dtype


def _require_match(file: GgufFile, model: PreTrainedModel, tensors: Tensors) -> None:
    if tensors.missing:
        raise CheckpointError(
            f"{file.path} lacks {listed(tensors.missing)}, which {type(model).__name__} needs. "
            "Download or convert it again."
        )
    if unused := set(file.tensors).difference(*tensors.sources.values()):
        raise CheckpointError(
            f"{type(model).__name__} has no place for the tensors {listed(unused)} of {file.path}, so its answers "
            "could be wrong. Load the checkpoint that the file was converted from."
        )
