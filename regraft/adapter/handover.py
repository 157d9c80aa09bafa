"""Takes what `generate` hands to its decoding loop: the model to call, the first ids, the cache and other inputs."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from transformers import GenerationConfig

from regraft.adapter import compat
from regraft.errors import RequestError, UnsupportedModelError

GENERATION_SETTINGS = frozenset(vars(GenerationConfig()))
_FIRST_TOKENS = ("bos_token_id", "decoder_start_token_id")
_TOKENS = ("input_ids", "inputs_embeds", "decoder_input_ids")
# For tokens that `generate` adds to the prompt. With `max_new_tokens`, one that calls another would log a warning.
_ROOM = 4096


class Handover(NamedTuple):
    """The arguments of the loop. With a `generate` of the model's own, `model` may be a language model inside it."""

    model: Any
    ids: Tensor
    state: dict[str, Any]
    eos: frozenset[int]  # if that `generate` chooses them itself, as BLIP's does


class _Taken(Exception):
    """Leaves `generate`, whose own code after the loop would want the loop's result."""


def decoder_start(config: Any) -> Any:
    """The first token of an encoder-decoder's output, as its generation config has it."""
    return config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id


def without_sampling(config: Any) -> GenerationConfig:
    """The fields that decide the first tokens, such as a speech model's languages. The sampler applies the others."""
    fields = {} if config is None else vars(config)
    own = {
        name: value for name, value in fields.items() if name not in GENERATION_SETTINGS and not name.startswith("_")
    }
    kept = GenerationConfig(**{name: fields.get(name) for name in _FIRST_TOKENS})
    vars(kept).update(own)
    return kept


def take_over(model: Any, inputs: Mapping[str, Any]) -> Handover:
    """Runs `generate` up to its loop. That includes any encoder, and often the towers."""
    try:
        return _take_over(model, inputs)
    except AttributeError:  # the config of custom code may lack what a cache is built from
        return _take_over(model, {**inputs, "use_cache": False})


def _take_over(model: Any, inputs: Mapping[str, Any]) -> Handover:
    taken, name = [], type(model).__name__

    def loop(model: Any, input_ids: Tensor, **state: Any) -> None:
        if processors := state["logits_processor"]:
            raise RequestError(
                f"the `generate` of {name} applies a {type(processors[0]).__name__} to these inputs, which the "
                "engine does not; use regraft.patch, and call model.generate"
            )
        loop_only = ("logits_processor", "stopping_criteria", "generation_config")
        eos = compat.eos_token_tensor(state["generation_config"])
        rest = {key: value for key, value in state.items() if key not in loop_only}
        taken.append(Handover(model, input_ids, rest, frozenset(() if eos is None else eos.tolist())))
        raise _Taken

    widths = [inputs[key].shape[1] for key in _TOKENS if key in inputs]
    with contextlib.suppress(_Taken):
        model.generate(**inputs, max_length=max(widths, default=0) + _ROOM, synced_gpus=False, custom_generate=loop)
    if not taken:
        raise UnsupportedModelError(f"The `generate` of {name} has a loop of its own. Call model.generate.")
    return taken.pop()
