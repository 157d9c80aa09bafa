"""Reads the multi-token-prediction heads that a checkpoint holds beside its model, as transformers' `MtpModel`."""

import contextlib
import copy
import itertools
from collections.abc import Collection, Iterator
from typing import Any

import torch
from transformers.core_model_loading import WeightRenaming
from transformers.modeling_layers import MtpModel
from transformers.utils import ContextManagers

from regraft.adapter.checkpoint.files import Checkpoint
from regraft.adapter.checkpoint.keys import ONE_FOR_EACH_HEAD, Keys, in_head_layers, listed
from regraft.adapter.checkpoint.loading import finish, stream
from regraft.adapter.checkpoint.model_classes import on_meta
from regraft.adapter.checkpoint.quantized_loading import load_codes
from regraft.adapter.checkpoint.schemes import scheme_beside, take_scheme
from regraft.adapter.checkpoint.tensor_files import open_tensors
from regraft.errors import CheckpointError

SHARED = ("embed_tokens", "shared_head", "rotary_emb")  # the modules that are the main model's
# MiMo's, which transformers has no conversion for.
_OTHER_NAMES = {r"mtp_block\.final_layernorm\.": "post_norm.", r"pre_mlp_layernorm\.": "post_attention_layernorm."}


def load_heads(checkpoint: Checkpoint, main: Any, device: torch.device) -> MtpModel:
    """The heads for the model `main`, in its dtype and without the `SHARED` modules. Nothing of `main` is touched."""
    stored = checkpoint.read_config()
    scheme = take_scheme(checkpoint.name, stored)
    readers = open_tensors(checkpoint.weight_files(stored))
    scheme = scheme or scheme_beside(checkpoint, readers)
    empty = on_meta(type(main), copy.deepcopy(main.config), main.dtype)
    readers = {key: readers[key] for key in _keys_of_heads(empty, readers)}
    if not (found := sum(bool(ONE_FOR_EACH_HEAD.search(key)) for key in readers)):
        raise CheckpointError("It has none in a layout that transformers knows; save_pretrained leaves them out.")

    def misfits(choice: tuple[MtpModel, Keys]) -> tuple[int, int]:
        keys = choice[1]  # a quantised matrix has other parts in the place of `weight`
        filled = [keys.filled_by(key) or keys.filled_by(f"{key.rpartition('.')[0]}.weight") for key in readers]
        return len(keys.shapes.keys() - set().union(*filled)), filled.count(set())

    heads, keys = min(_candidates(empty, found), key=misfits)
    filled = load_codes(checkpoint.name, scheme, heads, keys, readers, device, None) if scheme else set()
    info = stream(checkpoint, heads, keys, readers, device, None, False)
    info.missing_keys -= filled
    finish(checkpoint, heads, info, device)
    layers = tuple(f"layers.{depth}." for depth in range(len(heads.layers)))
    if unused := [key for key in info.unexpected_keys if key.startswith(layers) and not _is_shared(key)]:
        raise CheckpointError(f"transformers' MtpModel has no place for their tensors {listed(unused)}.")
    return heads.eval()


def _is_shared(key: str) -> bool:
    """Some checkpoints repeat the embedding and the head, or their codes."""
    return any(f".{name}." in key for name in SHARED)


def _keys_of_heads(main: Any, keys: Collection[str]) -> list[str]:
    """Those that the model's class names, and the layers after its last, which it names only for published sizes."""
    named = in_head_layers(keys, main.config)
    with contextlib.suppress(ValueError):  # it names none
        named |= set(filter(MtpModel.get_mtp_weights_regex(main).search, keys))
    return [key for key in keys if key in named]


def _candidates(main: Any, found: int) -> Iterator[tuple[MtpModel, Keys]]:
    """Empty heads, likeliest first. Where the config does not say what kind their layers are, any of the model's."""
    config = main.config.get_text_config()
    count = config.num_mtp_layers = getattr(config, "num_mtp_layers", None) or found
    kinds = {
        f"mtp_{name}": dict.fromkeys(reversed(own))
        for name in ("layer_types", "mlp_layer_types")
        if (own := getattr(config, name, None)) and not getattr(config, f"mtp_{name}", None)
    }
    for choice in itertools.product(*kinds.values()):
        vars(config).update({name: [kind] * count for name, kind in zip(kinds, choice, strict=True)})
        with ContextManagers(MtpModel.get_init_context(main.dtype, False, False, None)):
            heads = MtpModel(main, count)
        for name in SHARED:
            setattr(heads, name, None)
        heads.config.dtype = main.dtype
        others = [WeightRenaming(*each) for each in _OTHER_NAMES.items()]
        yield heads, Keys(heads, heads.get_weight_conversions(main) + others)
