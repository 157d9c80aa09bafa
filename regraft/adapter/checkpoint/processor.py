"""The processor of a checkpoint, or of what the user hands to `wrap`."""

from collections.abc import Sequence
from typing import Any, NoReturn

import transformers
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from regraft.adapter.checkpoint.files import Checkpoint, read_json
from regraft.adapter.checkpoint.loading import missing_towers
from regraft.adapter.media.inputs import is_only_text
from regraft.errors import CheckpointError, UnsupportedModelError, describe

_SETTINGS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


class MissingProcessor:
    """A false value in the place of a processor that could not be had. Any use of it gives the reason."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"<no processor: {self.reason}>"

    def __call__(self, *inputs: Any, **options: Any) -> NoReturn:
        raise UnsupportedModelError(f"The engine has no processor: {self.reason}")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"The engine has no processor, and so no {name}: {vars(self).get('reason')}")


def processor_of(given: Any) -> Any:
    """`given` if it prepares pictures or sound, and None if it is a tokenizer."""
    if given is None or isinstance(given, PreTrainedTokenizerBase):
        return None
    kinds = (transformers.ProcessorMixin, transformers.FeatureExtractionMixin, transformers.ImageProcessingMixin)
    return given if isinstance(given, kinds) else None


def load_processor(checkpoints: Sequence[Checkpoint], model: PreTrainedModel, has_tokenizer: bool) -> Any:
    """That of the first checkpoint to have one. None for a text model, which costs no request to the Hub."""
    if not model.can_generate():
        return None
    if reason := missing_towers(model):
        return MissingProcessor(reason)
    is_for_text = model.main_input_name == "input_ids" and is_only_text(model.input_modalities)
    if is_for_text and not model.config.sub_configs:
        return None
    for checkpoint in checkpoints:
        if paths := list(filter(None, map(checkpoint.find, _SETTINGS))):
            for path in paths:
                read_json(path)  # names a damaged file, which transformers may pass over
            return _build(checkpoint, model, has_tokenizer, " or ".join(path.name for path in paths))
    return None


def _build(checkpoint: Checkpoint, model: PreTrainedModel, has_tokenizer: bool, files: str) -> Any:
    """What is absent or may not run still leaves a model for text, so only a damaged file is an error."""
    options = {"trust_remote_code": checkpoint.trust_remote_code, **checkpoint.options}
    try:
        whole = transformers.AutoProcessor.from_pretrained(checkpoint.name, **options) if has_tokenizer else None
        # Where no class joins the parts, as for many vision-encoder-decoders, AutoProcessor gives the tokenizer.
        return processor_of(whole) or _part_for(model).from_pretrained(checkpoint.name, **options)
    except Exception as error:
        if "trust_remote_code" in str(error) and not checkpoint.trust_remote_code:
            return MissingProcessor(str(checkpoint.untrusted("its processor")))
        if isinstance(error, ImportError) or "Please install" in str(error):  # the Auto classes raise ValueError
            return MissingProcessor(f"it needs a library that is not installed. {' '.join(str(error).split())}")
        if str(error).startswith("Unrecognized"):
            return MissingProcessor(f"transformers does not know its class, though a newer one may. {describe(error)}")
        if isinstance(error, OSError):
            return MissingProcessor(f"{checkpoint.name!r} lacks a file of it. {describe(error)}")
        raise CheckpointError(
            f"Cannot build the processor of {checkpoint.name!r} from its {files}. {describe(error)}"
        ) from error


def _part_for(model: PreTrainedModel) -> Any:
    return transformers.AutoImageProcessor if "image" in model.input_modalities else transformers.AutoFeatureExtractor
