"""Indexers, which choose the keys that each query attends to.

transformers writes most of them around a few module-level functions. Those keep their `forward`, with the names bound
to the functions here. The choice reaches the attention function as the step's `selection`, and no mask is built.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from regraft.adapter.computed.stand_ins import Compressed, CompressorCache, IndexerCache, PastTokens, Scores
from regraft.adapter.media.layers import by_name
from regraft.adapter.rewrite.rebinding import with_globals
from regraft.adapter.rewrite.twin import names_used, override, own_code
from regraft.attention_backends import sparse
from regraft.attention_backends.sparse import Selection
from regraft.cache.step import Step


def _groups(
    states: Tensor, counts: Any, group_size: int, overlap_groups: int = 0, **kwargs: Any
) -> tuple[Tensor, None]:
    """[1, tokens, width] -> [1, tokens, rows, width], as if each token ended a group. The cache keeps those that do."""
    return sparse.recent_rows(states[0], (1 + overlap_groups) * group_size)[None], None


def _best_tokens(scores: Scores, counts: Any, budget: int, **kwargs: Any) -> Selection:
    return Selection(scores.best(budget))


def _best_groups(
    scores: Scores, counts: Any, budget: int, group_size: int, include_tail: bool = True, **kwargs: Any
) -> Selection:
    return Selection(scores.best(budget // group_size, include_tail), group_size)


def _no_mask(config: Any, topk_indices: Selection, *args: Any, **kwargs: Any) -> None:
    Step.current().selection = topk_indices


def _on_cache(original: Callable) -> Callable:
    functions: dict[str, Callable] = {
        "prepare_indexer_keys": lambda keys, *args, **kwargs: keys,
        "prepare_compression_groups": _groups,
        "select_indexer_tokens": _best_tokens,
        "select_compression_indices": _best_groups,
    }
    if compress := inspect.unwrap(original).__globals__.get("compress_kv"):  # then the groups are what is attended to
        functions |= {"compress_kv": with_globals(compress, functions), "select_compression_indices": _best_tokens}
    code = with_globals(original, functions)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        given = by_name(self, args, kwargs) | {"attention_mask": PastTokens()}
        return code(self, **given | {"cache": given.get("cache") or IndexerCache()})

    return forward


def _compressor(original: Callable) -> Callable:
    """Gives attention no keys to join to its own, and a mask of no width."""
    code = _on_cache(original)

    def forward(self: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        given = by_name(self, args, kwargs)
        try:
            code(self, **given | {"cache": CompressorCache()})
        except Compressed as stored:
            pages = stored.args[0]
        Step.current().selection = Selection(self.indexer(**given).chosen if self.indexer else None, compressed=pages)
        hidden = given["hidden_states"]
        return hidden.new_zeros(1, 1, 0, pages.key_dim), hidden.new_zeros(1, hidden.shape[1], 0, dtype=torch.bool)

    return forward


def _with_empty_masks(original: Callable) -> Callable:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        given = by_name(self, args, kwargs)
        empty = given["hidden_states"].new_zeros(1, 1, given["hidden_states"].shape[1], 0)
        return original(self, **given | {"attention_mask": dict.fromkeys(given["attention_mask"], empty)})

    return forward


def _without_mask(original: Callable) -> Callable:
    return with_globals(original, {"build_attention_mask_from_topk": _no_mask})


def _by_block(original: Callable) -> Callable:
    """Each head takes the blocks with the best single keys, and the nearest blocks."""

    def forward(self: Any, hidden: Tensor, angles: tuple[Tensor, Tensor], *args: Any, **kwargs: Any) -> tuple:
        shape, turn = (*hidden.shape[:2], -1, self.head_dim), own_code(self).__globals__["apply_rotary_pos_emb"]
        pair = self.q_norm(self.q_proj(hidden).view(shape)), self.k_norm(self.k_proj(hidden).view(shape))
        queries, keys = turn(*(x.transpose(1, 2) for x in pair), *(x[..., : self.head_dim] for x in angles))
        settings = {
            "count": self.topk_blocks,
            "block": self.block_size,
            "last": min(self.local_blocks, self.topk_blocks),
        }
        chosen = sparse.choose(sparse.store_keys(keys[0, 0]), queries[0].transpose(0, 1), **settings)
        Step.current().selection = Selection(chosen, self.block_size)
        return None, None

    return forward


def _from_pool(original: Callable) -> Callable:
    """Some layers choose a pool of groups by their mean keys. Each layer takes its tokens from the latest pool."""

    def forward(
        self: Any, queries: Tensor, keys: Tensor, counts: Any, pool: Tensor | None = None, **kwargs: Any
    ) -> tuple:
        rounded, size = own_code(self).__globals__["nvfp4_fake_quantize"], self.compression
        queries, keys = rounded(queries[0, : self.num_heads].transpose(0, 1)), keys[0, 0]
        scoring = queries, sparse.equal_weights(queries)
        if self.is_pool_source:
            means = sparse.store_keys(rounded(sparse.recent_rows(keys, size).float().mean(1)), size)
            pool = sparse.choose(means, *scoring, count=self.pool_size // size, counts_unfinished=True)
        first, last = self.num_sink_tokens, self.num_local_tokens
        settings = {"count": first + self.topk + last, "first": first, "last": last, "within_block": size}
        inputs = scoring if pool is None else (*scoring, pool)
        return Selection(sparse.choose(sparse.store_keys(rounded(keys)), *inputs, **settings)), pool

    return forward


def _by_key_bias(original: Callable) -> Callable:
    """Each key has a bias for each key head, which also ranks it."""

    def mask(self: Any, hidden_states: Tensor, dt_states: Tensor, keep_window_size: int, **kwargs: Any) -> Tensor:
        step, bias, chosen = Step.current(), dt_states[0].T, None
        if not 0 < step.next_call.mask_spec.window <= keep_window_size:
            each_head = torch.eye(bias.shape[1], device=bias.device).expand(len(bias), -1, -1)
            chosen = sparse.choose(sparse.store_keys(bias), each_head, count=keep_window_size)
        step.selection = Selection(chosen, key_bias=bias)
        return dt_states.new_zeros(*dt_states.shape, 0)

    return mask


# The first that a module's `forward` mentions all names of: the method that is replaced, and how.
_FAMILIES: list[tuple[str, str, Callable[[Callable], Callable]]] = [
    ("build_attention_mask_from_topk", "forward", _without_mask),
    ("compressor", "forward", _with_empty_masks),
    ("prepare_dynamic_mask keep_window_size", "prepare_dynamic_mask", _by_key_bias),
    ("compress_kv indexer", "forward", _compressor),
    ("topk_blocks local_blocks", "forward", _by_block),
    ("is_pool_source nvfp4_fake_quantize", "forward", _from_pool),
    ("update_compressed_states", "forward", _on_cache),
]
_OF_ATTENTION = (_without_mask, _with_empty_masks, _by_key_bias)


def _family(module: nn.Module) -> tuple[str, Callable] | None:
    names = names_used(module)
    return next(((method, wrap) for marks, method, wrap in _FAMILIES if names.issuperset(marks.split())), None)


def chooses_keys(attention: nn.Module) -> bool:
    """Whether a mask that this module computes is of a kind that the kernels know."""
    return (family := _family(attention)) is not None and family[1] in _OF_ATTENTION


def needs_eager_name(module: nn.Module) -> bool:
    """Whether it leaves the mask to any attention function that it does not know."""
    return _family(module) == ("forward", _by_block)


def adapt_indexers(attention: nn.Module) -> list[str]:
    """Returns the names of the modules in it that no longer give what the model's own give."""
    changed = []
    for name, module in attention.named_modules():
        if family := _family(module):
            override(module, *family)
            changed += [each for each, _ in module.named_modules(prefix=name) if name]
    return changed
