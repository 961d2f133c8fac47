"""Tasks that take turns on one thread: each runs until it sleeps, and the next one goes on."""

import asyncio
import ctypes
import heapq
import itertools
import math
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any, ClassVar, NoReturn

from greenlet import getcurrent, greenlet

from dagtest.sandbox.time.clock import TICK, Clock
from dagtest.sandbox.time.shell import ShellSleeps


class Killed(BaseException):
    """Raised in a fiber or a thread that must end, since its worker has been stopped."""


class Fiber:
    """Stands in for a worker's process: a greenlet, each of whose turns is taken inside `turn()`."""

    def __init__(self, work: Callable[[], None], owner: Any, turn: Callable[[], AbstractContextManager[Any]]) -> None:
        self.owner, self.turn = owner, turn
        self.greenlet = greenlet(self._main)
        self.handlers: dict[int, Any] = {}  # Its own handlers of SIGALRM and SIGTERM.
        self.alarm = math.inf
        self.stopped_at = math.inf  # When it is killed, if it is still there.
        self.gives_way_at = math.inf  # When it lets the scheduler act, although it has not gone to sleep.
        self.exit_code: int | None = None  # Set if its own code ends its process. Negative for a signal.
        self.at_end = ExitStack()
        self.children: list[Any] = []
        self.shell: ShellSleeps | None = None
        self.sleeps = 0
        self.killed = self.ended = self.in_dag_code = False
        self._work, self._pid = work, os.getpid()

    def deliver(self, number: int) -> None:
        if callable(handler := self.handlers.get(number)):
            handler(number, sys._getframe())

    def leave_if_forked(self, code: int) -> None:
        """A forked child that gets this far would go on with the run."""
        if os.getpid() != self._pid:
            os._exit(code)

    def abandon(self) -> None:
        """It never runs again, not even a `finally`. Python would run those if it collected the greenlet."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.greenlet))
        self.ended = True

    def let_go(self) -> None:
        """Of its worker's settings and data. A span keeps thousands of fibers that have ended."""
        self.owner, self.turn, self._work = None, nullcontext, lambda: None

    def _main(self, measured: bool) -> None:
        if measured:
            sys.settrace(threading.gettrace())  # What coverage.py gives each new thread: a tracer of its own.
        try:
            with suppress(Killed):
                self._work()
        finally:
            self.leave_if_forked(1)
            self.ended = True
            if measured:
                sys.settrace(None)


class Fibers:
    """Runs the fibers. Its caller decides when the clock moves."""

    active: ClassVar["Fibers | None"] = None  # Those of the run that is under way in this process.

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.current: Fiber | None = None
        self.turn = 0
        self.fatal: BaseException | None = None
        """What must end the whole run, although Airflow catches everything that a task raises."""
        self.is_alone_until: Callable[[float], bool] = lambda until: False
        """Whether nothing else happens before that, so that the fiber that runs can sleep without giving way."""
        self._greenlet = getcurrent()
        self._sleeping: list[tuple[float, int, Fiber]] = []
        self._arrivals = itertools.count()

    def start(self, fiber: Fiber) -> None:
        self.clock.advance_to(self.clock.seconds + TICK)
        self._give_turn(fiber)

    @property
    def next_wake(self) -> float:
        while self._sleeping and self._sleeping[0][2].ended:
            heapq.heappop(self._sleeping)
        return self._sleeping[0][0] if self._sleeping else math.inf

    @property
    def are_asleep(self) -> bool:
        return any(due < math.inf and not fiber.ended for due, _, fiber in self._sleeping)

    @property
    def next_fiber(self) -> Fiber:
        return self._sleeping[0][2]

    def wake_next(self) -> None:
        self._give_turn(heapq.heappop(self._sleeping)[2])

    def wake_of(self, fiber: Fiber) -> float:
        return next(due for due, _, each in self._sleeping if each is fiber)

    def move_wake(self, fiber: Fiber, due: float) -> None:
        self._sleeping = [(due if each is fiber else when, number, each) for when, number, each in self._sleeping]
        heapq.heapify(self._sleeping)

    def kill(self, fiber: Fiber) -> None:
        fiber.killed = True
        for _ in range(100):
            if not fiber.ended:
                self._give_turn(fiber)
        if not fiber.ended:  # It catches everything.
            fiber.abandon()
            fiber.at_end.close()

    def kill_all(self) -> None:
        for _, _, fiber in list(self._sleeping):
            with suppress(BaseException):
                self.kill(fiber)

    def exit(self, fiber: Fiber) -> NoReturn:  # type: ignore[misc]
        """End the fiber that is running, on the spot."""
        fiber.abandon()
        _switch(self._greenlet)

    def sleep(self, seconds: float) -> None:
        """Let the others run for `seconds`, unless the fiber's alarm rings first."""
        fiber = self.current
        until = self.clock.seconds + seconds + TICK
        if fiber is None or getcurrent() is not fiber.greenlet:
            self.clock.advance_to(until)
            return
        fiber.sleeps += 1
        if (
            until < min(fiber.alarm, fiber.stopped_at, self.next_wake)
            and not fiber.killed
            and self.is_alone_until(until)
        ):
            self.turn += 1
            self.clock.advance_to(until)
            self.interrupt_if_due(fiber)
        while self.clock.seconds < until:
            was_killed = fiber.killed
            heapq.heappush(self._sleeping, (min(until, fiber.alarm, fiber.stopped_at), next(self._arrivals), fiber))
            _switch(self._greenlet)
            if fiber.killed or fiber.stopped_at <= self.clock.seconds:
                fiber.killed = True
                if not was_killed:
                    fiber.deliver(signal.SIGTERM)
                raise Killed
            self.interrupt_if_due(fiber)

    def interrupt_if_due(self, fiber: Fiber) -> None:
        if fiber.exit_code is not None:  # One of its threads has ended its process.
            self.exit(fiber)
        if fiber.alarm <= self.clock.seconds:
            fiber.alarm = math.inf
            fiber.deliver(signal.SIGALRM)

    def _give_turn(self, fiber: Fiber) -> None:
        with fiber.turn():
            self.current = fiber
            self.turn += 1
            try:
                _switch(fiber.greenlet)
            finally:
                self.current = None
                if fiber.ended:
                    fiber.at_end.close()
        if fiber.ended:
            fiber.let_go()
        if self.fatal:
            raise self.fatal


def _switch(other: greenlet) -> None:
    """Go on in `other`. An event loop and coverage.py's tracer each expect one stack for each thread."""
    loop, tracer = asyncio._get_running_loop(), sys.gettrace()
    measured = type(getattr(tracer, "__self__", tracer)).__module__.startswith("coverage")
    asyncio._set_running_loop(None)
    if measured:
        sys.settrace(None)
    try:
        other.switch(measured)
    finally:
        if measured:
            sys.settrace(tracer)
        asyncio._set_running_loop(loop)


os.register_at_fork(after_in_child=lambda: setattr(Fibers, "active", None))
