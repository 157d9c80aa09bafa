"""Models that spell attention out run on the paged cache, and whatever the kernels would not follow falls back."""

import math

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from transformers.modeling_outputs import CausalLMOutput

import regraft
from tests.engine.harness import assert_feature_matters, assert_matches, either_mode, ids, paged, shared_model
from tests.zoo import VOCAB, _randomise, tiny_model

HEADS, DIM, LENGTH = 4, 8, 400


class SpeltConfig(transformers.PreTrainedConfig):
    model_type = "spelt"
    vocab_size, max_position_embeddings = VOCAB, LENGTH


class Layer(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.project = attend, nn.Linear(HEADS * DIM, 3 * HEADS * DIM)

    def forward(self, x):
        queries, keys, values = self.project(x).view(len(x), -1, 3, HEADS, DIM).permute(2, 0, 3, 1, 4)
        return x + self.attend(queries, keys, values).transpose(1, 2).flatten(2)


class Body(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.embed_tokens, self.layer = nn.Embedding(VOCAB, HEADS * DIM), Layer(attend)

    def forward(self, input_ids, **kwargs):
        return (self.layer(self.embed_tokens(input_ids)),)


class Spelt(transformers.PreTrainedModel, transformers.GenerationMixin):
    """As remote code is written: no interface, no cache, and masks of its own."""

    config_class = SpeltConfig

    def __init__(self, attend, **fields):
        super().__init__(SpeltConfig(**fields))
        self.model, self.lm_head = Body(attend), nn.Linear(HEADS * DIM, VOCAB)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            _randomise(self.eval())

    def forward(self, input_ids, **kwargs):
        return CausalLMOutput(logits=self.lm_head(self.model(input_ids)[0]))


def distances(queries):
    return torch.arange(queries.shape[2])[:, None] - torch.arange(queries.shape[2])


def plain(edit=lambda scores, far: scores, after=lambda weights: weights):
    def attend(q, k, v):
        scores = edit(q @ k.mT / math.sqrt(DIM), distances(q))
        return after(scores.masked_fill(distances(q) < 0, -torch.inf).softmax(-1)) @ v

    return attend


def in_place(q, k, v):
    scores = torch.einsum("bhqd,bhkd->bhqk", q, k)
    scores.mul_(0.2)
    scores += torch.full(scores.shape[-2:], -1e9).triu(1)
    return torch.einsum("bhqk,bhkd->bqhd", functional.softmax(scores, dim=-1), v).transpose(1, 2)


def fused_and_grouped(q, k, v):
    return functional.scaled_dot_product_attention(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True)


SLOPES = torch.tensor([0.3, 0.1, 0.0, 0.02])[:, None, None]
FOLLOWED = {
    "in place": (in_place, HEADS),
    "fused and grouped": (fused_and_grouped, 2),
    "a long window with ALiBi": (plain(lambda s, far: torch.where(far < 40, s - SLOPES * far, -1e4)), HEADS),
}
NOT_FOLLOWED = {
    "a cap": (plain(lambda s, far: s.clamp(max=200)), "does more to its scores"),
    "ALiBi that levels off": (plain(lambda s, far: s - SLOPES * far.clamp(max=50)), "does more to its scores"),
    "a scale by length": (plain(lambda s, far: s * max(1, len(far) / 100)), "does more to its scores"),
    "a window with a sink": (
        plain(lambda s, far: s.masked_fill((far > 50) & (torch.arange(len(far)) > 0), -1e9)),
        "its scores|neither causal",
    ),
    "pruned weights": (plain(after=lambda w: w * (w > 1e-9)), "does not call"),
    "another way when long": (plain(after=lambda w: w.tril() if w.size(-1) > 50 else w), "layer|tried on"),
    "a mask by content": (
        lambda q, k, v: plain(lambda s, far: s - 1e4 * (k[..., None, :, 0] > 99))(q, k, v),
        "depends",
    ),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_ways_to_spell_it(name):
    attend, cached_heads = FOLLOWED[name]
    engine = paged(model := Spelt(attend), max_batch_tokens=24)
    assert_matches(engine, model, [ids(1), ids(4), ids(70)])
    assert engine.report.replayed
    assert [spec.heads for spec in engine._loop.stepper.executor._model.specs.paged] == [cached_heads]


@pytest.mark.parametrize("name", NOT_FOLLOWED)
def test_what_a_short_text_hides_falls_back(name):
    attend, reason = NOT_FOLLOWED[name]
    with pytest.raises(regraft.UnsupportedModelError, match=reason):
        paged(Spelt(attend))


def test_a_mask_that_is_too_large_to_check_falls_back():
    with pytest.raises(regraft.UnsupportedModelError, match="too large to check"):
        paged(Spelt(plain(), max_position_embeddings=100_000))


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("gpt_neo", {"window_size": 100}),
        ("bloom", {"n_head": 12, "hidden_size": 48, "n_layer": 1}),  # as many heads as the probe has tokens
        ("mpt", {"n_heads": 6, "d_model": 48, "n_layers": 1, "attn_config": {"clip_qkv": 1.0, "softmax_scale": 0.2}}),
        ("gpt_neox_japanese", {"max_position_embeddings": 8192, "num_hidden_layers": 1}),  # adds scores to zeros
        ("falcon", {"alibi": True, "num_attention_heads": 16, "num_hidden_layers": 1}),  # rounded into stairs
    ],
)
def test_windows_and_slopes_far_past_the_probe(model_type, overrides):
    engine = paged(model := tiny_model(model_type, **overrides), max_batch_tokens=64)
    assert_matches(engine, model, [ids(2), ids(400)], 3)
    assert engine.report.replayed


def test_a_step_may_have_more_rows_than_the_models_mask():
    engine = paged(model := tiny_model("gpt_neo", max_position_embeddings=32))
    embeddings = [model.get_input_embeddings()(torch.tensor(ids(25, seed))).detach() for seed in range(3)]
    expected = assert_matches(engine, model, [ids(25, seed) for seed in range(3)], 2)
    actual = engine.generate(embeddings, max_new_tokens=2, temperature=0, progress=False)  # not replayed
    assert [each.token_ids for each in actual] == [each.token_ids for each in expected]


def test_hooks_on_masks_or_weights_are_heard():
    engine = either_mode(model := tiny_model("bloom", n_layer=1))
    block = model.transformer.h[0]

    def without_alibi(module, args, kwargs):
        return args, kwargs | {"alibi": kwargs["alibi"] * 0}

    hooks = {
        "paged": [lambda: block.register_forward_hook(lambda _, args, out: (out[0].roll(1, -1), *out[1:]))],
        "fallback": [
            lambda: block.register_forward_pre_hook(without_alibi, with_kwargs=True),
            lambda: block.self_attention.attention_dropout.register_forward_hook(lambda _, args, out: out * out),
        ],
    }
    for mode, register in ((mode, each) for mode, some in hooks.items() for each in some):
        with register(), pytest.warns(match="has a hook") if mode == "fallback" else torch.no_grad():
            assert_feature_matters(model, tiny_model("bloom", n_layer=1))
            assert_matches(engine, model)
            assert engine.report.mode == mode
        assert_matches(engine, model)


def test_a_new_mask_in_a_buffer_is_learnt():
    engine = paged(model := tiny_model("openai-gpt"))
    model.transformer.h[0].attn.bias.triu_(-19)
    assert_feature_matters(model, shared_model("openai-gpt"))
    assert_matches(engine, model)
