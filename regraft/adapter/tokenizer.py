"""The tokenizer of a checkpoint, or of what the user hands to `wrap`."""

import os
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from regraft.adapter.checkpoint import Checkpoint, read_json
from regraft.errors import CheckpointError, describe

_VOCABULARY_FILES = (
    "tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model",
    "spm.model", "tekken.json",
)  # fmt: skip
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


def tokenizer_of(given: Any) -> Any:
    """The tokenizer itself, or that of a processor."""
    return getattr(given, "tokenizer", given)


def load_tokenizer(
    source: str | os.PathLike,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    trust_remote_code: bool = False,
) -> PreTrainedTokenizerBase | None:
    """None if the checkpoint has no tokenizer."""
    checkpoint = Checkpoint(source, revision, token, trust_remote_code)
    if not any(map(checkpoint.find, ("tokenizer_config.json", *_VOCABULARY_FILES))):
        return None
    config = checkpoint.read_config() if checkpoint.find("config.json") else PreTrainedConfig()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            checkpoint.name, config=config, trust_remote_code=checkpoint.trust_remote_code, **checkpoint.hub_options
        )
    except Exception as error:
        if "trust_remote_code" in str(error) and not trust_remote_code:
            raise checkpoint.untrusted("its tokenizer") from error
        paths = list(filter(None, map(checkpoint.find, (*_TOKENIZER_SETTINGS, *_VOCABULARY_FILES))))
        for path in paths:
            if path.suffix == ".json":
                read_json(path)  # names the file, if this is the damaged one
        names = ", ".join(path.name for path in paths)
        raise CheckpointError(f"Cannot build the tokenizer of {source!r} from {names}. {describe(error)}") from error
    # Without a vocabulary, transformers builds a tokenizer that knows only its special tokens.
    expected = list(tokenizer.vocab_files_names.values())
    if expected:
        checkpoint.require(*dict.fromkeys([*expected, *_VOCABULARY_FILES]))
    return tokenizer
