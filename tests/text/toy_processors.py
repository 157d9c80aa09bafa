"""Small processors for pictures and for sound, built without a download."""

import transformers

from tests.text.toy_tokenizers import byte_level

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% elif part.type == 'image' %}<image>{% elif part.type == 'audio' %}<|AUDIO|>{% endif %}{% endfor %};{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
RATE = 16000


def _tokenizer(placeholder):
    tokenizer = byte_level()
    tokenizer.add_special_tokens({"extra_special_tokens": [placeholder]})
    return tokenizer


def picture_processor(template=TEMPLATE):
    """LLaVA's, with four tokens for a picture."""
    pictures = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return transformers.LlavaProcessor(pictures, _tokenizer("<image>"), chat_template=template, **options)


def sound_processor():
    """Qwen2-Audio's, which cuts a sound after two seconds."""
    features = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=2, sampling_rate=RATE)
    return transformers.Qwen2AudioProcessor(features, _tokenizer("<|AUDIO|>"), chat_template=TEMPLATE)
