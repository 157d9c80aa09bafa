"""From a checkpoint to a plain transformers model, one tensor at a time."""

import copy
import functools
import inspect
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, initialization
from transformers import core_model_loading as core
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.models.auto import auto_factory, modeling_auto
from transformers.utils.loading_report import LoadStateDictInfo

from regraft.adapter.checkpoint import Checkpoint, Reader, convert, override_config, read_json, reading
from regraft.adapter.quantised_loading import load_codes
from regraft.adapter.schemes import take_scheme, unreadable
from regraft.errors import CheckpointError, UnsupportedModelError, describe

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load_model(
    source: str | os.PathLike,
    *,
    dtype: str | torch.dtype = "auto",
    device: torch.device,
    revision: str | None = None,
    token: str | bool | None = None,
    trust_remote_code: bool = False,
    config_overrides: Mapping[str, Any] | None = None,
    auto_float32: bool = False,
    choose_part: Callable[[Any], Any] | None = None,
    for_packing: bool = False,
) -> PreTrainedModel:
    """A model in eval mode, in which each parameter owns its memory and none is random.

    `dtype="auto"` is the checkpoint's own, or float32 with `auto_float32`. `choose_part` makes one rank's
    `parallel.Part` from the empty model; only that is read, and the model keeps it as `loaded_part`.
    With `for_packing`, matrices may instead view the file until `Rewrite` has copied them.
    """
    dtype = _DTYPES.get(dtype, dtype) if isinstance(dtype, str) else dtype
    if dtype != "auto" and dtype not in _DTYPES.values():
        raise ValueError(f"dtype must be 'auto' or one of {', '.join(_DTYPES)}, not {dtype!r}")
    checkpoint = Checkpoint(source, revision, token, trust_remote_code)
    config = checkpoint.read_config()
    override_config(config, config_overrides or {})
    scheme = take_scheme(checkpoint.name, config)
    model_class = _model_class(checkpoint, config)
    if model_class.config_class is config.sub_configs.get("text_config", config):
        config = config.get_text_config()
        config.name_or_path = checkpoint.name
    if dtype == "auto":
        dtype = torch.float32 if auto_float32 else config.dtype or _stored_dtype(checkpoint, config)

    accelerators = [] if device.type == "cpu" else [device]
    with checkpoint.open_tensors(config) as readers, torch.random.fork_rng(accelerators, device_type=device.type):
        model = _build_empty(model_class, config, dtype if dtype in _DTYPES.values() else torch.float32)
        part = choose_part(model) if choose_part else None
        filled = load_codes(checkpoint.name, scheme, model, readers, device, part) if scheme else set()
        info = _stream(checkpoint, model, readers, device, part, for_packing and not part)
        info.missing_keys -= filled
        _drop_absent_pooler(model, info)
        _finish(checkpoint, model, info, device)
    if part:
        part.shrink(model, device)
        part.note_checkpoint(checkpoint.weight_files(config))
        model.loaded_part = part
    if model.can_generate():
        model.generation_config = _generation_config(checkpoint, config_overrides or {})
    return model.eval()


def _auto_classes(config: PreTrainedConfig) -> list[str]:
    """The Auto classes that can hold what was saved, best first."""
    name = next(iter(config.architectures or ()), "")
    saved = getattr(transformers, name, None)
    if saved is not None:
        generates = hasattr(saved, "generate")
    else:
        generates = not re.search(r"(?<!Head)Model$|MaskedLM$|Classification$", name)
    if config.is_encoder_decoder and generates:
        return ["AutoModelForSeq2SeqLM"]
    # BERT and its kin have a causal class too, which attends both ways unless the config says otherwise.
    is_causal = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    if generates and (is_causal or config.model_type not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES):
        return ["AutoModelForCausalLM", "AutoModelForMultimodalLM", "AutoModel"]
    is_encoder_half = modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES.get(config.model_type) == name
    return ["AutoModelForTextEncoding" if is_encoder_half else "AutoModel"]


def _model_class(checkpoint: Checkpoint, config: PreTrainedConfig) -> type[PreTrainedModel]:
    model_class = None
    for auto in _auto_classes(config):
        mapping = getattr(modeling_auto, auto)._model_mapping
        model_class = auto_factory._get_model_class(config, mapping) if type(config) in mapping else None
        if remote := (getattr(config, "auto_map", None) or {}).get(auto):
            # Many checkpoints still carry the code that they needed before transformers had their class.
            is_upstream = model_class is not None and remote.lower().endswith(f".{model_class.__name__.lower()}")
            if checkpoint.trust_remote_code or not is_upstream:
                model_class = auto_factory.add_generation_mixin_to_remote_model(checkpoint.remote_class(remote))
        if model_class is not None:
            break
    if model_class is None and not config.is_encoder_decoder:  # a multimodal model's text half may have no Auto class
        saved = getattr(transformers, next(iter(config.architectures or ()), ""), None)
        model_class = saved if getattr(saved, "config_class", None) is type(config) else None
    if model_class is None or not _runs_on_text(model_class, config):
        raise UnsupportedModelError(
            f"{checkpoint.name!r} ({config.model_type}) is not a text model that regraft.load can serve. For vision "
            'and audio models, import regraft and pass attn_implementation="regraft" to from_pretrained.'
        )
    return model_class


def _runs_on_text(model_class: type[PreTrainedModel], config: PreTrainedConfig) -> bool:
    speech = modeling_auto.MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING_NAMES.keys()
    speech |= modeling_auto.MODEL_FOR_TEXT_TO_SPECTROGRAM_MAPPING_NAMES.keys()
    if model_class.main_input_name != "input_ids" or config.model_type in speech:
        return False
    inputs = inspect.signature(model_class.forward).parameters
    if "pixel_values" in inputs and inputs["pixel_values"].default is inspect.Parameter.empty:
        return False
    # CLIP and the like take token ids, but only to compare them with something else.
    is_language_model = (
        hasattr(model_class, "generate") or type(config) in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING
    )
    return "input_ids" in inputs and (is_language_model or model_class.input_modalities in ("text", ("text",)))


def _stored_dtype(checkpoint: Checkpoint, config: PreTrainedConfig) -> torch.dtype:
    with checkpoint.open_tensors(config) as readers:
        tensors = (readers[name]() for name in sorted(readers))
        return next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)


def _build_empty(model_class: type[PreTrainedModel], config: PreTrainedConfig, dtype: Any) -> PreTrainedModel:
    """What `from_config` ends in, with no memory behind the parameters."""
    if not model_class.is_custom_code():
        with torch.device("meta"), initialization.no_tie_weights(), initialization.meta_device_safe_creation_ops():
            return model_class._from_config(config, dtype=dtype)

    # Other people's code often computes masks and frequencies in its constructors alone, so those must be real.
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta), torch.device("cpu"):
        return model_class._from_config(config, dtype=dtype)


def _stream(
    checkpoint: Checkpoint,
    model: PreTrainedModel,
    readers: dict[str, Reader],
    device: torch.device,
    part: Any,
    view_matrices: bool,
) -> LoadStateDictInfo:
    """Fill the model, holding only the sources of one parameter beside it.

    transformers' own loop reads the whole checkpoint ahead of its conversions, and draws a progress bar.
    """
    empty = model.state_dict()
    info = LoadStateDictInfo(set(empty), set(), set(), [], {}, set())
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, core.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, core.WeightConverter)]
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    plan = model._get_dtype_plan(model.config.dtype)

    def read(key: str, target: str) -> Tensor:
        is_matrix = empty[target].ndim > 1 and not target.endswith("bias")
        return cast(readers[key](mapped=view_matrices and is_matrix), key, target)

    def cast(tensor: Tensor, key: str, target: str) -> Tensor:
        dtype = empty[target].dtype
        if dtype.is_floating_point and tensor.ndim > 1 and (tensor.itemsize == 1 or not tensor.is_floating_point()):
            raise unreadable(checkpoint.name, f"{key} is {tensor.dtype}")
        dtype = next((plan[part] for part in plan if re.search(part.replace("*", ".*"), target)), dtype)
        return convert(tensor, device, dtype).detach()  # or a buffer would keep the file mapped through its `_base`

    jobs: dict[str, core.WeightTransform] = {}
    for key in sorted(readers, key=core.dot_natural_key):
        target, pattern = core.rename_source_key(key, renamings, converters, model.base_model_prefix, empty)
        if target not in empty and key in empty:
            target, pattern = key, None
        if target not in empty:
            info.unexpected_keys.add(target)
            continue
        if target not in jobs:
            jobs[target] = copy.deepcopy(converter_of[pattern]) if pattern else core.WeightRenaming(key, target)
        jobs[target].add_tensor(target, key, pattern or key, functools.partial(read, key, target))

    for target, job in jobs.items():
        sources, count = job.layer_targets[target], sum(empty[target].shape[:1])
        try:
            if (own := part.read(target, job, readers, empty[target]) if part else None) is not None:
                tensors = {target: cast(own, min(sources), target)}
            else:
                tensors = job.convert(target, model=model, config=model.config)
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            raise _misfit(checkpoint, target, sources, count, f"cannot be put together ({describe(error)})") from error
        for name, tensor in tensors.items():
            tensor = tensor[0] if isinstance(tensor, list) else tensor
            if own is None and name in empty and tensor.shape != empty[name].shape:
                problem = f"has shape {list(tensor.shape)}, where the config needs {list(empty[name].shape)}"
                raise _misfit(checkpoint, name, sources, count, problem)
            if part and name in empty:
                tensor = part.keep(name, tensor).to(device) if own is None else tensor
                part.make_room(model, name, tensor)
            if tensor.untyped_storage().nbytes() != tensor.nbytes or not tensor.is_contiguous():
                tensor = tensor.clone(memory_format=torch.contiguous_format)
            core.set_param_for_module(model, name, tensor, info, None)
    model._weight_conversions = [each for each in transforms if each.was_used()]  # save_pretrained undoes these
    return info


def _misfit(checkpoint: Checkpoint, name: str, sources: set[str], count: int, problem: str) -> CheckpointError:
    origin = "" if sources == {name} else f" It is read from {_listed(sources)}."
    # Stacked experts are numbered up to `count`, the first dimension, and every number has the same parts.
    parts = [match.groups() for source in sources if (match := re.fullmatch(r"(.*\.)(\d+)(\..*)", source))]
    if len({number for _, number, _ in parts}) > 1:
        gaps = {f"{head}{number}{tail}" for head, _, tail in parts for number in range(count)} - sources
        if gaps:
            origin = f" The checkpoint lacks {_listed(gaps)}."
    return CheckpointError(f"Tensor {name} of {checkpoint.name!r} {problem}.{origin}")


def _listed(names: Iterable[str], limit: int = 4) -> str:
    names = sorted(names, key=core.dot_natural_key)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


class _NoPooler(nn.Module):
    def forward(self, *inputs: Any) -> None:
        return None


def _drop_absent_pooler(model: PreTrainedModel, info: LoadStateDictInfo) -> None:
    """Masked language models are saved without one. `pooler_output` is then None."""
    keys = {key for key in model.state_dict() if key.startswith("pooler.")}
    if keys and keys <= info.missing_keys:
        is_optional = "add_pooling_layer" in inspect.signature(type(model).__init__).parameters
        model.pooler = None if is_optional else _NoPooler()
        info.missing_keys -= keys


def _finish(checkpoint: Checkpoint, model: PreTrainedModel, info: LoadStateDictInfo, device: torch.device) -> None:
    """Tie weights and compute buffers, where transformers would also make up whatever is missing."""
    model.tie_weights(missing_keys=info.missing_keys, recompute_mapping=False)
    absent = set(info.missing_keys)
    model._adjust_missing_and_unexpected_keys(info)
    # A class may excuse a fixed table, which its initialisation computes. Anything learnt would be random.
    is_custom = model.is_custom_code()
    parameters = model.named_parameters(remove_duplicate=False)
    unfilled = {name for name, each in parameters if each.is_meta and (each.requires_grad or is_custom)}
    if missing := info.missing_keys | unfilled:
        raise CheckpointError(
            f"{checkpoint.name!r} lacks {_listed(missing)}, which {type(model).__name__} needs. "
            "Download or save it again, and check that config.json belongs to these weights."
        )
    if is_custom:
        model.to(device)
    else:
        model._move_missing_keys_from_meta_to_device(absent, {"": device}, None, None)
        for module in model.modules():
            if type(module) in (nn.Embedding, nn.Linear) and _is_loaded(module):
                module._is_hf_initialized = True  # some classes initialise through `.data`, past the tensor's own flag
        model.initialize_weights()
    # Another task's head and another modality's tower are left out on purpose. A layer or a bias is not.
    modules = {name for name, _ in model.named_modules()} - {"", model.base_model_prefix}
    owners = {key: (key.rpartition(".")[0], re.split(r"\.\d+\.", key)[0]) for key in info.unexpected_keys}
    if unused := [key for key, names in owners.items() if modules.intersection(names)]:
        warnings.warn(
            f"The config of {checkpoint.name!r} has no place for its tensors {_listed(unused)}.", stacklevel=4
        )


def _is_loaded(module: nn.Module) -> bool:
    return all(getattr(each, "_is_hf_initialized", False) for each in module.parameters())


def _generation_config(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> GenerationConfig:
    path = checkpoint.find("generation_config.json")
    # Older checkpoints keep these settings in config.json, and the config class discards them.
    fields = read_json(path or checkpoint.require("config.json"))
    fields |= {name: value for name, value in overrides.items() if name.endswith("_token_id")}
    with reading(path or checkpoint.require("config.json")):
        settings = GenerationConfig.from_dict(fields) if path else GenerationConfig.from_model_config(fields)
    settings._original_object_hash = hash(settings)
    return settings
