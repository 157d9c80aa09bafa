"""The files of a checkpoint, in a folder or on the Hub, and the config that they describe."""

import copy
import difflib
import json
import os
import re
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.configuration_utils import get_configuration_file
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.utils import hub

from regraft.adapter import compat
from regraft.adapter.checkpoint.keys import listed
from regraft.adapter.checkpoint.tensor_files import reading
from regraft.errors import CheckpointError, UnsupportedModelError, describe

GPTQ_SETTINGS = "quantize_config.json"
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


class UnknownFileError(CheckpointError):
    """The Hub did not answer, and the cache does not say whether the checkpoint has the file."""


_READ_ELSEWHERE = ("*.py", "modules.json", "*sentence_*.json", "[0-9]_*/*")  # code, and sentence-transformers' files


class Checkpoint:
    """A folder or a Hub repository. Its files are downloaded when they are asked for, all from one commit."""

    def __init__(
        self,
        source: str | os.PathLike,
        revision: str | None = None,
        token: str | bool | None = None,
        trust_remote_code: bool = False,
        *,
        subfolder: str | os.PathLike | None = None,
        cache_dir: str | os.PathLike | None = None,
        local_files_only: bool = False,
        variant: str | None = None,
        code_revision: str | None = None,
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
        if not isinstance(local_files_only, bool):
            raise ValueError(f"local_files_only must be True or False, not {local_files_only!r}")
        if variant is not None and not (isinstance(variant, str) and re.fullmatch(r"[\w.-]+", variant)):
            raise ValueError(f"variant must be a part of a file's name, such as 'fp16', not {variant!r}")
        if code_revision is not None and not trust_remote_code:
            raise ValueError("code_revision chooses the checkpoint's own code, which needs trust_remote_code=True")
        self.subfolder = Path(subfolder).as_posix() if subfolder and Path(subfolder).parts else ""
        if os.path.isabs(self.subfolder) or ".." in Path(self.subfolder).parts:
            raise ValueError(f"subfolder must lie inside the checkpoint, and {self.subfolder!r} does not")
        self.folder = Path(self.name).absolute() if os.path.isdir(self.name) else None  # the process may move on
        self._weight_files = tuple(_with_variant(name, variant) for name in _WEIGHT_FILES)
        self._variant, self._code_revision = variant, code_revision
        self.access: dict[str, Any] = {"token": token, "local_files_only": local_files_only}
        self.access["cache_dir"] = None if cache_dir is None else os.path.expanduser(cache_dir)
        self._revision = hub.resolve_revision(self.name, revision, **self.access)
        self.found: dict[tuple[str, str], tuple[str, int, int]] = {}  # each file so far: its path, size and time
        self.left_out: set[str] = set()  # the weights for which the loaded model has no place

    @property
    def options(self) -> dict[str, Any]:
        """For transformers' `from_pretrained`."""
        code = {"code_revision": self._code_revision} if self._code_revision else {}
        return {"revision": self._revision, "subfolder": self.subfolder, **self.access, **code}

    def stamps(self) -> list[tuple[str, int, int]]:
        """Of the files that have been found, and of those in a folder that others read or that are read later."""
        if self.folder:
            own = self.folder / self.subfolder
            for path in (path for pattern in _READ_ELSEWHERE for path in own.glob(pattern)):
                self.find(path.relative_to(own).as_posix())
        return sorted(self.found.values())

    def lies_in(self, folder: str | os.PathLike) -> bool:
        return (
            self.folder is not None and (self.folder / self.subfolder).resolve() == Path(folder).expanduser().resolve()
        )

    def other(self, source: str, revision: str | None) -> "Checkpoint":
        """One that this one names, which is reached in the same way."""
        how = {"variant": self._variant, "code_revision": self._code_revision, **self.access}
        checkpoint = Checkpoint(source, revision, trust_remote_code=self.trust_remote_code, **how)
        checkpoint.found = self.found
        return checkpoint

    def root(self) -> "Checkpoint":
        """Without its subfolder."""
        (checkpoint := copy.copy(self)).subfolder = ""
        return checkpoint

    def find(self, filename: str) -> Path | None:
        """None only if the checkpoint has no such file. One that could not be fetched raises CheckpointError."""
        if path := self._find(self._placed(filename)):
            stat = path.stat()
            self.found[self.name, filename] = os.path.abspath(path), stat.st_size, stat.st_mtime_ns
        return path

    def _placed(self, filename: str) -> str:
        return f"{self.subfolder}/{filename}" if self.subfolder else filename

    def _find(self, filename: str) -> Path | None:
        if self.folder:
            path = self.folder / filename
            if path.is_symlink() and not path.exists():
                raise CheckpointError(f"{path} is a link to a file that is gone. Download or copy it again.")
            return path if path.is_file() else None
        try:
            found = hub.cached_file(self.name, filename, revision=self._revision, **self.access)
        except Exception as error:  # the HTTP client's own errors come through too
            self._require_absent(filename, error)
            return None
        return None if found is None else Path(found)

    def _require_absent(self, filename: str, error: Exception) -> None:
        cause, failure = error.__cause__, f"Cannot fetch {filename} of {self.name!r}."
        if type(error) is OSError and error.errno is None and cause is None:
            return  # how transformers reports the Hub's answer that there is no such file
        if isinstance(cause, hub_errors.LocalEntryNotFoundError):
            if getattr(getattr(cause.__cause__, "response", None), "status_code", None) == HTTPStatus.NOT_FOUND:
                return  # a mirror's answer, which lacks the headers by which the Hub's own is known
            is_listed, offline = (
                self._is_listed(filename),
                self.access["local_files_only"] or huggingface_hub.is_offline_mode(),
            )
            # Offline, the cache stands for the checkpoint. Of the files left out of it, only settings go unnoticed.
            if is_listed is False or (offline and not (is_listed and filename.endswith(".json"))):
                return
            if is_listed:
                raise CheckpointError(f"{failure} The Hub has it, and the cache does not. Try again online.") from error
            raise UnknownFileError(
                f"{failure} The Hub did not say whether it has one ({describe(cause.__cause__ or cause)}). Check the "
                "id and try again, or set HF_HUB_OFFLINE=1 to go by the cached files alone."
            ) from error
        if isinstance(cause, hub_errors.GatedRepoError):
            advice = "It is gated: accept its terms on the Hub, then pass token= or run `hf auth login`."
        elif isinstance(cause, hub_errors.RevisionNotFoundError):
            advice = f"It has no revision {self._revision!r}."
        elif isinstance(cause, hub_errors.RepositoryNotFoundError | ValueError) or isinstance(error, ValueError):
            advice = f"Check the spelling of the id or folder; a private model needs token=. ({describe(error)})"
        else:
            advice = f"The download failed, so try again. ({describe(error)})"
        raise CheckpointError(f"{failure} {advice}") from error

    def _is_listed(self, filename: str) -> bool | None:
        """By the list of files that a download of the whole repository leaves in the cache. None without one."""
        try:
            files = huggingface_hub.get_cached_repo_tree(self.name, **self._in_cache)
        except hub_errors.CachedRepoTreeNotFoundError:
            return None
        return any(each.path == filename for each in files)

    def find_any(self, *filenames: str) -> Path | None:
        """The first that can be had of several files, each of which would do."""
        failures = []
        for filename in filenames:
            try:
                if path := self.find(filename):
                    return path
            except UnknownFileError as error:
                failures.append(error)
        if failures:
            raise failures[0]
        return None

    def require(self, *filenames: str) -> Path:
        """As `find_any`, for a file that the checkpoint must have."""
        if path := self.find_any(*filenames):
            return path
        advice = "Check the path, or copy the checkpoint again."
        if not self.folder:
            advice = "Check the spelling of the id, and that the Hub can be reached if the model is not cached."
            if "gguf" in self.name.lower() and "config.json" in filenames:
                advice = "If it holds GGUF files, choose one with gguf_file."
        elif others := sorted(path.name for path in self.folder.glob("*.gguf")):
            advice += f" To load a GGUF file, name it with gguf_file; the folder has {listed(others)}."
        raise CheckpointError(f"Found no {' or '.join(map(self._placed, filenames))} in {self.name!r}. {advice}")

    def config_file(self) -> Path:
        """`config.json`, or the one of its `configuration_files` that is meant for this version of transformers."""
        path = self.require("config.json")
        if (versions := read_json(path).get("configuration_files")) is None:
            return path
        with reading(path):
            return self._require_inside(get_configuration_file(versions))

    def read_config(self) -> PreTrainedConfig:
        path = self.config_file()
        fields = compat.decode_special_floats(read_json(path))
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
            return get_class_from_dynamic_module(reference, self.name, **self.options)
        except OSError as error:
            raise CheckpointError(f"Cannot find the code for {reference} of {self.name!r}: {error}") from error

    def untrusted(self, what: str) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"{self.name!r} brings its own code ({what}). Read it, and pass trust_remote_code=True to let it run."
        )

    def weight_files(self, config: PreTrainedConfig) -> list[Path]:
        named = None if self._variant else getattr(config, "transformers_weights", None)
        first = self._require_inside(named) if named else self._standard_weights() or self.require(*self._weight_files)
        paths = [first]
        if first.suffix == ".json":
            index = read_json(first)
            with reading(first):
                shards = sorted(set(index["weight_map"].values()))
            paths = [self._require_inside(shard) for shard in shards]
        return [*paths, *filter(None, map(self.find, type(config).extra_files))]

    def has_weights(self) -> bool:
        return self.find("config.json") is not None and self._standard_weights() is not None

    def has_cached_weights(self) -> bool:
        """Whether they are at hand without a download."""
        names = map(self._placed, self._weight_files)
        return any(
            isinstance(huggingface_hub.try_to_load_from_cache(self.name, x, **self._in_cache), str) for x in names
        )

    @property
    def _in_cache(self) -> dict[str, Any]:
        return {"revision": self._revision, "cache_dir": self.access["cache_dir"]}

    def _standard_weights(self) -> Path | None:
        """Under transformers' names, or else under AutoGPTQ's."""
        if (path := self.find_any(*self._weight_files)) or self._variant or not (side := self.find(GPTQ_SETTINGS)):
            return path
        settings = read_json(side)
        usual = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"
        stem = Path(str(settings.get("model_file_base_name") or usual)).name
        return self.find_any(f"{stem}.safetensors", f"{stem}.safetensors.index.json", f"{stem}.bin")

    def _require_inside(self, filename: str) -> Path:
        if not isinstance(filename, str) or os.path.isabs(filename) or ".." in Path(filename).parts:
            raise CheckpointError(f"{self.name!r} names {filename!r} as a part of it, which is not one of its files.")
        return self.require(filename)


def _with_variant(filename: str, variant: str | None) -> str:
    stem, _, suffix = filename.rpartition(".")
    return f"{stem}.{variant}.{suffix}" if variant else filename


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        return {**json.loads(path.read_bytes())}  # given bytes, json allows for a byte-order mark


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
