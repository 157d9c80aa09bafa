"""The files of a checkpoint, in a folder or on the Hub, and the config that they describe."""

import difflib
import functools
import json
import math
import mmap
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError
from safetensors import safe_open
from torch import Tensor
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.utils import hub

from regraft.adapter.file_views import MappedFile
from regraft.errors import CheckpointError, UnsupportedModelError, describe

Reader = Callable[..., Tensor]  # with `mapped=True` it may return a view of the file, which is read only where used

_FLOAT_CODES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_CAN_READ_IN_PLACE = hasattr(os, "preadv") and sys.byteorder == "little"
_LARGE = 512 << 10  # bytes from which a tensor gets a mapping of its own
_PIECE = 4 << 20  # bytes that one thread reads at a time
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# These belong to one kind of scaling. The other rope fields describe the model, and outlive a change of kind.
_SCALING_FIELDS = frozenset({
    "rope_type", "type", "factor", "original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow",
    "mscale", "mscale_all_dim", "truncate", "low_freq_factor", "high_freq_factor", "short_factor", "long_factor",
    "short_mscale", "long_mscale",
})  # fmt: skip
_ROPE_FIELDS = ("rope_theta", "partial_rotary_factor")
_ROPE_OVERRIDES = ("rope_parameters", "rope_scaling", *_ROPE_FIELDS)


class Checkpoint:
    """Files are downloaded one at a time, when they are asked for, and all from one commit."""

    def __init__(
        self, source: str | os.PathLike, revision: str | None, token: str | bool | None, trust_remote_code: bool
    ) -> None:
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"expected a Hub id or a folder, not a {type(source).__name__}; wrap() takes a live model")
        self.name = os.path.expanduser(os.fspath(source))
        self.trust_remote_code = bool(trust_remote_code)
        if os.path.isfile(self.name):
            raise CheckpointError(f"{self.name} is a file. Pass the folder that holds config.json and the weights.")
        is_path = isinstance(source, os.PathLike) or os.path.isabs(self.name) or self.name.startswith(".")
        if is_path and not os.path.isdir(self.name):
            raise CheckpointError(f"There is no folder {self.name}.")
        self.hub_options = {"revision": hub.resolve_revision(self.name, revision, token=token), "token": token}

    def find(self, filename: str) -> Path | None:
        try:
            path = hub.cached_file(self.name, filename, _raise_exceptions_for_missing_entries=False, **self.hub_options)
        except (OSError, ValueError) as error:
            if isinstance(error.__cause__, GatedRepoError):
                advice = "It is gated: accept its terms on the Hub, then pass token= or run `hf auth login`."
            elif isinstance(error.__cause__, RevisionNotFoundError):
                advice = f"It has no revision {self.hub_options['revision']!r}."
            else:
                advice = f"Check the spelling of the id or folder; a private model needs token=. ({describe(error)})"
            raise CheckpointError(f"Cannot fetch {filename} of {self.name!r}. {advice}") from error
        return None if path is None else Path(path)

    def require(self, *filenames: str) -> Path:
        """The first of the files that exists."""
        if path := next(filter(None, map(self.find, filenames)), None):
            return path
        advice = "Check the path, or copy the checkpoint again."
        if not os.path.isdir(self.name):
            advice = "Check the spelling of the id, and that the Hub can be reached if the model is not cached."
        raise CheckpointError(f"Found no {' or '.join(filenames)} in {self.name!r}. {advice}")

    def read_config(self) -> PreTrainedConfig:
        if not self.find("config.json") and (adapter := self.find("adapter_config.json")):
            base = read_json(adapter).get("base_model_name_or_path")
            raise CheckpointError(f"{self.name!r} is a PEFT adapter, not a whole model. Its base model is {base!r}.")
        path = self.require("config.json")
        fields = PreTrainedConfig._decode_special_floats(read_json(path))
        config_class = self._config_class(fields)
        with reading(path):
            return config_class.from_dict(fields, name_or_path=self.name)

    def _config_class(self, fields: dict[str, Any]) -> type[PreTrainedConfig]:
        model_type, remote = fields.get("model_type"), (fields.get("auto_map") or {}).get("AutoConfig")
        if remote and (self.trust_remote_code or model_type not in CONFIG_MAPPING):
            return self.remote_class(remote)
        if model_type == "mistral" and "layer_types" in fields:  # as AutoConfig has it
            model_type = "ministral"
        if model_type not in CONFIG_MAPPING:
            raise UnsupportedModelError(
                f"The config.json of {self.name!r} has model_type {model_type!r}, which transformers does not know. "
                "A newer transformers may."
            )
        return CONFIG_MAPPING[model_type]

    def remote_class(self, reference: str) -> Any:
        if not self.trust_remote_code:
            raise self.untrusted(reference)
        try:
            return get_class_from_dynamic_module(reference, self.name, **self.hub_options)
        except OSError as error:
            raise CheckpointError(f"Cannot find the code for {reference} of {self.name!r}: {error}") from error

    def untrusted(self, what: str) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"{self.name!r} brings its own code ({what}). Read it, and pass trust_remote_code=True to let it run."
        )

    def weight_files(self, config: PreTrainedConfig) -> list[Path]:
        named = getattr(config, "transformers_weights", None)
        first = self._require_inside(named) if named else self.require(*_WEIGHT_FILES)
        paths = [first]
        if first.name.endswith(".index.json"):
            index = read_json(first)
            with reading(first):
                shards = sorted(set(index["weight_map"].values()))
            paths = [self._require_inside(shard) for shard in shards]
        return [*paths, *filter(None, map(self.find, type(config).extra_files))]

    @contextmanager
    def open_tensors(self, config: PreTrainedConfig) -> Iterator[dict[str, Reader]]:
        """A function for each tensor's name, which reads it. Call each at most once."""
        with ExitStack() as stack:
            readers: dict[str, Reader] = {}
            for path in self.weight_files(config):
                with reading(path):
                    readers |= _safetensors_readers(path, stack) if path.suffix == ".safetensors" else _unpickle(path)
            yield readers

    def _require_inside(self, filename: str) -> Path:
        if not isinstance(filename, str) or os.path.isabs(filename) or ".." in Path(filename).parts:
            raise CheckpointError(f"{self.name!r} names {filename!r} as its weights, which is not one of its files.")
        return self.require(filename)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Parsers raise errors of many types, and few of them name the file."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"Cannot read {path}. If it is damaged or incomplete, download or save it again. ({describe(error)})"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        return {**json.loads(path.read_bytes())}  # given bytes, json allows for a byte-order mark


def _safetensors_readers(path: Path, stack: ExitStack) -> dict[str, Reader]:
    # The pages of safetensors' mapping would stay resident beside their copies. Opening also validates the header.
    file = stack.enter_context(safe_open(path, framework="pt", backend="pread"))
    raw = stack.enter_context(path.open("rb"))
    header = json.loads(raw.read(int.from_bytes(raw.read(8), "little")))
    data_start = raw.tell()
    threads = stack.enter_context(ThreadPoolExecutor(torch.get_num_threads()))
    whole = MappedFile(raw)

    def read(name: str, mapped: bool = False) -> Tensor:
        begin, end = header[name]["data_offsets"]
        dtype = _FLOAT_CODES.get(header[name]["dtype"])
        with reading(path):
            if mapped and dtype is not None and _CAN_READ_IN_PLACE:
                stored = whole.view(data_start + begin, data_start + end, dtype)
                if stored is not None:
                    return stored.view(header[name]["shape"])
            if dtype is None or end - begin < _LARGE or not _CAN_READ_IN_PLACE:
                return file.get_tensor(name)
            # Page faults are most of a read, and safetensors takes them on one thread and in small pages.
            tensor = _mapped(header[name]["shape"], dtype)
            target = tensor.view(-1).view(torch.uint8).numpy().data

            def fill(at: int) -> None:
                piece = target[at : at + _PIECE]
                if os.preadv(raw.fileno(), [piece], data_start + begin + at) != len(piece):
                    raise EOFError(f"the file ends inside {name}")

            list(threads.map(fill, range(0, end - begin, _PIECE)))
            return tensor

    return {name: functools.partial(read, name) for name in file.offset_keys()}


def _mapped(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Memory in huge pages where they fit, which goes back to the system, not to malloc, when it is freed."""
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # not every system has them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def convert(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """`Tensor.to`, into the same kind of memory that a read fills."""
    if device.type == "cpu" and tensor.dtype != dtype and tensor.nbytes >= _LARGE and _CAN_READ_IN_PLACE:
        return _mapped(tensor.shape, dtype).copy_(tensor)
    return tensor.to(device, dtype)


def _unpickle(path: Path) -> dict[str, Reader]:
    tensors = dict(torch.load(path, map_location="cpu", weights_only=True))

    def take(name: str, mapped: bool = False) -> Tensor:
        # Tensors in a pickle can share memory, hence the copy. Popping frees the original as soon as it is made.
        return tensors.pop(name).detach().clone()

    return {name: functools.partial(take, name) for name in tensors}


def override_config(config: PreTrainedConfig, overrides: Mapping[str, Any]) -> None:
    """Set fields in place. A composite config passes on those that belong to its text model."""
    if not isinstance(overrides, Mapping):
        raise ValueError(f"config_overrides must be a dict of config fields, not {overrides!r}")
    text = config.get_text_config(decoder=True) if config.sub_configs else config
    # Rope comes last, because it takes its defaults from other fields.
    for name, value in sorted(overrides.items(), key=lambda item: item[0] in _ROPE_OVERRIDES):
        if name in _ROPE_OVERRIDES and getattr(text, "rope_parameters", None):
            _override_rope(text, {name: value} if name in _ROPE_FIELDS else value)
            continue
        owners = [owner for owner in (config, text) if name in _field_names(owner)]
        if not owners:
            raise _unknown(name, _field_names(config) | _field_names(text), type(config).__name__)
        if isinstance(part := getattr(owners[0], name), PreTrainedConfig) and isinstance(value, Mapping):
            override_config(part, value)
            continue
        for owner in owners:
            try:
                setattr(owner, name, value)
            except Exception as error:  # configs check types with an error class of their own
                raise ValueError(f"config_overrides cannot set {name} to {value!r}. {describe(error)}") from error


def _field_names(config: PreTrainedConfig) -> set[str]:
    return {*vars(config), *config.attribute_map}


def _unknown(name: str, known: set[str], owner: str) -> ValueError:
    guess = "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(str(name), known, 1))
    return ValueError(f"config_overrides has {name!r}, which is not a field of {owner}.{guess}")


def _override_rope(config: PreTrainedConfig, changes: Mapping[str, Any] | None) -> None:
    changes = {"rope_type": "default"} if changes is None else changes
    if not isinstance(changes, Mapping):
        raise ValueError(f"config_overrides needs rope parameters as a dict, not {changes!r}")
    current = config.rope_parameters
    layer_types = [kind for kind in config.nested_rope_parameter_keys(current) if current[kind]]
    if not layer_types:
        config.rope_parameters = _merge_rope(current, changes)
    else:
        if not changes.keys() <= set(layer_types):  # windowed layers never see the longer context
            changes = dict.fromkeys(["full_attention"] if "full_attention" in layer_types else layer_types, changes)
        config.rope_parameters = current | {kind: _merge_rope(current[kind], changes[kind]) for kind in changes}
    original = changes.get("original_max_position_embeddings")
    if original and hasattr(config, "original_max_position_embeddings"):  # this field would win
        config.original_max_position_embeddings = original
    try:
        config.standardize_rope_params()
        config.validate_rope()
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"config_overrides has rope parameters that cannot be used. {describe(error)}") from error


def _merge_rope(current: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    known = {*_SCALING_FIELDS, *_ROPE_FIELDS, *current}
    for name in changes:
        if name not in known:
            raise _unknown(name, known, "rope_parameters")
    kind = changes.get("rope_type", changes.get("type"))
    if kind is None or kind == current.get("rope_type"):
        return {**current, **changes}
    if kind != "default" and kind not in ROPE_INIT_FUNCTIONS:
        raise ValueError(f"config_overrides has rope type {kind!r}; use default, {', '.join(ROPE_INIT_FUNCTIONS)}")
    kept = {name: value for name, value in current.items() if name not in _SCALING_FIELDS}
    return {**kept, **changes, "rope_type": kind}
