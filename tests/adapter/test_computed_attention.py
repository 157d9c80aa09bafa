"""Attention over chosen keys, and with biases that the model computes. The zoo's budgets are about 8 keys."""

import copy
import functools
from dataclasses import replace

import pytest
import torch

import regraft
from regraft.adapter.computed.stand_ins import Scores
from regraft.kernels.backend import recorder
from regraft.kernels.sparse_operations import SparseAttention
from regraft.runtime.executor import Executor
from tests.conform import TOLERANCE, deviation
from tests.engine.harness import (
    GREEDY,
    assert_feature_matters,
    assert_matches,
    assert_scores_match,
    either_mode,
    gap,
    ids,
    outcome,
    paged,
    scores_of,
)
from tests.zoo import tiny_model

FAR = {"rel_extent": 11, "log_scaling_n_floor": 9, "log_scaling_alpha": 0.5}
# For each family: the type, options that the zoo leaves off, and what would switch the family's feature off.
FAMILIES = {
    "tokens": ("glm_moe_dsa", {"indexer_types": ["full", "shared"] * 2}, {"index_topk": 99}),
    "groups": ("qwen4_text", {}, {"indexer_budget": 96}),
    "blocks": ("minimax_m3_vl_text", {}, {"index_topk_blocks": 99}),
    "pool": ("kolibri1_1", {}, {"index_pool_size": 96}),
    "compressed": ("deepseek_v4", {}, {"index_topk": 99}),
    "key bias": ("doge", {"keep_window_size": 8, "sliding_window": None}, {"keep_window_size": 99}),
    "relative bias": ("inkling_text", FAR, {"log_scaling_n_floor": None}),
    "relative convolution": ("inkling2_text", FAR | {"n_layers_per_attn_res_block": 2}, {"log_scaling_alpha": 0.0}),
}
every_family = pytest.mark.parametrize("family", FAMILIES)


@functools.cache
def model_of(family):
    model_type, options, _ = FAMILIES[family]
    return tiny_model(model_type, **options)


def distinct(length, seed=0):
    """Doge ranks equal tokens equally, and then PyTorch's choice among them is arbitrary."""
    return list(dict.fromkeys(ids(3 * length, seed)))[:length]


@every_family
def test_the_feature_matters_and_is_kept_on_the_reference_kernels(family):
    (model_type, options, off), model = FAMILIES[family], model_of(family)
    assert_feature_matters(model, tiny_model(model_type, **options | off), length=60)
    with paged(model, backend="torch", max_batch_tokens=23, page_size=5) as engine:
        assert_scores_match(engine, model, distinct(60))


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "key bias"])
def test_forks_prefixes_speculation_and_preemption_change_nothing(family):
    model, prompts = model_of(family), [ids(43), ids(43)[:33] + ids(6), ids(9) * 3]
    with paged(model, page_size=4, max_batch_tokens=19, cache_tokens=96, speculation="ngram") as engine:
        assert engine.report.replayed
        expected = assert_matches(engine, model, prompts, new_tokens=14)
        alone = [engine.generate([prompt], max_new_tokens=14, **GREEDY)[0] for prompt in prompts]
        assert outcome(alone) == outcome(expected)
        sampling = regraft.Sampling(num_return_sequences=3, temperature=1.0, seed=1, max_new_tokens=9, logprobs=True)
        for sample in engine.generate(prompts[:1], sampling):
            assert deviation(model, prompts[0], sample, greedy=False) < TOLERANCE


@pytest.mark.parametrize("family", ["tokens", "groups", "compressed", "key bias", "relative bias"])
def test_bfloat16_is_as_near_to_float32_as_the_models_own_code(family):
    narrow, tokens = copy.deepcopy(model_of(family)).bfloat16(), distinct(60)
    exact = scores_of(copy.deepcopy(narrow).float(), tokens)
    with paged(narrow) as engine:
        ours = torch.tensor(engine.score(tokens).logprobs)
    assert (ours - exact).abs().mean() < 2 * (scores_of(narrow, tokens) - exact).abs().mean()


@pytest.mark.parametrize("family", ["tokens", "groups", "blocks"])
def test_a_decode_step_reads_no_key_past_the_budget(family, monkeypatch):
    """Every entry that a step has not chosen is NaN while it runs."""
    monkeypatch.setattr(Executor, "replay_for", lambda *args, **kwargs: None)
    read = []

    def spoiled(operation, execute, inputs):
        if not isinstance(operation, SparseAttention) or len(inputs[0]) > 1:
            return execute(*inputs)
        pages, chosen = operation.pages, inputs[1][0].long()
        entries = (chosen[..., None] * operation.block + torch.arange(operation.block)).flatten(1)
        rows, kept = pages.data.unflatten(1, (pages.page_size, pages.heads, -1)), pages.data.clone()
        pages.data.fill_(torch.nan)
        for head in range(pages.heads):
            own = entries[head % len(entries)]
            own = own[(own >= 0) & (own <= pages.batch.segments[0].position)]
            where = pages.batch.page_tables[pages.group, 0, own // pages.page_size].long(), own % pages.page_size, head
            rows[where] = kept.view(rows.shape)[where]
            read[-1] = max(read[-1], len(own))
        out = execute(*inputs)
        pages.data.copy_(kept)
        return out

    with paged(model_of(family), cache_tokens=256) as engine:
        for length in (4, 40, 200):
            read.append(0)
            token = recorder.set(spoiled)
            try:
                assert_matches(engine, model_of(family), [ids(length)], new_tokens=5)
            finally:
                recorder.reset(token)
    assert 0 < read[0] <= read[1] == read[2] <= 12


def test_a_latent_is_stored_once():
    model = tiny_model("deepseek_v3")
    config = model.config
    with paged(model) as engine:
        (pool,) = engine._loop.stepper.executor.storage.page_pools
    assert pool.shape[1] == 16 * config.num_hidden_layers * (config.kv_lora_rank + config.qk_rope_head_dim) * 4


def test_an_indexer_that_scores_in_another_way_falls_back_though_its_budget_is_large():
    model = tiny_model("deepseek_v32", index_topk=2048)
    with paged(model) as engine:
        assert_matches(engine, model)
    model.model.layers[-1].self_attn.indexer.softmax_scale *= -1
    with either_mode(model) as engine:
        assert "multiplies its scores by -" in engine.report.reason


def test_a_wrong_choice_is_found_though_the_budget_is_large(monkeypatch):
    best = Scores.best
    monkeypatch.setattr(Scores, "best", lambda self, *args: best(replace(self, queries=-self.queries), *args))
    with either_mode(tiny_model("deepseek_v32", index_topk=2048)) as engine:
        assert "when keys are far" in engine.report.reason


def test_a_hook_on_an_indexer_sees_the_models_own_indices():
    model, seen = tiny_model("deepseek_v32"), []
    model.model.layers[0].self_attn.indexer.register_forward_hook(lambda module, args, out: seen.append(out))
    with either_mode(model) as engine:
        seen.clear()
        ours = engine.score(ids(30)).logprobs
    assert gap(ours, scores_of(model, ids(30))) < TOLERANCE
    assert torch.equal(seen[0], seen[-1])
    assert len(seen) == 2
