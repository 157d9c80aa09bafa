"""Chooses each request's next token from a step's logits."""

import functools
import math
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from regraft.errors import RequestError
from regraft.kernels import choose_backend
from regraft.kernels.backend import Backend
from regraft.kernels.draws import COLUMNS, DrawRow
from regraft.sampling.generation import Choice, Generation
from regraft.sampling.processors import repairs_logits

_BEST = DrawRow()

TokenScore = tuple[float, bool, dict[int, float] | None]  # log-probability, whether greedy picks it, and the likeliest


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
    return start(logits, generations, backend_for(logits.device)).wait()


@functools.cache
def backend_for(device: torch.device) -> Backend:
    """Whose sampler serves logits on this device."""
    return choose_backend("auto", device, quietly=True)


def start(
    logits: Tensor, generations: Sequence[Generation], backend: Backend, guesses: Sequence[Sequence[int]] = ()
) -> Pending:
    """Begins `choose`. Once it returns, the next step may be launched, and may overwrite the logits.

    With `guesses`, each row's token is the one that would follow these. See `takes_guesses`.
    """
    if not generations:
        return Pending()
    logits = logits.detach() if logits.requires_grad else logits
    rows, failures, observed = [_BEST] * len(generations), dict[int, Exception](), dict[int, tuple[Tensor, Tensor]]()
    for number, generation in enumerate(generations):
        settings = generation.settings
        if settings.do_sample or not settings.needs_only_tokens:
            try:
                rows[number] = row = _draw_row(logits, number, generation, guesses[number] if guesses else ())
                if settings.observer:  # it keeps them, and the step's buffers are used again
                    own = logits[number].to(torch.float32, copy=True)
                    observed[number] = own, (own if row.scores is None else row.scores).clone()
            except Exception as error:
                failures[number] = error
    draws, device, isfinite = backend.draw(logits, rows), logits.device, math.isfinite

    def wait() -> list[Choice | Exception]:
        return [
            Choice(int(numbers[0]))
            if generation.settings.needs_only_tokens and isfinite(numbers[1])
            else _finish(generation, numbers, failures.get(number), observed.get(number), device)
            for number, (generation, numbers) in enumerate(zip(generations, draws.wait(), strict=True))
        ]

    return Pending(wait, None if draws.ids is None else lambda: draws.ids)  # type: ignore[arg-type, return-value]


def takes_guesses(generation: Generation, device: torch.device) -> bool:
    """Whether nothing with a state, and no code of the user's, would be shown tokens that may not stand."""
    settings = generation.settings
    if settings.stopping_criteria or settings.observer:
        return False
    try:
        edits = generation.edits(device) if settings.make_processors else []
    except Exception:  # its row will fail with this
        return False
    return edits is not None and not any(edit.keeps_state for edit in edits)


def _draw_row(logits: Tensor, number: int, generation: Generation, guess: Sequence[int]) -> DrawRow:
    settings = generation.settings
    if settings.do_sample:
        filters = settings.inverse_temperature, min(settings.top_k, 1 << 62), settings.top_p, settings.min_p
        row = DrawRow(generation.uniform(len(guess)), *filters)
    else:
        row = DrawRow()
    if settings.logprobs:
        row.wants_logprobs, row.top_count = True, min(settings.top_logprobs, logits.shape[1])
    if settings.make_processors is None:
        return row
    if settings.highest_biased >= logits.shape[1]:  # a model's own code may cut its head's outputs
        raise RequestError(f"logit_bias {settings.highest_biased} is outside the model's {logits.shape[1]} logits.")
    if (edits := generation.edits(logits.device)) is None or settings.observer:
        # A copy, since a processor may write the next row's scores into the same buffer.
        row.scores = processed(logits[number].float(), generation).clone(memory_format=torch.contiguous_format)
        return row
    ids = generation.ids() + array("i", guess) if guess else generation.ids()
    for edit in edits:
        edit.describe(row, ids)
    return row


def _likeliest(top: list[float], count: int) -> dict[int, float]:
    """From the end of a row of `Draws`."""
    return dict(zip(map(int, top[: min(count, len(top) // 2)]), top[len(top) // 2 :], strict=False))


def _finish(
    generation: Generation,
    numbers: list[float],
    failure: Exception | None,
    observed: tuple[Tensor, Tensor] | None,
    device: torch.device,
) -> Choice | Exception:
    """From a row of `Draws`."""
    (token, raw_peak, peak, logprob, sampled), top = numbers[:COLUMNS], numbers[COLUMNS:]
    settings = generation.settings
    try:
        # Some logits at -inf are fine: that is how a model rules tokens out.
        if not math.isfinite(raw_peak) and not repairs_logits(generation.processors(device)):
            return not_finite()
        if failure is not None:
            return failure
        if not peak > -math.inf:  # +inf is fine: that is how a processor forces a token
            return nan_from_processor() if math.isnan(peak) else nothing_left()
        choice = Choice(int(token))
        if settings.logprobs:
            likeliest = _likeliest(top, settings.top_logprobs if math.isfinite(raw_peak) else 0)
            choice = Choice(int(token), logprob, likeliest if settings.top_logprobs else None, sampled)
        if settings.stopping_criteria or settings.observer:
            return _for_stock(choice, generation, observed, device)
        return choice
    except Exception as error:
        return error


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


def _for_stock(
    choice: Choice, generation: Generation, observed: tuple[Tensor, Tensor] | None, device: torch.device
) -> Choice:
    """Adds what a patched `generate` needs: its criteria's verdict, and rows that outlive the step's buffers."""
    settings, choice = generation.settings, choice._replace(observed=observed)
    if settings.stopping_criteria:
        input_ids = generation.input_ids(device, choice.token)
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


def token_scores(logits: Tensor, targets: Sequence[int], top_count: int = 0) -> list[TokenScore]:
    """For each row of `logits` [rows, vocabulary], the score of its target.

    Raises FloatingPointError if a row is not finite.
    """
    if not targets:
        return []
    if not 0 <= min(targets) <= max(targets) < logits.shape[1]:
        raise IndexError(f"The model has logits for {logits.shape[1]} tokens, and none for {max(targets)}.")
    top_count = min(top_count, logits.shape[1])
    rows = [DrawRow(target=target, wants_logprobs=True, top_count=top_count) for target in targets]
    table = backend_for(logits.device).draw(logits.detach(), rows).wait()
    if not all(math.isfinite(peak) for _, peak, *_ in table):
        raise not_finite()
    return [
        (row[3], row[0] == target, _likeliest(row[COLUMNS:], top_count) if top_count else None)
        for row, target in zip(table, targets, strict=True)
    ]
