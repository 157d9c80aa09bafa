"""The scheduler and the cache's bookkeeping under random traffic, with no model.

A stand-in for the model writes into each place the tokens that lead up to it, and checks all that it reads.
"""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from regraft.cache.manager import CacheManager, Capacity
from regraft.kernels.operations import MaskSpec
from regraft.layers.rotary import RopeScaling
from regraft.runtime.requests import Request
from regraft.runtime.scheduler import Limits, Scheduler, kind_of
from regraft.text.prompts import Prompt

STEMS = [[1] * 24, [1] * 9 + [2] * 15, [3] * 24]  # so that prompts often begin alike
LONGEST = 40


class Job(Request):
    """Reads its outputs from `first` on, and past the prompt feeds `token` back until it has `length` tokens."""

    def __init__(self, prompt, first, length, token=7, forks=0, head=True):
        super().__init__(0, Prompt(prompt))
        self.next, self.length, self.token, self.forks, self.head = first, length, token, forks, head
        self.restart()

    def later_tokens(self):
        return [self.token] * (self.next + 1 - len(self.prompt))

    @property
    def complete(self):
        return self.next == self.length

    @property
    def first_wanted(self):
        return self.next

    def _result(self):
        return None


class Traffic(RuleBasedStateMachine):
    @initialize(
        page_size=st.sampled_from([1, 3, 4]),
        groups=st.lists(
            st.sampled_from([MaskSpec(), MaskSpec(window=5), MaskSpec(window=1), MaskSpec(chunk=6)]), unique=True
        ),
        pages=st.integers(2, 14),
        recurrent=st.booleans(),
        idle_slots=st.integers(0, 2),
        limits=st.builds(Limits, st.integers(1, 12), st.integers(1, 5), st.integers(1, 5)),
        rope_scaling=st.sampled_from([RopeScaling(), RopeScaling(10), RopeScaling(10, dynamic=True)]),
    )
    def start(self, page_size, groups, pages, recurrent, idle_slots, limits, rope_scaling):
        slots = 2 * limits.requests + idle_slots if recurrent or not groups else 0
        self.capacity = Capacity(page_size, groups, pages, pages // 2, slots, idle_slots)
        self.cache, self.limits, self.rope_scaling = CacheManager(self.capacity), limits, rope_scaling
        self.scheduler = Scheduler(self.cache, limits, rope_scaling)
        self.open, self.memory = [], {}

    @rule(
        stem=st.sampled_from(STEMS),
        size=st.integers(1, 24),
        more=st.integers(0, 12),
        forks=st.integers(0, 3),
        kind=st.sampled_from(["generate", "score", "embed"]),
        copies=st.integers(1, 3),
    )
    def arrive(self, stem, size, more, forks, kind, copies):
        longest = self.capacity.longest(LONGEST)
        for copy in range(copies):
            prompt = [*stem[: min(size, longest) - 1], copy]
            if kind == "generate":
                job = Job(prompt, len(prompt) - 1, min(len(prompt) + more, longest), forks=forks)
            else:
                job = Job(prompt, min(more, len(prompt) - 1), len(prompt), head=kind == "score")
            self.open.append(job)
            self.scheduler.add(job)

    @precondition(lambda self: self.open)
    @rule(which=st.integers(0, 20))
    def cancel(self, which):
        self.open.pop(which % len(self.open)).withdrawn = True
        self.scheduler.drop_ended(also_waiting=True)

    @precondition(lambda self: self.open)
    @rule(share_prefixes=st.booleans())
    def interrupt(self, share_prefixes):
        self.scheduler.plan()
        self.scheduler.reset(share_prefixes)
        for job in self.open:
            job.restart()
            self.scheduler.add(job)

    @rule(steps=st.integers(1, 12))
    def run(self, steps):
        for _ in range(steps):
            self.step()

    def step(self):
        chunks = self.scheduler.plan().chunks
        assert bool(chunks) == bool(self.open)
        assert len({kind_of(chunk.request) for chunk in chunks}) <= 1
        assert sum(chunk.count for chunk in chunks) <= self.limits.tokens
        assert sum(chunk.wanted for chunk in chunks if chunk.request.head) <= self.limits.logit_rows
        for job, count, _ in chunks:
            self.write(job, count)
        for job, count, wanted in chunks:
            self.read(job, count)
            assert not wanted or job.sequence.computed + count - wanted == job.next
            job.next += wanted
            job.sequence.tokens[len(job.prompt) :] = job.later_tokens()
            self.cache.commit(job.sequence, count)
        for job, _, wanted in chunks:
            while wanted and job.forks and not job.done:
                self.fork(job)
        self.open = [job for job in self.open if not job.done]
        self.scheduler.drop_ended()

    def fork(self, parent):
        child = Job(parent.prompt.token_ids, parent.next, parent.length, token=10 + parent.forks)
        parent.forks -= 1
        self.open.append(child)
        for group, source, target in self.scheduler.fork(parent, child):
            for offset in range(self.capacity.page_size):
                self.memory[group, target, offset] = self.memory.get((group, source, offset))

    def content(self, job, end):
        return self.rope_scaling.of_cache(*job.lengths()), job.sequence.tokens[:end]

    def place(self, job, group, position):
        page, offset = divmod(position, self.capacity.page_size)
        assert 0 <= job.sequence.tables[group][page] < self.capacity.pages
        return group, job.sequence.tables[group][page], offset

    def write(self, job, count):
        start, sequence = job.sequence.computed, job.sequence
        for group in range(len(self.capacity.groups)):
            for position in range(start, start + count):
                self.memory[self.place(job, group, position)] = self.content(job, position + 1)
        if self.capacity.slots:
            assert self.memory[sequence.slot] == self.content(job, start) if start else sequence.slot == -1
            assert 0 <= sequence.next_slot < self.capacity.slots
            self.memory[sequence.next_slot] = self.content(job, start + count)

    def read(self, job, count):
        for group, mask_spec in enumerate(self.capacity.groups):
            for position in range(mask_spec.first_visible(job.sequence.computed), job.sequence.computed + count):
                assert self.memory[self.place(job, group, position)] == self.content(job, position + 1)

    @invariant()
    def only_running_requests_hold_memory(self):
        sequences = [job.sequence for job in self.scheduler.running]
        held = {
            (group, page) for sequence in sequences for group, table in enumerate(sequence.tables) for page in table
        }
        assert self.cache.pages_in_use == sum(page >= 0 for _, page in held)
        assert self.cache.states_in_use == len({sequence.slot for sequence in sequences} - {-1})
        assert len(sequences) <= self.limits.requests
        assert sorted(map(id, self.open)) == sorted(map(id, [*self.scheduler.running, *self.scheduler.waiting]))

    def teardown(self):
        if not hasattr(self, "open"):
            return
        for _ in range(4 * LONGEST**2 * len(self.open)):
            if not self.open:
                break
            self.step()
        assert not self.open
        assert (self.cache.pages_in_use, self.cache.states_in_use) == (0, 0)


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=150, stateful_step_count=25)


def test_decoding_goes_before_a_long_prompt():
    scheduler = Scheduler(CacheManager(Capacity(4, [MaskSpec()], 100, 0, 0, 0)), Limits(8, 8, 4), RopeScaling())
    long, short = Job([1] * 50, 49, 60), Job([2], 0, 9)
    for job in (long, short):
        scheduler.cache.admit(job.sequence, [])
        scheduler.running.append(job)
    assert scheduler.plan().chunks == [(short, 1, 1), (long, 7, 0)]
