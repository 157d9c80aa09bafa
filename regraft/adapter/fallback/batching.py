"""Observes which ways of batching leave a model's results as they are for each row alone."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from regraft.adapter import lengths
from regraft.adapter.check import verify
from regraft.adapter.check.comparison import EXACT, INTEGERS
from regraft.adapter.check.faithfulness import keep_weights_private, wide_twin
from regraft.adapter.check.precision import true_float32
from regraft.adapter.check.probe import quiet_about_kernels
from regraft.adapter.fallback.inputs import Inputs, join
from regraft.adapter.fallback.model import FallbackModel, Run
from regraft.adapter.paged_model import rounds_inputs
from regraft.adapter.rewrite.twin import twin, widen
from regraft.errors import UnsupportedModelError
from regraft.kernels.backend import Backend
from regraft.layers.lora import selecting

_SHORT = 4  # tokens. What padding leaves in a recurrent state fades in a longer probe
_PADDING = 11  # a prime, so that it shifts any blocks of tokens
_FED = 2  # tokens after the prompt
_WIDTHS = (64, 128, 256, 512, 1024, 2048, 4096)  # blocks and sparse attention may show only in a long row


class Job(enum.Enum):
    """The kinds of forward pass. Each has its own verdicts."""

    DECODE = enum.auto()
    SCORE = enum.auto()
    EMBED = enum.auto()


@dataclasses.dataclass(frozen=True)
class _Trial:
    """Probe inputs on a twin. Each public method returns what a way of batching gives, and what it should."""

    model: FallbackModel
    job: Job
    inputs: Inputs
    tokens: list[int]  # to feed
    expected: Tensor = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "expected", self._outputs(self.inputs))

    def _outputs(self, inputs: Inputs) -> Tensor:
        """[rows, tokens, width], without any padding that `self.inputs` lack."""
        if self.job is Job.DECODE:
            return self._fed(Run(self.model, inputs))
        extra = inputs.width - self.inputs.width
        if self.job is Job.SCORE:
            return self.model.logits(inputs, _SHORT + extra)[:, :_SHORT]
        hidden = self.model.hidden_states(inputs)
        hidden = hidden[:, extra:] if inputs.left else hidden[:, : hidden.shape[1] - extra]
        if not self.inputs.is_padded:
            return hidden
        return hidden[:, -1:] if inputs.left else hidden[:, :1]

    def _fed(self, run: Run) -> Tensor:
        logits = [run.logits]
        for token in self.tokens:
            run.feed([[token]] * run.rows)
            logits.append(run.logits)
        return torch.cat(logits, 1)

    def _other(self) -> Inputs:
        """Inputs of the same form that give other results."""
        values = self.inputs.values
        if self.inputs.has_media or "input_ids" not in values:
            media = {name: x for name, x in values.items() if isinstance(x, Tensor) and x.is_floating_point()}
            if media := {name: x for name, x in media.items() if x.ndim > 1 and "mask" not in name}:
                return self.inputs.with_values(
                    {name: x.roll(1, -2 if x.ndim > 2 else -1) / 2 for name, x in media.items()}
                )
        return self.inputs.with_values({"input_ids": values["input_ids"].roll(1, -1)})

    def joined(self) -> tuple[Tensor, Tensor]:
        other = self._other()
        expected = torch.cat([self.expected, self._outputs(other), self.expected])
        return self._outputs(join([self.inputs, other, self.inputs], self.model.pad_id)), expected

    def padded(self) -> tuple[Tensor, Tensor]:
        width, labels = self.inputs.shape
        shape = width + _PADDING, labels and labels + _PADDING
        return self._outputs(self.inputs.padded(shape, self.model.pad_id)), self.expected

    def reordered(self) -> tuple[Tensor, Tensor]:
        run, last = Run(self.model, self.inputs), self.inputs.rows - 1
        run.reorder([last, 0, last])
        # The rows part, and then change places in a batch of the same size.
        run.feed([[self.tokens[1]], [self.tokens[0]], [self.tokens[0]]])
        run.reorder([2, 1, 1])
        run.reorder([1, 0])
        run.feed([[self.tokens[1]]] * 2)
        return run.logits, self.expected[[0, last], -1:]

    def fed_at_once(self) -> tuple[Tensor, Tensor]:
        run = Run(self.model, self.inputs)
        run.feed([self.tokens] * run.rows)
        return run.logits, self.expected[:, 1:]


_Test = Callable[[_Trial], tuple[Tensor, Tensor]]


def _agree(actual: Tensor, expected: Tensor, rounded: bool) -> bool:
    if actual.shape != expected.shape:
        return False
    errors = verify.row_errors(actual, expected, ~(expected < verify.MASKED))  # NaN is kept, and fails
    return bool(errors.mean() <= INTEGERS if rounded else errors.max() <= EXACT / 4)


def _first_row(inputs: Inputs) -> Inputs | None:
    """A cheaper probe than the batch. If its media are another row's, that does no harm."""
    tensors = {name: x for name, x in inputs.values.items() if isinstance(x, Tensor)}
    if any(x.shape[:1] != (inputs.rows,) for x in tensors.values()):
        return None
    return dataclasses.replace(inputs.with_values({name: x[:1] for name, x in tensors.items()}), rows=1)


class Batching:
    """What may be done to a model's batches. Each verdict comes from a check in float32, made on first need.

    Token ids are checked on probe ids, and anything else on the first inputs that have those names.

    Args:
        unpaged: The model that `model` is a twin of. The checks run on other twins, which have no hooks and no state.
    """

    def __init__(self, model: FallbackModel, unpaged: Any, backend: Backend, vocabulary: int) -> None:
        self.model, self._unpaged, self._backend, self._vocabulary = model, unpaged, backend, vocabulary
        # Where the user's very modules run, their code would notice a check.
        self._can_check = getattr(vars(unpaged).get("forward"), "func", None) is not model.source
        self.forget()

    def forget(self) -> None:
        self._verdicts: dict[Hashable, bool | None] = {}
        self._widths: dict[Hashable, tuple[int, int]] = {}  # the greatest that may be padded, and the least that not

    def joins(self, job: Job, inputs: Inputs) -> bool:
        """Whether inputs of this form and width may share a batch."""
        return inputs.rows == 1 and bool(self._verdict(_Trial.joined, job, inputs))

    def mixes_rows(self, job: Job, inputs: Inputs) -> bool:
        """Whether probe ids show that the rows of a batch that came as one would change each other's results."""
        return inputs.rows > 1 and self._verdict(_Trial.joined, job, inputs, _SHORT) is False

    def pads(self, job: Job, inputs: Inputs, width: int) -> bool:
        """Whether such inputs may be padded, in a batch that holds `width` tokens for each row."""
        if width > self._widest or not inputs.width:
            return width <= self._widest
        verdict = self._verdict(_Trial.padded, job, inputs)
        # A batch that came padded has no other way to run, so it takes a failed check to refuse it.
        return (verdict or (verdict is None and inputs.is_padded)) and self._pads_long_rows(job, inputs, width)

    def _pads_long_rows(self, job: Job, inputs: Inputs, width: int) -> bool:
        """A pass stands for all shorter rows and a failure for all longer ones, so that no two verdicts conflict."""
        width = min(next((each for each in _WIDTHS if each >= width), _WIDTHS[-1]), self._widest)
        passed, failed = self._widths.get(key := (job, inputs.left), (_SHORT + _PADDING + _FED, lengths.UNLIMITED))
        if passed < width < failed:
            if self._verdict(_Trial.padded, job, inputs, width - _PADDING - _FED) is False:
                failed = width
            else:
                passed = width
            self._widths[key] = passed, failed
        return width <= passed

    def reorders(self, inputs: Inputs) -> bool:
        """Whether `Run.reorder` works."""
        return not self.model.is_hooked and bool(self._verdict(_Trial.reordered, Job.DECODE, inputs))

    def feeds_at_once(self, inputs: Inputs) -> bool:
        """Whether `Run.feed` may be given several tokens for each row."""
        return not self.model.is_hooked and bool(self._verdict(_Trial.fed_at_once, Job.DECODE, inputs))

    @functools.cached_property
    def _widest(self) -> int:
        """Past this, a padded row may leave a table of positions, or get the rotary frequencies of a longer row."""
        try:
            unscaled = lengths.adapt_rotary(twin(self._unpaged)).original
        except UnsupportedModelError:
            return 0
        return min(lengths.trained_length(self._unpaged), unscaled or lengths.UNLIMITED)

    def _verdict(self, test: _Test, job: Job, inputs: Inputs, length: int = 0) -> bool | None:
        """None if there is nothing to compare with. With `length`, it is of so many probe ids, whatever the inputs."""
        names = None if length or inputs.is_plain else (frozenset(inputs.values), inputs.rows > 1, *inputs.unclear)
        key = test, job, inputs.left, inputs.has_media and job is Job.EMBED, names, length
        if key in self._verdicts or not self._can_check:
            return self._verdicts.get(key)
        with true_float32(), quiet_about_kernels(), selecting(None):
            verdict = self._check(test, job, inputs, length)
        if verdict is not None or names is None:  # otherwise these very inputs may be at fault
            self._verdicts[key] = verdict
        return verdict

    def _check(self, test: _Test, job: Job, inputs: Inputs, length: int) -> bool | None:
        verdict = None
        for seed in verify.SEEDS:  # a near tie in a router can fail a right model once
            if not (found := self._trial(job, inputs, length, seed)):
                break
            trial, rounded = found
            try:
                verdict = _agree(*test(trial), rounded)
            except Exception:  # the model's code may fail in any way on a batch
                return False
            if verdict or not trial.inputs.is_plain:
                break
        return verdict

    def _trial(self, job: Job, inputs: Inputs, length: int, seed: int) -> tuple[_Trial, bool] | None:
        """The first that runs, and whether its arithmetic is rounded."""
        tokens, probes = self._ids(_FED, seed), []
        if length or inputs.is_plain or inputs.rows > 1:
            labels = self._ids(_SHORT, seed) if job is Job.SCORE and self.model.is_encoder_decoder else None
            ids = Inputs.of_text(self._ids(length or _SHORT, seed), inputs.left, labels=labels)
            probes.append(dataclasses.replace(ids, has_media=inputs.has_media and job is Job.EMBED))
        if not (length or inputs.is_plain):
            probes += filter(None, [_first_row(inputs) if inputs.rows > 1 else None, inputs])
        for model, rounded in self._twins():
            for probe in probes:
                try:
                    trial = _Trial(model, job, probe, tokens)
                except Exception:  # it needs other inputs, or does not run in float32
                    continue
                if not trial.expected.isnan().any():
                    return trial, rounded
        return None

    def _twins(self) -> Iterator[tuple[FallbackModel, bool]]:
        """In float32 with the model's own attention, then with the plainest, and last in the model's own dtype."""
        model, backend = self._unpaged, self._backend
        is_narrow = self.model.source.dtype.itemsize < 4
        is_offloaded = any(parameter.is_meta for parameter in model.parameters())  # its weights arrive as stored
        rounded = rounds_inputs(model, backend, self.model.source.dtype)

        def fallback(module: Any) -> FallbackModel:
            return FallbackModel(module, self.model.source, self.model.device)

        if is_narrow and not is_offloaded:
            yield fallback(keep_weights_private(widen(twin(model), backend), backend)), rounded
            yield fallback(wide_twin(model, backend)), rounded
        yield fallback(model), rounded or is_narrow

    def _ids(self, count: int, seed: int) -> list[int]:
        """Special tokens, which some models treat apart, are at either end of a vocabulary."""
        low, high = self._vocabulary // 8, max(self._vocabulary // 2, 1)
        generator = torch.Generator().manual_seed(seed + count)
        return torch.randint(low, high, (count,), generator=generator, device="cpu").tolist()
