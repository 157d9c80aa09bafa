"""A GGUF file's tokenizer, chat template and settings for generating."""

import pytest
from transformers import GenerationConfig

from regraft.adapter.checkpoint.gguf.reader import GgufFile
from regraft.adapter.checkpoint.gguf.tokenizer import read_tokenizer
from tests.gguf_files.writing import LLAMA_CPP, VOCABULARY, load, metadata, needs_llama_cpp, write
from tests.saved import TEMPLATE
from tests.text.toy_tokenizers import CORPUS, byte_level

CHAT = [{"role": "user", "content": "the cat"}]


def with_last_tokens(*tokens):
    """Changes that put control tokens in the place of the last ones."""
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata().items()}
    count = len(tokens)
    return {
        "tokenizer.ggml.tokens": [*own["tokens"][:-count], *tokens],
        "tokenizer.ggml.token_type": own["token_type"][:-count] + [3] * count,
        "tokenizer.ggml.merges": own["merges"][:-count],
    }


def test_the_tokenizer_is_the_one_that_was_written(tmp_path):
    (model, ours), original = load(write(tmp_path / "model.gguf")), byte_level()
    for text in [*CORPUS, "<s>a</s> b"]:
        assert ours.encode(text) == original.encode(text)
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text.replace("<s>", "").replace("</s>", "")
    assert ours.apply_chat_template(CHAT) == original.apply_chat_template(CHAT, chat_template=TEMPLATE)
    assert model.generation_config == GenerationConfig(bos_token_id=1, eos_token_id=2)


@needs_llama_cpp
@pytest.mark.parametrize("name", ["falcon", "llama-bpe", "llama-spm", "mpt", "phi-3", "qwen2"])
def test_llama_cpps_samples(name):
    """They were tokenised by the checkpoints' own tokenizers."""
    path = LLAMA_CPP / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = read_tokenizer(GgufFile([path]))
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    for text, line in zip(texts, path.with_suffix(".gguf.out").read_text().splitlines(), strict=True):
        ids = list(map(int, line.split()))
        assert tokenizer.decode(ids) == text
        if not (name == "llama-spm" and text.startswith(" ")):  # transformers 5 puts no second space before it
            assert tokenizer.encode(text) == [tokenizer.bos_token_id] * name.startswith(("llama", "phi")) + ids


def test_special_tokens_of_any_script_stay_whole(tmp_path):
    _, tokenizer = load(write(tmp_path / "model.gguf", changes=with_last_tokens("<▁用户>")))
    assert (tokenizer.encode("<▁用户>"), len(tokenizer)) == ([1, VOCABULARY - 1], VOCABULARY)
    assert tokenizer.decode([VOCABULARY - 1]) == "<▁用户>"


@pytest.mark.parametrize(
    ("tokens", "template", "ends"),
    [
        (["<end_of_turn>"], "<end_of_turn>", [2, VOCABULARY - 1]),
        (["<|im_end|>"], "no such token", 2),
        (["<|end|>"], "<|end|>", [2, VOCABULARY - 1]),
        (["<|end|>", "<|return|>"], "<|end|><|return|>", [2, VOCABULARY - 1]),
    ],
)
def test_a_reply_ends_where_the_template_ends_it(tmp_path, tokens, template, ends):
    changes = with_last_tokens(*tokens) | {"tokenizer.chat_template": template}
    assert load(write(tmp_path / "model.gguf", changes=changes))[0].generation_config.eos_token_id == ends


def test_sampling_defaults_and_named_templates(tmp_path):
    sampling = {"temp": 0.6, "top_k": 20, "penalty_repeat": 1.1, "mirostat": 1}
    changes = {f"general.sampling.{key}": value for key, value in sampling.items()}
    changes |= {"tokenizer.chat_template.tool_use": "tools", "tokenizer.ggml.pre": None}
    with pytest.warns(UserWarning, match="defaults mirostat"), pytest.warns(UserWarning, match="GPT-2's way"):
        model, tokenizer = load(write(tmp_path / "model.gguf", changes=changes))
    config = model.generation_config
    assert (config.do_sample, config.temperature, config.top_k, config.repetition_penalty) == (True, 0.6, 20, 1.1)
    assert tokenizer.chat_template == {"default": TEMPLATE, "tool_use": "tools"}
