"""Every way in which code waits, put on the run's clock: sleeps, event loops, threads, alarms and plain hard work."""

import functools
import math
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

from dagtest.patching import PatchGroup, mends, swapped
from dagtest.sandbox.own_work import busy, is_own_work, own_processes, own_threads
from dagtest.sandbox.time import clock
from dagtest.sandbox.time.clock import real_monotonic, real_sleep
from dagtest.sandbox.time.event_loops import VirtualSelector
from dagtest.sandbox.time.fibers import Fiber, Fibers
from dagtest.sandbox.time.shell import ShellSleeps

FREE_SECONDS = 1.0  # Real work that ends sooner than this takes no virtual time, which keeps runs repeatable.

_DEBUGGERS = ("bdb", "pdb", "IPython", "pudb", "pydevd", "_pydevd", "debugpy")
_POLL_REAL_PROCESSES = ("subprocess", "multiprocessing", "psutil")
_IDLE_IN = ("threading", "queue", "selectors", "concurrent.futures.thread", __name__)

_BLOCKING = ("wait", "acquire", "join", "_wait_for_tstate_lock", "get", "select", "_worker", "_sleep_in_thread")


def in_debugger(frame: FrameType | None) -> bool:
    """Whether `frame` runs for a debugger that has stopped the program, as against one that started it."""
    while frame:
        if frame.f_code.co_name in ("interaction", "do_wait_suspend") and _module(frame).startswith(_DEBUGGERS):
            return True
        frame = frame.f_back
    return False


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


_DURING_A_RUN = PatchGroup()


class Waits:
    def __init__(self, fibers: Fibers) -> None:
        self._fibers, self._clock = fibers, fibers.clock
        self._main = threading.current_thread()
        self._takes_signals = self._main is threading.main_thread()
        self._other_threads = set(threading.enumerate()) - {self._main}
        self._thread_wakes: dict[int, float] = {}
        self._over = threading.Event()
        self._worked = 0.0  # The real seconds that have moved the clock.

    @contextmanager
    def diverted(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._takes_signals:
                stack.callback(signal.signal, signal.SIGURG, signal.signal(signal.SIGURG, self._ring) or signal.SIG_DFL)
                for number in (signal.SIGINT, signal.SIGALRM):  # Ctrl-C, and pytest-timeout.
                    if callable(handler := signal.getsignal(number)):
                        stack.callback(signal.signal, number, handler)
                        signal.signal(number, functools.partial(self._end_run_if_raised, handler))
            stack.enter_context(swapped(Fibers, active=self._fibers))
            stack.enter_context(swapped(clock.sleep, target=self._sleep))
            for watch in clock.STOPWATCHES:
                stack.enter_context(swapped(watch, target=functools.partial(self._read, watch)))
            stack.enter_context(_DURING_A_RUN.apply(self))
            watchdog = threading.Thread(target=self._count_real_work, daemon=True)
            self._other_threads.add(watchdog)
            watchdog.start()
            stack.callback(watchdog.join)
            stack.callback(self._over.set)
            yield

    def _is_outsider(self) -> bool:
        """Whether the calling code lives on the real clock."""
        return threading.current_thread() in self._other_threads or is_own_work()

    def _read(self, watch: clock.Diversion) -> float:
        if self._clock.real or self._is_outsider():
            return watch.__wrapped__()
        unit = 10**9 if watch.__name__.endswith("_ns") else 1
        if watch.__name__.startswith("monotonic"):
            reading = self._clock.monotonic() * unit
        else:  # Code that times its own work divides by the result, so that work must count too.
            reading = watch.__wrapped__() + (self._clock.seconds - self._worked) * unit
        return reading if unit == 1 else round(reading)

    def _sleep(self, seconds: float) -> None:
        thread = threading.current_thread()
        polls_a_process = _module(sys._getframe(2)).startswith(_POLL_REAL_PROCESSES)
        if not seconds > 0 or self._is_outsider() or polls_a_process:
            real_sleep(seconds)
        elif Fibers.active is not self._fibers:  # A forked child lives on the real clock, and has a copy of ours.
            real_sleep(seconds)
            self._clock.advance_to(self._clock.seconds + seconds * (not self._clock.real))
        elif thread is not self._main:
            self._sleep_in_thread(seconds)
        else:
            until, give_up = self._clock.seconds + seconds, real_monotonic() + seconds
            for child in self._fibers.current.children if self._fibers.current else []:
                with suppress(subprocess.TimeoutExpired):  # A child process lives on the real clock.
                    child.wait(max(0, give_up - real_monotonic()))
            self._fibers.sleep(max(0, until - self._clock.seconds))

    def _sleep_in_thread(self, seconds: float) -> None:
        """The thread that wakes first moves the clock, once the task and its other threads all wait."""
        if self._clock.real:
            real_sleep(seconds)
            return
        me, until = threading.get_ident(), self._clock.seconds + seconds
        self._thread_wakes[me] = until
        try:
            while self._clock.seconds < until and not self._over.is_set() and not self._fibers.fatal:
                real_sleep(0.0005)
                frames, fiber = sys._current_frames(), self._fibers.current
                ours = [frames.get(each.ident or 0) for each in self._our_threads()]
                if fiber and until <= min(self._thread_wakes.copy().values()) and all(map(_is_idle, ours)):
                    self._clock.advance_to(min(until, _next_interruption(fiber)))
        finally:
            del self._thread_wakes[me]

    def _our_threads(self) -> list[threading.Thread]:
        return [each for each in threading.enumerate() if each not in self._other_threads and each not in own_threads]

    def _count_real_work(self) -> None:
        """Move the clock under a task that computes or blocks for long, and interrupt it when that is due."""
        turn, uncounted, counting, step = -1, 0.0, False, 0.05
        while not self._over.wait(step):
            fiber, frame = self._fibers.current, sys._current_frames().get(self._main.ident or 0)
            if turn != self._fibers.turn:
                turn, uncounted, counting = self._fibers.turn, 0.0, False
            elif fiber and fiber.in_dag_code and not in_debugger(frame) and not _is_importing(frame) and not busy:
                uncounted, due = uncounted + step, _next_interruption(fiber)
                counting |= uncounted >= min(FREE_SECONDS, fiber.alarm - self._clock.seconds)
                if counting and not self._clock.real:
                    is_hopeless = due < math.inf and _waits_for_a_thread(frame) and self._our_threads() == [self._main]
                    self._clock.advance_to(due if is_hopeless else self._clock.seconds + uncounted)
                    self._worked, uncounted = self._worked + uncounted, 0
                if due <= self._clock.seconds or (fiber.shell and fiber.shell.is_asking()):
                    signal.pthread_kill(self._main.ident or 0, signal.SIGURG)

    def _ring(self, _: int, frame: Any) -> None:
        """Runs in the task, wherever it blocks."""
        if fiber := self._fibers.current:
            self._fibers.interrupt_if_due(fiber)
            if fiber.in_dag_code and min(fiber.gives_way_at, fiber.stopped_at) <= self._clock.seconds:
                fiber.gives_way_at = math.inf
                self._fibers.sleep(0)
            elif fiber.shell and fiber.in_dag_code and _module(frame).endswith("hooks.subprocess"):
                fiber.shell.serve(self._fibers.sleep)

    def _end_run_if_raised(self, handler: Callable[..., Any], *args: Any) -> None:
        try:
            handler(*args)
        except BaseException as error:
            self._fibers.fatal = error
            raise

    @mends("subprocess:Popen.__init__", _DURING_A_RUN)
    def _start_child(self, start: Callable[..., None], child: Any, *args: Any, **kwargs: Any) -> None:
        """A task's sleeps are real while it has a child, and a BashOperator's `sleep` is virtual."""
        fiber, caller = self._fibers.current, _module(sys._getframe(2))
        if fiber and self._takes_signals and caller.endswith("hooks.subprocess") and ShellSleeps.fits(args[0]):
            fiber.shell = ShellSleeps()
            args, kwargs["pass_fds"] = (fiber.shell.wire(args[0]),), fiber.shell.descriptors
        start(child, *args, **kwargs)
        if is_own_work():
            own_processes.add(child.pid)
        elif fiber:
            fiber.children = [*(each for each in fiber.children if each.returncode is None), child]

    @mends("asyncio:SelectorEventLoop.__init__", _DURING_A_RUN)
    def _create_loop(self, create: Callable[..., None], loop: Any, selector: Any = None) -> None:
        """An event loop's timers are on the run's clock."""
        create(loop, selector or (None if self._is_outsider() else VirtualSelector(loop, self._over)))


def _next_interruption(fiber: Fiber) -> float:
    return min(fiber.alarm, fiber.gives_way_at, fiber.stopped_at)


def _waits_for_a_thread(frame: FrameType | None) -> bool:
    """With no timeout, so that only another thread can end the wait."""
    return frame is not None and frame.f_code is threading.Condition.wait.__code__ and frame.f_locals["timeout"] is None


def _is_idle(frame: FrameType | None) -> bool:
    if frame is None or _module(frame) not in _IDLE_IN:
        return frame is None
    # A thread that is starting, or is starting another, has more to do at this moment.
    starting = "Thread.start" in (each.f_code.co_qualname for each, _ in traceback.walk_stack(frame))
    return not starting and frame.f_code.co_name in _BLOCKING


def _is_importing(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None
