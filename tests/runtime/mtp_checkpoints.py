"""Tiny checkpoints with prediction heads, in the layouts that are published, and transformers' proposals from them."""

import re

import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from tests.zoo import HIDDEN, tiny_model

# The prefix of a head's layer, then the names of its projection and its norms: of the embedding, the state, the output.
_AFTER_THE_LAST = ("model.layers.{after}.", "{layer}eh_proj", "{layer}enorm", "{layer}hnorm", "{layer}shared_head.norm")
_QWEN = ("mtp.layers.{k}.", "mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm")
LAYOUTS = {
    "ernie4_5_moe": (
        "model.mtp_block.{k}.",
        "model.mtp_linear_proj.{k}",
        "model.mtp_emb_norm.{k}",
        "model.mtp_hidden_norm.{k}",
    ),
    "mellum": _QWEN,
    "mimo_v2_flash": ("model.mtp.layers.{k}.", *_AFTER_THE_LAST[1:4], "{layer}final_layernorm"),
    "qwen3_5_text": _QWEN,
    "qwen3_5_moe_text": _QWEN,
    "qwen3_next": _QWEN,
}


@torch.no_grad()
def save_with_heads(folder, model_type, heads=1, gain=None, like=-1, **overrides):
    """Each head's layer is of the kind of the model's layer `like`. Returns the model.

    With a small `gain` on all layers, a token mostly decides the next, and the heads are built to predict that.
    """
    model, generator = tiny_model(model_type, **overrides), torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters() if gain is not None else ():
        parameter.mul_(gain if re.search("o_proj|out_proj|down_proj", name) else 1)
    model.save_pretrained(folder)
    tensors, layers = load_file(folder / "model.safetensors"), model.config.num_hidden_layers
    donor = {key: x for key, x in tensors.items() if f".layers.{like % layers}." in key}
    final_norm = next(
        x for key, x in tensors.items() if re.fullmatch(r"model\.(language_model\.)?\w*norm\.weight", key)
    )
    prefix, projection, *norms = LAYOUTS.get(model_type, _AFTER_THE_LAST)
    for k in range(heads):
        layer = prefix.format(k=k, after=layers + k)
        for key, tensor in donor.items():
            noise = 1 + 0.3 * torch.randn(tensor.shape, generator=generator)
            tensors[layer + re.sub(r".*layers\.\d+\.", "", key)] = tensor * noise
        parts = [torch.randn(HIDDEN, 2 * HIDDEN, generator=generator) / 8, *torch.randn(3, HIDDEN, generator=generator)]
        if gain is not None:
            neutral = torch.full((HIDDEN,), float("qwen3_" not in model_type))  # those norms add one
            parts = [0.3 * torch.eye(HIDDEN, 2 * HIDDEN), neutral, neutral, final_norm]
        for name, part in zip((projection, *norms), parts, strict=False):
            tensors[name.format(k=k, layer=layer) + ".weight"] = part.clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    model.config.name_or_path, model.config.dtype = str(folder), model.dtype  # as from_pretrained leaves them
    return model


def stock_heads(model):
    """A class names the layers after its last only for the published number of layers."""
    layers, config = model.config.num_hidden_layers, model.config
    after = {rf"model\.layers\.{layers + k}\." for k in range(config.num_mtp_layers)}
    model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *after}
    return MtpModel.from_pretrained(model).eval()


@torch.no_grad()
def stock_logits(model, heads, tokens):
    """[heads, vocabulary], from passes with no cache."""
    ids = torch.tensor([tokens])
    states = model(ids[:, :-1], output_hidden_states=True, use_cache=False).hidden_states[-1]
    return heads(ids[:, 1:], states, None, torch.arange(1, len(tokens))[None], None)[1][0]


def watch_proposals(engine, monkeypatch):
    """A list that gets each (tokens, draft). Proposals are as long as can be, and never pause."""
    proposer, seen = engine._loop.stepper._proposer, []
    guess = proposer.guess

    def watched(asked):
        drafts = guess(asked)
        seen.extend((request.sequence.tokens.copy(), x) for (request, _), x in zip(asked, drafts, strict=True))
        return drafts

    monkeypatch.setattr(proposer, "guess", watched)
    monkeypatch.setattr(proposer, "judge", lambda request, *_: setattr(proposer._paces[request], "length", 8))
    return seen


def assert_stock_proposals(model, heads, seen, tolerance=1e-3):
    assert seen
    for tokens, draft in seen:
        logits = stock_logits(model, heads, tokens)[: len(draft)]
        assert draft
        assert (logits.max(-1).values - logits[range(len(draft)), draft]).max() < tolerance
