"""Plain transformers, for `check` and `bench` to compare with."""

import itertools
import random
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from regraft.adapter.checkpoint.gguf.files import GgufCheckpoint
from regraft.adapter.rewrite.quantizing import count_quantized
from regraft.cache.sizing import free_memory
from regraft.cli.messages import CommandError
from regraft.cli.options import Loading
from regraft.engine.engine import Engine

_PROSE = (
    "The orchard stood on a slope above the river, and every spring the old gardener walked its rows with a knife "
    "and a roll of tape. He cut a twig from the tree whose apples he liked best, bound it to a hardy root, and "
    "waited. By June, 9 of every 10 grafts had taken. When visitors asked why he did not simply plant seeds, he "
    "explained that a seedling is never quite like its parent, whereas a graft bears the same fruit, only sooner."
)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Stock:
    """What is needed to load an engine's checkpoint again, after the engine has given its memory back."""

    name: str
    loading: Loading
    auto_class: Any
    dtype: torch.dtype
    device: torch.device
    parameters: int
    gguf: GgufCheckpoint | None
    codes: str  # the formats of a GGUF file's weights that the engine keeps quantised

    @classmethod
    def like(cls, engine: Engine, name: str, loading: Loading) -> "Stock":
        model, auto = engine.model, transformers.AutoModel
        if model.main_input_name != "input_ids":
            raise CommandError(
                f"This command gives a model text, and {type(model).__name__} reads {model.main_input_name}."
            )
        if model.can_generate():
            has_encoder = model.config.is_encoder_decoder
            auto = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
        auto = getattr(transformers, type(model).__name__, auto)
        gguf = found if isinstance(found := loading.checkpoint(name), GgufCheckpoint) else None
        codes = ", ".join(each.removesuffix(" weights") for each in count_quantized(model)) if gguf else ""
        return cls(name, loading, auto, model.dtype, model.device, model.num_parameters(), gguf, codes)

    def load(self, dtype: torch.dtype, **options: Any) -> Any:
        if self.gguf:  # from_pretrained reads fewer architectures, and some of them wrongly
            model, _ = self.gguf.load(dtype=dtype, device=self.device, keep_codes=False)
            if "attn_implementation" in options:
                model.set_attn_implementation(options["attn_implementation"])
            return model
        shown = transformers.logging.is_progress_bar_enabled()
        transformers.logging.disable_progress_bar()
        try:
            access = {"revision": self.loading.revision or "main", "trust_remote_code": self.loading.trust_remote_code}
            return self.auto_class.from_pretrained(self.name, dtype=dtype, **access, **options).to(self.device).eval()
        finally:
            if shown:
                transformers.logging.enable_progress_bar()

    def fits(self, dtype: torch.dtype) -> bool:
        return 1.2 * self.parameters * dtype.itemsize < free_memory(self.device)


def passages(engine: Engine, lengths: list[int], seed: int) -> list[list[int]]:
    """Token ids of prose. Each begins with a token of its own, so that the prefix cache serves none of them."""
    draws, vocabulary = random.Random(seed), engine.model.get_input_embeddings().weight.shape[0]
    if engine.tokenizer is None:
        tokens = draws.choices(range(vocabulary), k=256)
    else:
        tokens = engine.tokenizer(_PROSE, add_special_tokens=False, verbose=False)["input_ids"]
    starts = [draws.randrange(len(tokens)) for _ in lengths]
    return [
        [draws.randrange(vocabulary), *itertools.islice(itertools.cycle(tokens), start, start + length - 1)]
        for start, length in zip(starts, lengths, strict=True)
    ]
