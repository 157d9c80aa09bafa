"""A loaded model is the model that was saved."""

import json
import subprocess
import sys
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from regraft.adapter.checkpoint.files import Checkpoint
from regraft.adapter.checkpoint.tokenizer import load_tokenizer
from regraft.errors import CheckpointError, UnsupportedModelError
from tests.adapter.test_checkpoint import IDS, edit_config, edit_tensors, load
from tests.zoo import tiny_config, tiny_model

MODEL_TYPES = "llama gpt2 gptj gemma3_text granitemoe mixtral gpt_oss deepseek_v3 jamba falcon_h1 xglm youtu mllama"
ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 2, "vocab_size": 64}

CUSTOM_CODE = """
import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput


class OwnConfig(PreTrainedConfig):
    model_type = "own"
    vocab_size: int = 64
    hidden_size: int = 16


class OwnForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed = nn.Embedding(config.vocab_size, config.hidden_size)
        self.qkv = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.head = nn.Linear(config.hidden_size, config.vocab_size)
        self.register_buffer("future", torch.ones(32, 32).triu(1).bool(), persistent=False)
        self.slopes = torch.arange(32) / 10
        self.post_init()

    def forward(self, input_ids, **kwargs):
        length = input_ids.shape[1]
        q, k, v = self.qkv(self.embed(input_ids)).chunk(3, -1)
        scores = (q @ k.mT + self.slopes[:length]).masked_fill(self.future[:length, :length], -torch.inf)
        return CausalLMOutput(logits=self.head(scores.softmax(-1) @ v))
"""


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def reload(model, folder, **options):
    model.eval().save_pretrained(folder)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The config of")
        loaded = load(folder, **options)
    loaded.set_attn_implementation(model.config._attn_implementation)
    return loaded


@pytest.mark.parametrize("model_type", MODEL_TYPES.split())
def test_logits_are_identical(model_type, tmp_path):
    model = tiny_model(model_type)
    loaded = reload(model, tmp_path)
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)
    assert not any(module.training for module in loaded.modules())
    parameters = list(loaded.parameters())
    assert len({each.data_ptr() for each in parameters}) == len(list(model.parameters()))
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in parameters)


@pytest.mark.parametrize(
    ("model_type", "name"),
    [("gemma3", "Gemma3"), ("qwen3_5", "Qwen3_5"), ("llama4", "Llama4"), ("llava", "Llava"), ("mistral3", "Mistral3")],
)
def test_a_multimodal_checkpoint_serves_text(model_type, name, tmp_path):
    config = tiny_config(model_type)
    config.vision_config.depth = 1
    model = getattr(transformers, f"{name}ForConditionalGeneration")(config)
    assert torch.equal(reload(model, tmp_path)(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("named", [None, ["LlamaModel"], ["LlamaForSequenceClassification"], ["OwnRewardModel"]])
def test_tensors_with_a_head_generate_whatever_the_config_names(named, tied, tmp_path):
    model = tiny_model("llama", num_hidden_layers=1, tie_word_embeddings=tied)
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=named)
    torch.testing.assert_close(load(tmp_path)(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("named", [None, ["LlamaForCausalLM"]])
@pytest.mark.parametrize("name", ["LlamaModel", "LlamaForSequenceClassification"])
def test_tensors_with_no_head_embed_whatever_the_config_names(name, named, tmp_path):
    model = getattr(transformers, name)(tiny_config("llama", num_hidden_layers=1)).eval()
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=named)
    torch.testing.assert_close(load(tmp_path)(IDS).last_hidden_state, model.base_model(IDS).last_hidden_state)


def test_a_lost_head_is_still_an_error(tmp_path):
    tiny_model("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    edit_tensors(tmp_path, {"lm_head.weight": None})
    with pytest.raises(CheckpointError, match=r"lacks lm_head\.weight"):
        load(tmp_path)


@pytest.mark.parametrize("saved", ["without towers", "as a language model"])
def test_a_multimodal_config_with_only_the_language_models_tensors(saved, tmp_path):
    model = tiny_model("gemma3")
    model.save_pretrained(tmp_path)
    if saved == "without towers":
        edit_tensors(
            tmp_path, {key: None for key in load_file(tmp_path / "model.safetensors") if "language" not in key}
        )
    else:
        tensors = {f"model.{key}": each for key, each in model.model.language_model.state_dict().items()}
        save_file(tensors, tmp_path / "model.safetensors")
    torch.testing.assert_close(load(tmp_path)(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0)


def test_a_model_with_no_head(tmp_path):
    model = tiny_model("qwen3").model
    assert torch.equal(reload(model, tmp_path)(IDS).last_hidden_state, model(IDS).last_hidden_state)


@pytest.mark.parametrize("name", ["BertModel", "BertForMaskedLM", "RobertaForQuestionAnswering"])
def test_an_encoder_loads_without_a_head_that_the_engine_cannot_use(name, tmp_path):
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(vocab_size=64, **ENCODER))
    loaded = reload(model, tmp_path)
    assert type(loaded) is type(model.base_model)
    assert torch.equal(loaded(IDS).last_hidden_state, model.base_model(IDS).last_hidden_state)


def test_an_encoder_decoder_and_its_encoder_alone(tmp_path):
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**T5))
    loaded = reload(model, tmp_path / "both")
    assert torch.equal(loaded(IDS, decoder_input_ids=IDS).logits, model(IDS, decoder_input_ids=IDS).logits)
    model = transformers.T5EncoderModel(transformers.T5Config(**T5))
    assert torch.equal(reload(model, tmp_path / "encoder")(IDS).last_hidden_state, model(IDS).last_hidden_state)


@pytest.mark.parametrize(
    "name",
    [
        "ViTModel",
        "CLIPModel",
        "Wav2Vec2ForCTC",
        "WhisperModel",
        "WhisperForAudioClassification",
        "VitsModel",
        "SpeechT5ForTextToSpeech",
        "DiaForConditionalGeneration",
    ],
)
def test_other_vision_and_audio_models_are_sent_to_the_switch(name, tmp_path):
    getattr(transformers, name).config_class(architectures=[name]).save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModelError, match='attn_implementation="regraft"'):
        load(tmp_path)


def test_custom_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_model.py").write_text(CUSTOM_CODE)
    import own_model

    model = own_model.OwnForCausalLM(own_model.OwnConfig())
    model.save_pretrained(tmp_path)
    edit_config(
        tmp_path, auto_map={"AutoConfig": "own_model.OwnConfig", "AutoModelForCausalLM": "own_model.OwnForCausalLM"}
    )
    with pytest.raises(UnsupportedModelError, match="trust_remote_code=True"):
        load(tmp_path)
    assert not (tmp_path / "modules").exists()
    assert torch.equal(load(tmp_path, trust_remote_code=True)(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, torch.bfloat16),
        ({"auto_float32": True}, torch.float32),
        ({"dtype": "float16", "auto_float32": True}, torch.float16),
        ({"dtype": torch.float32}, torch.float32),
    ],
)
def test_dtypes_follow_from_pretrained(options, expected, tmp_path):
    model = tiny_model("deepseek_v3").bfloat16()
    loaded = reload(model, tmp_path, **options)
    stock = type(model).from_pretrained(tmp_path, dtype=expected)
    assert loaded.dtype == expected
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(dict(loaded.named_buffers()), dict(stock.named_buffers()), rtol=0, atol=0)


def test_the_dtype_comes_from_the_tensors_if_the_config_has_none(tmp_path):
    tiny_model("llama").half().save_pretrained(tmp_path)
    edit_config(tmp_path, dtype=None)
    assert load(tmp_path).dtype == torch.float16
    with pytest.raises(ValueError, match="bfloat16"):
        load(tmp_path, dtype="int8")


def test_a_head_that_differs_from_the_embedding_is_kept(tmp_path):
    tiny_model("llama", tie_word_embeddings=True).save_pretrained(tmp_path)
    edit_tensors(tmp_path, {"lm_head.weight": torch.ones(512, 64)})
    loaded = load(tmp_path)
    assert loaded.lm_head.weight.eq(1).all()
    assert not loaded.model.embed_tokens.weight.eq(1).any()


def test_global_state_is_left_alone(tmp_path):
    tiny_model("jamba").save_pretrained(tmp_path)
    state = torch.get_rng_state()
    load(tmp_path, dtype="bfloat16")
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_default_dtype() == torch.float32


def test_generation_settings_come_from_either_file(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    settings = {"eos_token_id": [4, 5], "do_sample": True, "top_k": 7}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    assert load(tmp_path).generation_config.to_dict().items() >= settings.items()
    assert load(tmp_path, config_overrides={"eos_token_id": 9}).generation_config.eos_token_id == 9
    (tmp_path / "generation_config.json").unlink()
    edit_config(tmp_path, **settings)
    assert load(tmp_path).generation_config.to_dict().items() >= settings.items()


@pytest.mark.parametrize(("field", "kind"), [("rope_parameters", "rope_type"), ("rope_scaling", "type")])
def test_overrides_turn_yarn_on(field, kind, tmp_path):
    scaling = {"factor": 4.0, "original_max_position_embeddings": 32}
    model = tiny_model("llama", rope_parameters={"rope_theta": 500.0})
    expected = tiny_model("llama", rope_parameters={"rope_theta": 500.0, "rope_type": "yarn", **scaling})(IDS).logits
    loaded = reload(model, tmp_path, config_overrides={field: {kind: "yarn", **scaling}})
    assert torch.equal(loaded(IDS).logits, expected)
    assert not torch.allclose(model(IDS).logits, expected, atol=0.1)


def test_overrides_reach_the_full_layers_of_the_text_model(tmp_path):
    overrides = {"rope_scaling": {"type": "yarn", "factor": 4.0}, "sliding_window": 5}
    text = reload(tiny_model("gemma3"), tmp_path, config_overrides=overrides).config.get_text_config()
    kinds = {layer: rope["rope_type"] for layer, rope in text.rope_parameters.items()}
    assert kinds == {"full_attention": "yarn", "sliding_attention": "default"}
    assert text.sliding_window == 5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"hiden_size": 3}, "Did you mean 'hidden_size'"),
        ({"hidden_size": "wide"}, "cannot set hidden_size"),
        ({"rope_scaling": "yarn"}, "as a dict"),
        ({"rope_scaling": {"type": "yarm"}}, "yarm.*yarn"),
        ({"rope_scaling": {"type": "yarn"}}, "factor"),
        ({"rope_scaling": {"type": "yarn", "facter": 2.0}}, "Did you mean 'factor'"),
        ("rope_scaling", "must be a dict"),
    ],
)
def test_bad_overrides_are_named(overrides, message, tmp_path):
    tiny_config("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        load(tmp_path, config_overrides=overrides)


@pytest.mark.checkpoint
@pytest.mark.parametrize(
    ("name", "class_name"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "LlamaForCausalLM"),
        ("openai-community/gpt2", "GPT2LMHeadModel"),
        ("sentence-transformers/all-MiniLM-L6-v2", "BertModel"),
        ("google/flan-t5-small", "T5ForConditionalGeneration"),
    ],
)
def test_published_checkpoints_equal_from_pretrained(name, class_name):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The config of")
        loaded = load(name)
    stock = getattr(transformers, class_name).from_pretrained(name)
    assert type(loaded) is type(stock)
    inputs = dict(load_tokenizer(Checkpoint(name))("A café in 東京", return_tensors="pt"))
    assert inputs["input_ids"].tolist() == [transformers.AutoTokenizer.from_pretrained(name).encode("A café in 東京")]
    if stock.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = IDS
    torch.testing.assert_close(loaded(**inputs)[0], stock(**inputs)[0])
    if stock.can_generate():
        assert loaded.generation_config == stock.generation_config


@pytest.mark.checkpoint
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_loading_granite_peaks_near_its_weights():
    script = """
import pathlib, re, torch
from regraft.adapter.checkpoint.files import Checkpoint
from regraft.adapter.checkpoint.loading import load_model

def resident(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

idle = resident("VmRSS")
granite = Checkpoint("ibm-granite/granite-3.1-1b-a400m-instruct")
model = load_model(granite, dtype="bfloat16", device=torch.device("cpu"))
print((resident("VmHWM") - idle) / sum(each.nbytes for each in model.parameters()))
"""
    ratio = float(subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE).stdout)
    print(f"peak: {ratio:.3f} times the weights")
    assert 0.95 < ratio < 1.05
