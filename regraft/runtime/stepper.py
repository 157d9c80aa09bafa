"""The paged step, for every device and any number of ranks: plan, launch, collect."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from regraft.adapter.paged_model import PagedModel
from regraft.adapter.prepared_model import PreparedModel
from regraft.cache.manager import CacheManager
from regraft.cache.step import Step
from regraft.kernels.batch import Segment
from regraft.kernels.transfers import to_device
from regraft.options import EngineOptions
from regraft.replay import Replay
from regraft.runtime.beams import Beam, Searches
from regraft.runtime.counters import Counters
from regraft.runtime.executor import Executor
from regraft.runtime.ranks import SingleRank
from regraft.runtime.requests import BeamRequest, GenerateRequest, PrefillRequest, Request, Row
from regraft.runtime.scheduler import Chunk, Plan, Scheduler
from regraft.runtime.sizing import advice_on_memory, plan_sizes
from regraft.runtime.source_work import SourceWork
from regraft.runtime.speculation.mtp import MtpProposer
from regraft.runtime.speculation.proposer import Proposer
from regraft.runtime.speculation.setup import make_proposer
from regraft.runtime.step_inputs import StepInputs, step_inputs
from regraft.sampling import sampler
from regraft.sampling.beams import candidates
from regraft.sampling.sampler import Pending


class StepDiscarded(Exception):
    """A hook has done what the replayed step could not follow. The requests must start again, with no replay."""


@dataclass
class Ticket:
    """A step that has been launched, and whose results the requests do not have yet."""

    chunks: list[Chunk]
    outputs: Tensor  # [logit rows, width], valid until the next launch
    last_states: Sequence[tuple[int, Tensor]] = ()  # for prediction heads: each chunk's first position and its rows
    # The rest is filled in by `Stepper._start_results`.
    started: bool = False
    prefills: dict[PrefillRequest, slice] = field(default_factory=dict)  # each one's rows of the outputs
    samples: dict[GenerateRequest, int] = field(default_factory=dict)  # each one's first row
    drafts: dict[GenerateRequest, list[int]] = field(default_factory=dict)  # the proposals in the rows after that
    beams: dict[Beam, int] = field(default_factory=dict)  # each one's row
    candidates: Pending = Pending()  # noqa: RUF009  one for each of `beams`
    summaries: Pending = Pending()  # noqa: RUF009  one for each of `prefills`
    choices: Pending = Pending()  # noqa: RUF009  one for each of `samples`
    by_row: bool = False  # whether `choices` has one for each row of the outputs, as if all proposals were right

    def fill_in(self, ids: list[int], chunks: list[Chunk], segments: list[Segment]) -> Tensor | list[int]:
        """A later step's ids with the tokens that this one is choosing, on the device, without waiting for them."""
        places: dict[Request, int] = {request: place - len(self.samples) for place, request in enumerate(self.samples)}
        pairs = zip(chunks, segments, strict=True)
        found = [(segment.first_row, places[chunk.request]) for chunk, segment in pairs if chunk.request in places]
        if not found:
            return ids
        assert self.choices.ids is not None
        chosen = self.choices.ids()
        for row, place in found:
            ids[row] = place
        if ids == list(places.values()):
            return chosen
        given = to_device(ids, chosen.device)
        return chosen[given] if len(found) == len(ids) else given.where(given >= 0, chosen[given.clamp(max=-1)])


class Stepper:
    """Advances the requests of a paged model. Only the thread that holds the loop's lock calls it.

    Each call of `step` launches at most one forward pass, and collects those that the plan does not leave in flight.
    """

    def __init__(
        self,
        prepared: PreparedModel,
        model: PagedModel,
        options: EngineOptions,
        counters: Counters,
        ranks: SingleRank,
        alone: bool,
    ) -> None:
        """`alone` says that the engine has loaded the model, so that no trainer shares its GPU."""
        self.prepared, self.model, self._counters, self._ranks = prepared, model, counters, ranks
        self._prefix_cache, wanted_length = options.prefix_cache, prepared.length_limit(options.max_length)
        if options.cache_dtype:
            model.narrow_cache(options.cache_dtype)
        layout, capacity, limits = plan_sizes(model, options, wanted_length, ranks, alone)
        self.max_length, self.max_requests = capacity.longest(wanted_length), limits.requests
        self.max_source_length = capacity.pages * capacity.page_size
        self.scheduler = Scheduler(CacheManager(capacity), limits, model.rope_scaling)
        with advice_on_memory(limits.tokens, limits.requests):
            self._proposer = make_proposer(options, prepared, capacity, limits.requests, self.max_length)
            self.executor = Executor(
                model, layout, self.scheduler.cache, limits, self.max_length, prepared.decoder_vocabulary
            )
        self._heads = self._proposer if isinstance(self._proposer, MtpProposer) else None
        ranks.require_same_replay(self.executor.replay(model.has_head) is not None)
        self._sampler = model.backend if model.backend.name == "triton" else sampler.backend_for(model.backend.device)
        self.resets = 0
        self.reset()

    def add(self, request: Request) -> None:
        if isinstance(request, BeamRequest):
            self._searches.add(request)
        elif self.model.has_source and not request.head:
            self._sources.to_embed.append(request)  # type: ignore[arg-type]
        elif not request.follows:
            self.scheduler.add(request)

    def drop_withdrawn(self) -> None:
        self._searches.drop_withdrawn()
        self._drop_ended(also_waiting=True)

    def reset(self, give_back_memory: bool = False) -> None:
        """Forgets every request and all that is cached, whatever state an interrupted step has left."""
        self.resets += 1
        self._sources = SourceWork(self.prepared, self.executor, self.scheduler)
        self._searches = Searches(self.scheduler, self.executor)
        self.tickets: deque[Ticket] = deque()  # oldest first
        self._in_model: list[Chunk] = []
        self._hooked = self.prepared.hooks.active  # the loop resets the stepper whenever hooks come or go
        # A step can run ahead if it needs nothing from the one before but the sampled ids, and nobody watches it.
        reads_outputs = self._heads or self.model.head_input_width
        self._needs_only_ids = not (reads_outputs or self._hooked or self.model.positions_depend_on_tokens)
        self.scheduler.reset(self._prefix_cache and not self._hooked)
        self.scheduler.before_admission = self._heads.admit if self._heads and not self._hooked else None
        if self._proposer:
            self._proposer.reset(give_back_memory)
        if give_back_memory:
            self.executor.release()

    def rows(self) -> list[Row]:
        """The rows of the forward pass that is running."""
        if not self._in_model:
            return []
        if (only_wanted := self.prepared.hooks.at_logit_rows) is None:
            only_wanted = Step.current().head_input is not None
        rows = [
            Row(request.index, request.sequence.computed + offset)
            for request, count, wanted in self._in_model
            for offset in range(count - wanted if only_wanted else 0, count)
        ]
        first = self._in_model[0].request
        return rows or [Row(first.index, first.sequence.computed)]  # the head gets the first row if none is wanted

    def step(self) -> list[Request]:
        """Advances some requests, and returns those that have ended."""
        try:
            if self._sources.to_embed:
                self._counters.steps += 1
                return self._sources.embed()
            proposer = None if self._hooked else self._proposer
            if proposer and self.tickets and proposer.is_due(list(self.tickets[-1].samples)):
                return self._collect(self.tickets.popleft())  # a proposal needs the newest token
            proposed = self._propose(proposer) if proposer and not self.tickets else []
            plan, tickets, ended = self._plan(), self.tickets, []
            if plan.chunks:
                tickets.append(self._launch(plan))
            elif not tickets:
                return self._refuse_first()
            for _ in range(len(tickets) - plan.depth if plan.chunks else 1):
                ended += self._collect(tickets.popleft())
            if tickets and not tickets[-1].started:
                # Not before the older ones are collected: processors and page names need the tokens that those gave.
                self._start_results(tickets[-1])
            for request in proposed:
                request.draft = []
            return ended
        except torch.OutOfMemoryError:
            with advice_on_memory(self.scheduler.limits.tokens, self.max_requests):
                raise

    def _propose(self, proposer: Proposer) -> list[GenerateRequest]:
        """Gives drafts to the requests that decode, and returns those. Not with hooks, which would see wrong tokens."""
        proposer.keep_only(self.scheduler.running)  # some may have been preempted
        if not (room := self.scheduler.room_for_drafts()):
            return []
        proposer.propose(list(room), list(room.values()))
        drafts = self._ranks.decide(lambda: [request.draft for request in room], 48 * len(room)).wait()
        for request, draft in zip(room, drafts, strict=True):
            request.draft = draft
        return list(room)

    def _plan(self) -> Plan:
        replay = self.executor.replay(self.model.has_head) if self._needs_only_ids else None
        started, preemptions = time.perf_counter(), self.scheduler.preemptions
        in_flight = {
            request for ticket in self.tickets for request in (*ticket.prefills, *ticket.samples, *ticket.beams)
        }
        plan = self.scheduler.plan(in_flight, can_run_ahead=replay is not None and replay.has_graphs)
        self._counters.preemptions += self.scheduler.preemptions - preemptions
        self._counters.scheduling_seconds += time.perf_counter() - started
        return plan

    def _launch(self, plan: Plan) -> Ticket:
        started, executor = time.perf_counter(), self.executor
        inputs = step_inputs(plan.chunks, self.model, self.prepared.adapters, plan.decoding)
        if self.tickets:
            inputs.named["ids"] = self.tickets[-1].fill_in(inputs.named["ids"], plan.chunks, inputs.segments)
        inputs.last_states = bool(self._heads and any(chunk.request in self._heads.state for chunk in plan.chunks))
        self._counters.scheduling_seconds += time.perf_counter() - started
        # A recording is made before activations pass, since its rehearsals must not reach the next stage.
        replay = self._replay_with_hooks(plan, inputs) if self._hooked else executor.replay_for(inputs)
        if not plan.decoding:
            self._sources.write([request for request, _, _ in plan.chunks])
        self._in_model = plan.chunks
        with self._ranks.passing_activations():
            outputs = executor.run(inputs, replay)
        self._in_model = []
        if self._hooked and replay is None:
            self.prepared.hooks.note_trial()
        elif self._hooked and self.prepared.hooks.why_not_replayed:
            raise StepDiscarded
        if inputs.hidden_states:
            rows = iter(executor.take_hidden_states())
            for request, count, _ in plan.chunks:
                start = request.sequence.computed
                request.hidden_states.update(zip(range(start, start + count), rows, strict=False))  # type: ignore[union-attr]
        self._counters.steps += 1
        if not inputs.last_states:
            return Ticket(plan.chunks, outputs)
        states = executor.take_hidden_states().split([segment.length for segment in inputs.segments])
        starts = (request.sequence.computed for request, _, _ in plan.chunks)
        return Ticket(plan.chunks, outputs, list(zip(starts, states, strict=True)))

    def _replay_with_hooks(self, plan: Plan, inputs: StepInputs) -> Replay | None:
        """A recording takes as long as many steps, so for prompts alone none is made."""
        hooks = self.prepared.hooks
        if not hooks.may_be_replayed:
            return None
        decodes = any(request.sequence.computed >= request.lengths()[0] for request, _, _ in plan.chunks)
        if replay := self.executor.replay_for(inputs, hooks, record=decodes):
            # As in the model's own code, the head and its hooks get the first row if none is wanted.
            inputs.named["logit_rows"] = inputs.named["logit_rows"] or [0]
        return replay

    def _start_results(self, ticket: Ticket) -> None:
        """Commits what the step writes to the cache, and starts to turn its outputs into results. It does not wait."""
        started, row, ticket.started = time.perf_counter(), 0, True
        for request, count, wanted in ticket.chunks:
            first, row = row, row + wanted
            # A step that ran ahead may have a row too many. The request's pages can go to another at once, since the
            # device runs whatever writes to them next after that row.
            if request.done or request.withdrawn:
                continue
            if wanted and isinstance(request, GenerateRequest):
                for sample in (request, *request.followers):
                    ticket.samples[sample] = first
                if wanted > 1:  # it is committed once it is known how many of them are right
                    ticket.drafts[request] = request.draft[: wanted - 1]
                    continue
            elif wanted and isinstance(request, PrefillRequest):
                ticket.prefills[request] = slice(first, row)
            elif wanted and isinstance(request, Beam):
                ticket.beams[request] = first
            self.scheduler.cache.commit(request.sequence, count)
        self._counters.scheduling_seconds += time.perf_counter() - started
        if prefills := ticket.prefills:
            outputs = self._logits(ticket.outputs) if next(iter(prefills)).head else ticket.outputs
            room = sum(32 + (20 + 16 * x.top_count) * (rows.stop - rows.start) for x, rows in prefills.items())
            ticket.summaries = self._ranks.on_outputs(lambda: [x.summary(outputs[prefills[x]]) for x in prefills], room)
        if beams := [(beam.search, beam.tokens) for beam in ticket.beams]:
            logits = self._rows_of(ticket.outputs, list(ticket.beams.values()))
            room = sum(64 * search.candidates_each for search, _ in beams)
            ticket.candidates = self._ranks.decide(lambda: candidates(logits, beams), room)
        if ticket.drafts and self._takes_guesses(ticket):
            rows = [(x, ticket.drafts.get(x, [])[:right]) for x, _, wanted in ticket.chunks for right in range(wanted)]  # type: ignore[call-overload]
            generations, guesses = [request.generation for request, _ in rows], [guess for _, guess in rows]  # type: ignore[attr-defined]
            ticket.choices = self._ranks.sample(self._logits(ticket.outputs), generations, self._sampler, guesses)
            ticket.by_row = True
        elif ticket.samples:
            ticket.choices = self._sample(ticket.outputs, ticket.samples)

    def _takes_guesses(self, ticket: Ticket) -> bool:
        """On a GPU, a round for each right proposal would wait for the device each time."""
        askers, backend = [request for request, _, wanted in ticket.chunks if wanted], self._sampler
        if backend.name != "triton" or askers != list(ticket.samples):
            return False
        return all(sampler.takes_guesses(request.generation, backend.device) for request in ticket.samples)

    def _logits(self, outputs: Tensor) -> Tensor:
        """The outputs without the head's input, which follows each row of logits if Medusa heads read it."""
        return outputs[:, :-extra] if (extra := self.model.head_input_width) else outputs

    def _rows_of(self, outputs: Tensor, rows: list[int]) -> Tensor:
        logits = self._logits(outputs)
        if rows != list(range(rows[0], rows[0] + len(rows))):
            return logits[to_device(rows, logits.device)]
        return logits[rows[0] : rows[-1] + 1] if len(rows) < logits.shape[0] else logits

    def _sample(self, outputs: Tensor, samples: dict[GenerateRequest, int]) -> Pending:
        logits = self._rows_of(outputs, list(samples.values()))
        return self._ranks.sample(logits, [request.generation for request in samples], self._sampler, ())

    def _collect(self, ticket: Ticket) -> list[Request]:
        """Waits for a step's results, and gives them to its requests. Returns those that have ended."""
        if not ticket.started:
            self._start_results(ticket)
        for prefill, summary in zip(ticket.prefills, ticket.summaries.wait(), strict=True):
            prefill.take(summary)
        self._accept_tokens(ticket)
        if self._heads and ticket.last_states:
            self._heads.follow({chunk.request: x for chunk, x in zip(ticket.chunks, ticket.last_states, strict=True)})
        started = time.perf_counter()
        for leader in ticket.samples:
            followers, leader.followers = leader.followers, ()
            for follower in followers:
                follower.cached_tokens, follower.follows = leader.cached_tokens, False
                if not (follower.done or follower.withdrawn):
                    self.executor.copy_pages(self.scheduler.fork(leader, follower))
        if ended := [request for request in (*ticket.prefills, *ticket.samples) if request.done]:
            self._drop_ended()
        for beam, found in zip(ticket.beams, ticket.candidates.wait(), strict=True):
            ended += self._searches.take(beam, found)
            self._counters.generated_tokens += 1
        self._counters.scheduling_seconds += time.perf_counter() - started
        return ended

    def _accept_tokens(self, ticket: Ticket) -> None:
        """A request whose token is the one that was proposed goes on to its next row, in another round."""
        samples, found, right = ticket.samples, ticket.choices.wait(), 0
        while samples:
            going_on, choices = {}, [found[row] for row in samples.values()] if ticket.by_row else found
            for (request, row), choice in zip(samples.items(), choices, strict=True):
                if request.withdrawn:
                    continue
                request.accept(choice)
                self._counters.generated_tokens += 1
                if self._proposer is None:
                    continue
                draft = ticket.drafts.get(request, [])
                if not request.done and draft[right : right + 1] == request.sequence.tokens[-1:]:
                    going_on[request] = row + 1
                    continue
                if extra := self.model.head_input_width:
                    self._proposer.observe(request, ticket.outputs[row, -extra:])
                if draft:
                    self._proposer.judge(request, len(draft), right)
                    self._counters.proposed_tokens += len(draft)
                    self._counters.accepted_tokens += right
                    self.scheduler.cache.commit_part(request.sequence, 1 + right, 1 + len(draft))
            samples, right = going_on, right + 1
            if samples and not ticket.by_row:
                found = self._sample(ticket.outputs, samples).wait()

    def _drop_ended(self, also_waiting: bool = False) -> None:
        self.scheduler.drop_ended(also_waiting)
        if self._proposer:
            self._proposer.keep_only(self.scheduler.running)
        if not self.scheduler.running and self._ranks.stages == 1:
            self.tickets.clear()  # a step that ran ahead would keep its requests alive until the next call

    def _refuse_first(self) -> list[Request]:
        """A request that cannot move with the cache to itself was accepted before a rebuild made the cache smaller."""
        first = next(iter(self.scheduler.running or self.scheduler.waiting), None)
        stuck = [] if first is None else [first, *first.followers]
        error = MemoryError(f"The cache now holds only {self.max_length} tokens. Free memory and refresh.")
        if isinstance(first, Beam):
            return [*self._searches.take(first, error)]
        for request in stuck:
            request.error = error
        self._drop_ended(also_waiting=True)
        return stuck
