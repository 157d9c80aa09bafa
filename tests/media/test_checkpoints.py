"""Published models in float32, against the stock code."""

import copy
import wave
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

import regraft
from tests.conform import TOLERANCE
from tests.engine.harness import gap

pytestmark = pytest.mark.checkpoint

SENTENCES = ["The quick brown fox jumps over the lazy dog.", "Please call me back tomorrow morning at nine."]


@pytest.fixture(scope="module")
def sounds():
    """The sentences as espeak-ng says them, at 16 kHz."""
    spoken = []
    for name in ("fox", "call"):
        with wave.open(str(Path(__file__).parent / "fixtures" / f"{name}.wav")) as file:
            spoken.append(np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 2**15)
    return spoken


def test_whisper_detects_the_language_and_transcribes(sounds):
    engine = regraft.load("openai/whisper-tiny", dtype="float32", strict=True)
    features = engine.processor(sounds, sampling_rate=16000, return_tensors="pt")
    stock = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    texts = [each.text for each in engine.generate(features, progress=False)]
    assert texts == engine.processor.batch_decode(stock.generate(**features), skip_special_tokens=True)
    assert "tomorrow morning" in texts[1]


def test_a_patched_speech_pipeline_with_timestamps_and_long_audio(sounds):
    stock = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny", dtype="float32", device="cpu")
    patched = copy.deepcopy(stock)
    engine = regraft.patch(patched.model, strict=True)
    long = np.concatenate([sounds[0], np.zeros(27 * 16000, np.float32), sounds[1]])
    result = patched(long, return_timestamps=True, generate_kwargs={"num_beams": 2})
    assert result == stock(long, return_timestamps=True, generate_kwargs={"num_beams": 2})
    assert result["chunks"][-1]["timestamp"][1] > 30
    assert engine.stats.generated_tokens > 30


def test_smolvlm_answers_two_questions_about_one_picture():
    name, picture = "HuggingFaceTB/SmolVLM-256M-Instruct", Image.new("RGB", (200, 160), "white")
    ImageDraw.Draw(picture).ellipse((50, 30, 150, 130), "red")
    stock = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype="float32")
    processor = transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False)
    engine = regraft.wrap(stock, processor, strict=True)
    for question in ("What shape is this?", "What colour is it?"):
        chat = [{"role": "user", "content": [{"type": "image", "image": picture}, {"type": "text", "text": question}]}]
        completion = engine.chat(chat, max_new_tokens=6, logprobs=True)
    assert completion.cached_tokens >= 64
    assert "red" in completion.text.lower()
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(chat, **options)
    output = stock.generate(**inputs, max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
    assert gap(completion.logprobs, torch.cat(output.logits).log_softmax(-1).amax(-1)) < TOLERANCE
