"""The tokenizer of a checkpoint, or of what the user hands to `wrap`."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from regraft.adapter.checkpoint.files import Checkpoint, UnknownFileError, read_json
from regraft.errors import CheckpointError, describe

_VOCABULARY_FILES = (
    "tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model",
    "spm.model", "tekken.json",
)  # fmt: skip
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_ORIGINAL = "_without_processors_template"


def tokenizer_of(given: Any) -> Any:
    """The tokenizer itself, or that of a processor, with the processor's chat template. None if it has none."""
    if given is None or isinstance(given, PreTrainedTokenizerBase):  # Mistral's has a `tokenizer` of its own inside
        return given
    if isinstance(given, transformers.FeatureExtractionMixin | transformers.ImageProcessingMixin):
        return None
    tokenizer = getattr(given, "tokenizer", given)
    template = None if tokenizer is given else getattr(given, "chat_template", None)
    return _with_processors_template(tokenizer, template)


def with_any_template(tokenizer: Any, processor: Any) -> Any:
    """The tokenizer, with the processor's chat template if it has none. Some processors keep theirs in their code."""
    if tokenizer is None or not has_template_text(tokenizer) or tokenizer.chat_template:
        return tokenizer
    return _with_processors_template(tokenizer, getattr(processor, "chat_template", None))


def _with_processors_template(tokenizer: Any, template: Any) -> Any:
    """A copy that chats as the processor would, unless the tokenizer does so already."""
    if not template or not has_template_text(tokenizer):
        return tokenizer
    if template == tokenizer.chat_template and not tokenizer.num_special_tokens_to_add():
        return tokenizer
    result = copy.copy(tokenizer)
    result.chat_template = template
    setattr(result, _ORIGINAL, tokenizer)
    return result


def with_own_template(tokenizer: Any) -> Any:
    """The tokenizer as AutoTokenizer gives it, if it has been given a processor's template."""
    return getattr(tokenizer, _ORIGINAL, tokenizer)


def has_template_text(tokenizer: Any) -> bool:
    """False for Mistral's own class, which encodes a conversation straight into tokens."""
    return all(kind.__name__ != "MistralCommonBackend" for kind in type(tokenizer).__mro__)


def token_bytes(tokenizer: Any) -> list[bytes] | None:
    """The bytes of each token of Mistral's Tekken, none for a special one. Other tokenizers have no such table."""
    inner = None if has_template_text(tokenizer) else tokenizer.tokenizer.instruct_tokenizer.tokenizer
    if inner is None or not hasattr(inner, "id_to_byte_piece"):
        return None
    return [b"" if inner.is_special(token) else inner.id_to_byte_piece(token) for token in range(len(tokenizer))]


def template_text(tokenizer: Any, chosen: str | None, tools: Any) -> str:
    return tokenizer.get_chat_template(chosen, tools) if has_template_text(tokenizer) else ""


def chat_token_ids(tokenizer: Any, messages: list[Any], text: str, arguments: Mapping[str, Any]) -> list[int]:
    """The tokens of a conversation, which renders as `text`.

    A tokenizer's template writes any BOS itself. A processor adds the special tokens unless its template has done so.
    """
    ids = list(tokenizer.apply_chat_template(messages, **arguments, tokenize=True, return_dict=False))
    if not ids or not hasattr(tokenizer, _ORIGINAL) or (tokenizer.bos_token and text.startswith(tokenizer.bos_token)):
        return ids
    sample = tokenizer("a", return_special_tokens_mask=True)
    own = [at for at, is_special in enumerate(sample["special_tokens_mask"]) if not is_special]
    return [*sample["input_ids"][: own[0]], *ids, *sample["input_ids"][own[-1] + 1 :]]


def load_tokenizer(checkpoint: Checkpoint) -> PreTrainedTokenizerBase | None:
    """None if the checkpoint has no tokenizer."""
    if not any(map(checkpoint.find, ("tokenizer_config.json", *_VOCABULARY_FILES))):
        return load_tokenizer(checkpoint.root()) if checkpoint.subfolder else None
    config = checkpoint.read_config() if checkpoint.find("config.json") else PreTrainedConfig()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            checkpoint.name, config=config, trust_remote_code=checkpoint.trust_remote_code, **checkpoint.options
        )
    except Exception as error:
        if "trust_remote_code" in str(error) and not checkpoint.trust_remote_code:
            raise checkpoint.untrusted("its tokenizer") from error
        paths = list(filter(None, map(checkpoint.find, (*_TOKENIZER_SETTINGS, *_VOCABULARY_FILES))))
        for path in paths:
            if path.suffix == ".json":
                read_json(path)  # names the file, if this is the damaged one
        origin = f"{checkpoint.name!r} from {', '.join(path.name for path in paths)}"
        raise CheckpointError(f"Cannot build the tokenizer of {origin}. {describe(error)}") from error
    # Without a vocabulary, transformers builds a tokenizer that knows only its special tokens.
    expected = list(tokenizer.vocab_files_names.values())
    if expected:
        checkpoint.require(*dict.fromkeys([*expected, *_VOCABULARY_FILES]))
    if not has_template_text(tokenizer):
        return tokenizer
    if config.sub_configs and checkpoint.find_any("processor_config.json", "preprocessor_config.json"):
        return _with_processors_template(tokenizer, _processors_template(checkpoint, tokenizer))
    if not tokenizer.chat_template:
        with contextlib.suppress(UnknownFileError):  # only `chat` needs one, and it says that there is none
            return _with_processors_template(tokenizer, _processors_template(checkpoint, tokenizer))
    return tokenizer


def _processors_template(checkpoint: Checkpoint, tokenizer: Any) -> Any:
    """Read from the files, since building the processor needs the libraries for pictures and sound."""
    for name in ("processor_config.json", "chat_template.json"):
        if (path := checkpoint.find(name)) and (template := read_json(path).get("chat_template")):
            return template
    return tokenizer.chat_template if tokenizer.chat_template and checkpoint.find("chat_template.jinja") else None
