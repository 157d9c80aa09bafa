"""`regraft check`: how a model is run, and how far its results are from transformers'."""

from typing import Any

import torch
from torch import Tensor

from regraft.cli.messages import CommandError, visible
from regraft.cli.options import Loading
from regraft.cli.stock import Stock, name_of, passages
from regraft.engine.engine import Engine

_LENGTHS = (5, 23, 70)  # of the prompts, which run as one batch and cross several pages
_NEW_TOKENS = 16
_TOP = 5
_EXACT = 2e-3  # the greatest error in float32
_ROUNDING = 1.5  # times transformers' own mean error in a narrow dtype; a sample this small is noisy
_UNANCHORED = 0.5  # the mean gap between two correct runs in a narrow dtype


def run(model: str, show: bool, loading: Loading) -> int:
    with loading.engine(model) as engine:
        print(visible(repr(engine.report)), flush=True)
        _row("max length", f"{engine.max_length:,}")
        if show:
            print(visible(engine.describe_step()) if engine.report.replayed else "There is no recorded step to show.")
        stock, generates = Stock.like(engine, model, loading), engine.model.can_generate()
        prompts = passages(engine, [min(length, max(engine.max_length // 2, 1)) for length in _LENGTHS], seed=0)
        outputs, actual = _from_engine(engine, prompts)

    def from_transformers(dtype: torch.dtype) -> Tensor:
        reference = stock.load(dtype, attn_implementation="eager")  # the others drop soft caps
        return torch.cat([_from_model(reference, *each) for each in zip(prompts, outputs, strict=True)])

    exact = torch.float32 if stock.dtype == torch.float32 or stock.fits(torch.float32) else stock.dtype
    expected = from_transformers(exact)
    scale, unit = (1, "nats") if generates else (expected.std(), "of the hidden states' spread")

    def errors(values: Tensor) -> tuple[float, float]:
        gaps = (values - expected).abs().where(values != expected, 0) / scale  # both may be -inf
        return gaps.mean().item(), gaps.max().item()

    mean, greatest = errors(actual)
    _row("compared with", f"transformers in {name_of(exact)}, on {len(expected):,} values")
    _row(f"error in {loading.quantization or name_of(stock.dtype)}", f"mean {mean:.1e}, greatest {greatest:.1e} {unit}")
    if loading.quantization:
        _row("verdict", f"none: this is the cost of {loading.quantization}")
        return 0
    if stock.codes:  # their kernels may round the inputs, as llama.cpp's do
        measured, allowed = mean, _UNANCHORED
    elif stock.dtype == torch.float32:
        measured, allowed = greatest, _EXACT
    elif exact == torch.float32:
        own_mean, own_greatest = errors(from_transformers(stock.dtype))
        _row("transformers' own", f"mean {own_mean:.1e}, greatest {own_greatest:.1e} {unit}")
        measured, allowed = mean, _ROUNDING * own_mean + _EXACT
    else:
        measured, allowed = mean, _UNANCHORED
    if not measured <= allowed:
        raise CommandError(
            f"regraft differs from transformers by {measured:.1e}, and rounding explains only {allowed:.1e}. "
            "Try --backend torch, and report the model to regraft's maintainers."
        )
    _row("verdict", "matches transformers")
    return 0


def _row(name: str, text: str) -> None:
    print(f"{name:<17} {text}", flush=True)


def _from_engine(engine: Engine, prompts: list[list[int]]) -> tuple[list[Any], Tensor]:
    """The completions, and the log-probabilities of their likeliest tokens. With no head, the hidden states."""
    if not engine.model.can_generate():
        states = engine.embed(prompts, pooling=None, progress=False)
        return [None] * len(prompts), torch.cat([each.flatten().cpu() for each in states])
    config = engine.model.generation_config  # its beams or penalties are no part of the model
    engine.model.generation_config = type(config)(decoder_start_token_id=config.decoder_start_token_id)
    completions = engine.generate(prompts, max_new_tokens=_NEW_TOKENS, top_logprobs=_TOP, progress=False)
    values = [value for each in completions for top in each.top_logprobs or () for value in top.values()]
    return completions, torch.tensor(values)


@torch.no_grad()
def _from_model(model: Any, prompt: list[int], completion: Any) -> Tensor:
    """The same values, from one forward pass with no cache."""

    def row(ids: list[int]) -> Tensor:
        return torch.tensor([ids], device=model.device)

    if completion is None:
        return model.base_model(input_ids=row(prompt)).last_hidden_state.float().flatten().cpu()
    before = completion.token_ids[:-1]
    if model.config.is_encoder_decoder:
        start = model.generation_config.decoder_start_token_id or 0
        inputs = {"input_ids": row(prompt), "decoder_input_ids": row([start, *before])}
    else:
        inputs = {"input_ids": row(prompt + before)}
    logprobs = model(**inputs, use_cache=False).logits[0, -len(before) - 1 :].float().log_softmax(-1).cpu()
    return torch.cat([each[list(top)] for each, top in zip(logprobs, completion.top_logprobs, strict=True)])
