"""Writes the files of a checkpoint. They replace a folder's own only once all are written."""

import contextlib
import copy
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils.hub import convert_file_size_to_int

from regraft.adapter.checkpoint.activation_scales import ScaledActivation, has_grids
from regraft.adapter.checkpoint.files import Checkpoint
from regraft.adapter.checkpoint.keys import listed
from regraft.adapter.checkpoint.quantized.own import HAS_SCALES, SCALES_FILE, is_own
from regraft.adapter.checkpoint.sentence_files import read_recipe
from regraft.adapter.saving.weights import Weights
from regraft.errors import UnsupportedModelError, warn

_WEIGHT_FILE = re.compile(
    rf"model((\.safetensors)?-\d{{5}}-of-\d{{5}})?\.safetensors(\.index\.json)?|{re.escape(SCALES_FILE)}"
)
_OTHER_WEIGHTS = re.compile(r"adapter_config\.json|model\.[\w.-]+\.safetensors")  # the second is a variant
_SETTINGS = re.compile(r"chat_template\.jinja|(modules|generation_config|\w*processor_config|\w*quant\w*_config)\.json")


@contextlib.contextmanager
def replacing(folder: str | os.PathLike, is_origin: bool) -> Iterator[Path]:
    """Gives an empty folder, whose files then take the place of those in `folder`, which the model may come from."""
    target = Path(folder).expanduser()
    if target.is_file():
        raise NotADirectoryError(f"{target} is a file. Name a folder for the checkpoint.")
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=target) as temporary:
        yield (new := Path(temporary))
        files = [path.relative_to(new) for path in new.rglob("*") if path.is_file()]
        _refuse_strays(target, set(map(str, files)), is_origin)
        for file in files:
            (target / file).parent.mkdir(parents=True, exist_ok=True)
            (new / file).replace(target / file)
    if Path("chat_template.jinja") in files:  # the older form would be read in its place
        (target / "chat_template.json").unlink(missing_ok=True)
    if any(_WEIGHT_FILE.fullmatch(str(file)) for file in files):  # an earlier file could be read in their place
        for path in target.iterdir():
            if _WEIGHT_FILE.fullmatch(path.name) and Path(path.name) not in files:
                path.unlink()


def _refuse_strays(folder: Path, written: set[str], is_origin: bool) -> None:
    if "config.json" not in written:  # an adapter alone
        return
    others = [x.name for x in folder.iterdir() if x.name not in written and not _WEIGHT_FILE.fullmatch(x.name)]
    if weights := list(filter(_OTHER_WEIGHTS.fullmatch, others)):
        raise FileExistsError(
            f"{folder} has {listed(weights)}, which would be loaded together with this model. Name another folder."
        )
    if not is_origin and (settings := list(filter(_SETTINGS.fullmatch, others))):
        warn(f"{folder} already has {listed(settings)}, which will be loaded together with the saved model.")


def write_model(model: Any, source: Any, folder: Path, max_shard_size: int | str) -> None:
    """The weights of a rewritten model, with the settings of `source`, which it is or was made from."""
    if any(has_grids(each) or isinstance(each, ScaledActivation) for each in model.modules()):
        raise UnsupportedModelError(
            "This model has scales for its activations, which save_pretrained does not write. Copy its own checkpoint."
        )
    weights, shard_bytes = Weights(model), convert_file_size_to_int(max_shard_size)
    if foreign := {weight.format.name for weight in weights.as_floats.values() if not is_own(weight)}:
        warn(f"Weights in {listed(foreign)} are saved as floats, as transformers could not read them otherwise.")
    elif untied := weights.as_floats.keys() - weights.tied:
        warn(
            f"transformers could not read {listed(untied, 2)} as codes, so they are saved at their full "
            "size. regraft loads them quantised."
        )
    empty = copy.copy(source)  # transformers writes the settings, and any code of the checkpoint's own
    empty.config = copy.deepcopy(source.config)
    if config := weights.config():
        empty.config.quantization_config = config
    vars(empty.config).pop(HAS_SCALES, None)
    if scales := weights.scales():
        setattr(empty.config, HAS_SCALES, True)
        _write(scales, folder / SCALES_FILE)
    for auto_class, reference in getattr(source.config, "auto_map", {}).items():
        for kind in (type(source), type(source.config)):
            if str(reference).endswith(f".{kind.__name__}") and not kind.__module__.startswith("transformers."):
                kind.register_for_auto_class(auto_class)
    type(source).save_pretrained(empty, folder, state_dict={}, save_original_format=False)
    _write_shards(weights, folder, shard_bytes)


def _write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, shard_bytes: int) -> None:
    shards: list[list[str]] = []
    held, size, total = dict[str, Tensor](), 0, 0
    for key, tensor in tensors:
        if held and size + tensor.nbytes > shard_bytes:
            shards.append(_write(held, folder / str(len(shards))))
            held, size = {}, 0
        held[key], size, total = tensor, size + tensor.nbytes, total + tensor.nbytes
    if not shards:
        _write(held, folder / "model.safetensors")
        return
    shards.append(_write(held, folder / str(len(shards))))
    (folder / "model.safetensors").unlink(missing_ok=True)
    places: dict[str, str] = {}
    for at, keys in enumerate(shards):
        name = (folder / str(at)).rename(folder / f"model-{at + 1:05}-of-{len(shards):05}.safetensors").name
        places |= dict.fromkeys(keys, name)
    index = {"metadata": {"total_size": total}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def _write(tensors: dict[str, Tensor], path: Path) -> list[str]:
    storages: set[int] = set()

    def unshared(tensor: Tensor) -> Tensor:
        """safetensors refuses two names for one memory."""
        is_shared = (address := tensor.untyped_storage().data_ptr()) in storages
        storages.add(address)
        return tensor.to("cpu", memory_format=torch.contiguous_format, copy=is_shared).contiguous()

    save_file({key: unshared(tensor) for key, tensor in tensors.items()}, path, {"format": "pt"})
    return list(tensors)


def copy_sentence_files(checkpoint: Checkpoint, folder: Path) -> None:
    """Those that say how the model embeds a text, if it has any."""
    noting = copy.copy(checkpoint)
    noting.found = {}
    try:
        recipe = read_recipe(noting)
    except (OSError, UnsupportedModelError) as error:
        warn(f"The checkpoint's sentence-transformers files are not saved. {error}")
        return
    for (_, name), (path, *_) in noting.found.items() if recipe else ():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)
