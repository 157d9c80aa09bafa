"""The ways to make an engine."""

import copy
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, Unpack

import torch
from transformers import PreTrainedModel

from regraft import torch_compat
from regraft.adapter.check.own_model import unwrapped
from regraft.adapter.checkpoint.files import Checkpoint
from regraft.adapter.checkpoint.gguf.files import GgufCheckpoint, open_checkpoint
from regraft.adapter.checkpoint.loading import load_model, require_ordinary_generate
from regraft.adapter.checkpoint.processor import load_processor, processor_of
from regraft.adapter.checkpoint.quantized.live import finish_loading
from regraft.adapter.checkpoint.saved_adapter import base_and_adapter
from regraft.adapter.checkpoint.tokenizer import load_tokenizer, tokenizer_of, with_any_template
from regraft.adapter.lora.modules import base_of
from regraft.adapter.rewrite.quantizing import count_quantized
from regraft.engine.engine import Engine
from regraft.engine.exports import Origin
from regraft.engine.ranks_lifecycle import choosing_shard, own_device
from regraft.errors import warn
from regraft.kernels import choose_backend
from regraft.options import EngineKeywords, EngineOptions
from regraft.progress import shown


def load(
    model: str | os.PathLike,
    *,
    gguf_file: str | os.PathLike | None = None,
    dtype: str | torch.dtype = "auto",
    device: str | int | torch.device = "auto",
    revision: str | None = None,
    token: str | bool | None = None,
    trust_remote_code: bool = False,
    subfolder: str | os.PathLike | None = None,
    cache_dir: str | os.PathLike | None = None,
    local_files_only: bool = False,
    variant: str | None = None,
    code_revision: str | None = None,
    config_overrides: Mapping[str, Any] | None = None,
    progress: bool | None = None,
    **options: Unpack[EngineKeywords],
) -> Engine:
    """An engine for a checkpoint on the Hub or in a folder, or for a GGUF file.

    Args:
        gguf_file: The name of a GGUF file in that repository or folder, to load in place of its other files.
        dtype: "float32", "bfloat16", "float16", or "auto" for the checkpoint's own.
        device: "auto" takes a GPU if there is one.
        config_overrides: Fields to change in the checkpoint's config.
        progress: Whether to show a bar. By default there is one if transformers shows its own.
        options: The engine options, as for `wrap`.

    The other arguments are those of transformers' `from_pretrained`.
    """
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"load takes a Hub id or a folder, not a {type(model).__name__}. For a live model, use wrap.")
    settings = EngineOptions.of(options)
    where: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code, "gguf_file": gguf_file}
    where |= {"subfolder": subfolder, "cache_dir": cache_dir, "local_files_only": local_files_only}
    where |= {"variant": variant, "code_revision": code_revision}
    how: dict[str, Any] = {"dtype": dtype, "config_overrides": copy.deepcopy(config_overrides)}
    place = _device(device if settings.ranks == 1 else own_device(device, settings.backend), settings.backend)
    path = os.path.abspath(model) if os.path.exists(model) else model
    reload = functools.partial(load, path, device=place, **where, **how)  # a pickle must not hold the token
    with shown(progress):
        return _load(functools.partial(open_checkpoint, model, token=token, **where), place, how, settings, reload)


def _load(
    open_files: Callable[[], Checkpoint],
    place: torch.device,
    how: dict[str, Any],
    settings: EngineOptions,
    reload: Callable,
) -> Engine:
    # PyTorch emulates bfloat16 slowly on a CPU without the instructions; the native kernels do not.
    backend = choose_backend(settings.backend, place).name
    emulated = backend == "torch" and place.type == "cpu" and not torch_compat.has_avx512_bf16()
    with torch.inference_mode(False), choosing_shard(settings, place) as choose_shard:
        checkpoint = open_files()
        how = how | {
            "device": place,
            "auto_float32": emulated,
            "choose_shard": choose_shard,
            "for_packing": backend == "cpu",
        }
        if isinstance(checkpoint, GgufCheckpoint):
            module, tokenizer = checkpoint.load(**how)
        else:
            module, tokenizer = load_model(checkpoint, **how), load_tokenizer(checkpoint)
    adapters = getattr(module, "peft_config", {}).values()
    # An adapter that brings no tokenizer or no processor has its base's.
    base = base_and_adapter(checkpoint)[0] if adapters else checkpoint
    if tokenizer is None and adapters:
        tokenizer = load_tokenizer(base)
    beside = [base] if adapters else [checkpoint.root()] if checkpoint.subfolder else []
    processor = load_processor([checkpoint, *beside], module, tokenizer is not None)
    # PEFT's other methods may do anything with a module, so the original stays, and the rewrite is checked against it.
    owned = all(each.peft_type == "LORA" for each in adapters)
    stored = count_quantized(module) if settings.quantization and owned else None
    origin = Origin(checkpoint, checkpoint.stamps(), reload)
    engine = Engine(module, with_any_template(tokenizer, processor), settings, owned, processor, origin)
    if stored and count_quantized(engine.model) == stored:
        warn(
            f"All of {checkpoint.name!r} is quantised already, so quantization={settings.quantization!r} does nothing."
        )
    return engine


def wrap(model: torch.nn.Module, tokenizer: Any = None, **options: Unpack[EngineKeywords]) -> Engine:
    """An engine for a live transformers model, which stays as it is and can go on being trained.

    Args:
        tokenizer: A tokenizer, or for a model that reads pictures or sound, its processor.
        options:
            backend: "auto", "cpu", "triton" or "torch".
            strict: Raise UnsupportedModelError rather than fall back to the model's own cache.
            page_size: Tokens in a page of the cache.
            cache_tokens: The size of the cache. By default it grows as needed, to a share of free memory.
            max_batch_tokens: The most tokens in a step.
            max_requests: The most requests that run at once.
            max_length: The most tokens of prompt and output together.
            prefix_cache: Whether requests reuse the work of earlier ones that began alike.
            frozen: A promise that the model will not change, which saves each call the search for changes.
            quantization: "int8", "int4" or "fp8", to hold and multiply the weights in so few bits.
            calibration: Texts, or lists of token ids, by which int4 is rounded. By default the model writes its own.
            cache_dtype: "int8" on a CPU, or "fp8" on a GPU, to cache keys and values in 8 bits.
            speculation: "ngram", `Draft(model)` or `Medusa(path)`. The output stays the same.
            tensor_parallel: Split each layer over this many ranks, started by `torchrun` or `accelerate launch`.
            pipeline_parallel: Split the layers into this many stages, each of `tensor_parallel` ranks.
            expert_parallel: Deal whole experts out to a stage's ranks, rather than a slice of each.
            rank_timeout: The seconds for which a rank waits for another before it raises RankError.
    """
    settings = EngineOptions.of(options)
    model = unwrapped(model)
    if not isinstance(base_of(model), PreTrainedModel):
        hint = "For a checkpoint, use load." if isinstance(model, str | os.PathLike) else "Pass the model itself."
        raise TypeError(f"wrap takes a transformers model, not a {type(model).__name__}. {hint}")
    require_ordinary_generate(base_of(model))
    finish_loading(base_of(model))
    if isinstance(tokenizer, str):
        raise TypeError("wrap takes a tokenizer, not its name. Load it with AutoTokenizer.from_pretrained.")
    return Engine(model, tokenizer_of(tokenizer), settings, owned=False, processor=processor_of(tokenizer))


def _device(device: str | int | torch.device, backend: str) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() and backend != "cpu" else "cpu"
    try:
        place = torch.device(f"cuda:{device}" if isinstance(device, int) else device)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or the like, not {device!r}") from None
    if place.type == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != place.type or (place.index or 0) >= torch.accelerator.device_count():
        raise ValueError(f"PyTorch sees no device {str(place)!r} on this machine; use device='auto'")
    return torch.device(place.type, torch.accelerator.current_device_index() if place.index is None else place.index)
