"""What an engine says about itself."""

from dataclasses import dataclass, field
from html import escape
from typing import Literal

from regraft.adapter.checkpoint.loading import DEQUANTIZED
from regraft.adapter.paged_model import PagedModel
from regraft.engine.lifecycle import AnyStepper
from regraft.runtime.counters import Counters
from regraft.runtime.executor import ReplayStatus
from regraft.runtime.stepper import Stepper


def html_table(title: str, lines: list[tuple[str, str]]) -> str:
    cell = '<{0} style="text-align: left; vertical-align: top">{1}</{0}>'.format
    rows = "".join(f"<tr>{cell('th', escape(name))}{cell('td', escape(text))}</tr>" for name, text in lines)
    return f"<div><b>{escape(title)}</b><table>{rows}</table></div>"


@dataclass(kw_only=True, unsafe_hash=True)
class Stats(Counters):
    """A copy of the engine's totals, and the cache's use now."""

    pages_in_use: int
    states_in_use: int

    @property
    def generated_tokens_per_second(self) -> float:
        return self.generated_tokens / self.seconds if self.seconds else 0.0

    @property
    def tokens_per_second(self) -> float:
        """Prompts and outputs together."""
        return (self.prompt_tokens + self.generated_tokens) / self.seconds if self.seconds else 0.0


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """How a model is being run.

    Attributes:
        mode: "paged", or "fallback" for padded batches on the model's own cache.
        reason: Why the mode is "fallback".
        replayed: Whether steps run from a recording, without the model's Python.
        replay_reason: Why they do not.
        batch_invariant: Whether a request's results are bit-identical whatever else is running.
        kernels: The kernels in use.
        threads: How many threads they run on, or None on a GPU.
        replaced: How many modules of each kind run on them.
        left: The classes that keep their own code although their kind is usually replaced, each with the reason.
        dequantized: How many tensors of each quantised type are held as floats, for want of a kernel.
        divergence: Of a calibrated int4 model from the unquantised one: the mean KL divergence of a token, in nats.
        error: The greatest relative error that the self-check saw.
    """

    mode: Literal["paged", "fallback"]
    reason: str | None
    replayed: bool
    replay_reason: str | None
    batch_invariant: bool
    kernels: str
    threads: int | None = None
    replaced: dict[str, int]
    left: dict[str, str]
    dequantized: dict[str, int] = field(default_factory=dict)
    divergence: float | None = None
    error: float

    def lines(self) -> list[tuple[str, str]]:
        expanded = ", ".join(f"{count} {name} tensors" for name, count in self.dequantized.items())
        return [
            ("mode", f"{self.mode}: {self.reason}" if self.reason else self.mode),
            ("kernels", self.kernels),
            *([("threads", str(self.threads))] if self.threads else []),
            ("replayed", "yes" if self.replayed else f"no: {self.replay_reason}"),
            ("batch invariant", "yes" if self.batch_invariant else "no"),
            ("replaced", ", ".join(f"{count} {name}" for name, count in self.replaced.items()) or "nothing"),
            *(("left", f"{name}: {reason}") for name, reason in self.left.items()),
            *([("dequantised", expanded)] if expanded else []),
            *([] if self.divergence is None else [("divergence", f"{self.divergence:.3f} nats from unquantised")]),
            ("self-check error", f"{self.error:.1e}"),
        ]

    def __repr__(self) -> str:
        return "\n".join(f"{name:<17} {text}" for name, text in self.lines())

    def _repr_html_(self) -> str:
        return html_table("regraft report", self.lines())


def _replay_status(stepper: AnyStepper) -> ReplayStatus:
    if not isinstance(stepper, Stepper):
        return ReplayStatus("the model is in fallback mode")
    return stepper.executor.status(stepper.prepared.hooks)


def report_on(stepper: AnyStepper) -> Report:
    prepared, model, rewrite = stepper.prepared, stepper.prepared.model, stepper.prepared.rewrite
    replaced, error = (dict(rewrite.replaced), rewrite.error) if rewrite else ({}, 0.0)
    if isinstance(model, PagedModel):
        replaced, error = replaced | model.replaced, max(error, model.error)
    why_not, invariant, decode_steps = _replay_status(stepper)
    return Report(
        mode="fallback" if prepared.reason else "paged",
        reason=prepared.reason,
        replayed=why_not is None,
        replay_reason=why_not,
        batch_invariant=invariant,
        kernels=prepared.backend.description + (f"; decode steps: {decode_steps}" if decode_steps else ""),
        threads=prepared.backend.threads if prepared.backend.device.type == "cpu" else None,
        replaced=replaced,
        left=dict(rewrite.left) if rewrite else {},
        dequantized=dict(vars(model.module).get(DEQUANTIZED, {})),
        divergence=prepared.divergence,
        error=error,
    )
