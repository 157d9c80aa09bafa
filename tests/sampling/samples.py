"""Drives the sampler without an engine."""

import torch
from transformers import GenerationConfig

from regraft.sampling.generation import Generation
from regraft.sampling.parameters import Sampling
from regraft.sampling.resolution import SamplingDefaults
from regraft.sampling.sampler import choose


def resolved(config=None, tokenizer=None, vocab_size=512, **options):
    generation_config = GenerationConfig()
    vars(generation_config).update(config or {})  # unvalidated, as after an edit of a live model's config
    return SamplingDefaults(generation_config, tokenizer, vocab_size).resolve(Sampling(**options))


def started(settings, prompt=(3, 4), tokenizer=None, *, index=0, sample=0, room=10_000, shared_seed=True, context=None):
    return Generation(
        index, sample, list(prompt), settings, tokenizer, room=room, shared_seed=shared_seed, context=context
    )


@torch.no_grad()
def run(model, generations, choose=choose):
    """Finishes the generations as one batch, on the model's uncached forward, and returns their tokens."""
    while running := [generation for generation in generations if generation.finish_reason is None]:
        rows = [
            model(torch.tensor([each.prompt_ids + each.token_ids]), use_cache=False).logits[0, -1] for each in running
        ]
        for generation, choice in zip(running, choose(torch.stack(rows), running), strict=True):
            if isinstance(choice, Exception):
                raise choice
            generation.accept(choice)
    return [generation.token_ids for generation in generations]
