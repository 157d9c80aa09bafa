"""Tiny models with random weights."""

import copy

import torch
import transformers
from torch import nn

from .core import _INDEX, _SIGLIP, CONFIGS, SIDE, SPECIAL, VIDEO, _text, _vision

CONFIGS = CONFIGS | {
    "llava_onevision": _vision(
        _SIGLIP, _text("qwen2"), _INDEX, video_token_index=VIDEO, image_grid_pinpoints=[[SIDE, 2 * SIDE]]
    )
}
MODEL_TYPES = tuple(CONFIGS)
EXCLUDED = {}


@torch.no_grad()
def _randomise(model):
    """The stock initial weights are so small that the output hardly depends on the input."""
    head = model.get_output_embeddings()
    for name, parameter in model.named_parameters():
        path, _, leaf = name.rpartition(".")
        module, noise = model.get_submodule(path), torch.randn_like(parameter)
        if leaf in ("A_log", "dt_bias"):
            parameter.copy_(0.5 * noise - 1)  # A recurrent state then lasts about ten tokens.
        elif "Norm" in type(module).__name__ and leaf == "weight":
            # Random signs stop tied embeddings from echoing the input token.
            parameter.add_(torch.randn_like(noise).sign() * (1 + 0.2 * noise) - 1)
        elif leaf == "weight" and (isinstance(module, nn.Embedding) or module is head):
            parameter.copy_(0.3 * noise / getattr(module, "embed_scale", 1) ** 0.5)
        elif parameter.squeeze().ndim > 1:
            if noise.shape[-1] >= 16:  # Centred rows keep the positions from collapsing to one vector.
                noise -= noise.mean(-1, keepdim=True)
            gain = 0.4 if path.endswith("Attention.q") else 1.5  # T5 does not scale its attention scores.
            if "encoder_attn.out_proj" in path:  # Or the source drowns the decoder's own tokens.
                gain = 0.5
            parameter.copy_(gain * noise * parameter[0].numel() ** -0.5)
        else:
            parameter.add_(0.1 * noise)


def tiny_model(model_type, seed=0):
    """Return a float32 model with eager attention, random parameters and no EOS token."""
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(CONFIGS[model_type]))
    auto = transformers.AutoModelForSeq2SeqLM
    if model_type == "whisper":
        auto = transformers.AutoModelForSpeechSeq2Seq
    elif "vision_config" in CONFIGS[model_type]:
        auto = transformers.AutoModelForImageTextToText
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = auto.from_config(config, dtype=torch.float32, attn_implementation="eager")
        _randomise(model)
    if not config.is_encoder_decoder:  # A generated placeholder would have no features to stand for.
        model.generation_config.suppress_tokens = list(SPECIAL)
    return model.eval()
