"""The requests of `embed`, where texts are cut or the checkpoint's sentence-transformers files say what to do."""

import copy
import enum
import os
from typing import Any

import torch
from tokenizers import normalizers
from torch import Tensor

from regraft import torch_compat
from regraft.adapter.checkpoint.files import Checkpoint
from regraft.adapter.checkpoint.sentence_files import SentenceRecipe, read_recipe
from regraft.adapter.heads.head import ignores_token_types
from regraft.adapter.token_types import count_token_types
from regraft.engine.reducing import StatesRequest
from regraft.engine.request_builder import RequestBuilder
from regraft.errors import RequestError, UnsupportedModelError
from regraft.runtime.requests import EmbedRequest
from regraft.text.prompts import Prompt
from regraft.text.truncation import TextReader, Truncation, limit_of


class Default(enum.Enum):
    """Of `pooling`, for which None has a meaning of its own."""

    AS_SAVED = "as the checkpoint says"


def _untyped(prompt: Prompt | str) -> Prompt | str:
    return Prompt(prompt.token_ids) if isinstance(prompt, Prompt) and prompt.token_types else prompt


def cut_requests(builder: RequestBuilder, reader: TextReader, prompts: Any, pooling: str | None) -> list[EmbedRequest]:
    found = zip(items := builder.reader.split(prompts)[0], reader.read(items), strict=True)
    # Truncation changes nothing else: with a pooling, a text has no token types.
    return builder.embed_read([_untyped(each) if isinstance(item, str) else each for item, each in found], pooling)


class SentenceEncoder:
    """What an engine keeps of its checkpoint's sentence-transformers files."""

    def __init__(self, model: Any, checkpoint: Checkpoint | None) -> None:
        name = checkpoint.name if checkpoint else model.name_or_path
        if checkpoint is None and name and (os.path.isdir(name) or not name.startswith(("/", "."))):
            checkpoint = Checkpoint(name)
        if checkpoint is None or (recipe := read_recipe(checkpoint)) is None:
            lack = f"{name!r} has no modules.json" if name else "this model comes from no checkpoint"
            raise RequestError(
                f"With no pooling, embed follows the checkpoint's sentence-transformers files, and {lack}. "
                "Give pooling='mean', 'first', 'last' or None."
            )
        self.recipe: SentenceRecipe = recipe
        self.token_types, self.ignores_types = count_token_types(model), ignores_token_types(model)
        self._lowering: tuple[Any, Any] = None, None  # a tokenizer, and its copy that makes text lower case

    def lower_case(self, tokenizer: Any) -> Any:
        """`str.lower` would also reach the special tokens in a text."""
        if (known := self._lowering)[0] is not tokenizer or len(known[1]) != len(tokenizer):
            if not hasattr(tokenizer, "backend_tokenizer"):
                raise UnsupportedModelError(f"embed cannot follow do_lower_case with a {type(tokenizer).__name__}.")
            backend = (lowering := copy.deepcopy(tokenizer)).backend_tokenizer
            own = [] if backend.normalizer is None else [backend.normalizer]
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
            known = self._lowering = tokenizer, lowering
        return known[1]


class SentenceCall:
    """One call of `embed` with no pooling. `normalize` overrides what the checkpoint does last."""

    def __init__(
        self, encoder: SentenceEncoder, builder: RequestBuilder, tokenizer: Any, normalize: bool | None
    ) -> None:
        self._encoder, self._recipe, self._builder, self._normalize = encoder, encoder.recipe, builder, normalize
        is_lowered = self._recipe.do_lower_case and tokenizer is not None
        self._tokenizer = encoder.lower_case(tokenizer) if is_lowered else tokenizer
        self.modes, self._skipped = self._recipe.modes, 0
        self._pooling = "last" if self.modes == ("lasttoken",) else None  # the prefix cache then serves other tokens

    def requests(
        self, prompts: Any, truncation: Any, prompt_name: Any, add_special_tokens: bool
    ) -> list[StatesRequest]:
        builder, items, prefix = self._builder, self._builder.reader.split(prompts)[0], self._prefix(prompt_name)
        limit = self._recipe.max_seq_length or limit_of(self._tokenizer, builder.prepared.trained_length)
        if truncation is not None:  # only at the caller's own word may a lower max_length change the vectors
            limit = min(limit, builder.reader.max_length or limit)
        cut = Truncation.of(True if truncation is None else truncation, self._tokenizer, limit)
        reader = TextReader(builder.reader, self._tokenizer, cut, add_special_tokens)
        read = reader.read([prefix + item if isinstance(item, str) and item else item for item in items])
        self._skipped = _prompt_length(reader, prefix) if prefix and not self._recipe.include_prompt else 0
        for index, (item, prompt) in enumerate(zip(items, read, strict=True)):
            if prefix and isinstance(prompt, Prompt) and not isinstance(item, str):
                read[index] = f"the checkpoint's prompt {prefix!r} can go only before text; give text, or a pooling"
            elif isinstance(prompt, Prompt) and max(prompt.token_types or [0]) >= max(self._encoder.token_types, 1):
                cause = "the tokenizer gives it token_type_ids that the engine does not apply to this model"
                read[index] = _untyped(prompt) if self._encoder.ignores_types else cause
            elif isinstance(prompt, Prompt) and len(prompt) <= self._skipped:
                read[index] = f"it has no token to pool after the checkpoint's prompt {prefix!r}"
        return builder.embed_read(read, self._pooling, StatesRequest)

    def reduce(self, ended: list[StatesRequest]) -> Tensor:
        """The vectors of requests that have ended."""
        states = (request.take_states() for request in ended)
        return self.finish(torch.stack([x if self._pooling else self._recipe.pool(x, self._skipped) for x in states]))

    def finish(self, pooled: Tensor) -> Tensor:
        with torch_compat.DisableAutocast():
            return self._recipe.finish(pooled, self._normalize)

    def _prefix(self, name: Any) -> str:
        prompts = self._recipe.prompts
        if name is not None and name not in [*prompts]:
            raise RequestError(f"The checkpoint has no prompt_name {name!r}; it has {list(prompts) or 'none'}.")
        name = name or self._recipe.default_prompt_name
        return (prompts[name] or "") if name else ""


def _prompt_length(reader: TextReader, prefix: str) -> int:
    """The tokens of a checkpoint's prompt alone, less a special one that ends them."""
    if isinstance(alone := reader.encode([(prefix,)])[0], str):
        return 0
    return len(alone) - (alone.token_ids[-1] in reader.tokenizer.all_special_ids)
