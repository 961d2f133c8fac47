"""Every way in which code waits, put on the run's clock: sleeps, event loops, threads, alarms and plain hard work."""

import math
import selectors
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
from dagtest.sandbox.time import clock
from dagtest.sandbox.time.clock import real_monotonic, real_sleep
from dagtest.sandbox.time.fibers import Fibers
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

    @contextmanager
    def diverted(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._takes_signals:
                for number, handler in ((signal.SIGINT, self._interrupt), (signal.SIGURG, self._ring)):
                    stack.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
            stack.enter_context(swapped(clock.sleep, target=self._sleep))
            stack.enter_context(swapped(clock.monotonic, target=self._monotonic))
            stack.enter_context(_DURING_A_RUN.apply(self))
            watchdog = threading.Thread(target=self._count_real_work, daemon=True)
            self._other_threads.add(watchdog)
            watchdog.start()
            stack.callback(watchdog.join)
            stack.callback(self._over.set)
            yield

    def _monotonic(self) -> float:
        return real_monotonic() if threading.current_thread() in self._other_threads else self._clock.monotonic()

    def _sleep(self, seconds: float) -> None:
        thread = threading.current_thread()
        polls_a_process = _module(sys._getframe(2)).startswith(_POLL_REAL_PROCESSES)
        if not seconds > 0 or thread in self._other_threads or polls_a_process:
            real_sleep(seconds)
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
        while self._clock.seconds < until and not self._over.wait(0.0005):
            frames, fiber = sys._current_frames(), self._fibers.current
            ours = [frames.get(each.ident or 0) for each in threading.enumerate() if each not in self._other_threads]
            if fiber and until <= min(self._thread_wakes.copy().values()) and all(map(_is_idle, ours)):
                self._clock.advance_to(min(until, fiber.alarm))
        del self._thread_wakes[me]

    def _count_real_work(self) -> None:
        """Move the clock under a task that computes or blocks for long, and ring its alarm."""
        turn, uncounted, counting, step = -1, 0.0, False, 0.05
        while not self._over.wait(step):
            fiber, frame = self._fibers.current, sys._current_frames().get(self._main.ident or 0)
            if turn != self._fibers.turn:
                turn, uncounted, counting = self._fibers.turn, 0.0, False
            elif fiber and fiber.in_dag_code and not in_debugger(frame) and not _is_importing(frame):
                uncounted += step
                counting |= uncounted >= min(FREE_SECONDS, fiber.alarm - self._clock.seconds)
                if counting and not self._clock.real:
                    self._clock.advance_to(self._clock.seconds + uncounted)
                    uncounted = 0
                if fiber.alarm <= self._clock.seconds or (fiber.shell and fiber.shell.is_asking()):
                    signal.pthread_kill(self._main.ident or 0, signal.SIGURG)

    def _ring(self, _: int, frame: Any) -> None:
        """Runs in the task, wherever it blocks."""
        if fiber := self._fibers.current:
            self._fibers.ring_if_due(fiber)
            if fiber.shell and fiber.in_dag_code and _module(frame).endswith("hooks.subprocess"):
                fiber.shell.serve(self._fibers.sleep)

    def _interrupt(self, *_: object) -> None:
        self._fibers.fatal = KeyboardInterrupt()
        raise self._fibers.fatal

    @mends("signal:signal", _DURING_A_RUN)
    def _set_handler(self, set_handler: Callable[..., Any], number: int, handler: Any) -> Any:
        """Each task has its own handlers for its timeout and for being told to stop."""
        if not (fiber := self._fibers.current) or number not in (signal.SIGALRM, signal.SIGTERM):
            return set_handler(number, handler)
        before, fiber.handlers[number] = fiber.handlers.get(number, signal.SIG_DFL), handler
        return before

    @mends("signal:setitimer", _DURING_A_RUN)
    def _set_timer(self, set_timer: Callable[..., Any], which: int, seconds: float, interval: float = 0) -> Any:
        """Each task has its own alarm, on the run's clock. `execution_timeout` is one."""
        if not (fiber := self._fibers.current) or which != signal.ITIMER_REAL:
            return set_timer(which, seconds, interval)
        left, fiber.alarm = fiber.alarm - self._clock.seconds, self._clock.seconds + seconds if seconds else math.inf
        return 0 if math.isinf(left) else left, 0

    @mends("signal:alarm", _DURING_A_RUN)
    def _set_alarm(self, _: Any, seconds: int) -> int:
        """It is the same alarm as that of `setitimer`."""
        return math.ceil(signal.setitimer(signal.ITIMER_REAL, seconds)[0])

    @mends("subprocess:Popen.__init__", _DURING_A_RUN)
    def _start_child(self, start: Callable[..., None], child: Any, *args: Any, **kwargs: Any) -> None:
        """A task's sleeps are real while it has a child, and a BashOperator's `sleep` is virtual."""
        fiber, caller = self._fibers.current, _module(sys._getframe(2))
        if fiber and self._takes_signals and caller.endswith("hooks.subprocess") and ShellSleeps.fits(args[0]):
            fiber.shell = ShellSleeps()
            args, kwargs["pass_fds"] = (fiber.shell.wire(args[0]),), fiber.shell.descriptors
        start(child, *args, **kwargs)
        if fiber:
            fiber.children = [*(each for each in fiber.children if each.returncode is None), child]

    @mends("asyncio:SelectorEventLoop.__init__", _DURING_A_RUN)
    def _create_loop(self, create: Callable[..., None], loop: Any, selector: Any = None) -> None:
        """An event loop's timers are on the run's clock."""
        is_ours = threading.current_thread() not in self._other_threads
        create(loop, selector or (_VirtualSelector(loop, self._over) if is_ours else None))


class _VirtualSelector(selectors.DefaultSelector):
    """Sleeps on the run's clock whenever its loop has only timers to wait for."""

    def __init__(self, loop: Any, over: threading.Event) -> None:
        super().__init__()
        self._over = over
        self._patience = 2 * FREE_SECONDS
        self._jobs: set[Any] = set()
        _VirtualSelector._note_job.apply(self, to=loop)
        _without_timeout.apply(to=loop)

    @mends("asyncio:SelectorEventLoop.run_in_executor")
    def _note_job(self, run_in_executor: Callable[..., Any], *args: Any) -> Any:
        """The clock must not jump while a loop waits for a thread."""
        job = run_in_executor(*args)
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)
        return job

    def select(self, timeout: float | None = None) -> Any:
        if self._over.is_set() or timeout == 0:
            return super().select(timeout)
        if self._jobs or len(self.get_map()) > 1:  # A thread or a socket, beside the loop's own wake-up pipe.
            return super().select(0.05 if timeout is None else min(timeout, 0.05))
        # With no timer either, only a thread that the loop does not know of can wake it.
        if not (ready := super().select(self._patience if timeout is None else 0)):
            self._patience = 0 if timeout is None else 2 * FREE_SECONDS
            clock.sleep(3600 if timeout is None else timeout)
        return ready


@mends("asyncio:SelectorEventLoop.shutdown_default_executor")
def _without_timeout(shut_down: Callable[[], Any], *_: Any) -> Any:
    """Its timeout on real threads would pass at once."""
    return shut_down()


def _is_idle(frame: FrameType | None) -> bool:
    if frame is None or _module(frame) not in _IDLE_IN:
        return frame is None
    # A thread that is starting, or is starting another, has more to do at this moment.
    starting = threading.Thread.start.__code__ in (each.f_code for each, _ in traceback.walk_stack(frame))
    return not starting and frame.f_code.co_name in _BLOCKING


def _is_importing(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None
