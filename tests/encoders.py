"""Tiny random-weight encoders and classifiers, and a tokenizer for them."""

import functools
import string

import torch
import transformers

from tests.zoo import VOCAB, _randomise, tiny_config

_SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "max_position_embeddings": 66,
}
_SPECIAL = {
    "albert": {"embedding_size": 16},
    "bart": {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48},
    "deberta-v2": {"pooler_hidden_size": 32, "relative_attention": True, "position_buckets": 8},
    "distilbert": {"hidden_dim": 48},
    "electra": {"embedding_size": 16},
    "modernbert": {"local_attention": 8, "pad_token_id": 0, "classifier_pooling": "mean"},
}
_DECODERS = ("gpt2", "llama", "qwen3")
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_letters, *".,:?"]
PIECES += [f"##{letter}" for letter in string.ascii_letters]


def tiny_encoder(model_type, head="", **overrides):
    """`head` ends the name of an auto class, as "ForSequenceClassification" does."""
    if model_type in _DECODERS:
        config = tiny_config(model_type, **{"num_labels": 3} | overrides)
    else:
        fields = _SIZES | {"vocab_size": VOCAB, "num_labels": 3} | _SPECIAL.get(model_type, {}) | overrides
        config = transformers.CONFIG_MAPPING[model_type](**fields)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = getattr(transformers, f"AutoModel{head}").from_config(config)
        _randomise(model)
    return model.eval()


def letter_tokenizer(**options):
    """BERT's, with a token for each letter."""
    vocabulary = {piece: token for token, piece in enumerate(PIECES)}
    return transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False, **options)


shared_tokenizer = functools.cache(letter_tokenizer)


def padded_batch(rows, pad_token, side="right"):
    def pad(row, value):
        padding = [value] * (max(map(len, rows)) - len(row))
        return row + padding if side == "right" else padding + row

    return {
        "input_ids": torch.tensor([pad(row, pad_token) for row in rows]),
        "attention_mask": torch.tensor([pad([1] * len(row), 0) for row in rows]),
    }
