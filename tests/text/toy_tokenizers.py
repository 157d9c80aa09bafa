"""Small tokenizers of each family, built without a download."""

import string
from importlib import resources

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

SPECIAL = ["<unk>", "<s>", "</s>"]
BOS, EOS = 1, 2
CORPUS = ["the cat sat on the mat, and the dog didn't. Stop! STOP stop it's\n\n", "中文 한국어 中文 🙂🙂 中文 🙂"]


def _wrapped(tokenizer, **options):
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="<unk>", bos_token="<s>", eos_token="</s>", pad_token="</s>", **options
    )


def byte_level():
    """As GPT-2's: a token may begin or end inside a character."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=285, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return _wrapped(tokenizer)


def sentencepiece():
    """As Llama 2's: a text's first space is dropped, and other characters fall back to bytes."""
    merges = [("▁", "t"), ("▁t", "h"), ("▁th", "e"), ("a", "t"), ("▁", "c"), ("▁c", "at"), ("▁", "▁")]
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁acdeghmnopst.,", *map("".join, merges)]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return _wrapped(tokenizer)


def word_piece():
    """As BERT's: a later token can remove a space."""
    pieces = [*SPECIAL, "the", "cat", "##s", "n", "t", "s", "ve", "re", "'", ".", ",", "!"]
    tokenizer = Tokenizer(models.WordPiece({piece: token for token, piece in enumerate(pieces)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return _wrapped(tokenizer, clean_up_tokenization_spaces=True)


def llama():
    """transformers' own class for Llama 2 and Mistral, with a token for each of a few words."""
    merges = [("▁", "y"), ("▁y", "e"), ("▁ye", "s"), ("▁", "n"), ("▁n", "o"), ("▁", "i"), ("▁i", "s"), ("▁", "{")]
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁{", *string.ascii_lowercase]
    vocabulary = {piece: token for token, piece in enumerate([*pieces, *map("".join, merges)])}
    return transformers.LlamaTokenizer(vocab=vocabulary, merges=merges)


def unigram():
    """As T5's and XLM-R's: SentencePiece with no bytes to fall back on."""
    pieces = [*SPECIAL, "▁", "▁yes", "▁no", "▁is", "▁it", *string.ascii_lowercase, *string.digits, *string.punctuation]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return _wrapped(tokenizer)


def bert():
    """WordPiece with every ASCII character, and no token for a lone space."""
    characters = string.ascii_lowercase + string.digits + string.punctuation
    pieces = [*SPECIAL, "yes", "no", "it", "is", *characters, *(f"##{character}" for character in characters)]
    tokenizer = Tokenizer(models.WordPiece({piece: token for token, piece in enumerate(pieces)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return _wrapped(tokenizer, clean_up_tokenization_spaces=True)


def mistral(file="mistral_instruct_tokenizer_241114.model.v7"):
    """Mistral's own class, on a vocabulary that comes with mistral-common."""
    pytest.importorskip("mistral_common")
    return transformers.MistralCommonBackend(resources.files("mistral_common") / "data" / file)


def tekken():
    return mistral("tekken_240911.json")
