"""Sees the ways in which this process changes a file: Python's own calls, and the libraries that write in C."""

import fcntl
import os
import re
import sqlite3
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from dagtest.errors import DagtestError
from dagtest.patching import Patch, PatchGroup, mends
from dagtest.sandbox.files import landlock
from dagtest.sandbox.guard import network_guard
from dagtest.sandbox.writable import WRITE_FLAGS, Change, tests_own

# For each audit event: the verb, whether it follows a link, and which arguments are a path and its `dir_fd`.
_EVENTS: dict[str, tuple[str, bool, dict[int, int | None]]] = {
    "open": ("write", True, {0: None}),
    "os.truncate": ("write", True, {0: None}),
    "os.utime": ("write", False, {0: 3}),
    "os.mkdir": ("create", False, {0: 2}),
    "os.symlink": ("create", False, {1: 2}),
    "os.link": ("link", False, {0: 2, 1: 3}),
    "os.rename": ("move or replace", False, {0: 2, 1: 3}),
    "os.chmod": ("change", True, {0: 2}),
    "os.chown": ("change", True, {0: 3}),
    **dict.fromkeys(["os.setxattr", "os.removexattr", "os.chflags"], ("change", False, {0: None})),
    **dict.fromkeys(["os.remove", "os.rmdir", "shutil.rmtree"], ("delete", False, {0: 1})),
}
_WRITING_SQL = re.compile(
    r"(?is)(?:\bCOPY\b[^;]*?\bTO|\bEXPORT\s+DATABASE|\bATTACH\b[\w\s]*)\s*'([^']+)'(?![^;]*READ_ONLY)"
)
GUARD_WRITES = PatchGroup()


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _EVENTS:
        if (event != "open" or args[2] & WRITE_FLAGS) and (guard := network_guard()):
            verb, follows_link, places = _EVENTS[event]
            for path, folder in places.items():
                if not isinstance(args[path], int):
                    guard.check_change(Change(verb, _joined(args[path], folder and args[folder]), follows_link))
                elif verb == "change":
                    guard.check_change(Change(verb, _path_of(args[path])))
    elif (guard := network_guard()) and guard.is_forked:
        landlock.confine_this_thread(guard.writable, is_watched=False)


WRITE_AUDITS = dict.fromkeys([*_EVENTS, "os.exec"], _audit)


def _path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.path.realpath(f"/proc/self/fd/{descriptor}")


def _joined(path: Any, dir_fd: int | None) -> str:
    return os.path.join("" if dir_fd is None or dir_fd < 0 else _path_of(dir_fd), os.fsdecode(path))  # noqa: PTH118


def _check_target(target: Any) -> None:
    """A library's target may also be an open file, a remote address or a database in memory."""
    if isinstance(target, str | bytes | os.PathLike) and (guard := network_guard()):
        path = os.fsdecode(target)
        if path.startswith("file:"):
            path = "" if re.search(r"[?&](mode=(ro|memory)|immutable=1)", path) else unquote(urlsplit(path).path)
        if path and not re.match(r":memory:|\w+://", path):
            guard.check_change(Change("write", os.path.expanduser(path), follows_link=True))  # noqa: PTH111


def _with_full_path(real: Callable[..., Any]) -> Callable[..., Any]:
    def call(path: Any, *args: Any, dir_fd: int | None = None, **options: Any) -> Any:
        if guard := network_guard():
            if real.__name__ != "open":
                guard.check_change(Change("create", _joined(path, dir_fd)))
            elif dir_fd is not None and (args[0] if args else options.get("flags", 0)) & WRITE_FLAGS:
                path = _joined(path, dir_fd)
        return real(path, *args, dir_fd=dir_fd, **options)

    if real in os.supports_dir_fd:
        os.supports_dir_fd.add(call)
    return call


def _connect_sqlite(connect: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """SQLite opens its files in C, those of ATTACH and VACUUM INTO too."""

    def authorize(action: int, file: str | None, *_: Any) -> int:
        try:
            _check_target(file if action == sqlite3.SQLITE_ATTACH else None)
        except DagtestError:
            return sqlite3.SQLITE_DENY
        return sqlite3.SQLITE_OK

    _check_target(database := args[0] if args else options.get("database"))
    connection = connect(*args, **options)
    if network_guard() and not str(database).startswith("file:dagtest?"):  # Airflow's own must stay fast.
        connection.set_authorizer(authorize)
    return connection


def _run_duckdb(run: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """DuckDB writes the files that a statement names in C."""
    for query in [each for each in (*args, options.get("query")) if isinstance(each, str)][:1]:
        for path in _WRITING_SQL.findall(query):
            _check_target(path)
    caller = sys._getframe(2)  # DuckDB looks for data frames among the variables of the frame that calls it.
    return eval("_run(*_a, **_o)", caller.f_globals, {**caller.f_locals, "_run": run, "_a": args, "_o": options})


@mends("pytest:TempPathFactory.getbasetemp", GUARD_WRITES)
def _note_basetemp(get: Callable[..., Path], factory: Any) -> Path:
    """A test may hand its `tmp_path` to DAG code, wherever --basetemp has put it."""
    tests_own.add(folder := get(factory))
    return folder


def _guard_writers(owner: str, names: str, position: int, *keywords: str) -> None:
    def write(write: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        """This library opens its files in C, where Python does not see them."""
        system, base = options.get("filesystem"), ""
        while system and hasattr(system, "base_fs"):  # A folder of another file system.
            system, base = system.base_fs, system.base_path + base
        if not options.get("read_only") and (system is None or "Local" in type(system).__name__):
            for target in (*args[position : position + 1], *(options[name] for name in keywords if name in options)):
                _check_target(f"{base}{target}" if base else target)
        return write(*args, **options)

    for name in names.split():
        mends(owner + name, GUARD_WRITES)(write)


_guard_writers("pyarrow:", "output_stream", 0, "source")
_guard_writers("pyarrow.parquet.core:", "ParquetWriter.__init__", 1, "where")
_guard_writers("pyarrow.orc:", "ORCWriter.__init__", 1, "where")
_guard_writers("pyarrow.ipc:", "RecordBatchFileWriter.__init__ RecordBatchStreamWriter.__init__", 1, "sink")
_guard_writers("pyarrow.dataset:", "write_dataset", 1, "base_dir")
_guard_writers("pyarrow.feather:", "write_feather", 1, "dest")
_guard_writers("pyarrow.csv:", "write_csv", 1, "output_file")
_guard_writers("polars:DataFrame.write_", "csv parquet ipc json ndjson avro", 1, "file")
_guard_writers("polars:LazyFrame.sink_", "csv parquet ipc ndjson", 1, "path")
_guard_writers("duckdb:", "connect", 0, "database")
_guard_writers("duckdb:DuckDBPyRelation.", "write_csv to_csv write_parquet to_parquet", 1, "file_name")
for _name in ("execute", "sql", "query"):
    mends(f"duckdb:{_name}", GUARD_WRITES)(_run_duckdb)
    mends(f"duckdb:DuckDBPyConnection.{_name}", GUARD_WRITES)(_run_duckdb)
for _name in ("sqlite3", "sqlite3.dbapi2"):
    mends(f"{_name}:connect", GUARD_WRITES)(_connect_sqlite)
for _name in ("open", "mkfifo", "mknod"):
    GUARD_WRITES.append(Patch(f"os:{_name}", "No audit event gives the full path of this call.", _with_full_path))
