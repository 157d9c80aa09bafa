"""A tiny checkpoint with a tokenizer and a chat template, for tests that load by name."""

from tests.text.toy_tokenizers import byte_level
from tests.zoo import tiny_model

TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def save_checkpoint(folder, model_type="llama", template=TEMPLATE, **overrides):
    tokenizer = byte_level()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    tiny_model(model_type, vocab_size=len(tokenizer), **overrides).save_pretrained(folder)
    return str(folder)
