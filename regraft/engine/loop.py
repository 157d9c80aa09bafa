"""The step loop. It has no thread of its own: whoever waits for a result runs the next step, for everybody.

Any exception in a step, Ctrl-C included, is met in one way: the cache is forgotten, and every open request starts
again from the tokens that it has. So nothing below the loop needs to be safe against interruption. An error
goes to the call that caused it, whoever ran the step.
"""

import contextlib
import contextvars
import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from regraft import torch_compat
from regraft.adapter.changes.watch import Changes
from regraft.adapter.check.gathered import ShardedError
from regraft.adapter.lora.files import LoraFile
from regraft.adapter.rewrite.modules import return_freed_memory
from regraft.engine.inbox import Inbox, calls_of, forget_fork
from regraft.engine.lifecycle import AnyStepper, Lifecycle
from regraft.errors import CheckpointError, RequestError, UnsupportedModelError
from regraft.runtime.requests import Request, Row
from regraft.runtime.stepper import StepDiscarded, Stepper

BEFORE_LOOKING = -1  # as an arrival, it is served by the last look for changes
POLL = 0.005  # seconds between a waiting caller's looks at its results, while another runs the steps

Result = TypeVar("Result")

_log = logging.getLogger("regraft")
_arrival: contextvars.ContextVar[int | None] = contextvars.ContextVar("arrival", default=None)
_loops: "weakref.WeakSet[Loop]" = weakref.WeakSet()


class TooEarlyError(Exception):
    """Work that is done ahead of the look for changes has come to a part that takes long."""


def require_looked() -> None:
    if _arrival.get() == BEFORE_LOOKING:
        raise TooEarlyError


def as_arrived(arrival: int) -> contextvars.Context:
    """A context in which `Loop.prepare` serves a call that arrived then."""
    context = contextvars.Context()
    context.run(_arrival.set, arrival)
    return context


def _after_fork() -> None:
    for loop in _loops:
        loop.forget_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _is_held(lock: Any) -> bool:
    """By this thread."""
    return lock._is_owned()  # noqa: SLF001


class Loop:
    """The open requests of all callers, and the lock under which one of them at a time runs a step."""

    def __init__(self, lifecycle: Lifecycle) -> None:
        self.lifecycle, self.counters = lifecycle, lifecycle.counters
        self._inbox, self.key = Inbox(), object()  # requests carry the key, which keeps nothing alive
        self._open: dict[Request, None] = {}  # in order of arrival
        self._withdrawals, self._broken = False, True  # broken: the stepper's state is not to be trusted
        self._checks_begun = self._checks_passed = 0  # the number of the last
        self._make_locks()
        _loops.add(self)
        with contextlib.suppress(ShardedError):  # the first call that finds the weights gathered builds
            self.exclusively(lifecycle.build)

    def _make_locks(self) -> None:
        self._lock: Any = threading.RLock()  # not re-entered; unlike a Lock, it knows its owner
        self._check_lock: Any = threading.RLock()  # apart, so that a look for changes holds up no step
        self._background_lock = threading.Lock()
        self._worker: ThreadPoolExecutor | None = None
        self._background_step: Future | None = None

    def forget_threads(self) -> None:
        """In a forked child, which has none of the other threads. One of them may have been in a step."""
        if not _is_held(self._lock) and not _is_held(self._check_lock):
            self._broken |= not self._lock.acquire(blocking=False)
            self._make_locks()

    @property
    def stepper(self) -> AnyStepper:
        while (stepper := self.lifecycle.stepper) is None:
            self.exclusively(self._mend)
        return stepper

    @property
    def is_nested(self) -> bool:
        """Whether this thread is inside a step."""
        return _is_held(self._lock)

    def arrival(self) -> int:
        """Marks the moment of a call. Any look for changes that begins later serves that call."""
        self._refuse_nesting()
        return self._checks_begun

    def prepare(self, force: bool = False, rebuild: bool = False) -> AnyStepper:
        """Before a call: take up what has changed in the model. With `force`, even if it is frozen."""
        now, noted = self.arrival(), _arrival.get()
        arrival = now if noted is None else noted
        if self._checks_passed > arrival and not force:
            return self.stepper
        try:
            self._check_lock.acquire()
            if force or self._checks_passed <= arrival:
                self._checks_begun += 1
                self._follow_changes(force, rebuild)
                self._checks_passed = self._checks_begun
            self._check_lock.release()
        except BaseException:
            if _is_held(self._check_lock):
                self._check_lock.release()
            raise
        return self.stepper

    def _follow_changes(self, force: bool, rebuild: bool) -> None:
        prepared = self.stepper.prepared
        found = prepared.changes(self.lifecycle.options.frozen and not force)
        self.lifecycle.was_edited |= bool(found)
        changes = rebuild or found
        hooks_differ, seen = prepared.hooks.differ(), weakref.ref(prepared)
        del prepared  # its packed weights must be gone before new ones are made

        def update() -> None:
            self._broken = True
            if isinstance(changes, Changes) and self.lifecycle.stepper and self.stepper.prepared is seen():
                self.lifecycle.update(changes)
            elif changes:
                self.lifecycle.drop_stepper()
            self._mend()

        if changes or hooks_differ:
            self.exclusively(update)

    def set_adapter(self, name: str, adapter: LoraFile | None) -> None:
        """Loads an adapter, or with None unloads it."""

        def rebuild() -> None:
            self._broken, adapters = True, self.lifecycle.adapters | {name: adapter}
            # Before mending attaches hooks, which must not be recorded.
            self.lifecycle.set_adapters({key: each for key, each in adapters.items() if each})
            self._mend()

        with contextlib.suppress(CheckpointError, UnsupportedModelError):  # this very adapter may no longer fit
            self.prepare(force=True)
        self.exclusively(rebuild)

    def fall_back(self, error: Exception) -> AnyStepper:
        """See `Lifecycle.fall_back`."""

        def rebuild() -> None:
            self._broken = True
            self.lifecycle.fall_back(error)
            self._mend()

        self.exclusively(rebuild)
        return self.stepper

    def rows(self) -> list[Row]:
        """Empty for any thread but the one that runs the step."""
        return self.lifecycle.stepper.rows() if self.is_nested and self.lifecycle.stepper else []

    def submit(self, requests: Sequence[Request]) -> None:
        self._inbox.append(requests)

    def withdraw(self, requests: Sequence[Request]) -> None:
        """Never waits, so that it can run in an event loop, or in the collector in the middle of a step."""
        for request in requests:
            if not request.done:
                request.withdrawn = self._withdrawals = True
        self.tidy()

    def tidy(self) -> None:
        if (self._withdrawals or self._broken) and self.lifecycle.stepper is not None and not self.is_nested:
            self.exclusively(self._take_up_news, timeout=0)

    def advance(self, ready: Callable[[], Any], outbox: deque[Request] | None = None) -> None:
        """Runs one step, unless there is no need or another caller is running one.

        If the call with this `outbox` makes the step fail, the error is raised. Any other gets it in its requests.
        """
        self.exclusively(lambda: None if ready() else self._step(outbox), timeout=POLL)

    def advance_in_background(self) -> Future:
        """One step on the worker thread. Coroutines that ask while it runs all wait for the same one."""
        with self._background_lock:
            if self._background_step is None or self._background_step.done():
                self._background_step = self._submit(self.advance, lambda: False)
            return self._background_step

    def prepare_in_background(self, work: Callable[[], Any], arrival: int) -> Future:
        """Runs a call's preparation on the worker thread."""
        with self._background_lock:
            return self._submit(as_arrived(arrival).run, work)

    def _submit(self, *call: Any) -> Future:
        self.lifecycle.require_open()
        self._worker = self._worker or ThreadPoolExecutor(1, "regraft")
        return self._worker.submit(*call)

    def release(self) -> None:
        def give_back() -> None:
            self._broken = True
            self.stepper.reset(give_back_memory=True)
            self._mend()
            return_freed_memory()

        self._refuse_nesting()
        if self.lifecycle.model is not None and self.lifecycle.stepper is not None:
            self.exclusively(give_back)

    def close(self) -> None:
        def drop() -> None:
            self._open = {}
            self._inbox.clear()
            self.lifecycle.close()

        self._refuse_nesting()
        self.lifecycle.model = None  # other callers stop at their next step
        self.exclusively(drop)
        with self._background_lock:
            if self._worker:
                self._worker.shutdown(wait=False)
            self._worker = self._background_step = None
        return_freed_memory()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    def _refuse_nesting(self) -> None:
        if _is_held(self._lock):
            raise RuntimeError("An engine cannot be called from its own hooks or processors. Use a second engine.")

    def exclusively(self, work: Callable[[], Any], timeout: float = -1) -> None:
        """Does the work between steps, unless the timeout passes first."""
        self._refuse_nesting()
        try:
            if self._lock.acquire(timeout=timeout):
                # A step serves other callers and fills the prefix cache, so this caller's modes must not reach it.
                # These guards restore the grad mode too, and unlike torch's Python ones they cannot be interrupted.
                with torch_compat.InferenceMode(False), torch_compat.DisableAutocast():
                    torch_compat.set_grad_enabled(False)
                    contextvars.copy_context().run(work)  # so that an interrupted step leaves no variable set
                self._lock.release()
        except BaseException:
            if _is_held(self._lock):
                self._broken = True
                self._lock.release()
            raise

    def between_steps(self, work: Callable[[], Result]) -> Result:
        """What work that leaves the stepper alone returns or raises. Its errors disturb no other call."""
        outcome: list[Any] = []

        def attempt() -> None:
            try:
                outcome.extend([work(), None])
            except Exception as error:
                outcome.extend([None, error])

        self.exclusively(attempt)
        if outcome[1] is not None:
            raise outcome.pop()
        return outcome[0]

    def _mend(self) -> None:
        self.lifecycle.require_open()
        if self.lifecycle.stepper is None:
            self._broken = True
            self.lifecycle.build()
        if not self._broken:
            return
        self.stepper.prepared.hooks.update()
        self.stepper.reset()
        for request in list(self._open):
            forget_fork(request)
            self._start(request)
        self._broken = False

    def _start(self, request: Request) -> None:
        request.restart()
        if not (request.adapter is None or request.adapter in self.lifecycle.adapters or request.done):
            request.error = RequestError(f"The adapter {request.adapter!r} has been unloaded.", [request.index])
        if not (request.done or request.prompt.suits(is_paged=isinstance(self.stepper, Stepper))):
            request.error = RequestError(
                "The engine's mode has changed since its media were read. Call again.", [request.index]
            )
        if request.done or request.withdrawn:
            for follower in request.followers:
                follower.follows = False
            self._end(request)
        else:
            self.stepper.add(request)

    def _end(self, request: Request) -> None:
        if not request.withdrawn:
            self.counters.prompt_tokens += request.lengths()[0] + len(request.prompt.source or ())
            self.counters.cached_tokens += request.cached_tokens or 0
            request.outbox.append(request)
        self._open.pop(request, None)

    def _take_up_news(self) -> None:
        started = time.perf_counter()
        self._mend()
        while self._inbox and self._inbox.next_may_enter():
            arrivals = dict.fromkeys(request for request in self._inbox[0] if request not in self._open)
            self._open.update(arrivals)  # all at once, or mending would leave followers waiting for no leader
            for request in sorted(arrivals, key=lambda each: each.follows):  # a leader that has gone frees the others
                self._start(request)
            self._inbox.note_entry()
        if self._withdrawals:
            self._withdrawals = False
            # Samples whose leader has gone start again by themselves.
            self._broken = any(not each.withdrawn for one in self._open if one.withdrawn for each in one.followers)
            self._mend()
            self._open = {request: None for request in self._open if not request.withdrawn}
            self.stepper.drop_withdrawn()
        self.counters.scheduling_seconds += time.perf_counter() - started

    def _step(self, outbox: deque[Request] | None) -> None:
        started = time.perf_counter()
        self._take_up_news()
        try:
            for request in self.stepper.step():
                self._end(request)
        except StepDiscarded:
            self._broken = True
        except Exception as error:
            self._broken = True
            self._blame(error, outbox)
        if self._broken or self._inbox or self._withdrawals:
            self._take_up_news()
        self.counters.seconds += time.perf_counter() - started

    def _blame(self, error: Exception, outbox: deque[Request] | None) -> None:
        calls = calls_of(self._open)
        if len(calls) > 1:
            # Not its message, which may quote another caller's prompt.
            _log.warning(
                "A step failed (%s). regraft tries its %d calls one at a time.", type(error).__name__, len(calls)
            )
            self._inbox.put_back(calls)
            self._open = {request: None for request in self._open if request.done}
        elif not calls or calls[0][0].outbox is outbox:
            raise error
        else:
            for request in calls[0]:
                request.error = error
