"""A PEFT adapter that is saved with a checkpoint, or in place of one. It becomes part of the model."""

import importlib.util
import re
from typing import Any

import torch

from regraft.adapter import compat
from regraft.adapter.checkpoint.files import Checkpoint, UnknownFileError, read_json
from regraft.adapter.checkpoint.keys import Keys, listed
from regraft.adapter.checkpoint.tensor_files import reading
from regraft.adapter.lora.files import ADAPTER_CONFIG, TOKEN_ROWS, read_adapter, refuse_changed_inputs
from regraft.errors import CheckpointError, UnsupportedModelError, describe

_MAGNITUDE = re.compile(r"\.lora_magnitude_vector$")
_OUTSIDE = re.compile(r"base_model\.(?!model\.)")
_TASK_HEAD = re.compile(r"(score|classifier|pre_classifier|classification_head|qa_outputs)\.")
_CLASSIFIERS = {"SEQ_CLS": "SequenceClassification", "TOKEN_CLS": "TokenClassification"}
_TASKS_WITH_A_HEAD = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
_WRAPPERS = re.compile(r"^base_model\.model\.|\.(token_adapter|base_layer)(?=\.)")


def base_and_adapter(checkpoint: Checkpoint) -> tuple[Checkpoint, bool]:
    """Where the model's weights are, and whether `checkpoint` has an adapter for them."""
    checkpoint.require("config.json", ADAPTER_CONFIG)
    try:
        path = checkpoint.find(ADAPTER_CONFIG)
    except UnknownFileError:
        if not checkpoint.has_cached_weights():  # the weights of an adapter's repository are not downloaded
            raise
        path = None
    if path is None:
        return checkpoint, False
    settings = read_json(path)
    base = settings.get("base_model_name_or_path")
    # As in `from_pretrained`, weights count only in a folder. On the Hub they are often the merged ones.
    if (checkpoint.folder or not base or base == checkpoint.name) and checkpoint.has_weights():
        return checkpoint, True
    try:
        if not isinstance(base, str) or not base:
            raise CheckpointError(f"Set base_model_name_or_path in its {ADAPTER_CONFIG}.")
        found = checkpoint.other(base, settings.get("revision"))
        found.require("config.json")
        if found.folder and found.find(ADAPTER_CONFIG):
            raise CheckpointError("It holds an adapter too. Merge that with PEFT first, or move it away.")
    except CheckpointError as error:
        raise CheckpointError(
            f"{checkpoint.name!r} is a PEFT adapter, and its base model {base!r} cannot be loaded. {error}"
        ) from error
    return found, True


class SavedAdapter:
    """It is read before the model's weights are, so that one which cannot be applied is refused at once."""

    def __init__(self, files: Checkpoint, on_ranks: bool) -> None:
        self._name = files.name
        remedy = "or load a folder with only the base model and use load_adapter"
        if on_ranks:
            raise UnsupportedModelError(
                f"{self._name!r} holds a PEFT adapter, which load cannot split over ranks. Merge it first, {remedy}."
            )
        if importlib.util.find_spec("peft") is None:
            raise UnsupportedModelError(
                f"{self._name!r} holds a PEFT adapter, which load applies with PEFT. Run `pip install peft`, {remedy}."
            )
        from peft import PeftConfig

        path = files.require(ADAPTER_CONFIG)
        # PEFT saves DoRA's magnitudes under a shorter name than they have, and transformers would not find them.
        self._tensors = {_MAGNITUDE.sub(r"\g<0>.weight", key): each for key, each in read_adapter(files)[1].items()}
        with reading(path):
            self._config = PeftConfig.from_pretrained(str(path.parent))
        refuse_changed_inputs(self._config)

    @property
    def is_multimodal(self) -> bool:
        """Whether it was trained on a model that holds its language model beside others."""
        return any(".language_model." in key for key in self._tensors)

    @property
    def task(self) -> str | None:
        """The kind of classifier that it was trained as, if any, as transformers' class names end."""
        return next((name for task, name in _CLASSIFIERS.items() if self._config.task_type == task), None)

    def head(self) -> dict[str, torch.Tensor]:
        """The tensors of a task's head, under the model's names."""
        tensors = ((_WRAPPERS.sub("", key), each) for key, each in self._tensors.items())
        return {
            name: each
            for name, each in tensors
            if _TASK_HEAD.match(name) and name.endswith((".weight", ".bias")) and "lora_" not in name
        }

    def apply(self, model: Any) -> None:
        """Puts PEFT's layers into the model."""
        try:
            self._take_vocabulary(model)
            missing, unexpected = self._load_with_peft(model) if self._needs_peft else self._load(model)
        except (CheckpointError, MemoryError):
            raise
        except Exception as error:  # PEFT objects with errors of many types
            raise self._misfit(f"it does not load ({describe(error)})") from error
        if missing:
            raise self._misfit(f"it lacks {listed(missing)}")
        # A tied head shares the trained rows of its embedding, and PEFT may save them for both.
        tied = {f"{name}.{TOKEN_ROWS}" for name, each in model.named_modules() if getattr(each, "tied_adapter", None)}
        # A head that the model lacks is left out, as a checkpoint's is.
        if self._config.task_type in _TASKS_WITH_A_HEAD:
            heads = {key: _TASK_HEAD.match(_WRAPPERS.sub("", key)) for key in unexpected}
            unexpected = {key for key, head in heads.items() if not head or hasattr(model, head[1])}
        if unused := unexpected - tied:
            raise self._misfit(f"nothing uses {listed(unused)}")

    @property
    def _needs_peft(self) -> bool:
        """transformers knows neither AdaLoRA's ranks nor tensors outside the model, such as VeRA's shared ones."""
        return self._config.peft_type == "ADALORA" or any(map(_OUTSIDE.match, self._tensors))

    def _load(self, model: Any) -> tuple[set[str], set[str]]:
        """The call that `from_pretrained` makes. Returns the keys that are missing, and those that nothing uses."""
        info = model.load_adapter(peft_config=self._config, adapter_state_dict=self._tensors)
        return info.missing_keys, info.unexpected_keys

    def _load_with_peft(self, model: Any) -> tuple[set[str], set[str]]:
        import peft

        self._config.inference_mode = True
        holder = peft.PeftModel(model, self._config)  # it changes the model in place
        result: Any = peft.set_peft_model_state_dict(holder, dict(self._tensors))
        compat.peft_config_loaded.set(model, True)
        saved = peft.get_peft_model_state_dict(holder, save_embedding_layers=False)
        missing = {key.removesuffix(".default") for key in saved} - {
            key.removesuffix(".default") for key in self._tensors
        }
        return missing, set(result.unexpected_keys)

    @torch.no_grad()
    def _take_vocabulary(self, model: Any) -> None:
        """Gives the model the embeddings that the adapter has saved, which may have other tokens than its own."""
        keys, tables = Keys(model), (model.get_input_embeddings(), model.get_output_embeddings())
        names = [f"{name}.weight" for name, module in model.named_modules() if module in tables]
        found = {keys.target(_WRAPPERS.sub("", key))[0]: key for key in self._tensors}
        saved = {name: found[name] for name in names if name in found}
        if sizes := {len(self._tensors[key]) for key in saved.values()} - {len(tables[0].weight)}:
            model.resize_token_embeddings(max(sizes), mean_resizing=False)
            # In place, so that a tied head gets the new rows too.
            filled = {id(model.get_parameter(name).copy_(self._tensors[key])) for name, key in saved.items()}
            if unfilled := [name for name in names if id(model.get_parameter(name)) not in filled]:
                raise self._misfit(f"it changes the vocabulary, and lacks {listed(unfilled)}")

    def _misfit(self, problem: str) -> CheckpointError:
        return CheckpointError(
            f"The adapter in {self._name!r} cannot be put on its base model: {problem}. If they belong together, "
            "load them with PEFT, and give that model to regraft.wrap."
        )
