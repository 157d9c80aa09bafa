"""Chooses each request's next token from a step's logits."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.kernels.transfers import download, to_device
from regraft.sampling import device_draws, host_draws
from regraft.sampling.generation import Choice, Generation
from regraft.sampling.processors import repairs_logits

# Bounds the temporaries on an accelerator, which are several times the size of the logits.
_DEVICE_ROWS = 64


class Pending(NamedTuple):
    """Results that a device or another rank is still working on."""

    wait: Callable[[], list] = list
    ids: Callable[[], Tensor] | None = None  # the chosen tokens, on the device, for a step that runs ahead

    @classmethod
    def of(cls, results: list) -> "Pending":
        return cls(lambda: results)


def choose(logits: Tensor, generations: Sequence[Generation]) -> list[Choice | Exception]:
    """The next token for each row of `logits` [rows, vocabulary], or the error that ends that row's request.

    Changes neither the logits nor a generation, so an interrupted step can simply run again.
    """
    return start(logits, generations, on_device=not logits.is_cpu).wait()


def start(logits: Tensor, generations: Sequence[Generation], on_device: bool) -> Pending:
    """Begins `choose`. Once it returns, the next step may be launched, and may overwrite the logits."""
    if not on_device:
        return Pending.of(_choose_on_host(logits, generations))
    if not generations:
        return Pending()
    only_tokens = all(map(operator.attrgetter("settings.needs_only_tokens"), generations))
    return (_tokens_on_device if only_tokens else _choose_on_device)(logits.detach(), generations)


def _choose_on_host(logits: Tensor, generations: Sequence[Generation]) -> list[Choice | Exception]:
    rows = (logits if logits.dtype == torch.float32 else logits.float()).numpy(force=True)
    results: list[Choice | Exception] = []
    with np.errstate(all="ignore"):
        for row, generation in zip(rows, generations, strict=True):
            try:
                results.append(_choose_row(row, generation))
            except Exception as error:
                results.append(error)
    return results


def _choose_row(raw: np.ndarray, generation: Generation) -> Choice:
    settings, values = generation.settings, raw
    token = int(raw.argmax())  # the first NaN, if there is one
    raw_peak = peak = float(raw[token])
    if settings.needs_only_tokens and math.isfinite(peak):
        return Choice(host_draws.draw(raw, peak, settings, generation.uniform())[0] if settings.do_sample else token)
    logits = torch.from_numpy(raw)
    _check_logits(raw_peak, generation, logits.device)
    scores = processed(logits, generation)
    if scores is not logits:
        values = scores.numpy()
        token = int(values.argmax())
        peak = float(values[token])
        _check_scores(peak)
    sampled_logprob = 0.0
    if settings.do_sample and peak < math.inf:
        token, sampled_logprob = host_draws.draw(values, peak, settings, generation.uniform())

    logprob = top = None
    if settings.logprobs:
        total = host_draws.log_total(raw, raw_peak)
        logprob = float(raw[token]) - total
        if settings.top_logprobs:
            likeliest = host_draws.likeliest(raw, settings.top_logprobs) if math.isfinite(raw_peak) else []
            top = {other: float(raw[other]) - total for other in likeliest}
    choice = Choice(token, logprob, top, sampled_logprob)
    return _for_stock(choice, generation, logits, scores) if settings.stopping_criteria or settings.observer else choice


def _choose_on_device(logits: Tensor, generations: Sequence[Generation]) -> Pending:
    """In torch operations, with one copy of a few numbers per row to the host."""
    raw = scores = logits.to(torch.float32, copy=any(map(operator.attrgetter("settings.observer"), generations)))
    failures: dict[int, Exception] = {}
    if with_processors := [row for row, generation in enumerate(generations) if generation.settings.make_processors]:
        scores = raw.clone()
        for row in with_processors:
            try:
                scores[row] = processed(raw[row], generations[row])
            except Exception as error:
                failures[row] = error
    top_count = min(max(map(operator.attrgetter("settings.top_logprobs"), generations)), raw.shape[1])
    parts = [slice(first, first + _DEVICE_ROWS) for first in range(0, len(generations), _DEVICE_ROWS)]
    summaries = torch.cat([_summaries(raw[part], scores[part], generations[part], top_count) for part in parts])
    arrival = download(summaries)

    def finish(row: int, numbers: list[float]) -> Choice | Exception:
        token, raw_peak, peak, logprob, sampled, *top = numbers
        generation, settings = generations[row], generations[row].settings
        try:
            _check_logits(raw_peak, generation, raw.device)
            if row in failures:
                raise failures[row]
            _check_scores(peak)
            likeliest = dict(zip(map(int, top[: min(settings.top_logprobs, top_count)]), top[top_count:], strict=False))
            choice = (
                Choice(int(token), logprob, likeliest or None, sampled) if settings.logprobs else Choice(int(token))
            )
            return _for_stock(choice, generation, raw[row], scores[row])
        except Exception as error:
            return error

    return Pending(
        lambda: [finish(row, numbers) for row, numbers in enumerate(arrival().tolist())],
        lambda: summaries[:, 0].long(),
    )


def _tokens_on_device(logits: Tensor, generations: Sequence[Generation]) -> Pending:
    """The usual case, in the fewest launches: with a small model, the host's time is what bounds a step."""
    peaks, tokens = _peaks_and_tokens(logits, generations)
    tokens = tokens.where(peaks.isfinite(), -1)[:, 0]
    arrival = download(tokens)
    return Pending(
        lambda: [Choice(token) if token >= 0 else not_finite() for token in arrival().tolist()],
        lambda: tokens.clamp(min=0),
    )


def _peaks_and_tokens(
    scores: Tensor, generations: Sequence[Generation], sampled_logprobs: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each row's largest score and its token, both [rows, 1]. Fills in `sampled_logprobs` where a token is drawn."""
    peaks, tokens = scores.max(1, keepdim=True)
    sampled = [row for row, generation in enumerate(generations) if generation.settings.do_sample]
    for first in range(0, len(sampled), _DEVICE_ROWS):
        part = sampled[first : first + _DEVICE_ROWS]
        rows, settings = to_device(part, scores.device), [generations[row].settings for row in part]
        uniforms = [generations[row].uniform() for row in part]
        drawn, logprobs = device_draws.draw(scores[rows].float(), settings, uniforms)
        is_drawn = peaks[rows].isfinite()
        tokens[rows] = drawn.where(is_drawn, tokens[rows])
        if sampled_logprobs is not None and logprobs is not None:
            sampled_logprobs[rows] = logprobs.where(is_drawn, 0.0)
    return peaks, tokens


def _summaries(raw: Tensor, scores: Tensor, generations: Sequence[Generation], top_count: int) -> Tensor:
    """What the host needs to know of each row. float64 [rows, 5 + 2 * top_count]

    The columns are the token, the largest logit, the largest score, the token's own and sampled log-probabilities, the
    top ids, and their log-probabilities.
    """
    sampled_logprobs = scores.new_zeros(len(scores), 1, dtype=torch.float64)
    peaks, tokens = _peaks_and_tokens(scores, generations, sampled_logprobs)
    wants_logprobs = any(map(operator.attrgetter("settings.logprobs"), generations))
    totals = device_draws.log_totals(raw) if wants_logprobs else 0.0
    columns = [tokens, raw.amax(1, keepdim=True), peaks, raw.gather(1, tokens) - totals, sampled_logprobs]
    if top_count:
        top = raw.topk(top_count)
        columns += [top.indices, top.values - totals]
    return torch.cat([column.double() for column in columns], 1)


def processed(logits: Tensor, generation: Generation, appended: Sequence[int] = ()) -> Tensor:
    """One row [vocabulary] after the request's processors, which get a copy since some work in place."""
    if generation.settings.make_processors is None:
        return logits
    input_ids, scores = generation.input_ids(logits.device, *appended), logits[None].clone()
    for processor in generation.processors(logits.device):
        scores = processor(input_ids, scores)
        if not isinstance(scores, Tensor) or scores.shape != (1, len(logits)):
            got = f"shape {list(scores.shape)}" if isinstance(scores, Tensor) else type(scores).__name__
            name = getattr(processor, "__name__", type(processor).__name__)
            raise TypeError(
                f"The logits processor {name} returned {got}. It must return a tensor of shape [1, {len(logits)}]."
            )
    return scores[0].detach().to(logits)


def _for_stock(choice: Choice, generation: Generation, logits: Tensor, scores: Tensor) -> Choice:
    """Adds what a patched `generate` needs: its criteria's verdict, and rows that outlive the step's buffers."""
    settings = generation.settings
    if settings.observer is not None:
        choice = choice._replace(observed=(logits.clone(), scores.clone()))
    if settings.stopping_criteria:
        input_ids = generation.input_ids(logits.device, choice.token)
        latest_scores = None if choice.observed is None else (choice.observed[1][None],)
        verdicts = [criterion(input_ids, latest_scores) for criterion in settings.stopping_criteria]
        choice = choice._replace(meets_criteria=any(map(bool, verdicts)))
    return choice


def not_finite() -> FloatingPointError:
    return FloatingPointError(
        "The model's logits are NaN or infinite. If it runs in float16, it has overflowed: load it in bfloat16 or "
        "float32. Otherwise check its weights, and any hooks, for NaN."
    )


def nan_from_processor() -> FloatingPointError:
    return FloatingPointError("A logits processor produced NaN. To rule a token out, set its score to -inf.")


def nothing_left() -> FloatingPointError:
    return FloatingPointError("The logits processors ruled out every token. Loosen them so that one is left.")


def _check_logits(peak: float, generation: Generation, device: torch.device) -> None:
    """Some logits at -inf are fine: that is how a model rules tokens out."""
    if not math.isfinite(peak) and not repairs_logits(generation.processors(device)):
        raise not_finite()


def _check_scores(peak: float) -> None:
    """A score of +inf is fine: that is how a processor forces a token."""
    if math.isnan(peak):
        raise nan_from_processor()
    if peak == -math.inf:
        raise nothing_left()


def token_scores(logits: Tensor, targets: Sequence[int]) -> tuple[list[float], list[bool]]:
    """For each row of `logits` [rows, vocabulary], its target's log-probability and whether greedy would pick it.

    Raises FloatingPointError if a row is not finite.
    """
    if not logits.is_cpu:
        return token_scores_on_device(logits, targets)
    logprobs, is_greedy = [], []
    with np.errstate(all="ignore"):
        for row, target in zip(logits.detach().unbind(), targets, strict=True):
            values = row.float().numpy()
            best = int(values.argmax())
            if not math.isfinite(peak := float(values[best])):
                raise not_finite()
            logprobs.append(float(values[target]) - host_draws.log_total(values, peak))
            is_greedy.append(best == target)
    return logprobs, is_greedy


def token_scores_on_device(logits: Tensor, targets: Sequence[int]) -> tuple[list[float], list[bool]]:
    """`token_scores` in torch operations."""
    if not targets:
        return [], []
    parts = []
    all_ids = torch.tensor(targets, device=logits.device)[:, None]
    for rows, ids in zip(logits.detach().split(_DEVICE_ROWS), all_ids.split(_DEVICE_ROWS), strict=True):
        rows = rows.float()
        peaks, best = rows.max(1, keepdim=True)
        logprobs = rows.gather(1, ids) - device_draws.log_totals(rows)
        parts.append(torch.cat([peaks.double(), logprobs, (best == ids).double()], 1))
    table = torch.cat(parts).tolist()
    if not all(math.isfinite(peak) for peak, _, _ in table):
        raise not_finite()
    return [logprob for _, logprob, _ in table], [bool(greedy) for _, _, greedy in table]
