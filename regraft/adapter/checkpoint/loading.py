"""From a checkpoint to a plain transformers model, one tensor at a time."""

import functools
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers import core_model_loading as core
from transformers.utils.loading_report import LoadStateDictInfo

from regraft import progress
from regraft.adapter import compat
from regraft.adapter.checkpoint.activation_scales import add_scaled_activations
from regraft.adapter.checkpoint.files import Checkpoint, override_config, read_json
from regraft.adapter.checkpoint.keys import (
    Keys,
    in_head_layers,
    is_inside,
    listed,
    may_lack_pooler,
    poolers_of,
    towers_of,
)
from regraft.adapter.checkpoint.model_classes import (
    build_empty,
    build_if_saved,
    classifier_class,
    config_for,
    declared_class,
    whole_class,
)
from regraft.adapter.checkpoint.quantized.own import HAS_SCALES, SCALES_FILE, restore_codes
from regraft.adapter.checkpoint.quantized_loading import load_codes
from regraft.adapter.checkpoint.saved_adapter import SavedAdapter, base_and_adapter
from regraft.adapter.checkpoint.schemes import Scheme, scheme_beside, take_scheme, unreadable
from regraft.adapter.checkpoint.stored import as_dtype, is_unread, values_of
from regraft.adapter.checkpoint.tensor_files import Reader, open_tensors, reading
from regraft.errors import CheckpointError, UnsupportedModelError, describe, warn
from regraft.parallel_linear import PackedTensor
from regraft.torch_compat import parameters_of

DEQUANTIZED = "_dequantized"  # on a model: how many tensors of each quantised type it holds as floats
_CUSTOM_GENERATE = "custom_generate/generate.py"
_OLD_MASKS = re.compile(r"(attn|attention)\.(bias|masked_bias|causal_mask)$")  # constants that transformers 4 saved
_WITHOUT_TOWERS = "_why_without_towers"
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load_model(
    given: Checkpoint,
    *,
    dtype: str | torch.dtype = "auto",
    device: torch.device,
    config_overrides: Mapping[str, Any] | None = None,
    auto_float32: bool = False,
    choose_shard: Callable[[Any], Any] | None = None,
    for_packing: bool = False,
    text_only: bool = False,
) -> PreTrainedModel:
    """A model in eval mode, in which each parameter owns its memory and none is random.

    `dtype="auto"` is the checkpoint's own, or float32 with `auto_float32`. `choose_shard` makes one rank's
    `Shard` from the empty model; only that is read, and the model keeps it as `loaded_shard`.
    With `for_packing`, matrices stay in their file, as `StoredTensor`s, until `Rewrite` reads them.
    `text_only` leaves out a multimodal model's towers, where transformers has a class without them.
    """
    dtype = named_dtype(dtype)
    checkpoint, has_adapter = base_and_adapter(given)
    adapter = SavedAdapter(given, on_ranks=choose_shard is not None) if has_adapter else None
    config = checkpoint.read_config()
    override_config(config, config_overrides or {})
    scheme = take_scheme(checkpoint.name, config)
    declared = declared_class(checkpoint, config)
    if adapter and adapter.is_multimodal:
        declared = whole_class(checkpoint, config) or declared
    _refuse_custom_generate(checkpoint)
    files = checkpoint.weight_files(config)
    readers = open_tensors(files)
    scheme = scheme or scheme_beside(checkpoint, readers)
    halved = _why_text_half(
        text_only, bool(scheme and not scheme.own_bits), choose_shard is not None, adapter is not None
    )
    fuller = None if choose_shard else _classifier(checkpoint, config, adapter, readers)
    if not (fuller or halved) and hasattr(declared, "generate") and config_for(declared, config) is not config:
        fuller = whole_class(checkpoint, config)
    if dtype == "auto":
        dtype = torch.float32 if auto_float32 else config_for(declared, config).dtype or _stored_dtype(readers)

    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        dtype = dtype if dtype in _DTYPES.values() else torch.float32
        stored = _as_if_floats(readers, scheme)
        built = build_if_saved(fuller, config, dtype, stored) if fuller else None
        model, keys = built or build_empty(checkpoint, declared, config, dtype, stored)
        if scheme:
            add_scaled_activations(model, keys, readers)
        shard = choose_shard(model) if choose_shard else None
        filled = load_codes(checkpoint.name, scheme, model, keys, readers, device, shard) if scheme else set()
        info = stream(checkpoint, model, keys, readers, device, shard, for_packing and not (shard or adapter))
        info.missing_keys -= filled
        given.left_out = {key for key in info.unexpected_keys if "weight" in key.rpartition(".")[2]}
        has_towers = _drop_absent_parts(model, info)
        finish(checkpoint, model, info, device)
        is_text_part = model.config.model_type != config.model_type
        _report_unused(checkpoint, model, info.unexpected_keys, scheme is not None, is_text_part)
        if adapter:
            adapter.apply(model)
        elif not shard and (scales := _own_scales(checkpoint)):
            restore_codes(model, scales, device)
    if is_text_part and halved:
        setattr(model, _WITHOUT_TOWERS, f"load keeps only the language model {halved}")
    elif is_text_part or not has_towers:
        setattr(model, _WITHOUT_TOWERS, f"{checkpoint.name!r} was saved without its towers for pictures or sound")
    if shard:
        shard.finish_loading(model, device, files)
    if model.can_generate():
        model.generation_config = _generation_config(checkpoint, config_overrides or {})
    return model.eval()


def _own_scales(checkpoint: Checkpoint) -> Path | None:
    """The config says whether there are any, which spares every other checkpoint a request to the Hub."""
    return checkpoint.find(SCALES_FILE) if read_json(checkpoint.config_file()).get(HAS_SCALES) else None


def named_dtype(dtype: str | torch.dtype) -> str | torch.dtype:
    """The dtype of that name, or "auto"."""
    dtype = _DTYPES.get(dtype, dtype) if isinstance(dtype, str) else dtype
    if dtype != "auto" and dtype not in _DTYPES.values():
        raise ValueError(f"dtype must be 'auto' or one of {', '.join(_DTYPES)}, not {dtype!r}")
    return dtype


def missing_towers(model: PreTrainedModel) -> str | None:
    """Why a model that `load_model` made of a multimodal checkpoint reads only text, if it does."""
    return vars(model).get(_WITHOUT_TOWERS)


def _why_text_half(text_only: bool, is_quantized: bool, on_ranks: bool, has_adapter: bool) -> str | None:
    reasons = {
        "for text": text_only,
        "of a quantised checkpoint": is_quantized,
        "when it is split over ranks": on_ranks,
        "under an adapter that was trained on that alone": has_adapter,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _classifier(
    checkpoint: Checkpoint, config: PreTrainedConfig, adapter: SavedAdapter | None, readers: dict[str, Reader]
) -> type[PreTrainedModel] | None:
    """The class that keeps a classifier's head. One that an adapter brings is read in place of the checkpoint's."""
    if adapter is None or adapter.task is None or not (head := adapter.head()):
        return classifier_class(checkpoint, config)
    if found := classifier_class(checkpoint, config, adapter.task):
        readers |= {name: tensor.clone for name, tensor in head.items()}
        if (labels := min(map(len, head.values()))) != config.num_labels:  # the last layer is the narrowest
            config.num_labels = labels
    return found


def _refuse_custom_generate(checkpoint: Checkpoint) -> None:
    """`from_pretrained` puts this code in place of `generate`, and only if it is trusted."""
    if checkpoint.trust_remote_code and checkpoint.find(_CUSTOM_GENERATE):
        raise UnsupportedModelError(
            f"{checkpoint.name!r} has a decoding loop of its own, in {_CUSTOM_GENERATE}, which the engine cannot run. "
            "For that loop, use transformers' generate. For ordinary decoding, leave trust_remote_code out, or load "
            "the model with from_pretrained, `del model.generate` and use regraft.wrap."
        )


def require_ordinary_generate(model: Any) -> None:
    """Refuses a live model to which `from_pretrained` has given its checkpoint's decoding loop."""
    loop = getattr(vars(model).get("generate"), "func", None)
    if "custom_generate" in getattr(loop, "__module__", "").split("."):
        raise UnsupportedModelError(
            f"This {type(model).__name__} has its checkpoint's custom_generate as its generate, which the engine "
            "cannot run. For ordinary decoding, `del model.generate` first."
        )


def _stored_dtype(readers: dict[str, Reader]) -> torch.dtype:
    tensors = (readers[name]() for name in sorted(readers))
    return next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)


def _as_if_floats(keys: Collection[str], scheme: Scheme | None) -> Collection[str]:
    """The keys that the checkpoint would have if it were not quantised."""
    if scheme is None:
        return keys
    split = (key.rpartition(".") for key in keys)
    return {f"{module}{dot}{'weight' if leaf in scheme.parts else leaf}" for module, dot, leaf in split}


def stream(
    checkpoint: Checkpoint,
    model: PreTrainedModel,
    keys: Keys,
    readers: dict[str, Reader],
    device: torch.device,
    shard: Any,
    leave_matrices: bool,
) -> LoadStateDictInfo:
    """Fill the model, holding only the sources of one parameter beside it.

    transformers' own loop reads the whole checkpoint ahead of its conversions, and draws a progress bar.
    """
    empty = model.state_dict()
    info = LoadStateDictInfo(set(empty), set(), set(), [], {}, set())
    plan = compat.get_dtype_plan(model)(model.config.dtype)
    matrices = {name for name, each in model.named_parameters() if each.ndim > 1 and not name.endswith("bias")}

    def read(key: str, target: str) -> Tensor:
        tensor, dtype = readers.pop(key)(), empty[target].dtype
        if isinstance(tensor, PackedTensor):
            return tensor
        if dtype.is_floating_point and tensor.ndim > 1 and (tensor.itemsize == 1 or not tensor.is_floating_point()):
            raise unreadable(checkpoint.name, f"{key} is {tensor.dtype}")
        return as_dtype(
            tensor, next((plan[part] for part in plan if re.search(part.replace("*", ".*"), target)), dtype)
        )

    jobs: dict[str, core.WeightTransform] = {}
    for key in sorted(readers, key=core.dot_natural_key):
        if (target := keys.target(key)[0]) in empty:
            keys.add_to(jobs, key, functools.partial(read, key, target))
        else:
            info.unexpected_keys.add(target)

    for target, job in progress.counted("reading weights", jobs.items()):
        sources, count = job.layer_targets[target], sum(empty[target].shape[:1])
        try:
            skipped = shard and shard.skips(target, job)
            tensors = {target: empty[target]} if skipped else job.convert(target, model=model, config=model.config)
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            raise _misfit(checkpoint, target, sources, count, f"cannot be put together ({describe(error)})") from error
        for name, tensor in tensors.items():
            tensor = tensor[0] if isinstance(tensor, list) else tensor
            if name in empty and tensor.shape != empty[name].shape:
                problem = f"has shape {list(tensor.shape)}, where the config needs {list(empty[name].shape)}"
                raise _misfit(checkpoint, name, sources, count, problem)
            if shard and name in empty:
                tensor = shard.keep(name, tensor)
            if isinstance(tensor, PackedTensor):
                compat.is_initialized.set(tensor, True)
                compat.is_parameter.set(tensor, True)
                path, _, leaf = name.rpartition(".")
                parameters_of(model.get_submodule(path))[leaf] = tensor
                info.missing_keys.discard(name)
                continue
            if not (leave_matrices and name in matrices and is_unread(tensor)):
                tensor = _own(values_of(tensor).detach().to(device))
            if shard and name in empty:
                shard.make_room(model, name, tensor)
            core.set_param_for_module(model, name, tensor, info, None)
    # save_pretrained undoes these.
    compat.weight_conversions.set(model, [each for each in keys.transforms if each.was_used()])
    return info


def _own(tensor: Tensor) -> Tensor:
    if tensor.untyped_storage().nbytes() != tensor.nbytes or not tensor.is_contiguous():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def _misfit(checkpoint: Checkpoint, name: str, sources: set[str], count: int, problem: str) -> CheckpointError:
    origin = "" if sources == {name} else f" It is read from {listed(sources)}."
    # Stacked experts are numbered up to `count`, the first dimension, and every number has the same parts.
    parts = [match.groups() for source in sources if (match := re.fullmatch(r"(.*\.)(\d+)(\..*)", source))]
    if len({number for _, number, _ in parts}) > 1:
        gaps = {f"{head}{number}{tail}" for head, _, tail in parts for number in range(count)} - sources
        if gaps:
            origin = f" The checkpoint lacks {listed(gaps)}."
    return CheckpointError(f"Tensor {name} of {checkpoint.name!r} {problem}.{origin}")


class _Absent(nn.Module):
    def forward(self, *inputs: Any) -> None:
        return None


class _AbsentTower(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, *inputs: Any, **options: Any) -> None:
        raise UnsupportedModelError(f"The checkpoint was saved without {self.name}, which this medium needs.")


def _drop_absent_parts(model: PreTrainedModel, info: LoadStateDictInfo) -> bool:
    """Takes out the poolers and towers that were not saved. Returns False if it had towers, and none is left."""
    if not info.missing_keys:
        return True
    towers, kept = towers_of(model), []
    for name in (*towers, *poolers_of(model)):
        keys = {key for key in model.state_dict(keep_vars=True) if is_inside(key, [name])}
        if keys and keys <= info.missing_keys:
            path, _, leaf = name.rpartition(".")
            owner = model.get_submodule(path)
            stand_in = _AbsentTower(name) if name in towers else None if may_lack_pooler(owner) else _Absent()
            setattr(owner, leaf, stand_in)
            info.missing_keys -= keys
        elif keys and name in towers:
            kept.append(name)
    return bool(kept or not towers)


def finish(checkpoint: Checkpoint, model: PreTrainedModel, info: LoadStateDictInfo, device: torch.device) -> None:
    """Tie weights and compute buffers, where transformers would also make up whatever is missing."""
    model.tie_weights(missing_keys=info.missing_keys, recompute_mapping=False)
    absent = set(info.missing_keys)
    compat.adjust_missing_and_unexpected_keys(model)(info)
    # A class may excuse a fixed table, which its initialisation computes. Anything learnt would be random.
    is_custom = model.is_custom_code()
    parameters = model.named_parameters(remove_duplicate=False)
    unfilled = {name for name, each in parameters if each.is_meta and (each.requires_grad or is_custom)}
    if missing := info.missing_keys | unfilled:
        raise CheckpointError(
            f"{checkpoint.name!r} lacks {listed(missing)}, which {type(model).__name__} needs. "
            "Download or save it again, and check that config.json belongs to these weights."
        )
    if is_custom:
        model.to(device)
    else:
        compat.move_missing_keys_from_meta(model)(absent, {"": device}, None, None)
        for module in model.modules():
            if type(module) in (nn.Embedding, nn.Linear) and _is_loaded(module):
                compat.is_initialized.set(module, True)  # some classes initialise through `.data`, past a tensor's flag
        model.initialize_weights()


def _report_unused(
    checkpoint: Checkpoint, model: PreTrainedModel, keys: Collection[str], is_quantized: bool, is_text_part: bool
) -> None:
    """In a quantised checkpoint, a tensor with no place may be a scale or a rotation that its neighbours rely on."""
    heads = in_head_layers(keys, model.config)
    unused = [key for key in keys if not _OLD_MASKS.search(key) and key not in heads]
    # Another task's head and another modality's tower are left out on purpose. A layer or a bias is not.
    if not is_quantized or is_text_part or not model.can_generate():
        modules = {name for name, _ in model.named_modules()} - {"", model.base_model_prefix}
        bodies = {"", f"{model.base_model_prefix}."}
        modules = {body + name for name in modules for body in bodies}
        unused = [key for key in unused if modules & {key.rpartition(".")[0], re.split(r"\.\d+\.", key)[0]}]
    if unused and is_quantized:
        raise CheckpointError(
            f"{checkpoint.name!r} is quantised, and nothing uses its tensors {listed(unused)}, so its answers could be "
            "wrong. Load it with transformers' from_pretrained and use regraft.wrap, or remove them if they are spare."
        )
    if unused:
        warn(f"The config of {checkpoint.name!r} has no place for its tensors {listed(unused)}.")


def _is_loaded(module: nn.Module) -> bool:
    return all(getattr(each, compat.is_initialized.name, False) for each in module.parameters())


def _generation_config(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> GenerationConfig:
    path = checkpoint.find("generation_config.json")
    # Older checkpoints keep these settings in config.json, and the config class discards them.
    fields = read_json(path or checkpoint.require("config.json"))
    fields |= {name: value for name, value in overrides.items() if name.endswith("_token_id")}
    with reading(path or checkpoint.require("config.json")):
        settings = GenerationConfig.from_dict(fields) if path else GenerationConfig.from_model_config(fields)
    compat.original_hash.set(settings, hash(settings))
    return settings
