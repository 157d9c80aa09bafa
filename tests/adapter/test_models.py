"""Features of models that an engine can lose without any error."""

import copy

import pytest
import torch
from torch import nn

import regraft
from regraft.kernels.cpu import levels
from tests.engine.harness import (
    assert_feature_matters,
    assert_matches,
    assert_scores_match,
    either_mode,
    gap,
    ids,
    paged,
    scores_of,
    shared_model,
)
from tests.zoo import tiny_model

WIDE = 400  # a window that no test reaches


@pytest.mark.parametrize(
    ("model_type", "field", "on", "off"),
    [
        ("granite", "logits_scaling", 6.0, 1.0),
        ("cohere", "logit_scale", 0.7, 1.0),
        ("gemma2", "final_logit_softcapping", 1.0, None),
        ("gemma2", "attn_logit_softcapping", 0.5, None),
        ("qwen2_moe", "sliding_window", 8, WIDE),
        ("phimoe", "sliding_window", 8, WIDE),
        ("llama4_text", "attention_chunk_size", 8, WIDE),
        ("llama4_text", "attn_temperature_tuning", True, False),
    ],
)
def test_a_setting_of_the_config_is_obeyed(model_type, field, on, off):
    model = tiny_model(model_type, **{field: on})
    assert_feature_matters(model, tiny_model(model_type, **{field: off}))
    engine = paged(model, max_batch_tokens=11)
    assert_matches(engine, model)
    assert_scores_match(engine, model, ids(30))


def test_sinks():
    model, without = tiny_model("gpt_oss"), tiny_model("gpt_oss")
    for layer, plain in zip(model.model.layers, without.model.layers, strict=True):
        layer.self_attn.sinks.data.normal_(0, 3, generator=torch.Generator().manual_seed(0))
        plain.self_attn.sinks.data.fill_(-1e4)
    assert_feature_matters(model, without)
    engine = paged(model)
    assert_matches(engine, model)
    assert_scores_match(engine, model, ids(30))


def test_subclasses_keep_their_behaviour():
    class Shifted(nn.Embedding):
        def forward(self, input):
            return super().forward(input) + 0.25

    class Doubled(nn.Linear):
        def forward(self, input):
            return 2 * super().forward(input)

    model = tiny_model("llama")
    model.model.embed_tokens.__class__ = Shifted
    assert_feature_matters(model, shared_model("llama"))
    model.model.layers[1].mlp.up_proj.__class__ = Doubled
    engine = paged(model)
    assert_matches(engine, model)
    assert engine.report.left.keys() == {"Shifted", "Doubled"}


def test_edits_to_a_live_model_are_kept():
    model, unedited = (tiny_model("llama", num_hidden_layers=4) for _ in range(2))
    model.model.layers[0].self_attn.scaling = 0.9
    model.model.layers[1].mlp.act_fn = nn.Tanh()
    model.model.layers[3] = model.model.layers[2]
    assert_feature_matters(model, unedited)
    assert_matches(paged(model), model)


def test_models_with_no_plan_or_an_invented_style():
    assert_matches(engine := paged(shared_model("gpt2")), shared_model("gpt2"))
    assert engine.report.replaced["ReplicatedLinear"] == 17
    model = tiny_model("llama")
    model._tp_plan = model._tp_plan | {"model.layers.*.mlp.up_proj": "invented"}
    assert_matches(engine := paged(model), model)
    assert engine.report.replaced["ReplicatedLinear"] == len(model.model.layers)


@pytest.mark.parametrize("chunk", [3, 8, 64])
def test_prompts_around_the_edge_of_a_window(chunk):
    model = shared_model("gemma3_text")
    assert_feature_matters(model, tiny_model("gemma3_text", sliding_window=WIDE))
    assert_matches(paged(model, max_batch_tokens=chunk), model, [ids(length) for length in (1, 7, 8, 9, 17)], 30)


def test_cache_shapes_that_differ_by_layer():
    engine = paged(model := shared_model("gemma4_text"), max_batch_tokens=11)
    assert_matches(engine, model)
    specs = engine._loop.stepper.prepared.model.specs.paged
    assert [spec.key_dim for spec in specs] == [16, 32]  # the other two layers share these


def test_latent_attention_caches_the_latent():
    engine = paged(model := shared_model("deepseek_v3"), max_batch_tokens=11)
    assert_matches(engine, model)
    latent, rotary = model.config.kv_lora_rank, model.config.qk_rope_head_dim
    specs = engine._loop.stepper.prepared.model.specs.paged
    assert [(spec.heads, spec.key_dim, spec.value_dim) for spec in specs] == [(1, latent + rotary, latent)] * 4


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [("mixtral", {"intermediate_size": 30, "hidden_act": "gelu"}), ("qwen2_moe", {"moe_intermediate_size": 30})],
    ids=["gelu", "shared experts"],
)
def test_experts_of_an_odd_width(model_type, overrides):
    engine = paged(model := tiny_model(model_type, **overrides))
    assert engine.report.replaced["GroupedExperts"] >= 3
    model.set_experts_implementation("eager")  # PyTorch's grouped product refuses this width
    for length in (1, 7, 300):
        assert_matches(engine, model, [ids(length)], 2)


def test_all_tokens_sent_to_one_expert():
    model = tiny_model("deepseek_v3", num_experts_per_tok=1)
    for layer in model.model.layers[1:]:
        layer.mlp.gate.e_score_correction_bias[5] = 100
    assert_feature_matters(model, tiny_model("deepseek_v3", num_experts_per_tok=1))
    assert_matches(paged(model), model, [ids(1), ids(300)], 2)


@pytest.mark.parametrize("model_type", ["jamba", "mamba2", "bamba"])
def test_recurrent_state_is_carried_across_chunks(model_type):
    model = shared_model(model_type)
    for chunk in (1, 2, 3, 5, 16):
        assert_matches(paged(model, max_batch_tokens=chunk), model, [ids(37), ids(13)], 3)


def test_layers_offloaded_by_accelerate(tmp_path):
    from accelerate import dispatch_model

    reference = shared_model("llama")
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    places |= {f"model.layers.{layer}": "disk" if layer % 2 else "cpu" for layer in range(4)}
    model = dispatch_model(copy.deepcopy(reference), places, offload_dir=tmp_path).train()
    engine = either_mode(model)
    stepper = engine._loop.stepper
    for _ in range(2):
        assert_matches(engine, reference)
    assert "offloaded" in engine.report.reason
    assert engine._loop.stepper is stepper  # weights that move in and out are no change
    assert all(module.training for module in model.modules())


def test_weights_replaced_by_torchao():
    quantization = pytest.importorskip("torchao.quantization")
    model = tiny_model("llama")
    skipped = model.model.layers[0].mlp.up_proj
    wanted = lambda module, name: isinstance(module, nn.Linear) and module is not skipped  # noqa: E731
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(), wanted)
    assert_feature_matters(model, shared_model("llama"))
    assert_matches(engine := either_mode(model), model)
    assert "Linear" in engine.report.left


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("model_type", ["gemma3_text", "mamba"])
def test_narrow_dtypes_are_as_close_as_in_transformers(model_type, dtype, tmp_path):
    shared_model(model_type).save_pretrained(tmp_path)
    engine, tokens = regraft.load(tmp_path, dtype=dtype, strict=True, max_batch_tokens=50), ids(120)
    stock = type(shared_model(model_type)).from_pretrained(tmp_path, dtype=dtype, attn_implementation="eager")
    exact = scores_of(shared_model(model_type), tokens)
    error = (torch.tensor(engine.score(tokens).logprobs) - exact).abs().mean()
    assert 0 < error < 1.5 * (scores_of(stock, tokens) - exact).abs().mean()
    assert engine.report.replayed or not levels.available()


def test_an_overflow_in_float16_is_an_error_that_suggests_bfloat16():
    model = tiny_model("gemma3_text")
    for layer in model.model.layers:
        layer.post_feedforward_layernorm.weight.data.fill_(3e4)
    assert scores_of(model, ids(9)).isfinite().all()
    assert scores_of(model.half(), ids(9)).isnan().any()
    engine = either_mode(model)
    for call in (engine.generate, engine.score, lambda prompt: engine.embed(prompt, "mean")):
        with pytest.raises(FloatingPointError, match="bfloat16"):
            call(ids(9))


@pytest.mark.parametrize("level", levels.available())
@pytest.mark.parametrize("model_type", ["gpt_oss", "jamba"])
def test_every_cpu_level(model_type, level, monkeypatch):
    monkeypatch.setenv(levels.SETTING, level)
    engine = paged(model := shared_model(model_type), backend="cpu", max_batch_tokens=11)
    assert (engine.report.kernels, engine.report.replayed) == (f"native {level}", True)
    assert_matches(engine, model)


def test_load_serves_what_was_saved_and_its_model_still_runs(tmp_path):
    (model := shared_model("granitemoe")).save_pretrained(tmp_path)
    engine = regraft.load(tmp_path, strict=True)
    assert_matches(engine, model)
    assert gap(scores_of(engine.model, ids(9)), scores_of(model, ids(9))) < 1e-4
    engine.refresh()
    assert_matches(engine, model)
    assert engine.report.replayed or not levels.available()
