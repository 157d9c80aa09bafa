"""Whether stock `generate` is a reference for a tiny model."""

import torch
from torch.nn.functional import pad

from .inputs import per_token, sample_inputs
from .models import tiny_model


def _with_codes(model, sound, fed):
    """Return Kyutai's input: each token beside the codes of one frame of sound."""
    codes = model.codec_model.encode(sound).audio_codes.transpose(1, 2)[:, : fed.shape[1]]
    codes = pad(codes, (0, 0, 1, 0), value=model.config.audio_bos_token_id)
    return torch.cat([pad(fed, (1, 0), value=model.config.bos_token_id)[..., None], codes], 2)


@torch.no_grad()
def uncached_logprobs(model, inputs, tokens):
    """Return the log-probabilities [len(tokens), vocabulary] at each new token, from one pass with no cache."""
    inputs, fed = dict(inputs), tokens[None, :-1]
    model_type = model.config.model_type
    if model_type == "blip":  # Its `generate` drops the separator that ends a prompt.
        inputs |= {name: inputs[name][:, :-1] for name in ("input_ids", "attention_mask")}
    elif model_type == "pop2piano":  # Its `generate` puts a composer's embedding before the sound.
        features = inputs.pop("input_features")
        inputs["inputs_embeds"], _ = model.get_mel_conditioner_outputs(features, "composer1", model.generation_config)
    if model_type == "kyutai_speech_to_text":
        inputs = {"input_ids": _with_codes(model, inputs["input_values"], fed)}
    elif model.config.is_encoder_decoder:
        start = model.generation_config.decoder_start_token_id
        start = model.generation_config.bos_token_id if start is None else start
        inputs["decoder_input_ids"] = torch.cat([inputs.get("decoder_input_ids", fed.new_full((1, 1), start)), fed], 1)
    else:
        for name in inputs.keys() & per_token(model_type):
            # New tokens are text like the prompt's last one, except that PaliGemma marks them as causal.
            tail = inputs[name][:, -1:].repeat_interleave(fed.shape[1], 1)
            if name == "token_type_ids" and model_type == "paligemma":
                tail = torch.ones_like(fed)
            inputs[name] = torch.cat([inputs[name], fed if name == "input_ids" else tail], 1)
    if model_type == "voxtral_realtime":
        inputs["input_features"] = inputs["input_features"][..., : 8 * inputs["input_ids"].shape[1]]
    elif model_type == "unlimited_ocr":  # Its window slides over the new tokens, and the prompt stays in sight.
        keys = torch.arange(inputs["input_ids"].shape[1], device=fed.device)
        ages = keys[:, None] - keys
        seen = (ages >= 0) & ((ages < model.config.text_config.sliding_window) | (keys < len(keys) - fed.shape[1]))
        inputs["attention_mask"] = seen.to(model.dtype).log()[None, None]
    model = getattr(model, "thinker", model)
    return model(**inputs, use_cache=False).logits[0, -len(tokens) :].log_softmax(-1)


def measure(model_type, seed=0, new_tokens=12):
    """Return greedy `generate`'s gap from the uncached pass, the effect of another medium, and its distinct tokens."""
    model = tiny_model(model_type, seed)
    inputs = sample_inputs(model_type, model, seed)
    limit = {"thinker_max_new_tokens" if hasattr(model, "thinker") else "max_new_tokens": new_tokens}
    output = model.generate(**inputs, **limit, do_sample=False, output_logits=True, return_dict_in_generate=True)
    if len(output.logits) != new_tokens:
        raise RuntimeError(f"stopped after {len(output.logits)} tokens")
    tokens = output.sequences[0, -new_tokens:]
    expected = uncached_logprobs(model, inputs, tokens)
    other = uncached_logprobs(model, sample_inputs(model_type, model, seed + 1), tokens)
    gap = (torch.cat(output.logits).log_softmax(-1) - expected).abs().max()
    effect = (other - expected).gather(1, tokens[:, None]).abs().max()
    return gap.item(), effect.item(), len(tokens.unique())
