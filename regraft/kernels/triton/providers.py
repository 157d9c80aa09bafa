"""flash-attn and mamba-ssm, where they are installed and can serve a case. The kernels here serve all the others."""

import importlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from regraft.errors import describe, warn
from regraft.kernels import operations as ops
from regraft.kernels.batch import Segment
from regraft.kernels.triton import scans

SETTING = "REGRAFT_PROVIDERS"
HALF_DTYPES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True, eq=False)
class FlashAttention:
    library: Any

    name: str = "flash-attn"

    @staticmethod
    def _serves(dtypes: set[torch.dtype], key_dim: int, value_dim: int, scoring: ops.Scoring) -> bool:
        sizes_fit = key_dim == value_dim <= 256 and key_dim % 8 == 0
        # It takes the greatest score before it scales, which needs a positive scale.
        scoring_fits = scoring.sinks is None and scoring.scale > 0
        return sizes_fit and scoring_fits and len(dtypes) == 1 and dtypes <= set(HALF_DTYPES)

    def serves_prompt(self, op: ops.PagedAttention, dtype: torch.dtype, position: int) -> bool:
        return self._serves({dtype}, op.pages.key_dim, op.pages.value_dim, op.scoring)

    def prompt_attention(self, op: ops.PagedAttention, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        side, settings = op.mask_spec.window - 1, {"softmax_scale": op.scoring.scale, "softcap": op.scoring.softcap}
        inputs = queries[None], keys[None], values[None]
        return self.library.flash_attn_func(*inputs, causal=op.mask_spec.causal, window_size=(side, side), **settings)[
            0
        ]

    def serves_plain(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: ops.Scoring, causal: bool) -> bool:
        """Its causal mask starts from the last key and ours from the first, so they agree only on a square."""
        served = self._serves({queries.dtype, keys.dtype, values.dtype}, keys.shape[3], values.shape[3], scoring)
        return served and len(queries) == len(keys) and (not causal or queries.shape[2] == keys.shape[2])

    def plain_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, scoring: ops.Scoring, causal: bool
    ) -> Tensor:
        inputs = (tensor.transpose(1, 2) for tensor in (queries, keys, values))
        return self.library.flash_attn_func(
            *inputs, softmax_scale=scoring.scale, softcap=scoring.softcap, causal=causal
        )


@dataclass(frozen=True)
class MambaSsm:
    """Scans long prompts in parallel over their rows, one request at a time.

    Its one-token update cannot read one slot and write another, so decoding stays on the kernels here.
    """

    selective_scan_fn: Callable[..., Any]
    chunk_scan: Callable[..., Any]

    SHORTEST = 256
    WIDEST_STATE = 256
    CHUNK = 128
    INSTANT = 2.0**-40  # a time step over which nothing decays in float32

    def serves_selective(self, op: ops.SelectiveScan) -> bool:
        return len(op.rate) <= self.WIDEST_STATE

    def selective_scan(self, op: ops.SelectiveScan, *inputs: Tensor) -> Tensor:
        out, (size, _) = scans.selective_scan(op, *inputs, longest=self.SHORTEST - 1), op.rate.shape
        for segment, state in self._long_segments(op.states, op.rate.shape):
            # It takes no initial state, so `size` instants come first, each of which writes one row of ours.
            rows = torch.eye(size, device=out.device)
            before = state / self.INSTANT, torch.full_like(state, self.INSTANT), rows, rows
            joined = (torch.cat([first, x[segment.rows].float()]) for first, x in zip(before, inputs, strict=True))
            x, step, write, read = (tensor.T.contiguous()[None] for tensor in joined)
            result, last = self.selective_scan_fn(x, step, op.rate.T.contiguous(), write, read, return_last_state=True)
            out[segment.rows] = result[0, :, size:].T
            op.states.data[segment.target_slot] = last[0].T.flatten()
        return out

    @staticmethod
    def serves_matrix(values: Tensor, queries: Tensor, keys: Tensor, decay: Tensor, *strength: Tensor) -> bool:
        """It has no delta rule, and its products keep 10 bits, which is too few for a float32 model."""
        return not strength and decay.shape[2] == 1 and keys.dtype in HALF_DTYPES

    def matrix_scan(self, op: ops.MatrixScan, *inputs: Tensor) -> Tensor:
        out = scans.matrix_scan(op, *inputs, longest=self.SHORTEST - 1)
        (heads, value_dim), key_dim = inputs[0].shape[1:], inputs[2].shape[2]
        for segment, state in self._long_segments(op.states, (heads, key_dim, value_dim)):
            values, queries, keys, decay = (x[segment.rows].float()[None] for x in inputs)
            # It decays by `exp(step * rate)` and writes `step * x`. With a rate of -1, that gives the step and x.
            step = decay.log().neg().clamp(self.INSTANT, 40)
            result, last = self.chunk_scan(
                values / step, step[..., 0], step.new_full((heads,), -1), keys, queries, self.CHUNK,
                initial_states=state.mT.contiguous()[None], return_final_states=True,
            )  # fmt: skip
            out[segment.rows] = result[0]
            op.states.data[segment.target_slot] = last[0].mT.flatten()
        return out

    def _long_segments(self, states: ops.States, shape: tuple[int, ...]) -> Iterator[tuple[Segment, Tensor]]:
        for segment in states.batch.segments:
            if segment.length >= self.SHORTEST:
                source = segment.source_slot
                yield segment, states.data[source].view(shape) if source >= 0 else states.data.new_zeros(shape)


def _load_flash_attention() -> FlashAttention:
    library = importlib.import_module("flash_attn")
    if not (2, 7) <= tuple(map(int, library.__version__.split(".")[:2])) < (3, 0):
        raise ImportError(f"it is at {library.__version__}, and 2.7 or a later 2.x is needed")
    return FlashAttention(library)


def _load_flash_attention_3() -> FlashAttention:
    return FlashAttention(importlib.import_module("flash_attn_interface"), "flash-attn-3")


def _load_mamba_ssm() -> MambaSsm:
    first = importlib.import_module("mamba_ssm.ops.selective_scan_interface")
    second = importlib.import_module("mamba_ssm.ops.triton.ssd_combined")
    return MambaSsm(first.selective_scan_fn, second.mamba_chunk_scan_combined)


_LOADERS = {
    "flash-attn-3": ("flash_attn_interface", _load_flash_attention_3),
    "flash-attn": ("flash_attn", _load_flash_attention),
    "mamba-ssm": ("mamba_ssm", _load_mamba_ssm),
}
_NAMES = (*_LOADERS, "cudnn")


def allowed() -> set[str]:
    names = {name.strip() for name in os.environ.get(SETTING, ",".join(_NAMES)).split(",")} - {"", "none"}
    if not names <= set(_NAMES):
        raise ValueError(f"{SETTING} is {os.environ[SETTING]!r}; it takes 'none', or some of {', '.join(_NAMES)}")
    return names


def load(name: str) -> Any:
    """The provider, or None. One that is installed and does not load, as after a change of torch, is a warning."""
    package, loader = _LOADERS[name]
    try:
        return loader()
    except Exception as error:
        if not (isinstance(error, ModuleNotFoundError) and error.name == package):
            warn(f"regraft is not using {name}: {describe(error)}")
        return None
