"""Chooses the class for a checkpoint: the one that its config names, unless its tensors say otherwise."""

import contextlib
import copy
import inspect
import re
import threading
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, initialization
from transformers.models.auto import auto_factory, modeling_auto

from regraft.adapter import compat
from regraft.adapter.checkpoint.files import Checkpoint
from regraft.adapter.checkpoint.keys import Keys, is_inside, poolers_of, towers_of
from regraft.errors import UnsupportedModelError

_HEADS = ("SequenceClassification", "TokenClassification")


def declared_class(checkpoint: Checkpoint, config: PreTrainedConfig) -> type[PreTrainedModel]:
    """The class that `architectures` suggests."""
    name = next(iter(config.architectures or ()), "")
    saved = getattr(transformers, name, None)
    if saved is not None:
        generates = hasattr(saved, "generate")
    else:
        generates = not re.search(r"(?<!Head)Model$|MaskedLM$|Classification$", name)
    if generates:
        autos = [*_generating(config), "AutoModel"]
    else:
        is_encoder_half = modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES.get(config.model_type) == name
        autos = ["AutoModelForTextEncoding" if is_encoder_half else "AutoModel"]
    if generates and config.is_encoder_decoder:
        autos.pop()
    model_class = next(filter(None, (_class_of(checkpoint, config, auto) for auto in autos)), None)
    if model_class is None and not config.is_encoder_decoder:  # a multimodal model's text half may have no Auto class
        model_class = saved if getattr(saved, "config_class", None) is type(config) else None
    if model_class is None or not _is_served(model_class, config):
        raise UnsupportedModelError(
            f"{checkpoint.name!r} ({config.model_type}) is not a model that regraft.load can serve. For other vision "
            'and audio models, import regraft and pass attn_implementation="regraft" to from_pretrained.'
        )
    return model_class


def whole_class(checkpoint: Checkpoint, config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    """The class of a multimodal checkpoint that has its towers too."""
    return _class_of(checkpoint, config, "AutoModelForMultimodalLM")


def classifier_class(checkpoint: Checkpoint, config: PreTrainedConfig, head: str | None = None) -> Any:
    """The class with a head such as "TokenClassification", or else with the one that the config names, if any.

    The tensors cannot say which: a head for sequences and one for tokens may have the same names and shapes.
    """
    name, remote = next(iter(config.architectures or ()), ""), getattr(config, "auto_map", None) or {}
    for each in _HEADS:
        auto = f"AutoModelFor{each}"
        if each == head if head else name.endswith(each) or remote.get(auto, "").endswith(f".{name}"):
            with contextlib.suppress(UnsupportedModelError):  # a head in untrusted code leaves a body that embeds
                return _class_of(checkpoint, config, auto)
    return None


def config_for(model_class: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedConfig:
    """The config itself, or its text part for a class that is only the language model."""
    if model_class.config_class is not config.sub_configs.get("text_config", config):
        return config
    text = config.get_text_config()
    text.name_or_path = config.name_or_path
    return text


def build_if_saved(
    fuller: type[PreTrainedModel], config: PreTrainedConfig, dtype: Any, keys: Collection[str]
) -> tuple[PreTrainedModel, Keys] | None:
    """As `build_empty`, for a class with towers or a classifier's head. None if the checkpoint was saved without."""
    fit = _Fit.of(fuller, config, dtype, keys)
    filled = [fit.keys.target(key)[0] for key in fit.used]
    if fit.model.can_generate():
        towers = towers_of(fit.model)
        is_saved = fit.is_complete and (not towers or any(is_inside(name, towers) for name in filled))
    else:
        is_saved = any(not is_inside(name, [fit.keys.prefix, "pooler"]) for name in filled)
    return (fit.model, fit.keys) if is_saved else None


def build_empty(
    checkpoint: Checkpoint, declared: type[PreTrainedModel], config: PreTrainedConfig, dtype: Any, keys: Collection[str]
) -> tuple[PreTrainedModel, Keys]:
    """The model for a checkpoint with these keys, with no memory behind its parameters."""
    best = first = _Fit.of(declared, config, dtype, keys)
    is_bare_body = len(first.used) == len(keys) and not any(is_inside(key, [first.keys.prefix]) for key in keys)
    if first.is_complete and (hasattr(declared, "generate") or is_bare_body):
        return first.model, first.keys
    for other, its_config in _alternatives(checkpoint, config):
        if other is not declared and (hasattr(other, "generate") or not first.is_complete):
            fit = _Fit.of(other, its_config, dtype, keys)
            if fit.is_complete and fit.used >= first.used and _is_better(fit, first, keys):
                best = fit
                break
    return best.model, best.keys


@dataclass
class _Fit:
    """How well a checkpoint's keys suit a class."""

    model: PreTrainedModel
    keys: Keys
    used: set[str]
    is_complete: bool

    @classmethod
    def of(cls, model_class: type[PreTrainedModel], config: Any, dtype: Any, stored: Collection[str]) -> "_Fit":
        model = on_meta(model_class, copy.deepcopy(config_for(model_class, config)), dtype)
        keys = Keys(model)
        targets = {key: keys.filled_by(key) for key in stored}
        filled = set[str]().union(*targets.values())
        for _ in range(2):  # from any name of a tied weight to its source, and from there to the others
            filled |= {name for tie in model.all_tied_weights_keys.items() if filled & set(tie) for name in tie}
        missing = {name for name, each in model.named_parameters() if each.requires_grad} - filled
        optional = [*poolers_of(model), *towers_of(model)] if missing else []
        return cls(model, keys, set(filter(targets.get, stored)), all(is_inside(name, optional) for name in missing))


def _is_better(fit: _Fit, declared: _Fit, keys: Collection[str]) -> bool:
    """Whether a class that the tensors fill is the one that they were saved from."""
    if fit.used > declared.used:
        return True
    # A model with a head saves its body under a prefix. That is all that shows a tied head, or that one was lost.
    prefix = (fit if declared.is_complete else declared).keys.prefix
    had_head, has_other_head = all(is_inside(key, [prefix]) for key in fit.used), len(fit.used) < len(keys)
    has_other_head = has_other_head and any(not is_inside(key, [prefix]) for key in keys if key not in fit.used)
    return had_head and not has_other_head if declared.is_complete else has_other_head or not had_head


def _generating(config: PreTrainedConfig) -> list[str]:
    """The Auto classes with a language-model head that suit the config, best first."""
    if config.is_encoder_decoder:
        return ["AutoModelForSeq2SeqLM", "AutoModelForSpeechSeq2Seq", "AutoModelForImageTextToText"]
    # BERT and its kin have a causal class too, which attends both ways unless the config says otherwise.
    is_causal = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    if is_causal or config.model_type not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return ["AutoModelForCausalLM", "AutoModelForMultimodalLM"]
    return []


def _alternatives(checkpoint: Checkpoint, config: PreTrainedConfig) -> Iterator[tuple[Any, PreTrainedConfig]]:
    """Every class that could hold a checkpoint with this config, from the largest to the smallest."""
    text, seen, remote = config.get_text_config(decoder=True), set(), getattr(config, "auto_map", None) or {}
    choices = [(auto, config) for auto in _generating(config)]
    if text is not config and not config.is_encoder_decoder:
        choices.append(("AutoModelForCausalLM", text))
    for auto, each in (*choices, ("AutoModel", config), ("AutoModelForTextEncoding", config)):
        found = None if auto in remote and not checkpoint.trust_remote_code else _class_of(checkpoint, each, auto)
        if found and found not in seen and _is_served(found, each):
            seen.add(found)
            each.name_or_path = config.name_or_path
            yield found, each


def _class_of(checkpoint: Checkpoint, config: PreTrainedConfig, auto: str) -> Any:
    mapping = compat.model_mapping(getattr(modeling_auto, auto))
    model_class = compat.get_model_class(config, mapping) if type(config) in mapping else None
    if remote := (getattr(config, "auto_map", None) or {}).get(auto):
        # Many checkpoints still carry the code that they needed before transformers had their class.
        is_upstream = model_class is not None and remote.lower().endswith(f".{model_class.__name__.lower()}")
        if checkpoint.trust_remote_code or not is_upstream:
            return auto_factory.add_generation_mixin_to_remote_model(checkpoint.remote_class(remote))
    return model_class


def _speaking_class(config: PreTrainedConfig) -> str | None:
    """The name of the class that makes sound, if the model type has one."""
    waveform = modeling_auto.MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING_NAMES.get(config.model_type)
    return waveform or modeling_auto.MODEL_FOR_TEXT_TO_SPECTROGRAM_MAPPING_NAMES.get(config.model_type)


def _is_served(model_class: type[PreTrainedModel], config: PreTrainedConfig) -> bool:
    """Whether it runs on text, or is an encoder-decoder that writes text for a sound or a picture."""
    if not (config.is_encoder_decoder and hasattr(model_class, "generate")):
        return _runs_on_text(model_class, config)
    if "text" not in getattr(model_class, "output_modalities", "text"):
        return False
    # SpeechT5 and its kin have one model type for both directions.
    speaking, name = _speaking_class(config), model_class.__name__
    return speaking is None or (name != speaking and name in (config.architectures or ()))


def _runs_on_text(model_class: type[PreTrainedModel], config: PreTrainedConfig) -> bool:
    if model_class.main_input_name != "input_ids" or _speaking_class(config):
        return False
    inputs = inspect.signature(model_class.forward).parameters
    if "pixel_values" in inputs and inputs["pixel_values"].default is inspect.Parameter.empty:
        return False
    # CLIP and the like take token ids, but only to compare them with something else.
    is_language_model = (
        hasattr(model_class, "generate") or type(config) in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING
    )
    return "input_ids" in inputs and (is_language_model or model_class.input_modalities in ("text", ("text",)))


def on_meta(model_class: type[PreTrainedModel], config: PreTrainedConfig, dtype: Any) -> PreTrainedModel:
    """What `from_config` ends in, with no memory behind the parameters."""
    if not model_class.is_custom_code():
        with torch.device("meta"), initialization.no_tie_weights(), initialization.meta_device_safe_creation_ops():
            return compat.from_config(model_class)(config, dtype=dtype)

    # Other people's code often computes masks and frequencies in its constructors alone, so those must be real.
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta), torch.device("cpu"):
        return compat.from_config(model_class)(config, dtype=dtype)
