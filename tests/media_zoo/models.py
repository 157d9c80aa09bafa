"""Tiny models with random weights."""

import torch
import transformers
from torch import nn

from .configs import CLASS_NAMES, tiny_config
from .core import CORE_TYPES, RESERVED, SPECIAL, VOCAB

_EXCLUDED = {
    "its vision tower needs timm": "fast_vlm gemma3n perception_lm",
    "predicts robot actions and has no `generate`": "pi0 pi05",
    "generates speech, not text": "dia vibevoice",
    "denoises blocks of tokens, so no token has logits given its prefix": "diffusion_gemma",
    "`generate` needs a checkpoint's file of speakers even for text; see qwen2_5_omni_thinker": "qwen2_5_omni",
}
EXCLUDED = {name: reason for reason, names in _EXCLUDED.items() for name in names.split()}
MODEL_TYPES = (*CORE_TYPES, *sorted(CLASS_NAMES.keys() - {*CORE_TYPES, *EXCLUDED}))
# At the usual gain, what the layers add drowns the last token, and these types write one token again and again.
_REPETITIVE = """blenderbot-small encoder-decoder git moonshine mvp speech-encoder-decoder speech_to_text
    vision-encoder-decoder""".split()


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
            if model.config.model_type in _REPETITIVE and path.endswith(("output.dense", "out_proj", "o_proj", "fc2")):
                gain = 0.3
            parameter.copy_(gain * noise * parameter[0].numel() ** -0.5)
        else:
            parameter.add_(0.1 * noise)
    for name, buffer in model.named_buffers():
        if name.endswith("codebook.embed_sum"):  # Mimi's codebooks start at zero, which gives every sound one code.
            buffer.normal_()


def tiny_model(model_type, seed=0):
    """Return a float32 model with eager attention, random parameters and no EOS token."""
    config = tiny_config(model_type)
    model_class = getattr(transformers, CLASS_NAMES[model_type])
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = model_class._from_config(config, dtype=torch.float32, attn_implementation="eager")
        _randomise(model)
    model.generation_config.eos_token_id = None  # Some configs put their default back in place of None.
    if model_type == "pop2piano":  # Checkpoints bring this table, and `generate` fails without it.
        model.generation_config.composer_to_feature_token = {f"composer{n}": n for n in range(1, 22)}
    if not config.is_encoder_decoder:  # A generated placeholder would have no features to stand for.
        special = SPECIAL if model_type in CORE_TYPES else range(RESERVED, VOCAB)
        for module in model.modules():  # Some models hand `generate` over to an inner one.
            if getattr(module, "generation_config", None) is not None:
                module.generation_config.suppress_tokens = list(special)
    return model.eval()
