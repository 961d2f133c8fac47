"""`dagtest_paths`: a deployment's folders, in a mount namespace that only this process and its children see."""

import ctypes
import errno
import os
import stat
import struct
import sys
import tempfile
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from dagtest.errors import DagtestError
from dagtest.project import Project
from dagtest.sandbox.writable import SCRATCH_ROUND

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _MOVE, _RECURSIVE, _UNBINDABLE, _PRIVATE, _SLAVE = 0x1000, 0x2000, 0x4000, 0x20000, 0x40000, 0x80000
_CAP_SYS_CHROOT, _CAP_SYS_ADMIN = 18, 21


class DeployedFolders:
    def __init__(self) -> None:
        self._mounted: dict[Path, Path | None] = {}
        self._devices: dict[Path, int] = {}

    def scratch_folders(self) -> list[Path]:
        return list(self._devices)

    def prepare(self, project: Project) -> None:
        """Make the project's folders appear, with the scratch folders empty. The first call must precede any thread."""
        wanted = {point: source for point, source in sorted(project.paths.items()) if point != source}
        if wanted != self._mounted:
            if wanted:
                _refuse_mistakes(project, wanted)
                _mount_all(wanted)
            self._mounted = wanted
            self._devices = {point: point.stat().st_dev for point, source in wanted.items() if not source}
        for point, device in self._devices.items():
            self._empty(point, device)
            os.environ[SCRATCH_ROUND] = uuid.uuid4().hex

    def _empty(self, folder: Path, device: int) -> None:
        if folder.lstat().st_dev != device:  # Another folder is mapped here, and its files may be real.
            return
        folder.chmod(0o777)
        for path in folder.iterdir():
            if path.is_symlink() or not path.is_dir():
                path.unlink()
            else:
                self._empty(path, device)
                if not any(point.is_relative_to(path) for point in self._mounted):
                    path.rmdir()


def _refuse_mistakes(project: Project, wanted: Mapping[Path, Path | None]) -> None:
    needed = [project.root, project.dags, *(Path(each).resolve() for each in (sys.prefix, tempfile.gettempdir()))]
    needed += filter(None, project.paths.values())
    for point, source in wanted.items():
        if hidden := [folder for folder in needed if folder.is_relative_to(point)]:
            raise DagtestError(f"dagtest_paths cannot put a folder at {point}: that would hide {hidden[0]}.")
        if source and not source.is_dir():
            raise DagtestError(f"dagtest_paths maps {point} to {source}, which is not a folder.")


def _mount_all(wanted: Mapping[Path, Path | None]) -> None:
    start = Path.cwd()
    try:
        _enter_namespace()
        _mount(None, "/", _RECURSIVE | _SLAVE)  # No mount of ours may spread to the system.
        sources = {point: os.open(source, os.O_PATH) for point, source in wanted.items() if source}
        for point in wanted:
            if (outer := [wanted[each] for each in point.parents if each in wanted]) and outer[0] is None:
                point.mkdir(parents=True)  # In a scratch folder.
            _make_room(point)
            if point in sources:
                _mount(f"/proc/thread-self/fd/{sources[point]}", point, _BIND | _RECURSIVE)
                os.close(sources[point])
            else:
                _mount("tmpfs", point, 0)
    except OSError as error:
        raise DagtestError(
            f"dagtest_paths needs a private mount namespace for {next(iter(wanted))}, and could not make it: {error}.\n"
            "That takes Linux with user namespaces. In Docker, add `--security-opt seccomp=unconfined --security-opt "
            "apparmor=unconfined`. On Ubuntu, run `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`. "
            "A real folder that is mapped to itself needs no namespace."
        ) from None
    finally:
        os.chdir(start if start.is_dir() else "/")


def _enter_namespace() -> None:
    if sys.platform != "linux":
        raise OSError("this is not Linux")
    try:
        return _call("unshare", _NEW_MOUNTS)
    except PermissionError:
        if len(list(Path("/proc/self/task").iterdir())) > 1:
            raise DagtestError(
                "dagtest_paths needs a user namespace, which a process cannot enter once a debugger or a plugin has "
                "started a thread. Put `unshare --map-current-user --keep-caps` before the command."
            ) from None
    _enter_user_namespace()
    if os.geteuid():  # Keep only what an xdist worker needs to make mounts of its own, so that permissions still hold.
        kept = 1 << _CAP_SYS_CHROOT | 1 << _CAP_SYS_ADMIN
        _call("capset", struct.pack("Ii", 0x20080522, 0), struct.pack("6I", kept, kept, kept, 0, 0, 0))
        for capability in (_CAP_SYS_CHROOT, _CAP_SYS_ADMIN):
            _call("prctl", 47, 2, capability, 0, 0)  # PR_CAP_AMBIENT_RAISE
    return _call("unshare", _NEW_MOUNTS)


def _enter_user_namespace() -> None:
    """Each id stays what it is. Root keeps every user, which only a process outside the namespace may grant."""
    maps = {} if os.geteuid() == 0 else {"setgroups": "deny"}
    for name, own in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
        known = map(str.split, Path("/proc/self", name).read_text().splitlines())
        ranges = [(own, own, 1)] if os.geteuid() else known
        maps[name] = "".join(f"{first} {first} {count}\n" for first, _, count in ranges)
    entered, tell = os.pipe()
    if not (helper := os.fork()):
        status = errno.EPERM
        try:
            os.read(entered, 1)
            for name, text in maps.items():
                Path(f"/proc/{os.getppid()}", name).write_text(text)
            status = 0
        finally:
            os._exit(status)
    try:
        _call("unshare", _NEW_USERS)
    finally:
        os.write(tell, b"!")
        status = os.waitpid(helper, 0)[1]
        os.close(entered)
        os.close(tell)
    if status:
        raise OSError("users cannot be mapped")


def _make_room(point: Path) -> None:
    """A mount needs a folder. So that none is made on a disk, its parent gives way to a twin in memory."""
    if (parent := next(filter(Path.exists, (point, *point.parents)))) == point:
        return
    stage = Path(__file__).parent  # Any folder will do that is not needed for a moment.
    _mount("tmpfs", stage, 0)
    _mount(None, stage, _UNBINDABLE)
    stage.chmod(stat.S_IMODE(parent.stat().st_mode))
    for entry in parent.iterdir():
        twin = stage / entry.name
        if entry.is_symlink():
            twin.symlink_to(entry.readlink())
        else:
            twin.mkdir() if entry.is_dir() else twin.touch()
            with suppress(FileNotFoundError):  # It has just been deleted.
                _mount(entry, twin, _BIND | _RECURSIVE)
    (stage / point.relative_to(parent)).mkdir(parents=True)
    _mount(None, stage, _PRIVATE)
    os.chdir(stage)
    _mount(stage, parent, _MOVE)
    if parent == parent.parent:  # A process does not see a mount that is laid over its root.
        os.chroot(".")


def _mount(source: Path | str | None, target: Path | str, flags: int) -> None:
    _call("mount", os.fsencode(source or ""), os.fsencode(target), b"tmpfs", flags, None)


def _call(name: str, *args: bytes | int | None) -> None:
    words = (ctypes.c_ulong(each) if isinstance(each, int) else each for each in args)
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*words):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
