"""The checkpoint's own prediction heads propose a token each, from paged caches of their own.

A head needs the main model's last state at every row, and those are not kept. So the heads follow each request from
its admission on, and the main model reuses no more of a prefix than they hold. They commit only rows whose tokens the
main model has chosen, so a rejection undoes nothing.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from regraft.adapter.paged_model import PagedModel
from regraft.adapter.prepared_model import PreparedModel
from regraft.cache.manager import CachedSequence, CacheManager, Capacity
from regraft.cache.storage import Layout
from regraft.runtime.executor import Executor
from regraft.runtime.requests import GenerateRequest, Request
from regraft.runtime.scheduler import Limits, save_state_earlier
from regraft.runtime.speculation.proposer import SPARE_ROWS, Proposer
from regraft.runtime.step_inputs import StepInputs

_MOST_WAITING = 16  # rows that a head leaves uncomputed while nobody asks it


@dataclasses.dataclass(eq=False)
class _Lane:
    """One request in one head."""

    request: Request
    sequence: CachedSequence  # the request's tokens without the first `depth + 1`
    states: Tensor  # [rows, width]: the inputs that have arrived for the rows from `sequence.computed` on

    def states_with(self, start: int, rows: Tensor) -> Tensor:
        """Followed by those of `rows`, which begin at row `start`, that are new."""
        known = self.sequence.computed + len(self.states) - start
        assert known >= 0
        return torch.cat([self.states, rows[known:].float()])


_Part = tuple[_Lane, list[int], Tensor]  # the ids and the states of the lane's next rows


class _Head:
    """One head, with its cache."""

    def __init__(self, model: PagedModel, cache: CacheManager, executor: Executor, has_next: bool) -> None:
        self.model, self.cache, self.executor, self._has_next = model, cache, executor, has_next

    def run(self, parts: Sequence[_Part], wanted: int) -> tuple[Tensor, Sequence[Tensor]]:
        """Returns the logits of each part's last `wanted` rows, and each part's states if a head follows."""
        inputs, rope = StepInputs.empty(), self.model.rope_scaling
        for lane, ids, _ in parts:
            rows, media = range(lane.sequence.computed, lane.sequence.computed + len(ids)), lane.request.prompt.media
            inputs.add(lane.sequence, ids, media.positions_between(rows.start, rows.stop) if media else rows, wanted)
            if rope.original:
                inputs.named.setdefault("rope_lengths", []).extend(rope.of_tokens(rows, *lane.request.lengths()))
        inputs.named["media"] = torch.cat([states for _, _, states in parts])
        inputs.fields, inputs.last_states = (self.model.module.field,), self._has_next
        logits = self.executor.run(inputs, self.executor.replay_for(inputs))
        sizes = [len(ids) for _, ids, _ in parts]
        return logits, self.executor.take_hidden_states().split(sizes) if self._has_next else ()


class MtpProposer(Proposer):
    """Proposals from prediction heads. The state of a request is a lane in each."""

    def __init__(
        self, models: list[PagedModel], main: PreparedModel, capacity: Capacity, requests: int, max_length: int
    ) -> None:
        """Each head gets as many pages as the main model's `capacity` has, so that it can follow every request."""
        super().__init__(main.backend)
        self.longest, self._vocabulary = len(models), main.vocabulary
        self.cost += min(models[0].module.num_parameters() / main.parameters, 0.5)
        self._block = math.gcd(capacity.page_size, _MOST_WAITING)  # so that no full page waits
        self._tokens = SPARE_ROWS * (_MOST_WAITING + self.longest + 1)  # in a step
        self._no_states = torch.empty(0, models[0].module.field.width, device=main.backend.device, dtype=torch.float32)
        self._heads, limits = list[_Head](), Limits(self._tokens, SPARE_ROWS, requests)
        for model in models:
            slots = 2 * requests + capacity.idle_slots if model.specs.states else 0
            own = dataclasses.replace(capacity, groups=model.specs.groups, slots=slots, spilled_pages=0)
            layout = Layout(model.specs, capacity.page_size, model.backend)
            executor = Executor(model, layout, cache := CacheManager(own), limits, max_length, main.vocabulary)
            self._heads.append(_Head(model, cache, executor, has_next=model is not models[-1]))

    def reset(self, give_back_memory: bool) -> None:
        super().reset(give_back_memory)
        for head in self._heads:
            head.cache.reset()
            if give_back_memory:
                head.executor.release()

    def _forget(self, state: list[_Lane]) -> None:
        for head, lane in zip(self._heads, state, strict=True):
            head.cache.release(lane.sequence)

    def _lanes(self, request: Request) -> list[_Lane]:
        """With nothing cached. A page's name holds all tokens that its rows read, the later ones too."""
        main, lanes = request.sequence, []
        for skipped in range(1, len(self._heads) + 1):
            is_shared = main.salt is not None and len(main.tokens) > skipped
            salt = f"{main.salt!r} {main.tokens[:skipped]}".encode() if is_shared else None
            tokens, length = main.tokens[skipped:], main.prompt_length - skipped + 1
            lanes.append(_Lane(request, CachedSequence(tokens, length, salt, marks=main.marks), self._no_states))
        return lanes

    def admit(self, request: Request) -> None:
        """Starts to follow a request that the main model is about to admit, if there is room."""
        if not isinstance(request, GenerateRequest) or request.feeds_embeddings or request.hidden_states is not None:
            return
        if request in self.state:
            self._forget(self.state.pop(request))
        reusable = request.sequence.reusable = request.first_wanted
        lanes = self._lanes(request)
        # What one head does not have must be computed by all before it.
        for head, lane in zip(self._heads[::-1], lanes[::-1], strict=True):
            lane.sequence.reusable = len(lane.sequence.tokens)
            head.cache.announce(lane.sequence)
            save_state_earlier(head.cache, lane.sequence, request.sequence.shared_pages)
            lane.sequence.reusable = min(reusable, len(lane.sequence.tokens))
            if not head.cache.admit(lane.sequence, ()):
                return self._forget(lanes)
            reusable = lane.sequence.computed
        self.state[request], request.sequence.reusable = lanes, reusable

    def follow(self, states: Mapping[Request, tuple[int, Tensor]]) -> None:
        """Takes each request's first position in a step and its last states, once its tokens have been chosen."""
        followed = [each for each in states if isinstance(each, GenerateRequest) and each in self.state]
        for request in followed:
            first, (start, rows) = self.state[request][0], states[request]
            first.states = first.states_with(start, rows[: request.first_wanted - start])  # not a wrong token's
        for depth in range(len(self._heads)):
            self._catch_up(depth, followed)
        for leader in (each for each in followed if each in self.state and each.generation.token_ids):
            for follower in leader.followers:
                self._fork(leader, follower)

    def _fork(self, leader: GenerateRequest, follower: GenerateRequest) -> None:
        lanes = self._lanes(follower)
        for head, parent, child in zip(self._heads, self.state[leader], lanes, strict=True):
            if (copies := head.cache.fork(parent.sequence, child.sequence)) is None:
                return self._forget(lanes)
            head.executor.copy_pages(copies)
            child.states, child.sequence.salt = parent.states, parent.sequence.salt
        self.state[follower] = lanes

    def _lane(self, request: GenerateRequest, depth: int) -> _Lane:
        """With the tokens that have been chosen since."""
        lane = self.state[request][depth]
        lane.sequence.tokens += request.sequence.tokens[depth + 1 + len(lane.sequence.tokens) :]
        return lane

    def _catch_up(self, depth: int, requests: list[GenerateRequest]) -> None:
        """Computes whole blocks of rows, but not the newest token's, which proposals need and forks differ in."""
        head = self._heads[depth]
        while True:
            parts, budget = list[_Part](), self._tokens
            for request in [each for each in requests if each in self.state]:
                sequence = (lane := self._lane(request, depth)).sequence
                end = min(sequence.computed + len(lane.states), len(sequence.tokens) - 1) // self._block * self._block
                if (count := min(end - sequence.computed, budget)) <= 0:
                    continue
                if count := head.cache.reserve(sequence, count):
                    parts.append((lane, sequence.tokens[sequence.computed :][:count], lane.states[:count]))
                    budget -= count
                else:  # its states would pile up
                    self._forget(self.state.pop(request))
            if not parts:
                return
            _, outputs = head.run(parts, wanted=0)
            for number, (lane, ids, _) in enumerate(parts):
                start = lane.sequence.computed
                head.cache.commit(lane.sequence, len(ids))
                self._pass_on(depth, lane, start, outputs[number] if outputs else None)

    def _pass_on(self, depth: int, lane: _Lane, start: int, outputs: Tensor | None) -> None:
        """The lane's rows from `start` on that have been committed go to the next head."""
        count = lane.sequence.computed - start
        lane.states = lane.states[count:].clone()  # a view would keep a whole step's alive
        if outputs is not None:
            following = self.state[lane.request][depth + 1]  # type: ignore[index]
            following.states = following.states_with(start, outputs[:count])

    def guess(self, asked: Sequence[tuple[GenerateRequest, int]]) -> list[list[int]]:
        drafts: dict[GenerateRequest, list[int]] = {request: [] for request, _ in asked}
        # For each request that goes on: the first row and the states that the head before has just given.
        given = {request: (0, self._no_states) for request in drafts if request in self.state}
        for depth, head in enumerate(self._heads):
            parts: dict[GenerateRequest, _Part] = {}
            for request in (request for request, count in asked if request in given and count > depth):
                sequence = (lane := self._lane(request, depth)).sequence
                ids = (request.sequence.tokens[sequence.computed :] + drafts[request])[depth + 1 :]
                if ids and head.cache.reserve(sequence, len(ids), keep_state=True) == len(ids):
                    parts[request] = lane, ids, lane.states_with(*given[request])
                else:
                    head.cache.abandon(sequence)
            if not parts:
                break
            logits, outputs = head.run(list(parts.values()), wanted=1)
            tokens, given = logits[:, : self._vocabulary].argmax(1).tolist(), {}
            for number, (request, (lane, ids, _)) in enumerate(parts.items()):
                drafts[request].append(tokens[number])
                start = lane.sequence.computed
                head.cache.commit_part(lane.sequence, min(max(len(ids) - depth, 0), len(lane.states)), len(ids))
                self._pass_on(depth, lane, start, outputs[number] if outputs else None)
                if outputs:
                    given[request] = start, outputs[number]
        return list(drafts.values())
