"""Linux's way, without root, to be asked before another process connects or sends: seccomp user notification."""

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

_Machine = namedtuple("_Machine", "audit_arch seccomp connect sendto sendmsg sendmmsg")
_MACHINES = {
    "x86_64": _Machine(0xC000003E, 317, 42, 44, 46, 307),
    "aarch64": _Machine(0xC00000B7, 277, 203, 206, 211, 269),
}
_IO_URING_SETUP = 425
_RECEIVE, _SEND, _ADD_FD = 0xC0502100, 0xC0182101, 0x40182103
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _NOTIFY, _FAIL_WITH = 0x7FFF0000, 0x7FC00000, 0x00050000


def watch_this_thread() -> int | None:
    """From now on the calling thread, and each process that it starts, must ask. Gives the listener, if Linux can."""
    machine = _MACHINES.get(platform.machine())
    release = [int(part) for part in platform.release().split(".")[:2] if part.isdigit()]
    if sys.platform != "linux" or machine is None or release < [5, 9]:
        return None
    steps = [  # A step's two numbers say how many steps to skip if it holds, and if not.
        (_LOAD, 0, 0, 4),
        (_JUMP_IF_EQUAL, 0, 10, machine.audit_arch),
        (_LOAD, 0, 0, 0),
        (_JUMP_IF_EQUAL, 10, 0, _IO_URING_SETUP),  # It would connect without a system call. Programs do without it.
        (_JUMP_IF_EQUAL, 8, 0, machine.connect),
        (_JUMP_IF_EQUAL, 7, 0, machine.sendmsg),
        (_JUMP_IF_EQUAL, 6, 0, machine.sendmmsg),
        (_JUMP_IF_EQUAL, 0, 4, machine.sendto),
        (_LOAD, 0, 0, 48),  # The two halves of sendto's address. A plain send has none.
        (_JUMP_IF_EQUAL, 0, 3, 0),
        (_LOAD, 0, 0, 52),
        (_JUMP_IF_EQUAL, 0, 1, 0),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _NOTIFY),
        (_RETURN, 0, 0, _FAIL_WITH | errno.ENOSYS),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc, word = ctypes.CDLL(None), ctypes.c_ulong
    libc.prctl(38, word(1), word(0), word(0), word(0))  # PR_SET_NO_NEW_PRIVS
    # SECCOMP_SET_MODE_FILTER, with NEW_LISTENER and SPEC_ALLOW: the last keeps older kernels from slowing the child.
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    listener = libc.syscall(word(machine.seccomp), word(1), word(8 | 4), program)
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
        self._id, self._pid, _, self._number, _, _, *self._args = struct.unpack("QIIiIQ6Q", notice)
        self.is_connect = self._number == _MACHINES[platform.machine()].connect

    def address(self) -> tuple[str, int | None] | None:
        """Where the call goes, or None if that is no network or Unix address."""
        machine = _MACHINES[platform.machine()]
        with open(f"/proc/{self._pid}/mem", "rb", buffering=0) as memory:  # noqa: PTH123
            pointer, size = self._args[1:3] if self.is_connect else self._args[4:6]
            if self._number in (machine.sendmsg, machine.sendmmsg):
                pointer, size = struct.unpack("QI", os.pread(memory.fileno(), 12, self._args[1]))
            raw = (os.pread(memory.fileno(), min(size, 128), pointer) if pointer else b"").ljust(24, b"\0")
        family, port = int.from_bytes(raw[:2], sys.byteorder), int.from_bytes(raw[2:4])
        if family == socket.AF_UNIX:
            path = os.fsdecode(raw[2:].lstrip(b"\0").partition(b"\0")[0])
            return os.path.join(os.readlink(f"/proc/{self._pid}/cwd"), path) if raw[2] else f"@{path}", None  # noqa: PTH115, PTH118
        if family in (socket.AF_INET, socket.AF_INET6):
            return socket.inet_ntop(family, raw[4:8] if family == socket.AF_INET else raw[8:24]), port
        return None

    def allow(self) -> None:
        fcntl.ioctl(self._listener, _SEND, struct.pack("QqiI", self._id, 0, 0, 1))

    def refuse(self) -> None:
        fcntl.ioctl(self._listener, _SEND, struct.pack("QqiI", self._id, 0, -errno.ECONNREFUSED, 0))

    def divert(self) -> socket.socket:
        """Let the process think that it has connected, and give the end at which what it sends arrives."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            swap = struct.pack("QIIII", self._id, 1, theirs.fileno(), self._args[0] & 0xFFFFFFFF, os.O_CLOEXEC)
            fcntl.ioctl(self._listener, _ADD_FD, swap)
        fcntl.ioctl(self._listener, _SEND, struct.pack("QqiI", self._id, 0, 0, 0))
        return ours
