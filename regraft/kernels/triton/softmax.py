"""The running softmax that both attention kernels use, and the size of their tiles."""

from typing import Any

import triton
import triton.language as tl

from regraft.kernels.triton.card import Card
from regraft.kernels.triton.common import block_for, product, tanh

TILE_BYTES = 32 << 10  # of one block of keys and values; with its copies in flight, that fits any GPU from Ampere on
SPARE_BYTES = 16 << 10
LOG2_E = tl.constexpr(1.4426950408889634)


def tiles(key_dim: int, value_dim: int, itemsize: int, rows: int | None) -> dict[str, Any]:
    """For `rows` queries that share their keys, or None for a prompt's many.

    A key is read as two powers of two, so that one of 80, 192 or 576 wastes nothing.
    """
    key_main = max(1 << key_dim.bit_length() - 1, 16)
    key_rest = block_for(key_dim - key_main, 16) if key_dim > key_main else 0
    values = block_for(value_dim, 16)
    key_bytes = (key_main + key_rest + values) * itemsize
    fitting = block_for(TILE_BYTES // key_bytes + 1, 32, 128) // 2
    most = 2 * fitting if itemsize == 2 and fitting == 64 else fitting
    queries = most if rows is None else block_for(rows, 16, fitting)
    return {
        "KEY_DIM": key_dim,
        "VALUE_DIM": value_dim,
        "KEY_MAIN": key_main,
        "KEY_REST": key_rest,
        "VALUES": values,
        "QUERIES": queries,
        "KEYS": fitting,
        "num_warps": 8 if queries * values >= 8192 else 4,
        "num_stages": 2 if fitting * key_bytes <= TILE_BYTES else 1,
    }


def prompt_tiles(key_dim: int, value_dim: int, itemsize: int, card: Card) -> dict[str, Any]:
    """The largest that the card's shared memory holds, and the registers of eight warps."""
    config = tiles(key_dim, value_dim, itemsize, None)
    key_bytes, value_bytes = (config["KEY_MAIN"] + config["KEY_REST"]) * itemsize, config["VALUES"] * itemsize
    queries = min(32768 // config["VALUES"], 128)
    for keys, stages in ((64, 3), (64, 2), (32, 2)) if itemsize == 2 else ():
        if queries * key_bytes + stages * keys * (key_bytes + value_bytes) + SPARE_BYTES <= card.shared_bytes:
            return config | {"QUERIES": queries, "KEYS": keys, "num_warps": 8, "num_stages": stages}
    return config


@triton.jit
def load_part(rows, present, FIRST: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr):
    """[rows, WIDTH] from column FIRST on, with zeros for absent rows and past DIM."""
    columns = FIRST + tl.arange(0, WIDTH)
    return tl.load(rows[:, None] + columns[None, :], present[:, None] & (columns < DIM)[None, :], 0.0)


@triton.jit
def store_rows(rows, present, block, DIM: tl.constexpr):
    columns = tl.arange(0, block.shape[1])
    tl.store(rows[:, None] + columns[None, :], block, present[:, None] & (columns < DIM)[None, :])


@triton.jit
def start(sinks, heads, counted, VALUES: tl.constexpr):
    """The greatest score, the sum of weights and the weighted values of a softmax that has seen only its sink."""
    greatest = tl.full(heads.shape, float("-inf"), tl.float32)
    weight = tl.zeros(heads.shape, tl.float32)
    if sinks is not None:
        greatest = tl.load(sinks + heads, counted, float("-inf")).to(tl.float32)
        weight = counted.to(tl.float32)
    return greatest, weight, tl.zeros((heads.shape[0], VALUES), tl.float32)


@triton.jit
def score(main, rest, keys, present, scale, softcap, KEY_REST: tl.constexpr, KEY_DIM: tl.constexpr):
    """`main` and `rest` are the two parts of the queries, and `keys` points at each key."""
    scores = product(main, tl.trans(load_part(keys, present, 0, main.shape[1], KEY_DIM)), None)
    if KEY_REST:
        scores = product(rest, tl.trans(load_part(keys, present, main.shape[1], KEY_REST, KEY_DIM)), scores)
    scores *= scale
    if softcap is not None:
        scores = tanh(scores / softcap) * softcap
    return scores


@triton.jit
def absorb(greatest, weight, total, scores, values):
    raised = tl.maximum(greatest, tl.max(scores, 1))
    base = tl.where(raised == float("-inf"), 0.0, raised)
    kept, weights = tl.exp(greatest - base), tl.exp(scores - base[:, None])
    return raised, weight * kept + tl.sum(weights, 1), product(weights.to(values.dtype), values, total * kept[:, None])


@triton.jit
def absorb_all(greatest, weight, total, products, scale, values):
    """As `absorb`, where no key is masked and the scale is positive. A weight then takes two instructions."""
    raised = tl.maximum(greatest, tl.max(products, 1) * scale)
    kept, weights = tl.exp(greatest - raised), tl.exp2(products * (scale * LOG2_E) - (raised * LOG2_E)[:, None])
    return raised, weight * kept + tl.sum(weights, 1), product(weights.to(values.dtype), values, total * kept[:, None])


@triton.jit
def finish(weight, total):
    """A query that saw nothing gives zeros."""
    return total / tl.where(weight == 0, 1.0, weight)[:, None]
