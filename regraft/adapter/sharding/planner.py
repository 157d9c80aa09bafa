"""Walks a model, and decides how each of its blocks is split over the ranks of a stage."""

from collections.abc import Callable
from typing import Any

from torch import nn

from regraft.adapter.rewrite.modules import is_experts
from regraft.adapter.sharding.attention import split_attention
from regraft.adapter.sharding.feed_forward import MlpSplitter, deal_experts, split_experts, takes_one_input
from regraft.adapter.sharding.mamba import split_mixer
from regraft.adapter.sharding.plan import ShardPlan, can_cut
from regraft.errors import UnsupportedModelError
from regraft.parallel_linear.shards import Shares, by_vocabulary, dealt, fused, gathered, split_and_summed, summed

_GATHERING, _SPLITTING = ("colwise_gather_output", "colwise_rep"), ("rowwise_split_input", "rowwise_rep")
_COLUMNS, _ROWS = ("colwise", "unit_colwise", "packed_colwise"), ("rowwise", "unit_rowwise", "packed_rowwise")
_REDUCING = ("moe_tp_experts", "all_reduce")
# These concern gradients or activation memory in training. Every rank computes such a module whole.
_WHOLE = ("replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj", "local_params", "sequence_parallel")
_KNOWN = {*_GATHERING, *_SPLITTING, *_COLUMNS, *_ROWS, *_REDUCING, *_WHOLE, "embedding_rowwise", "embedding_colwise"}


def plan_slices(model: Any, ranks: int, rank: int, whole_experts: bool, is_held: Callable[[str], bool]) -> ShardPlan:
    """`is_held` says whether a module is in this rank's stage."""
    plan, model_name = ShardPlan(model, ranks, rank), type(model).__name__
    if ranks == 1:
        return plan
    for pattern, style in plan.styles.items():
        if style not in _KNOWN:
            raise UnsupportedModelError(
                f"The tensor-parallel plan of {model_name} gives {pattern} the unknown style {style!r}. "
                "The only size of tensor_parallel that works is 1; try pipeline_parallel."
            )
    if whole_experts and not any(map(is_experts, model.modules())):
        raise UnsupportedModelError(
            f"{model_name} has no experts that use transformers' experts interface. Leave expert_parallel out."
        )
    _Planner(plan, model, whole_experts, is_held).visit("", model)
    if unmet := [what for what, sizes in plan.limits.items() if ranks not in sizes]:
        sizes = sorted(set.intersection(*map(set, plan.limits.values())))
        raise ValueError(
            f"tensor_parallel={ranks} cannot split the {' or the '.join(unmet)} of {model_name}. "
            f"The sizes that work are {', '.join(map(str, sizes))}."
        )
    if not plan.cuts:
        raise UnsupportedModelError(f"{model_name} has nothing that tensor_parallel can split.")
    return plan


def _shares(style: str, size: int, ranks: int) -> Shares:
    return fused(*[dealt(size // 2, ranks)] * 2) if style.startswith("packed") else dealt(size, ranks)


class _Planner:
    def __init__(self, plan: ShardPlan, model: Any, whole_experts: bool, is_held: Callable[[str], bool]) -> None:
        self._plan, self._whole_experts, self._is_held = plan, whole_experts, is_held
        self._split_mlp = MlpSplitter(plan)
        text = model.config.get_text_config(decoder=True)
        parts = [getattr(model.config, name, None) for name in model.config.sub_configs]
        self._towers = [type(part) for part in parts if part is not None and type(part) is not type(text)]
        names = {id(module): name for name, module in model.named_modules()}
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        self._ends = {id(embedding), id(head)}
        self._split_vocabulary(model, names[id(embedding)], embedding, names.get(id(head), ""), head)

    def visit(self, name: str, module: Any) -> None:
        plan = self._plan
        if id(module) in self._ends or not self._is_held(name):
            return
        if hasattr(module, "base_model_prefix") and type(module.config) in self._towers:  # the engine reads only text
            return
        children = {f"{name}.{key}".lstrip("."): child for key, child in module.named_children()}
        if self._whole_experts and any(map(is_experts, children.values())) and takes_one_input(module):
            for key, child in children.items():  # its shared experts see only this rank's tokens, and so stay whole
                if is_experts(child):
                    deal_experts(plan, key, child, block=name)
        elif is_experts(module) and self._whole_experts:
            deal_experts(plan, name, module, block=name)
        elif is_experts(module):
            split_experts(plan, name, module)
        elif not (split_mixer(plan, name, module) or self._split_mlp(name, module)):
            if not split_attention(plan, name, module):
                self._follow_styles(name, module, children)
            for key, child in children.items():
                self.visit(key, child)
        if can_cut(module, nn.Embedding, exact=False) and plan.style(name) == "embedding_rowwise":
            self._by_vocabulary(name, module)

    def _split_vocabulary(self, model: Any, name: str, embedding: Any, head_name: str, head: Any) -> None:
        plan = self._plan
        style = plan.style(name) or "embedding_rowwise"
        splits_embedding = can_cut(embedding, nn.Embedding, exact=False) and style == "embedding_rowwise"
        splits_head = can_cut(head)
        ties = getattr(model, "all_tied_weights_keys", {})
        tied = f"{head_name}.weight" in (*ties, *ties.values()) or getattr(head, "weight", None) is embedding.weight
        if tied and not (splits_embedding and splits_head):
            return
        if splits_embedding:
            self._by_vocabulary(name, embedding)
        elif style == "embedding_colwise":
            self._by_width(name, embedding)
        if splits_head:
            plan.by_outputs(head_name, head, dealt(head.out_features, plan.ranks), gathered)
            for alias, source in ties.items():  # a masked language model's head has its bias under two names
                if f"{head_name}.bias" in (alias, source):
                    plan.cuts[alias] = plan.cuts[source] = plan.cuts[f"{head_name}.bias"]

    def _by_vocabulary(self, name: str, embedding: Any) -> None:
        plan = self._plan
        cut = plan.cut(f"{name}.weight", 0, dealt(len(embedding.weight), plan.ranks))
        plan.settings[name] |= {"num_embeddings": cut.width, "padding_idx": None, "cut": cut}
        plan.wraps[name].append(by_vocabulary)

    def _by_width(self, name: str, embedding: Any) -> None:
        plan = self._plan
        if can_cut(embedding, nn.Embedding):
            cut = plan.cut(f"{name}.weight", 1, dealt(embedding.embedding_dim, plan.ranks))
            plan.settings[name] |= {"embedding_dim": cut.width, "cut": cut}
            plan.wraps[name].append(gathered)

    def _follow_styles(self, name: str, block: Any, children: dict[str, Any]) -> None:
        """For a block of no known sort, the model's plan is taken at its word, and the self-check tests the result."""
        plan, ranks = self._plan, self._plan.ranks
        styles = {key: plan.style(key) or "" for key, child in children.items() if id(child) not in self._ends}
        paired = {key: style for key, style in styles.items() if style in _COLUMNS + _ROWS}
        reduces = plan.style(*name.rpartition(".")[::2]) in _REDUCING
        closed = reduces or any(style in _ROWS for style in paired.values())
        if paired and not (closed and all(can_cut(children[key]) for key in paired)):
            plan.left[type(block).__name__] = "its plan splits linears that are not plain, or does not sum them"
        elif paired or reduces:
            plan.check_later(name, block)
            for key, style in paired.items():
                linear = children[key]
                if style in _COLUMNS:
                    plan.by_outputs(key, linear, _shares(style, linear.out_features, ranks))
                else:
                    plan.by_inputs(key, linear, _shares(style, linear.in_features, ranks), *[summed] * (not reduces))
            for key, tensor in block.named_parameters(recurse=False):
                if (style := plan.style(name, key) or "") in _COLUMNS + _ROWS:
                    dim = max(tensor.ndim - (2 if style in _COLUMNS else 1), 0)
                    plan.cut(f"{name}.{key}", dim, _shares(style, tensor.shape[dim], ranks))
            plan.wraps[name] += [summed] * reduces
        for key, style in styles.items():
            child = children[key]
            if style in _GATHERING and can_cut(child) and child.out_features >= ranks:
                plan.by_outputs(key, child, dealt(child.out_features, ranks), gathered)
            elif style in _SPLITTING and can_cut(child) and child.in_features >= ranks:
                plan.by_inputs(key, child, dealt(child.in_features, ranks), split_and_summed)
            elif style == "embedding_colwise":
                self._by_width(key, child)
