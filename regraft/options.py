"""The options that `load`, `wrap` and `patch` have in common."""

import dataclasses
import difflib
import numbers
import operator
import os
import reprlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict, TypeVar, get_args

Quantization = Literal["int8", "int4", "fp8"]
CacheDtype = Literal["int8", "fp8"]
_CHOICES = {"quantization": get_args(Quantization), "cache_dtype": get_args(CacheDtype)}
_T = TypeVar("_T")

_COUNTS = "page_size cache_tokens max_batch_tokens max_requests max_length tensor_parallel pipeline_parallel".split()
_LARGEST = {"page_size": 1 << 12, "max_batch_tokens": 1 << 20, "max_requests": 1 << 16}  # each sizes a buffer
FEWEST_CALIBRATION_TOKENS, MOST_CALIBRATION_TOKENS = 256, 1 << 15  # one pass holds the activations of them all
_LOAD_ONLY = """dtype device revision token trust_remote_code config_overrides gguf_file subfolder cache_dir
    local_files_only variant code_revision""".split()
# What to do in the place of an argument of `from_pretrained` or of vLLM.
_INSTEAD = {
    "device_map": 'Use load\'s device, such as "cuda:1", or for several GPUs tensor_parallel or pipeline_parallel',
    "torch_dtype": "Use load's dtype",
    "use_auth_token": "Use load's token",
    "config": "Use load's config_overrides",
    "attn_implementation": "The engine has its own attention; backend chooses the kernels",
    "low_cpu_mem_usage": "load always reads one tensor at a time, so leave it out",
    "use_safetensors": "load takes safetensors wherever a checkpoint has them, so leave it out",
    "weights_only": "load always reads a pickle as weights only, so leave it out",
    "max_model_len": "Use max_length",
    "max_num_seqs": "Use max_requests",
    **dict.fromkeys(("quantization_config", "load_in_4bit", "load_in_8bit"), 'Use quantization, such as "int4"'),
    **dict.fromkeys(("tp_plan", "tp_size", "tensor_parallel_size", "distributed_config"), "Use tensor_parallel"),
    **dict.fromkeys(("max_memory", "gpu_memory_utilization"), "Use cache_tokens"),
    **dict.fromkeys(
        ("force_download", "proxies", "offload_folder", "ignore_mismatched_sizes", "use_kernels", "key_mapping"),
        "Give it to transformers' from_pretrained, and the model to regraft.wrap",
    ),
}


@dataclass(frozen=True, eq=False)
class ProposerWeights:
    """Where a proposer's weights come from. Each engine has its own copy, which keeps them from build to build."""

    _kept: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    access: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)  # as `load` was given

    def once(self, kind: Hashable, read: Callable[[], _T]) -> _T:
        """What `read` gave before, so that the files are not needed again, unless the model is of a new `kind`."""
        if kind not in self._kept:
            self._kept.clear()
            self._kept[kind] = read()
        return self._kept[kind]


@dataclass(frozen=True, eq=False)
class Draft(ProposerWeights):
    """A smaller model with the same tokenizer proposes tokens: a Hub id, a folder or a live transformers model."""

    model: Any


@dataclass(frozen=True)
class Medusa(ProposerWeights):
    """Medusa heads propose tokens: a Hub id or a folder that holds `medusa_lm_head.safetensors` or `.pt`."""

    path: str | os.PathLike


class Mtp(str):
    """The option "mtp" as one engine holds it, with the heads that have been read for it."""

    def __init__(self, name: str) -> None:
        self.weights = ProposerWeights()
        self.checkpoint: Any = None  # that `load` read, with its revision and token


class EngineKeywords(TypedDict, total=False):
    """The fields of `EngineOptions` as keywords, for type checkers. None stands for the default."""

    backend: str | None
    strict: bool | None
    page_size: int | None
    cache_tokens: int | None
    max_batch_tokens: int | None
    max_requests: int | None
    max_length: int | None
    prefix_cache: bool | None
    frozen: bool | None
    quantization: Quantization | None
    calibration: str | Iterable[str | Sequence[int]] | None
    cache_dtype: CacheDtype | None
    speculation: Literal["ngram", "mtp"] | Draft | Medusa | None
    tensor_parallel: int | None
    pipeline_parallel: int | None
    expert_parallel: bool | None
    rank_timeout: float | None


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The options that an engine was made with. `regraft.wrap` describes them."""

    backend: str = "auto"
    strict: bool = False
    page_size: int = 16
    cache_tokens: int | None = None
    max_batch_tokens: int | None = None
    max_requests: int | None = None
    max_length: int | None = None
    prefix_cache: bool = True
    frozen: bool = False
    quantization: str | None = None
    calibration: Any = field(default=None, repr=False)  # once the engine has its tokenizer, each text's ids
    cache_dtype: str | None = None
    speculation: str | Draft | Medusa | None = None
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    expert_parallel: bool = False
    rank_timeout: float = 600

    def __post_init__(self) -> None:
        timeout = self.rank_timeout
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < 1e9:
            raise ValueError(f"rank_timeout must be a positive number of seconds, not {timeout!r}")
        if self.expert_parallel and self.tensor_parallel == 1:
            raise ValueError("expert_parallel deals experts out to the ranks of tensor_parallel; set that to 2 or more")
        if self.calibration is not None and self.quantization != "int4":
            raise ValueError('calibration is the text by which weights are rounded to int4; set quantization="int4"')
        if self.speculation is not None and self.pipeline_parallel > 1:
            raise ValueError("speculation does not work with pipeline_parallel; leave it out, or use tensor_parallel")

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel

    def with_tokenized_calibration(self, tokenizer: Any) -> "EngineOptions":
        if (given := self.calibration) is None:
            return self
        texts, room = [], MOST_CALIBRATION_TOKENS
        for text in given if isinstance(given, Iterable) and not isinstance(given, str | Mapping) else [given]:
            if isinstance(text, str) and tokenizer is None:
                raise ValueError("calibration has text, and there is no tokenizer. Give one, or lists of token ids.")
            try:
                ids = tokenizer(text, verbose=False)["input_ids"] if isinstance(text, str) else text
                texts.append(tuple(map(operator.index, ids)))
            except TypeError:
                raise TypeError(f"calibration takes texts, or lists of token ids, not {reprlib.repr(text)}") from None
            if (room := room - len(texts[-1])) < 0:
                raise ValueError(f"calibration can have at most {MOST_CALIBRATION_TOKENS} tokens; give fewer texts")
        if (count := MOST_CALIBRATION_TOKENS - room) < FEWEST_CALIBRATION_TOKENS:
            raise ValueError(f"calibration has {count} tokens, and needs {FEWEST_CALIBRATION_TOKENS}; give more text")
        return dataclasses.replace(self, calibration=tuple(texts))

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "EngineOptions":
        """None stands for the default."""
        names = [each.name for each in dataclasses.fields(cls)]
        given: dict[str, Any] = {}
        for name, value in keywords.items():
            if name in _LOAD_ONLY:
                raise TypeError(f"{name} is an option of regraft.load. For a live model, give it to from_pretrained.")
            if name in _INSTEAD:
                raise TypeError(f"{name} is not an option of regraft. {_INSTEAD[name]}.")
            if name not in names:
                close = difflib.get_close_matches(name, [*names, *_LOAD_ONLY], 1)
                hint = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(names)}."
                hint += "" if close else " A field of the model's config goes in load's config_overrides."
                raise TypeError(f"{name} is not an engine option. {hint}")
            if value is None:
                continue
            if name in _COUNTS:
                if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
                    raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")
                value = int(value)
                if value > _LARGEST.get(name, value):
                    raise ValueError(f"{name} can be at most {_LARGEST[name]}, not {value}; lower it")
            elif isinstance(getattr(cls, name), bool) and not isinstance(value, bool):
                raise ValueError(f"{name} must be True or False, not {value!r}")
            elif name in _CHOICES and value not in _CHOICES[name]:
                raise ValueError(f"{name} must be {' or '.join(map(repr, _CHOICES[name]))}, not {value!r}")
            elif name == "speculation" and value not in ("ngram", "mtp") and not isinstance(value, Draft | Medusa):
                raise ValueError(
                    f"speculation must be 'ngram', 'mtp', regraft.Draft(...) or regraft.Medusa(...), not {value!r}"
                )
            elif name == "speculation" and value == "mtp":
                value = Mtp(value)
            given[name] = dataclasses.replace(value) if isinstance(value, ProposerWeights) else value
        return cls(**given)
