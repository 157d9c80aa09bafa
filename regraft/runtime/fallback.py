"""Runs requests in padded batches, on the model's own forward pass and cache."""

import functools
import itertools
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from regraft.adapter.fallback import FallbackModel
from regraft.adapter.fallback.batching import Batching, Job
from regraft.adapter.fallback.decoding import Decoding
from regraft.adapter.fallback.inputs import ONE_BY_ONE, Inputs, Origin, join, lay_out
from regraft.adapter.media.inputs import count_placeholders, placeholders_of
from regraft.adapter.prepared_model import PreparedModel
from regraft.errors import RequestError, describe
from regraft.layers.lora import selecting
from regraft.options import EngineOptions
from regraft.runtime.counters import Counters
from regraft.runtime.fallback_beams import SearchBatch
from regraft.runtime.requests import BeamRequest, GenerateRequest, PrefillRequest, Request, Row, ScoreRequest
from regraft.runtime.speculation.setup import refuse_speculation
from regraft.sampling.sampler import choose
from regraft.text.prompts import refusal

_BAD_INPUT = (ValueError, RuntimeError, IndexError, TypeError)
_REQUESTS = 128
_PASS_TOKENS = {Job.DECODE: 8192, Job.SCORE: 1024, Job.EMBED: 2048}  # with padding. Scoring keeps each one's logits
_DEVICE_PASS_TOKENS = {Job.DECODE: 8192, Job.SCORE: 4096, Job.EMBED: 16384}  # an accelerator idles on fewer
_CACHE_TOKENS = 32768
_MEDIA_NUMBERS = 1 << 25  # in a batch that is joined from several requests
_NUMBERS_PER_TOKEN = 512  # by which speech, which has no tokens, counts towards those limits
_EXPECTED_OUTPUT = 128  # tokens that a batch leaves room for. Rows that need more take it from the youngest
_WINDOW = 1024  # the waiting requests among which a batch is chosen
_PASS_COST = 64  # of one more forward pass, in tokens of padding


def _as_refusal(error: Exception, indices: list[int]) -> Exception:
    """For media that the model's own code has rejected."""
    if isinstance(error, torch.OutOfMemoryError):
        return error
    cause = str(error) if isinstance(error, RequestError) else f"the model cannot read it ({describe(error)})"
    return refusal(dict.fromkeys(indices, cause))


@dataclass(eq=False)
class _Shared:
    """The inputs of all requests that have one prompt, or rows of one processor's output."""

    given: object  # kept alive, since it is found by its id
    inputs: Inputs
    # Only equal counts are joined. A model counts them over its batch, so one too many could hide one too few.
    placeholders: int = 0


@dataclass(eq=False)
class _Entry:
    """A request, with its inputs as the model takes them."""

    request: Request
    job: Job
    shared: _Shared
    most_rows: int  # in its batch. Each failure halves it, until the request that causes the error is alone

    @functools.cached_property
    def origin(self) -> Origin:
        return Origin(self.shared.inputs, given.row if (given := self.request.prompt.inputs) else 0)

    @functools.cached_property
    def kind(self) -> Hashable:
        """Equal for entries that could share a batch."""
        return (
            self.job,
            isinstance(self.request, PrefillRequest) or type(self.request),
            self.request.adapter,
            (self.origin.inputs.form, self.shared.placeholders),
        )

    @functools.cached_property
    def shape(self) -> tuple[int, int]:
        """Equal for entries that need no padding."""
        if self.job is Job.DECODE and isinstance(self.request, ScoreRequest):
            return self.origin.inputs.width, len(self.request.targets)
        return self.origin.inputs.shape

    @property
    def later(self) -> int:
        """The known tokens after its inputs."""
        if isinstance(self.request, BeamRequest):
            return self.request.search.steps
        return len(self.request.later_tokens()) if self.job is Job.DECODE else 0

    @property
    def passes(self) -> int:
        """As many as it is likely to take."""
        writes = isinstance(self.request, GenerateRequest | BeamRequest)
        return min(self.request.generation.limit, _EXPECTED_OUTPUT) if writes else 1  # type: ignore[attr-defined]

    @property
    def rows(self) -> int:
        """The first output of a beam search stands for all its beams."""
        return self.request.search.width * (not self.request.rank) if isinstance(self.request, BeamRequest) else 1


class FallbackStepper:
    """What the loop drives in place of a `Stepper`, for a model that cannot use the paged cache.

    One batch runs at a time: the oldest request, and others of about its length. Rows leave it, and none join.
    """

    _queue: OrderedDict[Request, _Entry | None]  # an entry is made when its request nears the front
    _batch: list[_Entry]
    _decoding: Decoding | None
    _searches: SearchBatch | None = None

    def __init__(
        self, prepared: PreparedModel, model: FallbackModel, options: EngineOptions, counters: Counters
    ) -> None:
        self.prepared, self._model, self._options, self._counters = prepared, model, options, counters
        self.max_length = prepared.length_limit(options.max_length)
        self.max_requests = options.max_requests or _REQUESTS
        self._cache_tokens = options.cache_tokens or _CACHE_TOKENS
        self._pass_tokens = _PASS_TOKENS if model.device.type == "cpu" else _DEVICE_PASS_TOKENS
        self.batching = Batching(model, prepared.unpaged, prepared.backend, prepared.vocabulary)
        self._shared: weakref.WeakValueDictionary[Hashable, _Shared] = weakref.WeakValueDictionary()
        if options.speculation is not None:
            refuse_speculation(prepared)
        self.reset()

    def add(self, request: Request) -> None:
        self._queue[request] = None

    def drop_withdrawn(self) -> None:
        self._queue = OrderedDict(item for item in self._queue.items() if not item[0].withdrawn)
        self._keep([row for row, entry in enumerate(self._batch) if not entry.request.withdrawn])

    def reset(self, give_back_memory: bool = False) -> None:
        self._model.is_hooked = self.prepared.hooks.active
        self._queue, self._batch, self._decoding = OrderedDict(), [], None
        self._padding: tuple[Inputs, int] | None = None  # if the batch has any: one of its parts, and its width
        if self.prepared.watch.has_foreign_code:  # the weights may be new, and the old ones may have hidden such code
            self.batching.forget()

    def rows(self) -> list[Row]:
        """With hooks a batch is one request, or the rows of one processor's output."""
        if not self._batch:
            return []
        index, (inputs, row) = self._batch[0].request.index, self._batch[0].origin
        return [Row(index - row + each, at) for each in range(inputs.rows) for at in self._model.positions]

    def step(self) -> list[Request]:
        if not self._batch and (refused := self._choose_batch()):
            return refused
        if not self._batch:
            return []
        self._counters.steps += 1
        first, requests = self._batch[0], [entry.request for entry in self._batch]
        try:
            with selecting(self.prepared.adapters[name] if (name := requests[0].adapter) else None):
                if self._decoding is None and self.batching.mixes_rows(first.job, first.origin.inputs):
                    raise RequestError(f"In this model, the rows of a batch change each other's results. {ONE_BY_ONE}")
                if isinstance(requests[0], GenerateRequest):
                    self._generate()
                elif isinstance(requests[0], BeamRequest):
                    self._search()
                else:
                    self._read()
        except Exception as error:  # it belongs to the caller whose request caused it, whoever runs the step
            self._blame(error)
        if not self._batch:
            self._padding = self._searches = None
        return [request for request in requests if request.done]

    def _inputs_of(self, request: Request) -> tuple[Job, _Shared]:
        prompt, has_encoder = request.prompt, self._model.is_encoder_decoder
        if isinstance(request, ScoreRequest) and prompt.inputs is None:
            fed = request.targets[: request.lengths()[1] - len(prompt)]  # the last may have no position
            after, labels = ([], request.targets) if has_encoder else (fed, None)
            types = prompt.token_types and prompt.token_types + prompt.token_types[-1:] * len(after)
            return Job.SCORE, _Shared(None, Inputs.of_text(prompt.token_ids + after, False, types, labels))
        job = Job.DECODE if request.head else Job.EMBED
        given = prompt if prompt.inputs is None else prompt.inputs.batch
        if (shared := self._shared.get((id(given), job))) is None:
            if prompt.inputs is None:
                text = prompt.token_ids if prompt.embeddings is None else prompt.embeddings
                inputs = Inputs.of_text(text, request.head and not has_encoder, prompt.token_types)
            else:
                inputs = Inputs.of_media(prompt.inputs.batch, prompt.inputs.rows, not has_encoder)
            ids = inputs.values.get("input_ids") if inputs.has_media else None
            count = 0 if ids is None else count_placeholders(ids, placeholders_of(self._model.source))
            shared = self._shared[id(given), job] = _Shared(given, inputs, count)
        return job, shared

    def _choose_batch(self) -> list[Request]:
        """Returns the requests whose inputs are refused. If there are any, it chooses nothing yet."""
        if not self._queue:
            return []
        given = next(iter(self._queue)).prompt.inputs
        window = None if given and given.rows > 1 else 1 if self._model.is_hooked else _WINDOW
        entries, refused = [], []
        for request, entry in list(itertools.islice(self._queue.items(), window)):
            try:
                entries.append(entry or _Entry(request, *self._inputs_of(request), self.max_requests))
                self._queue[request] = entries[-1]
            except Exception as error:
                request.error = error
                refused.append(request)
                del self._queue[request]
        if not refused:
            self._searches = None
            alike = [entry for entry in entries if entry.kind == entries[0].kind]
            self._batch = self._rows_of_one_output(alike) if alike[0].origin.inputs.rows > 1 else self._similar(alike)
            for entry in self._batch:
                del self._queue[entry.request]
            inputs = [entry.origin.inputs for entry in self._batch]
            is_padded = inputs[0].is_padded or len({each.shape for each in inputs}) > 1
            self._padding = (inputs[0], max(each.width for each in inputs)) if is_padded else None
        return refused

    def _rows_of_one_output(self, entries: list[_Entry]) -> list[_Entry]:
        """A request for each row comes first, since all rows are computed anyway."""
        firsts = list({entry.origin.row: entry for entry in reversed(entries)}.values())[::-1]
        first = entries[0]
        if len(firsts) == len(entries) or (first.job is Job.DECODE and not self.batching.reorders(first.origin.inputs)):
            return firsts
        taken = set(firsts)
        others = [entry for entry in entries if entry not in taken]
        return firsts + others[: max(first.most_rows - len(firsts), 0)]

    def _similar(self, entries: list[_Entry]) -> list[_Entry]:
        first = entries[0]
        batch = self._fill(entries)
        if len(batch) == 1 or not self.batching.joins(first.job, first.origin.inputs):
            return [first]
        if any(entry.shape != first.shape for entry in batch):
            reach = self._reach(max(entry.shape[0] for entry in batch), max(entry.later for entry in batch))
            if not self.batching.pads(first.job, first.origin.inputs, max(reach, *(each.shape[1] for each in batch))):
                return self._fill([entry for entry in entries if entry.shape == first.shape])
        return batch

    def _reach(self, width: int, later: int) -> int:
        """The width of the padded part of a batch, once it has been fed `later` more tokens."""
        return width if self._model.is_encoder_decoder else width + later

    def _fill(self, entries: list[_Entry]) -> list[_Entry]:
        """The first, and as many of the nearest in length as fit. In their order of arrival."""
        first = entries[0]
        budget = self._options.max_batch_tokens or self._pass_tokens[first.job if first.shape[1] == 0 else Job.SCORE]
        media = [x for x in first.origin.inputs.values.values() if isinstance(x, Tensor) and x.is_floating_point()]
        numbers = sum(x.numel() for x in media) if first.origin.inputs.has_media else 0  # the same in each
        speech = 0 if first.shape[0] else numbers // _NUMBERS_PER_TOKEN
        chosen, parts = set[_Entry](), set[Inputs]()
        widths, rows, tokens, output, most_rows = (0, 0), 0, 0, 0, self.max_requests
        for entry in sorted(entries, key=lambda each: abs(sum(each.shape) - sum(first.shape))):
            widths = max(widths[0], entry.shape[0]), max(widths[1], entry.shape[1])
            rows, width, tokens = rows + entry.rows, sum(widths), tokens + entry.rows * sum(entry.shape)
            output, most_rows = max(output, entry.passes, entry.later), min(most_rows, entry.most_rows)
            parts.add(entry.origin.inputs)
            fits = (
                rows <= most_rows and len(parts) * (width + speech) <= budget and len(parts) * numbers <= _MEDIA_NUMBERS
            )
            fits = fits and (first.job is not Job.DECODE or rows * (width + speech + output) <= self._cache_tokens)
            if chosen and entry.rows and not (fits and rows * width - tokens <= tokens // 8 + _PASS_COST * output):
                break
            chosen.add(entry)
        return [entry for entry in entries if entry in chosen]

    def _keep(self, rows: Sequence[int]) -> None:
        if len(rows) < len(self._batch):
            self._batch = [self._batch[row] for row in rows]
            if not rows:
                self._decoding = None
            elif self._decoding:
                self._decoding.select(rows)

    def _put_back(self, entries: Sequence[_Entry]) -> None:
        """They start again from the tokens that they have."""
        for entry in reversed(entries):
            self._queue[entry.request] = entry
            self._queue.move_to_end(entry.request, last=False)
        self._keep([row for row, entry in enumerate(self._batch) if entry not in entries])

    def _can_split(self) -> bool:
        return len(self._batch) > 1 and self._batch[0].origin.inputs.rows == 1

    def _blame(self, error: Exception) -> None:
        open_entries, first = [entry for entry in self._batch if not entry.request.done], self._batch[0]
        is_first_pass = not (self._decoding and self._decoding.start) and not (self._searches and self._searches.depth)
        self._decoding = None
        if self._can_split():
            for entry in open_entries:
                entry.most_rows = len(self._batch) // 2
            self._put_back(open_entries)
        else:
            media_are_suspect = first.origin.inputs.has_media and is_first_pass and not self._model.is_hooked
            if media_are_suspect and isinstance(error, _BAD_INPUT):
                error = _as_refusal(error, [entry.request.index for entry in open_entries])
            for entry in open_entries:
                entry.request.error = error
        self._batch = []

    def _padding_holds(self, later: int) -> bool:
        """Raises if it does not, and the batch cannot be made anew."""
        if self._padding is None:
            return True
        inputs, width = self._padding
        if self.batching.pads(self._batch[0].job, inputs, self._reach(width, later)):
            return True
        if inputs.is_padded:
            raise RequestError(
                f"At {self._reach(width, later)} tokens, padding changes this model's results. {ONE_BY_ONE}"
            )
        return False

    def _generate(self) -> None:
        """Passes until some row has a new token. Until then, each is fed the tokens that it had before a restart."""
        ready: list[int] = []
        while self._batch and not ready:
            decoding = self._decoding or Decoding(self.batching, [entry.origin for entry in self._batch])
            self._decoding, fed = decoding, decoding.appended
            if not self._padding_holds(fed):
                self._put_back(self._batch)
                return
            if self._can_split() and (room := self._cache_tokens // (decoding.start + fed + 1)) < len(self._batch):
                self._counters.preemptions += len(youngest := self._batch[max(room * 3 // 4, 1) :])
                self._put_back(youngest)
            logits = decoding.logits()
            requests = [cast(GenerateRequest, entry.request) for entry in self._batch]
            if fed == 0:  # an encoder-decoder's `generate` may start with several tokens
                room = self.max_length - decoding.start * self._model.is_encoder_decoder
                for request in requests:
                    request.generation.follow_generate(room, decoding.eos)
            ready = [row for row, request in enumerate(requests) if len(request.generation.token_ids) == fed]
            wanted = logits if len(ready) == len(requests) else logits[ready]
            choices = choose(wanted, [requests[row].generation for row in ready])
            doubtful = self._doubtful([self._batch[row] for row in ready], choices)
            for row, choice in zip(ready, choices, strict=True):
                if self._batch[row] not in doubtful:
                    requests[row].accept(choice)
                    self._counters.generated_tokens += 1
            self._put_back(doubtful)
            self._keep([row for row, entry in enumerate(self._batch) if not entry.request.done])
            if self._batch:
                decoding.append([entry.request.later_tokens()[fed] for entry in self._batch])

    def _search(self) -> None:
        self._searches = searches = self._searches or SearchBatch(self.batching)
        if not self._padding_holds(searches.depth):
            return self._put_back(self._batch)
        requests = {cast(BeamRequest, entry.request): entry.origin for entry in self._batch}
        # Another batch may have held the other outputs of a search.
        if going := {request.search: origin for request, origin in requests.items() if not request.done}:
            errors = searches.advance(going)
            self._counters.generated_tokens += sum(search.width for search in going)
            for request in requests:
                request.error = errors.get(request.search)
        self._keep([row for row, entry in enumerate(self._batch) if not entry.request.done])

    def _doubtful(self, entries: Sequence[_Entry], results: Sequence[Any]) -> list[_Entry]:
        """Those that must run again alone: in float16, padding can overflow where a check in float32 saw nothing."""
        if self._padding is None or self._padding[0].is_padded:
            return []
        doubtful = [each for each, x in zip(entries, results, strict=True) if isinstance(x, FloatingPointError)]
        for entry in doubtful:
            entry.most_rows = 1
        return doubtful

    def _read(self) -> None:
        """Scores or embeds the whole batch."""
        entries = self._batch
        if entries[0].origin.inputs.is_padded:
            self._padding_holds(max(entry.later for entry in entries))
        requests = [cast(PrefillRequest, entry.request) for entry in entries]
        summaries = [request.summary(rows) for request, rows in zip(requests, self._outputs(), strict=True)]
        doubtful = self._doubtful(entries, summaries)
        for entry, request, summary in zip(entries, requests, summaries, strict=True):
            if entry not in doubtful:
                request.take(summary)
        self._put_back(doubtful)
        self._batch = []

    def _outputs(self) -> list[Tensor]:
        """For each request, [tokens, width] from its first wanted position on."""
        job, origins = self._batch[0].job, [entry.origin for entry in self._batch]
        requests = [entry.request for entry in self._batch]
        targets = [request.targets for request in requests if isinstance(request, ScoreRequest)]
        if job is Job.DECODE:
            logits = Decoding(self.batching, origins).logits_along(targets)
            return [row[: len(each)] for row, each in zip(logits, targets, strict=True)]
        parts, places = lay_out(origins)
        inputs = join(parts, self._model.pad_id)
        if job is Job.EMBED:
            hidden = self._model.hidden_states(inputs)
            own = (hidden[place, inputs.span(place)] for place in places)
            return [rows[request.first_wanted :] for rows, request in zip(own, requests, strict=True)]
        starts = [0 if self._model.is_encoder_decoder else len(request.prompt) - 1 for request in requests]
        logits = self._model.logits(inputs, inputs.width - min(starts))
        return [row[at - min(starts) :][: len(each)] for row, at, each in zip(logits, starts, targets, strict=True)]
