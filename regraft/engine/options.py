"""The options that `load`, `wrap` and `patch` have in common."""

import dataclasses
import difflib
import numbers
from dataclasses import dataclass
from typing import Any

from regraft.engine.speculation.choices import Draft, Medusa, Source
from regraft.kernels.quantised import FORMATS

_COUNTS = (
    "page_size",
    "cache_tokens",
    "max_batch_tokens",
    "max_requests",
    "max_length",
    "tensor_parallel",
    "pipeline_parallel",
)
_LARGEST = {"page_size": 1 << 12, "max_batch_tokens": 1 << 20, "max_requests": 1 << 16}  # each sizes a buffer
_LOAD_ONLY = ("dtype", "device", "revision", "token", "trust_remote_code", "config_overrides")


@dataclass(frozen=True, kw_only=True)
class Options:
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
        if self.speculation is not None and self.pipeline_parallel > 1:
            raise ValueError("speculation does not work with pipeline_parallel; leave it out, or use tensor_parallel")

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> "Options":
        """None stands for the default."""
        names = [field.name for field in dataclasses.fields(cls)]
        given: dict[str, Any] = {}
        for name, value in keywords.items():
            if name in _LOAD_ONLY:
                raise TypeError(f"{name} is an option of regraft.load. For a live model, give it to from_pretrained.")
            if name not in names:
                close = difflib.get_close_matches(name, names, 1)
                hint = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(names)}."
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
            elif name == "quantization" and value not in list(FORMATS):
                raise ValueError(f"quantization must be {' or '.join(map(repr, FORMATS))}, not {value!r}")
            elif name == "speculation" and value != "ngram" and not isinstance(value, Draft | Medusa):
                raise ValueError(
                    f"speculation must be 'ngram', regraft.Draft(...) or regraft.Medusa(...), not {value!r}"
                )
            given[name] = dataclasses.replace(value) if isinstance(value, Source) else value
        return cls(**given)
