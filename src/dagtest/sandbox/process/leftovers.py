"""Ends the processes that a run leaves behind, which would hold pytest's output open and go on working."""

import ctypes
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dagtest.sandbox.own_work import own_processes

_SET_CHILD_SUBREAPER = 36


@contextmanager
def leftovers_ended() -> Iterator[None]:
    """Meanwhile a process whose parent has gone becomes our child, so `nohup` and `&` hide none."""
    before = _children()
    _adopt_orphans(True)
    try:
        yield
    finally:
        while left := [pid for pid in _children() - before - own_processes if not _is_pythons_own(pid)]:
            for pid in left:
                before.add(pid)
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
        _adopt_orphans(False)


def _adopt_orphans(on: bool) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(on))


def _children() -> set[int]:
    found = set[int]()
    for listing in Path("/proc/self/task").glob("*/children"):
        with suppress(OSError):  # Its thread has ended.
            found.update(map(int, listing.read_bytes().split()))
    return found


def _is_pythons_own(pid: int) -> bool:
    with suppress(OSError):
        return b"multiprocessing.resource_tracker" in Path(f"/proc/{pid}/cmdline").read_bytes()
    return False
