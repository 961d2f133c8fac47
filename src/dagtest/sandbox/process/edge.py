"""Exits, signals and threads. What DAG code does to its process, it does to its own worker and never to the test's."""

import ctypes
import math
import os
import random
import signal
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

from dagtest.patching import PatchGroup, mends
from dagtest.sandbox.guard import current_guard
from dagtest.sandbox.own_work import is_own_work, own_threads
from dagtest.sandbox.time.clock import real_sleep
from dagtest.sandbox.time.fibers import Fiber, Fibers, Killed
from dagtest.tracebacks import is_own_code

PROCESS_EDGE = PatchGroup()

_HARMLESS = (0, signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH)
_VIRTUAL = (signal.SIGALRM, signal.SIGTERM)
_started_by: weakref.WeakKeyDictionary[threading.Thread, Fiber] = weakref.WeakKeyDictionary()
_forks: list[None] = []  # Not empty in a child that DAG code has forked, which is a real process.


def _calling_fiber() -> Fiber | None:
    if _forks or is_own_work():
        return None
    thread = threading.current_thread()
    return _started_by.get(thread) or (Fibers.active.current if Fibers.active and current_guard() else None)


def _end_worker(code: int) -> NoReturn:
    fiber, fibers = _calling_fiber(), Fibers.active
    if not fiber:  # A file is being parsed.
        raise SystemExit(code)
    fiber.exit_code = code
    if fibers and threading.current_thread() not in _started_by:
        fibers.exit(fiber)
    if fibers and fibers.current is fiber:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
    raise Killed


def _is_dag_code() -> bool:
    return not _forks and current_guard() is not None


@mends("os:_exit", PROCESS_EDGE)
def _exit(leave: Callable[[int], NoReturn], status: int) -> NoReturn:
    """It would end pytest, perhaps with a good status."""
    (_end_worker if _is_dag_code() else leave)(status)


def _become(become: Callable[..., Any], path: Any, args: Any, env: Any = None) -> None:
    """It would put another program in pytest's place."""
    if _is_dag_code():
        _end_worker(subprocess.call(args, executable=path, env=env))
    become(path, args, *([] if env is None else [env]))


def _catch_signal(target: str, aimed_at_us: Callable[..., int | None]) -> None:
    @mends(target, PROCESS_EDGE)
    def send(send: Callable[..., None], *args: Any) -> None:
        """A task that signals its own process would end pytest."""
        if not (fiber := _calling_fiber()) or (number := aimed_at_us(*args)) is None or number in _HARMLESS:
            return send(*args)
        handler = fiber.handlers.get(number) if number in _VIRTUAL else signal.getsignal(number)
        if number == signal.SIGABRT or (not callable(handler) and handler != signal.SIG_IGN):
            _end_worker(-number)
        if isinstance(handler, partial) and number == signal.SIGINT:  # Ours, which takes it for Ctrl-C.
            _end_worker(-number)
        if callable(handler):
            handler(number, sys._getframe())
        return None


mends("os:execv", PROCESS_EDGE)(_become)
mends("os:execve", PROCESS_EDGE)(_become)
_catch_signal("os:abort", lambda: signal.SIGABRT)
_catch_signal("signal:raise_signal", lambda number: number)
_catch_signal("signal:pthread_kill", lambda thread, number: number)
_catch_signal("os:kill", lambda pid, number: number if pid in (os.getpid(), os.getppid(), 0, -os.getpgrp()) else None)
_catch_signal("os:killpg", lambda group, number: number if group in (0, os.getpgrp()) else None)


@mends("signal:signal", PROCESS_EDGE)
def _set_handler(set_handler: Callable[..., Any], number: int, handler: Any) -> Any:
    """Each task has its own handlers for its timeout and for being told to stop."""
    if number not in _VIRTUAL or not (fiber := _calling_fiber()):
        return set_handler(number, handler)
    before, fiber.handlers[number] = fiber.handlers.get(number, signal.SIG_DFL), handler
    return before


@mends("signal:setitimer", PROCESS_EDGE)
def _set_timer(set_timer: Callable[..., Any], which: int, seconds: float, interval: float = 0) -> Any:
    """Each task has its own alarm, on the run's clock. `execution_timeout` is one."""
    if which != signal.ITIMER_REAL or not (fiber := _calling_fiber()) or not Fibers.active:
        return set_timer(which, seconds, interval)
    now = Fibers.active.clock.seconds
    left, fiber.alarm = fiber.alarm - now, now + seconds if seconds else math.inf
    return 0 if math.isinf(left) else left, 0


@mends("signal:alarm", PROCESS_EDGE)
def _set_alarm(_: Any, seconds: int) -> int:
    """It is the same alarm as that of `setitimer`."""
    return math.ceil(signal.setitimer(signal.ITIMER_REAL, seconds)[0])


@contextmanager
def alarm_kept() -> Iterator[None]:
    """Set the process's alarm again after the block. Airflow's import timeout would switch pytest-timeout's off."""
    if _calling_fiber() or not (left := signal.getitimer(signal.ITIMER_REAL)[0]):
        yield
        return
    handler, due = signal.getsignal(signal.SIGALRM), time.clock_gettime(time.CLOCK_MONOTONIC) + left
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, max(due - time.clock_gettime(time.CLOCK_MONOTONIC), 0.001))


@mends("random:seed", PROCESS_EDGE)
def _seed(seed: Callable[..., None], *args: Any, **options: Any) -> None:
    """One task's seed would decide the next one's numbers."""
    if fiber := _calling_fiber():
        fiber.at_end.callback(random.setstate, random.getstate())
    seed(*args, **options)


@mends("threading:Thread.start", PROCESS_EDGE)
def _start_thread(start: Callable[..., None], thread: threading.Thread) -> None:
    """A thread ends with its worker. It would hold pytest open, and go on working after the run."""
    if is_own_work():
        own_threads.add(thread)
    elif (fiber := _calling_fiber()) and not fiber.ended and not thread.ident:
        _started_by[thread], thread.daemon = fiber, True
        thread.run = partial(_run_until_killed, thread.run)  # type: ignore[method-assign]
        fiber.at_end.callback(_end_thread, thread)
    start(thread)


def _run_until_killed(run: Callable[[], None]) -> None:
    with suppress(Killed):
        run()


def _end_thread(thread: threading.Thread) -> None:
    """A library's own thread stays, since the library counts on it in the next task."""
    del _started_by[thread]
    if isinstance(thread, threading.Timer):
        thread.cancel()
    frames = traceback.walk_stack(frame) if (frame := sys._current_frames().get(thread.ident or 0)) else []
    target = getattr(getattr(thread, "_target", None), "__code__", None)  # It may not have got that far yet.
    if thread.is_alive() and any(
        is_own_code(code.co_filename) for code in (target, *(f.f_code for f, _ in frames)) if code
    ):
        _kill(thread)
        getattr(sys.modules.get("concurrent.futures.thread"), "_threads_queues", {}).pop(thread, None)


_HOLD_LOCKS = ("coverage", "logging", "importlib")  # A thread that is stopped in these may keep their locks for good.


def _kill(thread: threading.Thread) -> None:
    """Under a tracer, Python 3.11 spins until some thread has taken such an error. So this one takes one too."""
    for _ in range(100):
        frames = traceback.walk_stack(frame) if (frame := sys._current_frames().get(thread.ident or 0)) else []
        if not any(str(each.f_globals.get("__name__")).startswith(_HOLD_LOCKS) for each, _ in frames):
            break
        real_sleep(0.002)
    raise_in, error = ctypes.pythonapi.PyThreadState_SetAsyncExc, ctypes.py_object(Killed)
    with suppress(Killed):
        raise_in(ctypes.c_ulong(thread.ident or 0), error)
        raise_in(ctypes.c_ulong(threading.get_ident()), error)
        while True:
            pass


os.register_at_fork(after_in_child=lambda: _forks.append(None) if current_guard() else None)
