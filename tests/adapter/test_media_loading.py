"""`load` keeps towers and heads, and finds the processor."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import regraft
from regraft.adapter.checkpoint.files import Checkpoint
from regraft.adapter.checkpoint.loading import missing_towers
from regraft.adapter.checkpoint.processor import load_processor
from tests.adapter.test_checkpoint import IDS, edit_tensors, load
from tests.adapter.test_loading import ENCODER
from tests.conform import TOLERANCE
from tests.text.toy_processors import picture_processor, sound_processor
from tests.text.toy_tokenizers import byte_level
from tests.zoo import tiny_config, tiny_model

WITH_A_PICTURE = [{"role": "user", "content": [{"type": "image", "image": np.zeros((8, 8, 3), np.uint8)}]}]
WITH_TEXT = [{"role": "user", "content": "cat"}]


def require_equal(loaded, model):
    assert type(loaded) is type(model)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(dict(loaded.named_buffers()), dict(model.named_buffers()), rtol=0, atol=0)


def whole(model_type, name):
    config = tiny_config(model_type)
    config.vision_config.depth = 1
    return getattr(transformers, f"{name}ForConditionalGeneration")(config).eval()


def llava(processor):
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(vocab_size=len(processor.tokenizer), **ENCODER),
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **ENCODER),
        image_token_index=processor.image_token_id,
    )
    return transformers.LlavaForConditionalGeneration(config).eval()


@pytest.fixture
def folder(tmp_path):
    (processor := picture_processor()).save_pretrained(tmp_path)
    llava(processor).save_pretrained(tmp_path)
    return tmp_path


def edit_processor(folder, **changes):
    path = folder / "processor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def without(folder, *parts):
    keys = load_file(folder / "model.safetensors")
    edit_tensors(folder, {key: None for key in keys if any(part in key for part in parts)})


@pytest.mark.parametrize(("model_type", "name"), [("qwen3_5", "Qwen3_5"), ("llama4", "Llama4"), ("mllama", "Mllama")])
def test_towers_are_kept_where_the_language_model_has_a_class_of_its_own(model_type, name, tmp_path):
    (model := whole(model_type, name)).save_pretrained(tmp_path)
    require_equal(loaded := load(tmp_path), model)
    assert missing_towers(loaded) is None
    assert type(load(tmp_path, text_only=True)).__name__ == f"{name}ForCausalLM"
    without(tmp_path, "visual", "vision", "projector")
    assert type(loaded := load(tmp_path)).__name__ == f"{name}ForCausalLM"
    assert "saved without its towers" in missing_towers(loaded)


def test_an_adapter_for_the_text_half_fits_the_whole_model(tmp_path):
    whole("qwen3_5", "Qwen3_5").save_pretrained(tmp_path / "base")
    half = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    tuned = peft.get_peft_model(half, peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)).eval()
    tuned.save_pretrained(tmp_path / "tuned")
    expected = tuned(IDS).logits[0, :-1].log_softmax(-1).gather(1, IDS[0, 1:, None])[:, 0]
    engine = regraft.load(tmp_path / "base")
    engine.load_adapter(tmp_path / "tuned", "tuned")
    assert (torch.tensor(engine.score(IDS[0], adapter="tuned").logprobs) - expected).abs().max() < TOLERANCE
    torch.testing.assert_close((loaded := load(tmp_path / "tuned"))(IDS).logits, tuned(IDS).logits)
    assert "under an adapter" in missing_towers(loaded)


def test_whisper(tmp_path):
    sizes = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    (model := transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes))).save_pretrained(
        tmp_path
    )
    sound_processor().feature_extractor.save_pretrained(tmp_path)
    require_equal(loaded := load(tmp_path), model)
    assert type(load_processor([Checkpoint(tmp_path)], loaded, False)) is transformers.WhisperFeatureExtractor


def test_a_vision_encoder_decoder_whose_encoder_was_saved_without_a_pooler(tmp_path):
    encoder = transformers.ViTModel(transformers.ViTConfig(image_size=8, patch_size=4, **ENCODER))
    decoder = tiny_model("gpt2", num_hidden_layers=1, add_cross_attention=True)
    model = transformers.VisionEncoderDecoderModel(encoder=encoder, decoder=decoder).eval()
    for each in (model, byte_level(), transformers.ViTImageProcessorPil()):
        each.save_pretrained(tmp_path)
    require_equal(load(tmp_path), model)
    without(tmp_path, "pooler")
    inputs = {"pixel_values": torch.randn(1, 3, 8, 8), "decoder_input_ids": IDS}
    torch.testing.assert_close((loaded := load(tmp_path))(**inputs).logits, model(**inputs).logits, rtol=0, atol=1e-4)
    assert load_processor([Checkpoint(tmp_path)], loaded, True).model_input_names == ["pixel_values"]


@pytest.mark.parametrize(
    "name",
    "BertForSequence BertForToken RobertaForSequence DebertaV2ForSequence LlamaForSequence LlamaForToken".split(),
)
def test_a_classifier_keeps_its_head(name, tmp_path):
    model_class = getattr(transformers, f"{name}Classification")
    (model := model_class(model_class.config_class(vocab_size=64, num_labels=3, **ENCODER))).save_pretrained(tmp_path)
    require_equal(load(tmp_path), model)


def test_a_classifier_embeds_and_a_part_of_its_head_is_missed(tmp_path):
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=64, **ENCODER)).eval()
    model.save_pretrained(tmp_path)
    assert (regraft.load(tmp_path).embed(IDS, None)[0] - model.bert(IDS)[0][0]).abs().max() < TOLERANCE
    without(tmp_path, "classifier.bias")
    with pytest.raises(regraft.CheckpointError, match=r"lacks classifier\.bias"):
        load(tmp_path)
    without(tmp_path, "classifier")
    assert type(load(tmp_path)) is transformers.BertModel


@pytest.mark.parametrize(
    ("base", "labels", "task"),
    [
        ("LlamaForCausalLM", 1, "SEQ_CLS"),
        ("RobertaForMaskedLM", 3, "SEQ_CLS"),
        ("BertForSequenceClassification", 2, "SEQ_CLS"),
        ("BertForSequenceClassification", 2, None),
        ("BertModel", 5, "TOKEN_CLS"),
    ],
)
def test_an_adapter_brings_its_head(base, labels, task, tmp_path):
    model_class = getattr(transformers, base)
    model_class(model_class.config_class(vocab_size=64, **ENCODER)).save_pretrained(tmp_path / "base")
    auto = getattr(transformers, f"AutoModelFor{'Token' if task == 'TOKEN_CLS' else 'Sequence'}Classification")
    model = auto.from_pretrained(tmp_path / "base", num_labels=labels)
    tuned = peft.get_peft_model(model, peft.LoraConfig(task_type=task)).eval()
    for parameter in (each for each in tuned.parameters() if each.requires_grad):
        parameter.data.normal_(std=0.3)
    tuned.save_pretrained(tmp_path / "tuned")
    torch.testing.assert_close(load(tmp_path / "tuned")(IDS).logits, tuned(IDS).logits)


def test_an_adapter_for_a_classifiers_body(tmp_path):
    config = transformers.BertConfig(vocab_size=64, **ENCODER)
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path / "base")
    body = transformers.AutoModel.from_pretrained(tmp_path / "base")
    (tuned := peft.get_peft_model(body, peft.LoraConfig(init_lora_weights=False))).save_pretrained(tmp_path / "tuned")
    torch.testing.assert_close(load(tmp_path / "tuned").base_model(IDS)[0], tuned.eval()(IDS)[0])


def test_load_and_wrap_show_the_processor(folder):
    engine = regraft.load(folder)
    assert type(engine.processor) is transformers.LlavaProcessor
    model, processor = llava(engine.processor), engine.processor
    assert (wrapped := regraft.wrap(model, processor)).processor is processor
    assert wrapped.tokenizer.chat_template == engine.tokenizer.chat_template == processor.chat_template
    assert (wrapped := regraft.wrap(model, processor.image_processor)).processor is processor.image_processor
    assert wrapped.tokenizer is None
    assert regraft.wrap(model, processor.tokenizer).processor is None


@pytest.mark.parametrize("lack", ["library", "towers", "trust", "file"])
def test_text_works_where_there_can_be_no_processor(folder, lack):
    if lack == "library":
        if transformers.utils.is_torchvision_available():
            pytest.skip("the processor can be built here")
        edit_processor(folder, processor_class="PixtralProcessor")
    elif lack == "towers":
        without(folder, "vision_tower", "projector")
    elif lack == "trust":
        edit_processor(folder, processor_class="OwnProcessor", auto_map={"AutoProcessor": "own.OwnProcessor"})
    else:
        edit_processor(folder, image_processor=None)
    reason = {
        "library": "(?i)torchvision",
        "towers": "without its towers",
        "trust": "trust_remote_code",
        "file": "lacks",
    }
    engine = regraft.load(folder)
    assert not engine.processor
    assert len(engine.chat(WITH_TEXT, max_new_tokens=1).token_ids) == 1
    with pytest.raises(regraft.RequestError, match=reason[lack]):
        engine.chat(WITH_A_PICTURE)
    with pytest.raises(regraft.UnsupportedModelError, match=reason[lack]):
        engine.processor(text="cat")


def test_a_damaged_processor_file_is_named(folder):
    edit_processor(folder, image_processor={"image_processor_type": "CLIPImageProcessor", "size": {"wide": 1}})
    with pytest.raises(regraft.CheckpointError, match=r"processor_config\.json"):
        regraft.load(folder)
    edit_processor(folder, image_processor=None)
    (folder / "preprocessor_config.json").write_text('{"size": ')
    with pytest.raises(regraft.CheckpointError, match=r"preprocessor_config\.json"):
        regraft.load(folder)


@pytest.mark.checkpoint
@pytest.mark.parametrize(
    ("name", "class_name", "processor"),
    [
        ("HuggingFaceTB/SmolVLM-256M-Instruct", "Idefics3ForConditionalGeneration", "Idefics3Processor"),
        ("openai/whisper-tiny", "WhisperForConditionalGeneration", "WhisperProcessor"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "BertForSequenceClassification", "NoneType"),
    ],
)
def test_published_checkpoints(name, class_name, processor):
    loaded, stock = load(name), getattr(transformers, class_name).from_pretrained(name)
    require_equal(loaded, stock)
    assert type(load_processor([Checkpoint(name)], loaded, True)).__name__ == processor
    if stock.can_generate():
        assert loaded.generation_config == stock.generation_config
