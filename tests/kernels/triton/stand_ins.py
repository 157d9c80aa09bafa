"""flash-attn and mamba-ssm without a GPU: their own signatures and limits, around their own reference functions.

All are read from the source packages that scripts/fetch-provider-sources downloads.
"""

import ast
import functools
import inspect
import math
import re
import sys
import tarfile
import typing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

SOURCES = Path(sys.prefix) / "provider-sources"
FILES = {
    "flash_attn": r"flash_attn/(flash_attn_interface|utils/testing)\.py|csrc/flash_attn/flash_api\.cpp",
    "mamba_ssm": r"mamba_ssm/ops/(selective_scan_interface|triton/ssd_\w+)\.py|csrc/selective_scan/selective_scan\.cpp",
}


@functools.cache
def sources(package):
    archives = sorted(SOURCES.glob(f"{package}-*.tar.gz"))
    if not archives:
        pytest.skip("run scripts/fetch-provider-sources")
    with tarfile.open(archives[-1], "r|gz") as archive:
        wanted = (member for member in archive if re.fullmatch(FILES[package], member.name.partition("/")[2]))
        return {Path(member.name).name: archive.extractfile(member).read().decode() for member in wanted}


def functions(package, *names):
    """Without importing their modules, which need the compiled extensions."""
    import einops

    scope = {"torch": torch, "F": functional, "math": math, **vars(typing), **vars(einops)}
    for file, text in sources(package).items():
        for node in ast.parse(text).body if file.endswith(".py") else []:
            if isinstance(node, ast.FunctionDef) and node.name in names:
                exec(compile(ast.Module([node], []), file, "exec"), scope)
    return SimpleNamespace(**{name: scope[name] for name in names})


def limit(package, file, pattern):
    """A number in a check of the C++ source."""
    return int(re.search(pattern, sources(package)[file])[1])


def called_as(real, body):
    """`body` gets the arguments by their real names. It must take every one that the caller gives."""

    def call(*args, **kwargs):
        return body(**inspect.signature(real).bind(*args, **kwargs).arguments)

    return call


def flash_attn():
    real = functions("flash_attn", "attention_ref", "construct_local_mask", "flash_attn_func")
    widest = limit("flash_attn", "flash_api.cpp", r"head_size <= (\d+), \"FlashAttention forward")
    head_multiple = limit("flash_attn", "flash_api.cpp", r"TORCH_CHECK\(head_size % (\d+) == 0")

    def attend(q, k, v, softmax_scale, softcap, causal, window_size=(-1, -1)):
        assert q.dtype == k.dtype == v.dtype in (torch.float16, torch.bfloat16)
        assert q.shape[-1] == k.shape[-1] == v.shape[-1] <= widest
        assert q.shape[-1] % head_multiple == 0
        window, scaled = [None if side < 0 else side for side in window_size], softmax_scale * q.shape[-1] ** 0.5
        inputs = q.float() * scaled, k.float(), v.float()
        return real.attention_ref(*inputs, causal=causal, window_size=window, softcap=softcap)[0].to(q.dtype)

    return SimpleNamespace(flash_attn_func=called_as(real.flash_attn_func, attend))


def mamba_ssm():
    references = "selective_scan_ref", "chunk_state_ref", "state_passing_ref", "chunk_scan_ref"
    real = functions("mamba_ssm", "selective_scan_fn", "mamba_chunk_scan_combined", *references)
    widest = limit("mamba_ssm", "selective_scan.cpp", r"dstate <= (\d+)")

    def selective_scan(u, delta, A, B, C, return_last_state):
        assert u.dtype == delta.dtype == B.dtype == C.dtype
        assert A.dtype == torch.float32
        assert A.shape[1] <= widest
        return real.selective_scan_ref(u, delta, A, B, C, return_last_state=return_last_state)

    def chunk_scan(x, dt, A, B, C, chunk_size, initial_states, return_final_states):
        """Its reference for the whole takes no initial state, so this joins those for its three parts."""
        (batch, length, heads, width), size = x.shape, B.shape[-1]
        assert (dt.shape, A.shape, initial_states.shape) == (x.shape[:3], (heads,), (batch, heads, width, size))
        assert return_final_states
        x, dt, B, C = (functional.pad(t, (0, 0) * (t.ndim - 2) + (0, -length % chunk_size)) for t in (x, dt, B, C))
        dt = dt.mT.unflatten(2, (-1, chunk_size))
        decays = (dt * A[:, None, None]).cumsum(-1)
        written = real.chunk_state_ref(B, x, dt, decays).flatten(-2)
        states, last = real.state_passing_ref(written, decays[..., -1], initial_states.flatten(-2))
        out = real.chunk_scan_ref(B, C, x, dt, decays, states.unflatten(-1, (width, size)))
        return out[:, :length], last.unflatten(-1, (width, size))

    return called_as(real.selective_scan_fn, selective_scan), called_as(real.mamba_chunk_scan_combined, chunk_scan)
