"""Every way in which code waits, sent to the hub: sleeps, event loops, threads, alarms and plain hard work."""

import asyncio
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
from unittest.mock import patch

from dagtest.sandbox import clock
from dagtest.sandbox.clock import real_monotonic, real_sleep
from dagtest.sandbox.fibers import Hub
from dagtest.sandbox.shell import ShellSleeps

FREE_SECONDS = 1.0
"""Real work that ends sooner than this takes no virtual time, which keeps runs repeatable."""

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


class Waits:
    def __init__(self, hub: Hub) -> None:
        self._hub, self._clock = hub, hub.clock
        self._main = threading.current_thread()
        self._takes_signals = self._main is threading.main_thread()
        self._strangers = set(threading.enumerate()) - {self._main}
        self._thread_wakes: dict[int, float] = {}
        self._over = threading.Event()

    @contextmanager
    def diverted(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._takes_signals:
                for number, handler in ((signal.SIGINT, self._interrupt), (signal.SIGURG, self._ring)):
                    stack.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
            stack.enter_context(patch.object(clock.sleep, "target", self._sleep))
            stack.enter_context(patch.object(clock.monotonic, "target", self._monotonic))
            stack.enter_context(patch.multiple(signal, **self._own_signals()))
            stack.enter_context(patch.object(subprocess.Popen, "__init__", self._noting_child()))
            stack.enter_context(patch.object(asyncio.SelectorEventLoop, "__init__", self._with_virtual_selector()))
            watchdog = threading.Thread(target=self._count_real_work, daemon=True)
            self._strangers.add(watchdog)
            watchdog.start()
            stack.callback(watchdog.join)
            stack.callback(self._over.set)
            yield

    def _monotonic(self) -> float:
        return real_monotonic() if threading.current_thread() in self._strangers else self._clock.monotonic()

    def _sleep(self, seconds: float) -> None:
        thread = threading.current_thread()
        if not seconds > 0 or thread in self._strangers or _module(sys._getframe(2)).startswith(_POLL_REAL_PROCESSES):
            real_sleep(seconds)
        elif thread is not self._main:
            self._sleep_in_thread(seconds)
        else:
            until, give_up = self._clock.seconds + seconds, real_monotonic() + seconds
            for child in self._hub.current.children if self._hub.current else []:
                with suppress(subprocess.TimeoutExpired):  # A child process lives on the real clock.
                    child.wait(max(0, give_up - real_monotonic()))
            self._hub.sleep(max(0, until - self._clock.seconds))

    def _sleep_in_thread(self, seconds: float) -> None:
        """The thread that wakes first moves the clock, once the task and its other threads all wait."""
        if self._clock.real:
            real_sleep(seconds)
            return
        me, until = threading.get_ident(), self._clock.seconds + seconds
        self._thread_wakes[me] = until
        while self._clock.seconds < until and not self._over.wait(0.0005):
            frames, fiber = sys._current_frames(), self._hub.current
            ours = [frames.get(each.ident or 0) for each in threading.enumerate() if each not in self._strangers]
            if fiber and until <= min(self._thread_wakes.copy().values()) and all(map(_is_idle, ours)):
                self._clock.advance_to(min(until, fiber.alarm))
        del self._thread_wakes[me]

    def _count_real_work(self) -> None:
        """Move the clock under a task that computes or blocks for long, and ring its alarm."""
        turn, uncounted, counting, step = -1, 0.0, False, 0.05
        while not self._over.wait(step):
            fiber, frame = self._hub.current, sys._current_frames().get(self._main.ident or 0)
            if turn != self._hub.turn:
                turn, uncounted, counting = self._hub.turn, 0.0, False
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
        if fiber := self._hub.current:
            self._hub.ring_if_due(fiber)
            if fiber.shell and fiber.in_dag_code and _module(frame).endswith("hooks.subprocess"):
                fiber.shell.serve(self._hub.sleep)

    def _interrupt(self, *_: object) -> None:
        self._hub.fatal = KeyboardInterrupt()
        raise self._hub.fatal

    def _own_signals(self) -> dict[str, Any]:
        """Each fiber has its own alarm and its own handlers for it and for SIGTERM."""
        hub, real_signal, real_setitimer = self._hub, signal.signal, signal.setitimer

        def set_handler(number: int, handler: Any) -> Any:
            if not hub.current or number not in (signal.SIGALRM, signal.SIGTERM):
                return real_signal(number, handler)
            before, hub.current.handlers[number] = hub.current.handlers.get(number, signal.SIG_DFL), handler
            return before

        def setitimer(which: int, seconds: float, interval: float = 0) -> tuple[float, float]:
            if not hub.current or which != signal.ITIMER_REAL:
                return real_setitimer(which, seconds, interval)
            left = hub.current.alarm - hub.clock.seconds
            hub.current.alarm = hub.clock.seconds + seconds if seconds else math.inf
            return 0 if math.isinf(left) else left, 0

        def alarm(seconds: int) -> int:
            return math.ceil(setitimer(signal.ITIMER_REAL, seconds)[0])

        return {"signal": set_handler, "setitimer": setitimer, "alarm": alarm}

    def _noting_child(self) -> Callable[..., None]:
        start = subprocess.Popen.__init__

        def start_and_note(child: Any, *args: Any, **kwargs: Any) -> None:
            fiber = self._hub.current
            if (
                fiber
                and self._takes_signals
                and _module(sys._getframe(1)).endswith("hooks.subprocess")
                and ShellSleeps.fits(args[0])
            ):
                fiber.shell = ShellSleeps()
                args, kwargs["pass_fds"] = (fiber.shell.wire(args[0]),), fiber.shell.descriptors
            start(child, *args, **kwargs)
            if fiber:
                fiber.children = [*(each for each in fiber.children if each.returncode is None), child]

        return start_and_note

    def _with_virtual_selector(self) -> Callable[..., None]:
        create = asyncio.SelectorEventLoop.__init__

        def create_loop(loop: Any, selector: Any = None) -> None:
            ours = threading.current_thread() not in self._strangers
            create(loop, selector or (_VirtualSelector(loop, self._over) if ours else None))

        return create_loop


class _VirtualSelector(selectors.DefaultSelector):
    """Sleeps on the run's clock whenever its loop has only timers to wait for."""

    def __init__(self, loop: Any, over: threading.Event) -> None:
        super().__init__()
        self._over = over
        self._patience = 2 * FREE_SECONDS
        self._jobs: set[Any] = set()
        run_in_executor, shut_down = loop.run_in_executor, loop.shutdown_default_executor

        def run_and_note(*args: Any) -> Any:
            job = run_in_executor(*args)
            self._jobs.add(job)
            job.add_done_callback(self._jobs.discard)
            return job

        loop.run_in_executor = run_and_note
        loop.shutdown_default_executor = lambda *_: shut_down()  # Its timeout on real threads would pass at once.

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
