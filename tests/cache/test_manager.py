import random

import pytest

from regraft.cache.manager import GIVEN_BACK, CachedSequence, CacheManager, Capacity
from regraft.kernels.operations import MaskSpec

PAGE = 4
FULL, WINDOW, CHUNK = MaskSpec(), MaskSpec(window=6), MaskSpec(chunk=10)
PROMPT = list(range(30))


class Simulation:
    """Stands in for the kernels. Each position and state stores the tokens that led to it, and reads are checked."""

    def __init__(self, groups=(FULL,), pages=64, slots=0, idle_pages=64, spilled=0):
        self.manager = CacheManager(Capacity(PAGE, groups, pages, idle_pages, slots, slots, spilled))
        self.cells, self.states, self.on_host = {}, {}, {}

    def move_spilled(self):
        for group, spill in enumerate(self.manager.spills):
            for page, place, to_host in spill.moves:
                cells = [(group, page, offset) for offset in range(PAGE)]
                if to_host:
                    self.on_host[group, place] = list(map(self.cells.get, cells))
                else:
                    self.cells.update(zip(cells, self.on_host[group, place], strict=True))
            spill.moves.clear()

    def open(self, tokens, others=(), **options):
        sequence = CachedSequence(list(tokens), len(tokens), **options)
        self.manager.announce(sequence)
        return sequence if self.manager.admit(sequence, others) else None

    def step(self, sequence, most):
        start, capacity = sequence.computed, self.manager.capacity
        count = self.manager.reserve(sequence, min(most, len(sequence.tokens) - start))
        if not count:
            return 0
        self.move_spilled()
        *page_extents, slot_extent = self.manager.extents
        for group, mask_spec in enumerate(capacity.groups):
            for position in range(mask_spec.first_visible(start), start + count):
                page = sequence.tables[group][position // PAGE]
                assert 0 <= page < page_extents[group] <= capacity.pages
                cell, content = (group, page, position % PAGE), (sequence.salt, sequence.tokens[: position + 1])
                if position >= start:
                    self.cells[cell] = content
                assert self.cells[cell] == content
        if capacity.slots:
            assert (
                self.states[sequence.slot] == (sequence.salt, sequence.tokens[:start]) if start else sequence.slot == -1
            )
            assert 0 <= sequence.next_slot < slot_extent <= capacity.slots
            self.states[sequence.next_slot] = sequence.salt, sequence.tokens[: start + count]
        self.manager.commit(sequence, count)
        return count

    def finish(self, sequence, most=100):
        while sequence.computed < len(sequence.tokens):
            assert self.step(sequence, most)

    def serve(self, tokens, **options):
        """Returns how many tokens came from the prefix cache."""
        sequence = self.open(tokens, **options)
        cached = sequence.computed
        self.finish(sequence)
        self.manager.release(sequence)
        return cached

    def fork(self, parent):
        child = CachedSequence(list(parent.tokens), parent.prompt_length, parent.salt)
        if (copies := self.manager.fork(parent, child)) is None:
            return None
        self.move_spilled()
        for group, source, target in copies:
            for offset in range(PAGE):
                self.cells[group, target, offset] = self.cells.get((group, source, offset))
        return child


@pytest.mark.parametrize("groups", [[FULL], [WINDOW], [FULL, CHUNK], [FULL, WINDOW]])
def test_whole_pages_of_a_prefix_are_reused(groups):
    cache = Simulation(groups)
    assert cache.serve(PROMPT) == 0
    assert cache.serve([*PROMPT[:19], 99, 99]) == 16


def test_the_last_token_is_always_computed():
    cache = Simulation()
    cache.serve(PROMPT)
    assert cache.serve(PROMPT[:16]) == 12
    assert cache.serve(PROMPT[:17]) == 16


@pytest.mark.parametrize(("options", "cached"), [({"reusable": 9}, 8), ({"salt": b"other"}, 0), ({"salt": None}, 0)])
def test_a_lease_can_limit_its_reuse(options, cached):
    cache = Simulation()
    cache.serve(PROMPT)
    assert cache.serve(PROMPT, **options) == cached


def test_a_prefix_outlives_its_continuations():
    cache = Simulation(pages=8)
    cache.serve(PROMPT)
    cache.serve([99] * 20)
    assert cache.serve(PROMPT) == 12


@pytest.mark.parametrize(
    "mask_spec", [WINDOW, CHUNK, MaskSpec(window=1), MaskSpec(window=PAGE + 1), MaskSpec(chunk=PAGE)]
)
def test_a_bounded_reach_runs_any_length_in_the_pages_it_declares(mask_spec):
    pages = Capacity(PAGE, [mask_spec], 0, 0, 0, 0).pages_for(200, mask_spec)
    assert pages <= 4
    cache = Simulation([mask_spec], pages)
    assert cache.manager.capacity.longest(200) == 200
    sequence = cache.open(range(200))
    cache.finish(sequence, most=7)
    assert sequence.tables[0][0] == GIVEN_BACK


def test_full_attention_limits_the_length():
    assert Capacity(PAGE, [WINDOW, FULL], 5, 0, 0, 0).longest(200) == 20


def test_admission_counts_what_running_leases_still_need():
    cache = Simulation(pages=10)
    first = cache.open(PROMPT)
    cache.step(first, 9)
    assert cache.open([*PROMPT[:8], *[99] * 9], [first]) is None
    assert cache.manager.pages_in_use == 3
    assert cache.open([*PROMPT[:8], *[99] * 8], [first]).computed == 8


@pytest.mark.parametrize("groups", [[], [FULL], [WINDOW]])
def test_state_is_kept_where_announced_prompts_branch(groups):
    cache = Simulation(groups, slots=6)
    first, second = cache.open(PROMPT), CachedSequence([*PROMPT[:13], 99, 99], 15)
    cache.manager.announce(second)
    assert cache.manager.will_provide(first, second)
    assert cache.step(first, 100) == 12
    assert not cache.manager.will_provide(first, second)
    cache.finish(first)
    assert cache.manager.admit(second, [first])
    assert second.computed == 12
    cache.finish(second)


def test_state_is_not_reused_where_none_was_kept():
    cache = Simulation(slots=6)
    cache.serve(PROMPT)
    assert [cache.serve([*PROMPT[:13], ending, ending]) for ending in (98, 99)] == [0, 12]
    assert cache.serve([*PROMPT, 99]) == 28


def test_forks_share_full_pages_and_part_ways():
    cache = Simulation(slots=4)
    parent = cache.open(PROMPT[:10])
    cache.finish(parent)
    child = cache.fork(parent)
    assert (cache.manager.pages_in_use, cache.manager.states_in_use) == (4, 1)
    for _ in range(6):
        for token, sequence in enumerate((parent, child)):
            sequence.tokens.append(token)
            cache.finish(sequence)


def test_a_fork_without_room_changes_nothing():
    cache = Simulation(pages=3)
    parent = cache.open(PROMPT[:10])
    cache.finish(parent)
    assert cache.fork(parent) is None
    cache.manager.release(parent)
    assert cache.manager.pages_in_use == 0


def test_a_lease_released_in_the_middle_of_a_step_leaks_nothing():
    cache = Simulation(slots=4)
    cache.serve(PROMPT)
    sequence = cache.open([*PROMPT, *PROMPT])
    cache.manager.reserve(sequence, 10)
    assert cache.manager.states_in_use == 2
    cache.manager.release(sequence)
    assert (cache.manager.pages_in_use, cache.manager.states_in_use) == (0, 0)


def test_reset_forgets_content():
    cache = Simulation()
    cache.serve(PROMPT)
    cache.manager.reset()
    assert cache.serve(PROMPT) == 0


@pytest.mark.parametrize("seed", range(40))
def test_random_traffic_reads_only_its_own_past_and_leaks_nothing(seed):
    rng, most_running = random.Random(seed), 4
    groups = rng.sample([FULL, WINDOW, CHUNK], rng.randint(0, 3))
    slots = 2 * most_running + rng.randint(0, 3) if not groups or rng.random() < 0.5 else 0
    cache, running = Simulation(groups, rng.randint(10, 30), slots, rng.randint(0, 30), spilled=seed % 3 * 8), []
    history, computed = [PROMPT], 0
    for _ in range(400):
        action, has_room = rng.random(), len(running) < most_running
        sequence = rng.choice(running) if running else None
        if sequence is None or (action < 0.15 and has_room):
            tokens = rng.choice(history)[: rng.randint(0, 30)] + rng.choices([1, 2], k=rng.randint(1, 6))
            running += filter(None, [cache.open(tokens, running, salt=rng.choice([b"", b"", b"other", None]))])
        elif action < 0.2 and has_room:
            running += filter(None, [cache.fork(sequence)])
        elif action < 0.3 or not (count := cache.step(sequence, rng.randint(1, 20))):
            cache.manager.release(sequence)
            history.append(sequence.tokens)
            if rng.random() < 0.5 or not cache.manager.admit(sequence, running):  # otherwise it was preempted
                running.remove(sequence)
        else:
            computed += count
            if sequence.computed == len(sequence.tokens):
                sequence.tokens.append(rng.choice([1, 2]))
    for sequence in running:
        cache.manager.release(sequence)
    assert computed > 200
    assert (cache.manager.pages_in_use, cache.manager.states_in_use) == (0, 0)


def test_when_memory_is_scarce_old_prefixes_make_way_before_the_cache_grows():
    cache = Simulation()
    cache.serve(PROMPT)
    cache.manager.evict_before_growing()
    extents = cache.manager.extents
    cache.serve(PROMPT[::-1])
    assert cache.manager.extents == extents
