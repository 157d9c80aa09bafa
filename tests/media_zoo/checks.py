"""Whether stock `generate` is a reference for a tiny model."""

import torch

from .inputs import sample_inputs
from .models import tiny_model


@torch.no_grad()
def uncached_logprobs(model, inputs, tokens):
    """Return the log-probabilities [len(tokens), vocabulary] at each new token, from one pass with no cache."""
    inputs, fed = dict(inputs), tokens[None, :-1]
    if model.config.is_encoder_decoder:
        start = torch.full((1, 1), model.config.decoder_start_token_id)
        inputs["decoder_input_ids"] = torch.cat([start, fed], 1)
    else:
        causal_text = int(model.config.model_type == "paligemma")
        tails = {"input_ids": fed, "attention_mask": 1, "token_type_ids": causal_text, "mm_token_type_ids": 0}
        for name in tails.keys() & inputs.keys():
            inputs[name] = torch.cat([inputs[name], torch.zeros_like(fed) + tails[name]], 1)
    return model(**inputs, use_cache=False).logits[0, -len(tokens) :].log_softmax(-1)


def measure(model_type, seed=0, new_tokens=12):
    """Return greedy `generate`'s gap from the uncached pass, the effect of another medium, and its distinct tokens."""
    model = tiny_model(model_type, seed)
    inputs = sample_inputs(model_type, model, seed)
    output = model.generate(
        **inputs, max_new_tokens=new_tokens, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    if len(output.logits) != new_tokens:
        raise RuntimeError(f"stopped after {len(output.logits)} tokens")
    tokens = output.sequences[0, -new_tokens:]
    expected = uncached_logprobs(model, inputs, tokens)
    other = uncached_logprobs(model, sample_inputs(model_type, model, seed + 1), tokens)
    gap = (torch.cat(output.logits).log_softmax(-1) - expected).abs().max()
    effect = (other - expected).gather(1, tokens[:, None]).abs().max()
    return gap.item(), effect.item(), len(tokens.unique())
