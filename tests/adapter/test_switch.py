"""`attn_implementation="regraft"` on stock transformers, against eager attention."""

import copy
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from regraft.adapter import switch
from regraft.errors import UnsupportedModelError
from tests.conform import TOLERANCE
from tests.zoo import VOCAB, tiny_config, tiny_model

IDS = torch.randint(3, VOCAB - 16, (2, 13), generator=torch.Generator().manual_seed(0))
LEFT = (torch.arange(13) >= torch.tensor([[0], [5]])).long()
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def kernel(monkeypatch):
    spy = mock.Mock(wraps=switch.plain_attention)
    monkeypatch.setattr(switch, "plain_attention", spy)
    return spy


def switched(eager):
    model = copy.deepcopy(eager)
    model.set_attn_implementation("regraft")
    assert model.config._attn_implementation == "regraft"
    return model


def built_with_the_name(eager):
    config = copy.deepcopy(eager.config)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="regraft").eval()
    model.load_state_dict(eager.state_dict())
    return model


def assert_match(logits, expected):
    torch.testing.assert_close(logits.log_softmax(-1), expected.log_softmax(-1), rtol=0, atol=TOLERANCE)


def generated(model, *inputs, **options):
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, **options}
    return torch.stack(model.generate(*inputs, return_dict_in_generate=True, **options).logits)


@pytest.fixture(scope="module")
def llamas():
    eager = tiny_model("llama")
    return switched(eager), eager


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("llama", {}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("gemma2", {"attn_logit_softcapping": 0.5}),
        ("gpt_oss", {}),  # sinks
        ("qwen2_moe", {}),  # a window that is only in the mask
        ("llama4_text", {}),  # chunks
        ("gemma4_text", {}),  # slices its masks
        ("deepseek_v3", {}),  # keys and values differ in width
        ("deepseek_v32", {}),  # builds a mask from top-k indices
        ("doge", {}),  # adds to its mask
        ("falcon", {"alibi": True}),
        ("inkling_text", {}),  # a position bias
        ("recurrent_gemma", {}),  # padding reaches its state
    ],
)
def test_generate_matches_eager(model_type, overrides, kernel):
    eager = tiny_model(model_type, **overrides)
    model = built_with_the_name(eager)
    assert_match(generated(model, IDS, attention_mask=LEFT), generated(eager, IDS, attention_mask=LEFT))
    assert_match(generated(model, IDS[:1, :6]), generated(eager, IDS[:1, :6]))
    assert kernel.called


@pytest.mark.parametrize("model_type", ["bloom", "xglm", "mpt", "gpt_neox_japanese", "gpt_neo", "git"])
def test_a_model_that_ignores_the_name_keeps_its_mask(model_type):
    eager = tiny_model(model_type)
    model = built_with_the_name(eager)
    for mask in (None, LEFT, LEFT.flip(1)):
        assert torch.equal(model(IDS, attention_mask=mask).logits, eager(IDS, attention_mask=mask).logits)
    with torch.inference_mode():
        assert torch.equal(generated(model, IDS), generated(eager, IDS))


def test_a_part_that_picks_its_attention_from_a_table_stays_eager(kernel):
    vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "mlp_dim": 16}
    vision |= {"output_channels": 16, "num_pos_feats": 8, "initializer_range": 0.2}
    prompts, decoder = {"hidden_size": 16, "image_size": 32}, {"hidden_size": 16, "mlp_dim": 16}
    inputs = {"pixel_values": torch.linspace(-1, 1, 3072).view(1, 3, 32, 32), "input_points": torch.ones(1, 1, 1, 2)}
    masks = []
    for name in ("regraft", "eager"):
        torch.manual_seed(0)
        config = transformers.SamConfig(
            vision_config=vision, prompt_encoder_config=prompts, mask_decoder_config=decoder
        )
        masks.append(AutoModel.from_config(config, attn_implementation=name).eval()(**inputs).pred_masks)
    torch.testing.assert_close(*(each / masks[1].abs().max() for each in masks))
    assert kernel.called  # by its decoder


@pytest.mark.parametrize("mask", [None, LEFT, LEFT.flip(1)], ids=["none", "left", "right"])
def test_padding_and_a_changed_last_token(llamas, mask):
    model, eager = llamas
    logits = model(IDS, attention_mask=mask).logits
    assert_match(logits, eager(IDS, attention_mask=mask).logits)
    changed = model(torch.cat([IDS[:, :-1], IDS[:, -1:] + 1], 1), attention_mask=mask).logits
    real = torch.ones_like(LEFT).bool() if mask is None else mask.bool()
    assert torch.equal(changed[:, :-1][real[:, :-1]], logits[:, :-1][real[:, :-1]])
    assert not torch.allclose(changed[0, -1], logits[0, -1])


@pytest.mark.parametrize("shape", [(2, 1, 13, 13), (1, 4, 13, 13)])
def test_4d_masks(llamas, shape):
    model, eager = llamas
    visible = (torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.5) | torch.eye(13).bool()
    additive = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
    expected = eager(IDS, attention_mask=additive).logits
    for mask in (visible, additive, torch.where(visible, 0.0, -torch.inf)):
        assert_match(model(IDS, attention_mask=mask).logits, expected)


def test_packed_positions(llamas):
    model, eager = llamas
    positions = torch.cat([torch.arange(6), torch.arange(7)])[None]
    assert_match(model(IDS[:1], position_ids=positions, use_cache=False).logits[:, 6:], eager(IDS[:1, 6:]).logits)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("chunks", [(9, 4), (1, 1, 11)])
def test_new_tokens_on_a_warm_cache(llamas, static, chunks):
    model, eager = llamas
    cache = transformers.StaticCache(model.config, 32) if static else transformers.DynamicCache(config=model.config)
    logits = torch.cat([model(chunk, cache=cache).logits for chunk in IDS.split(chunks, 1)], 1)
    assert_match(logits, eager(IDS).logits)


@pytest.mark.parametrize("options", [{"cache_implementation": "static"}, {"num_beams": 2}])
def test_generate_options(options):
    eager = tiny_model("gemma3_text")
    for mask in (torch.ones_like(LEFT), LEFT):
        expected = generated(eager, IDS, attention_mask=mask, **options)
        assert_match(generated(switched(eager), IDS, attention_mask=mask, **options), expected)


def test_a_causal_prompt_needs_no_mask(llamas, kernel):
    llamas[0](IDS)
    assert {(call.args[3], call.args[5]) for call in kernel.call_args_list} == {(None, True)}


def test_a_mask_that_the_model_writes_to(llamas):
    model, eager = llamas

    def hide_a_key(module, inputs, keywords):
        keywords["attention_mask"][:, :, 3:, 2] = torch.finfo(torch.float32).min

    hooks = [each.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True) for each in llamas]
    with hooks[0], hooks[1]:
        logits, expected = model(IDS[:1]).logits, eager(IDS[:1]).logits
    assert_match(logits, expected)
    assert not torch.allclose(logits, model(IDS[:1]).logits, atol=0.01)


def test_a_decoder_made_bidirectional():
    eager = tiny_model("stablelm", is_causal=False)
    assert_match(switched(eager)(IDS).logits, eager(IDS).logits)


@pytest.mark.parametrize("mask", [None, LEFT.flip(1)])
@pytest.mark.parametrize("model_type", ["bart", "t5"])
def test_bidirectional_and_cross_attention(model_type, mask, kernel):
    sizes = {"d_model": 32, "vocab_size": VOCAB, "decoder_start_token_id": 0}
    if model_type == "bart":
        sizes |= {
            "encoder_layers": 2,
            "decoder_layers": 2,
            "encoder_ffn_dim": 48,
            "decoder_ffn_dim": 48,
            "init_std": 0.3,
        }
    else:
        sizes |= {"num_layers": 2, "d_ff": 48, "d_kv": 8}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    eager = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager").eval()
    model = switched(eager)
    inputs = {"input_ids": IDS, "attention_mask": mask, "decoder_input_ids": IDS[:, :5]}
    assert_match(model(**inputs).logits, eager(**inputs).logits)
    assert_match(generated(model, IDS, attention_mask=mask), generated(eager, IDS, attention_mask=mask))
    assert kernel.called


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes_are_as_close_as_eager(llamas, dtype):
    expected = llamas[1](IDS, attention_mask=LEFT.flip(1)).logits
    logits = [copy.deepcopy(each).to(dtype)(IDS, attention_mask=LEFT.flip(1)).logits for each in llamas]
    ours, eagers = ((each - expected).abs().mean() for each in logits)
    assert logits[0].dtype == dtype
    assert ours < 1.2 * eagers + 1e-5


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt_oss"])
def test_gradients(model_type, checkpointing):
    eager = tiny_model(model_type).train()
    model = switched(eager)
    if checkpointing:
        model.activation_checkpointing_enable()
    with torch.enable_grad():
        for each in (model, eager):
            for mask in (None, LEFT.flip(1)):
                each(IDS, attention_mask=mask, labels=IDS, use_cache=False).loss.backward()
    gradients = [{name: weight.grad for name, weight in each.named_parameters()} for each in (model, eager)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_dropout_draws_what_eager_draws():
    eager = tiny_model("llama", attention_dropout=0.5).train()
    model, logits = switched(eager), []
    for each in (model, eager):
        torch.manual_seed(0)
        logits.append(each(IDS).logits)
    assert_match(*logits)
    assert not torch.allclose(model.eval()(IDS).logits, logits[0], atol=0.1)


def test_compiles_to_one_graph():
    eager = tiny_model("llama", num_hidden_layers=1)
    compiled = torch.compile(switched(eager), backend="eager", fullgraph=True)
    assert_match(compiled(IDS, attention_mask=LEFT).logits, eager(IDS, attention_mask=LEFT).logits)


def test_attention_weights_on_request(llamas):
    torch.testing.assert_close(*(each(IDS, output_attentions=True).attentions for each in llamas))


def test_keywords_that_were_meant_for_the_model_are_ignored(llamas, kernel):
    model, eager = llamas
    assert_match(model(IDS, token_type_ids=LEFT).logits, eager(IDS).logits)
    assert kernel.called


def test_an_argument_that_only_eager_knows_goes_to_eager():
    eager = tiny_model("inkling2_text")
    switch._eager_if_needed.cache_clear()
    with pytest.warns(UserWarning, match="keeps its eager attention, because it uses sinks"):
        assert_match(switched(eager)(IDS).logits, eager(IDS).logits)


def test_an_argument_that_stands_in_for_the_mask_is_refused():
    model = AutoModelForCausalLM.from_config(tiny_config("minimax_m3_vl_text"), attn_implementation="regraft")
    with pytest.raises(UnsupportedModelError, match="block_indices"):
        model(IDS)


class OwnAttention(nn.Module):
    is_causal = True

    def forward(self, query, key, **keywords):
        return ALL_ATTENTION_FUNCTIONS["regraft"](self, query, key, key, None, **keywords)[0]


def test_other_code_may_count_on_the_causal_flag():
    x = torch.randn(1, 2, 5, 8, generator=torch.Generator().manual_seed(0))
    expected = nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True).transpose(1, 2)
    torch.testing.assert_close(OwnAttention()(x, x), expected)
    torch.testing.assert_close(OwnAttention()(x[:, :, -1:], x), expected[:, -1:])
    for query, keywords in ((x[:, :, -2:], {}), (x, {"sliding_window": 3})):
        with pytest.raises(UnsupportedModelError, match="passes no mask"):
            OwnAttention()(query, x, **keywords)
    with pytest.raises(UnsupportedModelError, match="OwnAttention passes tilt"):
        OwnAttention()(x, x, tilt=2.0)


def pretrained(auto, name):
    eager = auto.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    return auto.from_pretrained(name, dtype=torch.float32, attn_implementation="regraft"), eager


TEXTS = ["The capital of France is", "It was the best of times, it was the worst of times, it was the age of"]


@pytest.mark.checkpoint
@pytest.mark.parametrize("name", [SMOLLM, "openai-community/gpt2"])
def test_published_language_models(name):
    models = pretrained(AutoModelForCausalLM, name)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    assert_match(*(generated(each, **tokenizer(TEXTS, padding=True, return_tensors="pt")) for each in models))
    pipelines = (transformers.pipeline("text-generation", each, tokenizer=tokenizer) for each in models)
    ours, eagers = (each(TEXTS[0], max_new_tokens=3, do_sample=False) for each in pipelines)
    assert ours == eagers


@pytest.mark.checkpoint
def test_minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    inputs = AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    states = (each(**inputs).last_hidden_state for each in pretrained(AutoModel, name))
    torch.testing.assert_close(*states, rtol=0, atol=1e-4)


@pytest.mark.checkpoint
def test_whisper():
    name = "openai/whisper-tiny"
    chirp = torch.linspace(0, 100, 16000).square().sin().numpy()
    audio = transformers.AutoFeatureExtractor.from_pretrained(name)(chirp, sampling_rate=16000, return_tensors="pt")
    models = pretrained(transformers.AutoModelForSpeechSeq2Seq, name)
    assert_match(*(generated(each, **audio, language="en") for each in models))
