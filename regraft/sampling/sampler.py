"""Chooses each request's next token from a step's logits."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from regraft.kernels.cpu import CpuBackend, levels
from regraft.kernels.cpu.draws import DrawRow
from regraft.kernels.transfers import download, to_device
from regraft.sampling import device_draws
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
    if not generations:
        return Pending()
    if not on_device and (native := _native()):
        return Pending.of(_choose_natively(native, logits, generations))
    only_tokens = all(map(operator.attrgetter("settings.needs_only_tokens"), generations))
    pending = (_tokens_on_device if only_tokens else _choose_on_device)(logits.detach(), generations)
    return pending if on_device else Pending.of(pending.wait())


@functools.cache
def _native() -> CpuBackend | None:
    return CpuBackend(levels.chosen()) if levels.available() else None


def _as_floats(logits: Tensor) -> Tensor:
    is_ready = logits.dtype == torch.float32 and logits.stride(1) == 1 and not logits.requires_grad
    return logits if is_ready else logits.detach().float().contiguous()


def _choose_natively(native: CpuBackend, logits: Tensor, generations: Sequence[Generation]) -> list[Choice | Exception]:
    raw, rows, failures = _as_floats(logits), list[DrawRow](), dict[int, Exception]()
    for number, generation in enumerate(generations):
        try:
            rows.append(_draw_row(raw, number, generation))
        except Exception as error:
            rows.append(DrawRow())
            failures[number] = error
    return [
        _finish(generation, numbers, failures.get(number), raw, number, row.scores)
        for number, (generation, row, numbers) in enumerate(zip(generations, rows, native.draw(raw, rows), strict=True))
    ]


def _draw_row(raw: Tensor, number: int, generation: Generation) -> DrawRow:
    settings = generation.settings
    row = DrawRow(wants_logprobs=settings.logprobs, top_count=min(settings.top_logprobs, raw.shape[1]))
    if settings.do_sample:
        row.uniform, row.inverse_temperature = generation.uniform(), settings.inverse_temperature
        row.top_k, row.top_p, row.min_p = min(settings.top_k, 1 << 62), settings.top_p, settings.min_p
    if settings.make_processors is None:
        return row
    if settings.observer or (edits := generation.edits()) is None:
        row.scores = processed(raw[number], generation).contiguous()
        return row
    ids = generation.ids()
    for edit in edits:
        edit.describe(row, ids)
    return row


def _finish(
    generation: Generation, numbers: list[float], failure: Exception | None, raw: Tensor, row: int, scores: Tensor | None
) -> Choice | Exception:
    """From a row of `_summaries`. `scores` is that row after its processors, if it has been computed."""
    token, raw_peak, peak, logprob, sampled, *top = numbers
    settings = generation.settings
    try:
        # Some logits at -inf are fine: that is how a model rules tokens out.
        if not math.isfinite(raw_peak) and not repairs_logits(generation.processors(raw.device)):
            return not_finite()
        if failure is not None:
            return failure
        if not peak > -math.inf:  # +inf is fine: that is how a processor forces a token
            return nan_from_processor() if math.isnan(peak) else nothing_left()
        choice = Choice(int(token))
        if settings.logprobs:
            count = min(settings.top_logprobs, len(top) // 2) if math.isfinite(raw_peak) else 0
            likeliest = dict(zip(map(int, top[:count]), top[len(top) // 2 :], strict=False))
            choice = Choice(int(token), logprob, likeliest if settings.top_logprobs else None, sampled)
        if settings.stopping_criteria or settings.observer:
            return _for_stock(choice, generation, raw[row], raw[row] if scores is None else scores)
        return choice
    except Exception as error:
        return error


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
        return _finish(generations[row], numbers, failures.get(row), raw, row, scores[row])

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


def token_scores(logits: Tensor, targets: Sequence[int]) -> tuple[list[float], list[bool]]:
    """For each row of `logits` [rows, vocabulary], its target's log-probability and whether greedy would pick it.

    Raises FloatingPointError if a row is not finite.
    """
    if not (targets and logits.is_cpu and (native := _native())):
        return token_scores_on_device(logits, targets)
    if not 0 <= min(targets) <= max(targets) < logits.shape[1]:
        raise IndexError(f"The model has logits for {logits.shape[1]} tokens, and none for {max(targets)}.")
    table = native.draw(_as_floats(logits), [DrawRow(target=target, wants_logprobs=True) for target in targets])
    if not all(math.isfinite(peak) for _, peak, *_ in table):
        raise not_finite()
    return [row[3] for row in table], [row[0] == target for row, target in zip(table, targets, strict=True)]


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
