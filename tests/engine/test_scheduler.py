"""The scheduler and the cache's bookkeeping under random traffic, with no model.

A stand-in for the model writes into each place the tokens that lead up to it, and checks all that it reads.
"""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from regraft.cache.manager import CacheManager, Capacity
from regraft.engine.prompts import Prompt
from regraft.engine.requests import Request
from regraft.engine.scheduler import Limits, Scheduler, kind_of
from regraft.kernels.operations import Reach
from regraft.layers.rotary import Horizons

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

    def result(self):
        return None


class Traffic(RuleBasedStateMachine):
    @initialize(
        page_size=st.sampled_from([1, 3, 4]),
        groups=st.lists(st.sampled_from([Reach(), Reach(window=5), Reach(window=1), Reach(chunk=6)]), unique=True),
        pages=st.integers(2, 14),
        recurrent=st.booleans(),
        idle_slots=st.integers(0, 2),
        limits=st.builds(Limits, st.integers(1, 12), st.integers(1, 5), st.integers(1, 5)),
        horizons=st.sampled_from([Horizons(), Horizons(10), Horizons(10, dynamic=True)]),
    )
    def start(self, page_size, groups, pages, recurrent, idle_slots, limits, horizons):
        slots = 2 * limits.requests + idle_slots if recurrent or not groups else 0
        self.capacity = Capacity(page_size, groups, pages, pages // 2, slots, idle_slots)
        self.cache, self.limits, self.horizons = CacheManager(self.capacity), limits, horizons
        self.scheduler = Scheduler(self.cache, limits, horizons)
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
        self.scheduler.restart(share_prefixes)
        for job in self.open:
            job.restart()
            self.scheduler.add(job)

    @rule(steps=st.integers(1, 12))
    def run(self, steps):
        for _ in range(steps):
            self.step()

    def step(self):
        shares = self.scheduler.plan()
        assert bool(shares) == bool(self.open)
        assert len({kind_of(share.request) for share in shares}) <= 1
        assert sum(share.count for share in shares) <= self.limits.tokens
        assert sum(share.wanted for share in shares if share.request.head) <= self.limits.logit_rows
        for job, count, _ in shares:
            self.write(job, count)
        for job, count, wanted in shares:
            self.read(job, count)
            assert not wanted or job.lease.computed + count - wanted == job.next
            job.next += wanted
            job.lease.tokens[len(job.prompt) :] = job.later_tokens()
            self.cache.commit(job.lease, count)
        for job, _, wanted in shares:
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
        return self.horizons.of_cache(*job.lengths()), job.lease.tokens[:end]

    def place(self, job, group, position):
        page, offset = divmod(position, self.capacity.page_size)
        assert 0 <= job.lease.tables[group][page] < self.capacity.pages
        return group, job.lease.tables[group][page], offset

    def write(self, job, count):
        start, lease = job.lease.computed, job.lease
        for group in range(len(self.capacity.groups)):
            for position in range(start, start + count):
                self.memory[self.place(job, group, position)] = self.content(job, position + 1)
        if self.capacity.slots:
            assert self.memory[lease.slot] == self.content(job, start) if start else lease.slot == -1
            assert 0 <= lease.next_slot < self.capacity.slots
            self.memory[lease.next_slot] = self.content(job, start + count)

    def read(self, job, count):
        for group, reach in enumerate(self.capacity.groups):
            for position in range(reach.first_visible(job.lease.computed), job.lease.computed + count):
                assert self.memory[self.place(job, group, position)] == self.content(job, position + 1)

    @invariant()
    def only_running_requests_hold_memory(self):
        leases = [job.lease for job in self.scheduler.running]
        held = {(group, page) for lease in leases for group, table in enumerate(lease.tables) for page in table}
        assert self.cache.pages_in_use == sum(page >= 0 for _, page in held)
        assert self.cache.states_in_use == len({lease.slot for lease in leases} - {-1})
        assert len(leases) <= self.limits.requests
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
    scheduler = Scheduler(CacheManager(Capacity(4, [Reach()], 100, 0, 0, 0)), Limits(8, 8, 4), Horizons())
    long, short = Job([1] * 50, 49, 60), Job([2], 0, 9)
    for job in (long, short):
        scheduler.cache.admit(job.lease, [])
        scheduler.running.append(job)
    assert scheduler.plan() == [(short, 1, 1), (long, 7, 0)]
