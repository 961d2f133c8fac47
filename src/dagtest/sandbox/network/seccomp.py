"""Linux's way, without root, to be asked before a process connects, sends or changes a file: seccomp notification."""

import ctypes
import errno
import fcntl
import os
import platform
import select
import socket
import struct
import sys
from collections import namedtuple
from collections.abc import Iterator

from dagtest.sandbox.writable import WRITE_FLAGS, Change

_Machine = namedtuple("_Machine", "audit_arch seccomp connect sendto sendmsg sendmmsg")
_MACHINES = {
    "x86_64": _Machine(0xC000003E, 317, 42, 44, 46, 307),
    "aarch64": _Machine(0xC00000B7, 277, 203, 206, 211, 269),
}
# `paths` says which arguments are a path, each with that of its folder. `flags` may say that a link is not followed.
_FileCall = namedtuple("_FileCall", "x86_64 aarch64 verb paths follows_link flags", defaults=[False, None])
_OPENS = {_FileCall(2, None, "write", ((0, None),), True): 1, _FileCall(257, 56, "write", ((1, 0),), True): 2}
_PLAIN, _AT, _OPEN_FILE = ((0, None),), ((1, 0),), ((None, 0),)
_FILE_CALLS = [
    *_OPENS,  # open and openat, each with the argument that says whether it is for writing
    *(_FileCall(*numbers, "write", _PLAIN, True) for numbers in [(85, None), (76, 45)]),  # creat, truncate
    *(_FileCall(number, None, "write", _PLAIN, True) for number in (132, 235)),  # utime, utimes
    _FileCall(280, 88, "write", _AT, True, 3),  # utimensat
    *(_FileCall(number, None, "create", _PLAIN) for number in (83, 133)),  # mkdir, mknod
    *(_FileCall(*numbers, "create", _AT) for numbers in [(258, 34), (259, 33)]),  # mkdirat, mknodat
    _FileCall(88, None, "create", ((1, None),)),  # symlink
    _FileCall(266, 36, "create", ((2, 1),)),  # symlinkat
    _FileCall(86, None, "link", ((0, None), (1, None))),
    _FileCall(265, 37, "link", ((1, 0), (3, 2))),  # linkat
    *(_FileCall(number, None, "delete", _PLAIN) for number in (84, 87)),  # rmdir, unlink
    _FileCall(263, 35, "delete", _AT),  # unlinkat
    _FileCall(82, None, "move or replace", ((0, None), (1, None))),  # rename
    *(_FileCall(*numbers, "move or replace", ((1, 0), (3, 2))) for numbers in [(264, 38), (316, 276)]),  # renameat(2)
    *(_FileCall(number, None, "change", _PLAIN, number != 94) for number in (90, 92, 94)),  # chmod, chown, lchown
    *(_FileCall(*numbers, "change", _PLAIN, True) for numbers in [(188, 5), (197, 14)]),  # setxattr, removexattr
    *(_FileCall(*numbers, "change", _OPEN_FILE) for numbers in [(91, 52), (93, 55)]),  # fchmod, fchown
    _FileCall(268, 53, "change", _AT, True),  # fchmodat
    _FileCall(452, 452, "change", _AT, True, 3),  # fchmodat2
    _FileCall(260, 54, "change", _AT, True, 4),  # fchownat
]
_BY_NUMBER = {number: call for call in _FILE_CALLS if (number := getattr(call, platform.machine(), None))}
_IO_URING_SETUP, _OPENAT2, _AT_FDCWD, _AT_SYMLINK_NOFOLLOW = 425, 437, -100, 0x100
_RECEIVE, _SEND, _ADD_FD = 0xC0502100, 0xC0182101, 0x40182103
_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY, _FAIL_WITH = 0x7FFF0000, 0x7FC00000, 0x00050000


def watch_this_thread() -> int | None:
    """From now on the calling thread, and each process that it starts, must ask. Gives the listener, if Linux can."""
    machine = _MACHINES.get(platform.machine())
    release = [int(part) for part in platform.release().split(".")[:2] if part.isdigit()]
    if sys.platform != "linux" or machine is None or release < [5, 9]:
        return None
    # A step's two numbers say how many steps to skip if it holds, and if not.
    allow, ask, lack = ((_RETURN, 0, 0, answer) for answer in (_ALLOW, _NOTIFY, _FAIL_WITH | errno.ENOSYS))
    cases = {number: [ask] for number in (machine.connect, machine.sendmsg, machine.sendmmsg, *_BY_NUMBER)}
    cases |= {_IO_URING_SETUP: [lack], _OPENAT2: [lack]}  # They would get round the others. Programs do without them.
    has_address = [(_LOAD, 0, 0, 48), (_JUMP_IF_EQUAL, 0, 2, 0), (_LOAD, 0, 0, 52), (_JUMP_IF_EQUAL, 1, 0, 0)]
    cases[machine.sendto] = [*has_address, ask, allow]  # A plain send has none.
    for number, call in _BY_NUMBER.items():
        if call in _OPENS:
            cases[number] = [(_LOAD, 0, 0, 16 + 8 * _OPENS[call]), (_JUMP_IF_ANY_BIT, 0, 1, WRITE_FLAGS), ask, allow]
    steps = [(_LOAD, 0, 0, 4), (_JUMP_IF_EQUAL, 1, 0, machine.audit_arch), allow, (_LOAD, 0, 0, 0)]
    for number, case in cases.items():
        steps += [(_JUMP_IF_EQUAL, 0, len(case), number), *case]
    steps.append(allow)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc, word = ctypes.CDLL(None), ctypes.c_ulong
    libc.prctl(38, word(1), word(0), word(0), word(0))  # PR_SET_NO_NEW_PRIVS
    # SECCOMP_SET_MODE_FILTER, with NEW_LISTENER and SPEC_ALLOW: the last keeps older kernels from slowing the child.
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    flags = 8 | 4 | 32 * (release >= [5, 19])  # With WAIT_KILLABLE_RECV, a signal does not fail a call that we hold.
    listener = libc.syscall(word(machine.seccomp), word(1), word(flags), program)
    return listener if listener >= 0 else None


def is_over(listener: int) -> bool:
    """Whether every process under the filter has ended."""
    poll = select.poll()
    poll.register(listener)
    return any(events & select.POLLHUP for _, events in poll.poll(0))


class Question:
    """A system call that waits for our answer. Raises OSError if its process has gone meanwhile."""

    def __init__(self, listener: int) -> None:
        notice = bytearray(80)
        fcntl.ioctl(listener, _RECEIVE, notice)
        self._listener = listener
        self._id, self.pid, _, self._number, _, _, *self._args = struct.unpack("QIIiIQ6Q", notice)
        self.is_connect = self._number == _MACHINES[platform.machine()].connect
        self.is_about_files = self._number in _BY_NUMBER

    def changes(self) -> Iterator[Change]:
        call = _BY_NUMBER[self._number]
        follows_link = call.follows_link and not (call.flags and self._args[call.flags] & _AT_SYMLINK_NOFOLLOW)
        with open(f"/proc/{self.pid}/mem", "rb", buffering=0) as memory:  # noqa: PTH123
            for path, folder in call.paths:
                pointer = 0 if path is None else self._args[path]
                name = os.fsdecode(os.pread(memory.fileno(), 4096, pointer).partition(b"\0")[0]) if pointer else ""
                descriptor = _AT_FDCWD if folder is None else ctypes.c_int(self._args[folder]).value
                start = f"/proc/{self.pid}/" + ("cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}")
                if name or descriptor != _AT_FDCWD:
                    yield Change(call.verb, os.path.join(start, name), follows_link)  # noqa: PTH118

    def address(self) -> tuple[str, int | None] | None:
        """Where the call goes, or None if that is no network or Unix address."""
        machine = _MACHINES[platform.machine()]
        with open(f"/proc/{self.pid}/mem", "rb", buffering=0) as memory:  # noqa: PTH123
            pointer, size = self._args[1:3] if self.is_connect else self._args[4:6]
            if self._number in (machine.sendmsg, machine.sendmmsg):
                pointer, size = struct.unpack("QI", os.pread(memory.fileno(), 12, self._args[1]))
            raw = (os.pread(memory.fileno(), min(size, 128), pointer) if pointer else b"").ljust(24, b"\0")
        family, port = int.from_bytes(raw[:2], sys.byteorder), int.from_bytes(raw[2:4])
        if family == socket.AF_UNIX:
            path = os.fsdecode(raw[2:].lstrip(b"\0").partition(b"\0")[0])
            return os.path.join(os.readlink(f"/proc/{self.pid}/cwd"), path) if raw[2] else f"@{path}", None  # noqa: PTH115, PTH118
        if family in (socket.AF_INET, socket.AF_INET6):
            return socket.inet_ntop(family, raw[4:8] if family == socket.AF_INET else raw[8:24]), port
        return None

    def allow(self) -> None:
        fcntl.ioctl(self._listener, _SEND, struct.pack("QqiI", self._id, 0, 0, 1))

    def refuse(self, error: int = errno.ECONNREFUSED) -> None:
        fcntl.ioctl(self._listener, _SEND, struct.pack("QqiI", self._id, 0, -error, 0))

    def divert(self) -> socket.socket:
        """Let the process think that it has connected, and give the end at which what it sends arrives."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            swap = struct.pack("QIIII", self._id, 1, theirs.fileno(), self._args[0] & 0xFFFFFFFF, os.O_CLOEXEC)
            fcntl.ioctl(self._listener, _ADD_FD, swap)
        fcntl.ioctl(self._listener, _SEND, struct.pack("QqiI", self._id, 0, 0, 0))
        return ours
