"""Adapters as they are published: beside the weights, with added tokens, under old names, or for a multimodal model."""

import copy
import json
import sys

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import regraft
from tests.adapter.test_lora import trained
from tests.conform import TOLERANCE, deviation
from tests.saved import save_checkpoint
from tests.zoo import VOCAB, tiny_config, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore")

PROMPT = list(range(10, 30))
ADDED = [*PROMPT, VOCAB, VOCAB + 2]
OPTIONS = {"max_new_tokens": 4, "logprobs": True}


def small(model_type="llama", **fields):
    return tiny_model(model_type, num_hidden_layers=1, **fields)


def gap(engine, reference, prompt=PROMPT, **fields):
    return deviation(reference, prompt, engine.generate(prompt, **OPTIONS, **fields))


def served(base, adapter):
    engine = regraft.load(base)
    engine.load_adapter(adapter, "a")
    return engine


def edit_settings(folder, **fields):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", peft.LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"], init_lora_weights=False)),
        ("llama", peft.LoraConfig(use_dora=True, init_lora_weights=False)),
        ("llama", peft.IA3Config(init_ia3_weights=False)),
        ("granitemoe", peft.LoraConfig(target_parameters=["experts.down_proj"], init_lora_weights=False)),
    ],
)
def test_an_adapter_beside_the_weights_is_part_of_the_model(model_type, config, tmp_path):
    model = small(model_type)
    model.save_pretrained(tmp_path)
    reference = peft.get_peft_model(copy.deepcopy(model), config)
    reference.save_pretrained(tmp_path)
    state, engine = torch.get_rng_state(), regraft.load(tmp_path, strict=True)
    assert torch.equal(torch.get_rng_state(), state)
    assert gap(engine, reference) < TOLERANCE < gap(engine, model)


@pytest.mark.parametrize(
    "config",
    [
        peft.AdaLoraConfig(target_modules=["v_proj"], total_step=10),
        peft.AdaLoraConfig(target_modules=["v_proj"], total_step=10, init_r=4, target_r=2),
        peft.VeraConfig(target_modules=["v_proj"], r=4),
    ],
    ids=["AdaLoRA", "pruned AdaLoRA", "VeRA"],
)
def test_methods_that_only_peft_loads(config, tmp_path):
    small().save_pretrained(tmp_path)
    tuned = peft.get_peft_model(small(), config)
    for parameter in filter(lambda each: each.requires_grad, tuned.parameters()):
        parameter.data.normal_(std=0.3)
    if getattr(config, "init_r", None) == 4:
        config.rank_pattern = {"model.layers.0.self_attn.v_proj.lora_E.default": [True, False, True, False]}
    tuned.save_pretrained(tmp_path)
    engine = regraft.load(tmp_path)
    assert gap(engine, peft.PeftModel.from_pretrained(small(), tmp_path)) < TOLERANCE < gap(engine, small())


def test_a_classifiers_adapter_embeds(tmp_path):
    small().save_pretrained(tmp_path)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    peft.get_peft_model(classifier, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).save_pretrained(
        tmp_path
    )
    expected = classifier.model(torch.tensor([PROMPT])).last_hidden_state[0]
    assert (regraft.load(tmp_path).embed(PROMPT, None)[0] - expected).abs().max() < TOLERANCE


def test_an_adapter_alone_brings_its_base_model_and_that_tokenizer(tmp_path):
    reference = trained(AutoModelForCausalLM.from_pretrained(save_checkpoint(tmp_path / "base")), tmp_path / "tuned")
    engine = regraft.load(tmp_path / "tuned")
    assert gap(engine, reference) < TOLERANCE
    assert engine.tokenizer.name_or_path == str(tmp_path / "base")
    with pytest.raises(regraft.UnsupportedModelError, match="already has PEFT"):
        engine.load_adapter(tmp_path / "tuned", "again")


def test_a_saved_adapter_that_cannot_apply_is_refused(tmp_path, monkeypatch):
    tiny_model("llama", num_hidden_layers=2).save_pretrained(tmp_path)
    trained(tiny_model("llama", num_hidden_layers=3), tmp_path)
    with pytest.raises(regraft.CheckpointError, match=r"nothing uses .*layers\.2"):
        regraft.load(tmp_path)
    trained(tiny_model("llama", num_hidden_layers=1), tmp_path)
    with pytest.raises(regraft.CheckpointError, match=r"lacks .*layers\.1"):
        regraft.load(tmp_path)
    peft.get_peft_model(small(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)).save_pretrained(
        tmp_path
    )
    with pytest.raises(regraft.UnsupportedModelError, match="PromptTuningConfig"):
        regraft.load(tmp_path)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(regraft.UnsupportedModelError, match="pip install peft"):
        regraft.load(tmp_path)


@pytest.mark.parametrize(
    ("config", "tied"),
    [
        ({}, False),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens", "q_proj"]}, True),
        ({"trainable_token_indices": [VOCAB + 2, 11, VOCAB]}, True),
    ],
)
def test_added_tokens(config, tied, tmp_path):
    small(tie_word_embeddings=tied).save_pretrained(tmp_path / "original")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "original")
    model.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    model.save_pretrained(tmp_path / "resized")
    model.get_input_embeddings().weight.data[VOCAB:] = 0.3 * torch.randn(3, 64)  # only the adapter has these rows
    reference = trained(model, tmp_path / "tuned", **config)
    if "trainable_token_indices" in config:
        reference.save_pretrained(tmp_path / "tuned", save_embedding_layers=True)
    assert gap(served(tmp_path / "resized", tmp_path / "tuned"), reference, ADDED, adapter="a") < TOLERANCE
    assert gap(regraft.load(tmp_path / "tuned"), reference, ADDED) < TOLERANCE


def test_another_vocabulary_cannot_be_chosen_by_request(tmp_path):
    trained(small(vocab_size=VOCAB + 3), tmp_path, modules_to_save=["embed_tokens", "lm_head"])
    with pytest.raises(regraft.CheckpointError, match=r"515 rows.*regraft\.load"):
        regraft.wrap(small()).load_adapter(tmp_path, "a")


def save_as_transformers_4(model, folder, wanted, **settings):
    """The keys of a checkpoint are transformers 4's names. Returns the model with the adapter merged under those."""
    model.save_pretrained(folder / "base")
    model.save_pretrained(folder / "merged")
    weights, factors = load_file(folder / "base/model.safetensors"), {}
    generator = torch.Generator().manual_seed(0)
    for key, weight in weights.items():
        if weight.ndim == 2 and wanted(name := key.removesuffix(".weight")):
            down, up = (
                0.1 * torch.randn(*shape, generator=generator) for shape in [(4, weight.shape[1]), (len(weight), 4)]
            )
            factors |= {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
            alpha = settings.get("alpha_pattern", {}).get(name.rpartition(".")[2], 8)
            weights[key] = weight + alpha / (2 if settings.get("use_rslora") else 4) * up @ down
    save_file(weights, folder / "merged/model.safetensors", {"format": "pt"})
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8} | settings))
    return type(model).from_pretrained(folder / "merged")


@pytest.mark.parametrize(
    ("model_type", "wanted", "settings"),
    [
        ("mixtral", lambda name: "layers" in name, {"alpha_pattern": {"w3": 3, "gate": 20}, "use_rslora": True}),
        ("deepseek_v3", lambda name: name.endswith(("experts.2.up_proj", "shared_experts.down_proj")), {}),
        ("granitemoe", lambda name: name.endswith("router.layer"), {}),
        ("nemotron_h", lambda name: "layers" in name, {}),
        ("llava", lambda name: "layers" in name or "projector" in name, {}),
    ],
)
def test_names_of_transformers_4(model_type, wanted, settings, tmp_path):
    if model_type == "llava":
        model = transformers.LlavaForConditionalGeneration(tiny_config("llava"))
    else:
        model = tiny_model(model_type, **({} if model_type == "nemotron_h" else {"num_hidden_layers": 2}))
    reference = save_as_transformers_4(model, tmp_path, wanted, **settings)
    engine = served(tmp_path / "base", tmp_path)
    assert gap(engine, reference, adapter="a") < TOLERANCE < gap(engine, reference)


def test_experts_of_transformers_4_equal_pefts_conversion(tmp_path):
    targets = ["q_proj", "gate_proj", "up_proj", "down_proj"]
    model = small("qwen3_moe", mlp_only_layers=[])
    save_as_transformers_4(model, tmp_path, lambda name: name.endswith(tuple(targets)), target_modules=targets)
    edit_settings(tmp_path, base_model_name_or_path=str(tmp_path / "base"))
    reference = peft.PeftModel.from_pretrained(model, tmp_path)
    assert gap(served(tmp_path / "base", tmp_path), reference, adapter="a") < TOLERANCE
    assert gap(regraft.load(tmp_path), reference) < TOLERANCE


@pytest.mark.parametrize(("model_type", "name"), [("gemma3", "Gemma3"), ("qwen3_5", "Qwen3_5")])
def test_an_adapter_that_was_trained_on_a_multimodal_model(model_type, name, tmp_path):
    config = tiny_config(model_type)
    config.vision_config.depth = 1
    model = getattr(transformers, f"{name}ForConditionalGeneration")(config)
    model.save_pretrained(tmp_path / "base")
    targets = r".*(q_proj|up_proj|qkv|fc1)"
    reference = trained(model, tmp_path / "tuned", target_modules=targets, modules_to_save=["lm_head"])
    engine = served(tmp_path / "base", tmp_path / "tuned")
    assert gap(engine, reference, adapter="a") < TOLERANCE < gap(engine, reference)
    edit_settings(tmp_path / "tuned", base_model_name_or_path=str(tmp_path / "base"))
    assert gap(regraft.load(tmp_path / "tuned"), reference) < TOLERANCE
