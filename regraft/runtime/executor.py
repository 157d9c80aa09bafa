"""Computes a step: by replay where it can, and else through the model's own code."""

import contextlib
import functools
import random
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regraft.adapter.changes.hook_stops import HookStops
from regraft.adapter.changes.hooks import HookBridge, Site, any_hooked
from regraft.adapter.check.comparison import MismatchError, noise
from regraft.adapter.check.precision import true_float32
from regraft.adapter.check.verify import require_same_outputs
from regraft.adapter.hidden_states import reporting_twin
from regraft.adapter.media.layers import Field
from regraft.adapter.media.sources import PROBE_STATES
from regraft.adapter.paged_model import PagedModel
from regraft.adapter.rewrite.twin import twin
from regraft.cache.manager import CacheManager
from regraft.cache.storage import Layout, Storage
from regraft.errors import UnsupportedModelError, describe
from regraft.kernels.batch import Segment
from regraft.replay import Replay, UnrecordableError, as_tensors, record
from regraft.replay.interface import MOST_PADDING
from regraft.runtime.scheduler import Limits
from regraft.runtime.step_inputs import StepInputs

_LONGEST_SPAN = 4096  # a step with a longer one runs the model's own code
_MOST_HOOKED = 4  # recordings with stops; a search over layers would else keep one for each


class CacheOutOfMemoryError(torch.OutOfMemoryError):
    """The cache itself does not fit, as opposed to a step."""


class ReplayStatus(NamedTuple):
    """What the report says of the recording that a model's usual step runs from."""

    why_not: str | None  # there is none
    batch_invariant: bool = False
    decode_steps: str | None = None


class StepKind(NamedTuple):
    """What a recording is for."""

    head: bool
    adapters: bool = False
    hidden_states: bool = False
    stops: tuple[Site, ...] = ()
    token_types: bool = False
    fields: tuple[Field, ...] = ()
    last_states: bool = False


class _Failure(NamedTuple):
    """In place of a recording."""

    reason: str
    may_pass_with_other_weights: bool


class Executor:
    """Owns the cache's memory of one paged model, and a recording for each kind of step, on any backend."""

    def __init__(
        self, model: PagedModel, layout: Layout, cache: CacheManager, limits: Limits, max_length: int, vocabulary: int
    ) -> None:
        self._model, self._limits, self._vocabulary = model, limits, vocabulary
        self._max_tokens = max(limits.tokens, max_length if limits.whole_prompts else 0)
        self._max_span = limits.tokens + min(max_length, _LONGEST_SPAN)
        self._cache, capacity, on_gpu = cache, cache.capacity, model.backend.name == "triton"
        # A graph pads its step with one more request.
        table = limits.requests + on_gpu, max(model.most_keys(max_length), min(MOST_PADDING, limits.tokens) * on_gpu)
        self._allocate = functools.partial(Storage, layout, capacity.pages, capacity.slots, *table)
        # The native kernels keep activations in float32, except in a float16 model, whose overflows must show.
        self._wide = model.backend.name == "cpu" and model.dtype != torch.float16
        self._storage: Storage | None = None
        self._replays: dict[StepKind, Replay | _Failure] = {}
        self._reporting: dict[tuple[bool, bool], Any] = {}  # the twins that give hidden states: wide, only the last
        self._hidden_states: deque[Tensor] = deque(maxlen=1)  # of the last step
        self.replay(model.has_head)

    @property
    def storage(self) -> Storage:
        """With memory for all that the cache has handed out, and with what it has restored from the host."""
        try:
            self._storage = self._storage or self._allocate()
            self._storage.follow(self._cache)
        except torch.OutOfMemoryError as error:
            raise CacheOutOfMemoryError(*error.args) from None
        return self._storage

    def replay(self, head: bool, adapters: bool = False) -> Replay | None:
        """The recording of this kind of step, which is made on first use. None if the step cannot be recorded."""
        return self._replay(StepKind(head, adapters))

    def replay_for(self, inputs: StepInputs, hooks: HookBridge | None = None, record: bool = True) -> Replay | None:
        """With `hooks`, one that stops for them. Without `record`, only one that has been made."""
        stops = hooks.sites if hooks and not inputs.hidden_states else ()
        kind = StepKind(
            inputs.head,
            "adapters" in inputs.named,
            inputs.hidden_states,
            stops,
            "token_types" in inputs.named,
            inputs.fields,
            inputs.last_states,
        )
        if "embeddings" in inputs.named or not (record or kind in self._replays):
            return None
        return self._replay(kind, hooks) if len(inputs.named["ids"]) <= self._largest(kind) else None

    def _largest(self, kind: StepKind) -> int:
        """The most tokens that a recording takes."""
        has_spans = any(field.is_ahead for field in kind.fields)
        return self._max_span if has_spans else self._max_tokens

    def write_sources(self, states: list[Tensor], pages: list[Any]) -> None:
        """See `PagedModel.write_sources`."""
        self._model.write_sources(self.storage, states, pages, self._module(self._wide))

    def _replay(self, kind: StepKind, hooks: HookBridge | None = None) -> Replay | None:
        if (found := self._replays.get(kind)) is None:
            for old in [each for each in self._replays if each.stops][: 1 - _MOST_HOOKED] if kind.stops else ():
                del self._replays[old]
            try:
                found = self._record(kind, hooks)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the model's own code is still right
                reason = str(error) if isinstance(error, UnrecordableError) else describe(error)
                found = _Failure(reason, isinstance(error, MismatchError))
            self._replays[kind] = found
        return None if type(found) is _Failure else found  # type: ignore[return-value]

    def renew(self, changed: set[int]) -> None:
        """Brings the recordings up to date with new values of the tensors and weights that have these ids."""
        for kind, found in list(self._replays.items()):
            if found.may_pass_with_other_weights if isinstance(found, _Failure) else not found.renew(changed):
                del self._replays[kind]

    @property
    def proves_rows_independent(self) -> bool:
        """Whether the usual step has a recording in which no token can reach another, whatever the weights."""
        found = self._replays.get(StepKind(self._model.has_head))
        return isinstance(found, Replay) and found.batch_invariant

    def status(self, hooks: HookBridge | None = None) -> ReplayStatus:
        """It records nothing, so any thread may ask. While the memory is given back, it is the last that was known."""
        if found := self._replays.get(kind := StepKind(self._model.has_head)):
            self._status = _status_of(found)
        if not (hooks and hooks.active):
            return self._status
        if reason := hooks.why_not_replayed:
            return ReplayStatus(reason)
        found = self._replays.get(kind._replace(stops=hooks.sites))
        return _status_of(found) if found else ReplayStatus(self._status.why_not)

    def listing(self) -> list[str]:
        """The usual step as lines of text."""
        replay = self.replay(self._model.has_head)
        return replay.listing(self._module(self._wide)) if replay else []

    def run(self, inputs: StepInputs, replay: Replay | None) -> Tensor:
        """[logit rows, width], valid until the next step. With no replay, the model's own code runs."""
        self.storage.batch.fill(inputs.segments, inputs.pages)
        if replay is not None:
            return replay.run(inputs.named, len(inputs.segments))
        return self._forward(inputs)[: len(inputs.named["logit_rows"])]

    def take_hidden_states(self) -> Tensor:
        """[tokens, all layers' widths] or only the last layer's, after a step that wanted them."""
        return self._hidden_states.pop()

    def try_adapters(self) -> None:
        """Raises if a step cannot run with the loaded adapters. An error later would reach other requests too."""
        if self.replay(self._model.has_head, adapters=True):
            return
        try:
            self._forward(self._rehearsal(StepKind(self._model.has_head, adapters=True), 3, [0, 2]))
        except RuntimeError as error:
            raise UnsupportedModelError(
                f"The adapter cannot run beside other requests ({describe(error)}). "
                "Load it with PEFT, and give that model to regraft.wrap."
            ) from error

    def copy_pages(self, copies: list[tuple[int, int, int]]) -> None:
        for group, source, target in copies:
            pool = self.storage.page_pools[group]
            pool[target] = pool[source]

    def release(self) -> None:
        """Gives the memory back. Recordings hold its addresses, so they go too unless those stay valid."""
        if self._model.backend.name == "cpu":
            self.storage.discard()
            for found in self._replays.values():
                if isinstance(found, Replay):
                    found.release()
        else:
            self._status, self._replays, self._storage = self.status(), {}, None
            if self._model.backend.device.type != "cpu":
                torch.accelerator.empty_cache()

    def _module(self, wide: bool, kind: StepKind | StepInputs | None = None) -> Any:
        module = self._model.wide_module if wide else self._model.module
        if kind is None or not (kind.hidden_states or kind.last_states):
            return module
        if (key := (wide, kind.last_states)) not in self._reporting:
            self._reporting[key] = reporting_twin(module, self._hidden_states.append, kind.last_states)
        return self._reporting[key]

    def _forward(self, inputs: StepInputs, module: Any = None) -> Tensor:
        module = self._module(False, inputs) if module is None else module
        return self._model.forward(
            self.storage, as_tensors(inputs.named, self._model.backend.device), inputs.head, module, inputs.fields
        )

    def _rehearsal(self, kind: StepKind, tokens: int, logit_rows: list[int]) -> StepInputs:
        """A step on the scratch pages and slot, with the batch filled for it."""
        storage, choices = self.storage, random.Random(tokens)
        ids = [choices.randrange(self._vocabulary // 8, self._vocabulary // 2 + 1) for _ in range(tokens)]
        # The largest trace may be longer than a table of positions. On a GPU, a read past it ends the CUDA context.
        named: dict[str, Any] = {
            "ids": ids,
            "positions": [token % 8 for token in range(tokens)],
            "logit_rows": logit_rows,
        }
        if original := self._model.rope_scaling.original:
            named["rope_lengths"] = [original] * tokens
        if kind.adapters:
            named["adapters"] = [token % 2 for token in range(tokens)]
        if kind.token_types:
            named["token_types"] = [token % 2 for token in range(tokens)]
        if kind.fields:
            media = noise(tokens, sum(field.width for field in kind.fields), device=self._model.backend.device) / 4
            for field, columns in zip(kind.fields, media.split([field.width for field in kind.fields], 1), strict=True):
                if field.is_ahead:
                    columns.zero_()[0] = 1
            named["media"] = media
        pages: list[Any] = [[storage.scratch_pages] * len(storage.page_pools)]
        if self._model.has_source:
            self.write_sources([self._model.probe_states], pages)
        segment = Segment(0, tokens, 0, -1, storage.scratch_slot, PROBE_STATES)
        inputs = StepInputs(kind.head, [segment], pages, named, kind.hidden_states, kind.fields, kind.last_states)
        storage.batch.fill(inputs.segments, inputs.pages)
        return inputs

    @true_float32()
    def _record(self, kind: StepKind, hooks: HookBridge | None) -> Replay:
        model, head, module, stops = self._model, kind.head, self._module(self._wide, kind), None

        def example(tokens: int, logit_rows: int) -> dict[str, Tensor]:
            return as_tensors(self._rehearsal(kind, tokens, list(range(logit_rows))).named, model.backend.device)

        def forward(inputs: Mapping[str, Tensor]) -> Tensor:
            with stops.recording(module) if stops else contextlib.nullcontext():
                return model.forward(self.storage, inputs, head, module, kind.fields)

        # The user's hooks are on the model's own module, and must neither be recorded nor meet a rehearsal.
        if kind.stops or (module is model.module and any_hooked(module)):
            module = twin(module)
        if hooks and kind.stops:
            narrow = twin(model.module)
            stops = HookStops(
                hooks, narrow, lambda *size: model.forward(self.storage, example(*size), head, narrow, kind.fields)
            )
        most = self._largest(kind) if model.backend.name == "cpu" else min(self._largest(kind), model.most_traced)
        largest = most, self._limits.logit_rows if head else most
        replay = record(forward, example, model.backend, largest)

        other = self._rehearsal(kind, 5, [1, 2, 4])
        expected, actual = self._forward(other, module), replay.run(other.named, 1)
        require_same_outputs("the replayed step", actual, expected, model.rounded or model.dtype != torch.float32)
        in_graphs = self._limits.tokens, self._limits.logit_rows if head else self._limits.tokens
        replay.use_graphs(self.storage, in_graphs, lambda tokens: self._rehearsal(kind, tokens, [0]).named)
        if stops:
            stops.end_rehearsals()
        return replay


def _status_of(found: Replay | _Failure) -> ReplayStatus:
    if isinstance(found, _Failure):
        return ReplayStatus(found.reason)
    return ReplayStatus(None, found.batch_invariant, found.decode_steps)
