"""How large a step and the cache may be, from the engine's options and the device's memory."""

import contextlib
import dataclasses
from collections.abc import Iterator

import torch

from regraft.adapter.paged_model import PagedModel
from regraft.cache.manager import Capacity
from regraft.cache.sizing import SHARE_OF_A_FREE_GPU, SHARE_OF_FREE_MEMORY, plan_capacity, spilled_pages
from regraft.cache.storage import Layout, ProbeStorage
from regraft.kernels.batch import Segment
from regraft.options import EngineOptions
from regraft.runtime.executor import CacheOutOfMemoryError
from regraft.runtime.ranks import SingleRank
from regraft.runtime.scheduler import Limits

LOGIT_ROWS = 128  # in a step, unless more requests run; it bounds the memory of scoring a long text
SAMPLING_BYTES = 16  # for each logit: its copy from a graph, and the sampler's scores and lists


def default_step_tokens(device: torch.device) -> int:
    """The tokens in a step on a GPU. A large one has the memory for more, and is more efficient with them."""
    large = device.type == "cuda" and torch.cuda.get_device_properties(device).total_memory > 38 << 30
    return 8192 if large else 2048


def run_largest_step(model: PagedModel, tokens: int, logit_rows: int) -> None:
    """Runs a step of this size once. torch keeps its memory, so what is free afterwards is free for the cache."""
    storage, positions = ProbeStorage(model.backend, 1, tokens), torch.arange(tokens, device=model.backend.device)
    storage.batch.fill([Segment(0, tokens, 0)], [storage.table(0)])
    zeros = torch.zeros_like(positions)  # as positions, they suit a model with a short table of them
    inputs = {"ids": zeros, "positions": zeros, "rope_lengths": zeros + 1, "logit_rows": positions[:logit_rows]}
    out = model.forward(storage, inputs, model.has_head)
    out.new_empty(out.numel() * SAMPLING_BYTES, dtype=torch.uint8)


def plan_sizes(
    model: PagedModel, options: EngineOptions, max_length: int, ranks: SingleRank, alone: bool
) -> tuple[Layout, Capacity, Limits]:
    """The cache's layout and size, and the limits of a step."""
    device, on_gpu = model.backend.device, model.backend.name == "triton"
    tokens, requests = (ranks.least(default_step_tokens(device)), 256) if on_gpu else (512, 128)
    tokens, requests = options.max_batch_tokens or tokens, options.max_requests or requests
    if on_gpu and device.type == "cuda":
        torch.cuda.empty_cache()
        with advice_on_memory(tokens, requests):
            run_largest_step(model, tokens, max(requests, LOGIT_ROWS))
    layout, largest, free = ranks.cache_layout(model, options.page_size, max_length)
    most = model.most_keys(max_length)
    share = SHARE_OF_A_FREE_GPU if alone and on_gpu and not options.speculation else SHARE_OF_FREE_MEMORY
    capacity, requests = plan_capacity(largest, options.cache_tokens, options.max_requests, requests, most, free, share)
    if on_gpu:
        capacity = dataclasses.replace(capacity, spilled_pages=ranks.least(spilled_pages(largest) // options.ranks))
    if (longest := capacity.longest(max_length)) < (options.max_length or 0):
        remedy = "raise cache_tokens" if options.cache_tokens else "free some memory"
        raise ValueError(f"max_length={options.max_length}, but the cache holds {longest} tokens; lower it or {remedy}")
    return layout, capacity, Limits(tokens, max(requests, LOGIT_ROWS), requests, not model.causal, ranks.stages)


@contextlib.contextmanager
def advice_on_memory(tokens: int, requests: int) -> Iterator[None]:
    """Turns torch's out-of-memory error into one that names the options to lower."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        if isinstance(error, CacheOutOfMemoryError):
            what, options = "its cache", f"cache_tokens or max_requests (now {requests})"
        else:
            what, options = "a step", f"max_batch_tokens (now {tokens}), max_requests (now {requests}) or cache_tokens"
        # The cause goes without its frames, which a notebook would keep, along with the step's activations.
        raise torch.OutOfMemoryError(
            f"The GPU has no memory left for {what}. Free some and call again, "
            f"or make the engine with a lower {options}."
        ) from error.with_traceback(None)
