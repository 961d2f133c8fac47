"""Linux's way, without root, to keep a process and all that it starts from changing files outside some folders."""

import contextlib
import ctypes
import os
import struct
import sys
from pathlib import Path

from dagtest.sandbox.writable import Writable

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE, _REMOVE, _MAKE, _MOVE, _TRUNCATE = 0x2, 0x30, 0x1FC0, 0x2000, 0x4000


def confine_this_thread(writable: Writable, *, is_watched: bool) -> None:
    """Does nothing where the system has no Landlock. If seccomp watches the thread too, that has the finer say."""
    if sys.platform != "linux":
        return
    libc, word = ctypes.CDLL(None), ctypes.c_ulong
    version = libc.syscall(word(_CREATE_RULESET), None, word(0), word(1))
    if version < 1 + is_watched:  # The first version forbids every move to another folder.
        return
    every = _WRITE | _REMOVE | _MAKE | _MOVE * (version >= 2) | _TRUNCATE * (version >= 3)
    rules = [(Path(name), _WRITE | _TRUNCATE) for name in ("/dev", "/proc", "/dev/stdout", "/dev/stderr")]
    rules += [(folder, every) for folder in writable.folders]
    if is_watched:  # A rule needs a folder that exists, and a cache may have yet to be made.
        rules += [(next(filter(os.path.exists, (path, *path.parents))), _WRITE | _MAKE) for path in writable.folders]
        rules += [] if writable.main_cache.exists() else [(writable.main_cache.parent, every)]
        rules += [(Path(writable.coverage_data).parent, every)] if writable.coverage_data else []
    ruleset = libc.syscall(word(_CREATE_RULESET), struct.pack("Q", every), word(8), word(0))
    for path, rights in rules:
        with contextlib.suppress(OSError):
            rights &= every if path.is_dir() else every & (_WRITE | _TRUNCATE)
            place = os.open(path, os.O_PATH)
            libc.syscall(word(_ADD_RULE), word(ruleset), word(1), struct.pack("=Qi", rights, place), word(0))
            os.close(place)
    libc.prctl(38, word(1), word(0), word(0), word(0))  # PR_SET_NO_NEW_PRIVS
    libc.syscall(word(_RESTRICT_SELF), word(ruleset), word(0))
    os.close(ruleset)
