"""Which models read token types, and whether types that are all zero mean the same to a model as none."""

import inspect
from typing import Any

from regraft.adapter.lora.modules import base_of

# In these, a type marks the tokens of a picture or of a prefix that attends both ways, and 0 is plain text.
_ZERO_IS_TEXT = ("gemma3", "gemma3n", "hrm_text", "shieldgemma2")


def count_token_types(model: Any) -> int:
    """How many an encoder has for the texts of a pair. 0 for any other model."""
    takes_them = "token_type_ids" in inspect.signature(type(model.base_model).forward).parameters
    return getattr(model.config, "type_vocab_size", 0) if takes_them and not model.can_generate() else 0


def zeros_change_nothing(model: Any, key: str) -> bool:
    """True for BERT, which takes zeros by default. False for GPT-2, which adds the embedding of token 0 for each."""
    if key != "token_type_ids":
        return key == "mm_token_type_ids"
    model = base_of(model)
    if hasattr(model.config, "type_vocab_size") or model.config.model_type in _ZERO_IS_TEXT:
        return True
    return all(key not in inspect.signature(type(each).forward).parameters for each in (model, model.base_model))
