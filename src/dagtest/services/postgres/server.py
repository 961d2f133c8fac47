"""A PostgreSQL server of this process's own, from the system's programs."""

import functools
import hashlib
import os
import pwd
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from dagtest.errors import DagtestError
from dagtest.sandbox.time.clock import real_monotonic, real_sleep

INSTALL = f"`{'brew' if sys.platform == 'darwin' else 'sudo apt-get'} install postgresql libfaketime`"
_PROGRAMS = ["usr/lib/postgresql/*", "usr/pgsql-*", "opt/homebrew/opt/postgresql*", "usr/local/opt/postgresql*"]
_LIBRARIES = ["usr/lib/*/faketime", "usr/lib*/faketime", "usr/local/lib/faketime", "opt/homebrew/lib/faketime"]
_INITDB = ["-N", "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--wal-segsize=1"]
_SETTINGS = (
    "listen_addresses= fsync=off full_page_writes=off synchronous_commit=off wal_level=minimal max_wal_senders=0 "
    "autovacuum=off jit=off shared_buffers=32MB dynamic_shared_memory_type=mmap max_parallel_workers=0 "
    "max_logical_replication_workers=0 timezone=UTC lock_timeout=5s log_min_messages=fatal"
)
# Its input ends when our process does, however that ends.
_KEEPER = """
read _ && mkdir -m 700 data && tar xf cluster.tar -C data && rm cluster.tar && {
    env "$@" &
    read _; kill -QUIT $!; wait
}
rm -rf "$PWD"
"""


class Server:
    def __init__(self) -> None:
        self.programs = find_programs()
        self.folder = private_folder()
        self._clock = self.folder / "clock"
        self._clock.touch()
        self._clock.chmod(0o644)
        self.set_clock(datetime(2001, 1, 1, tzinfo=UTC))
        # It refuses to run as root. An id that no account has keeps `nobody` out too.
        taken = {each.pw_uid for each in pwd.getpwall()} if os.geteuid() == 0 else set()
        user = _hand_over(self.folder, next(uid for uid in range(60600, 65000) if uid not in taken))
        settings = [f"--{each}" for each in _SETTINGS.split()]
        command: list[Any] = [
            *_faketime(self._clock),
            self.programs / "postgres",
            "-D",
            "data",
            "-k",
            self.folder,
        ]
        with tempfile.TemporaryFile() as log:
            self._keeper: Any = subprocess.Popen(
                ["/bin/sh", "-c", _KEEPER, "dagtest-postgres", *command, *settings],
                stdin=subprocess.PIPE, stdout=log, stderr=log, bufsize=0, cwd=self.folder, start_new_session=True,
                env={"PATH": os.defpath, "TZ": "UTC", "LC_ALL": "C"}, **user,
            )  # fmt: skip
            try:
                self._wait_for_start(log)
            except BaseException:
                self.stop()
                raise
        self.has_clock = self.ask("select extract(year from now())") == [(2001,)]

    def _wait_for_start(self, log: Any) -> None:
        import psycopg2

        _copy_empty_cluster(self.programs, self.folder / "cluster.tar")
        self._keeper.stdin.write(b"\n")
        give_up = real_monotonic() + 30
        while real_monotonic() < give_up and self._keeper.poll() is None:
            with suppress(psycopg2.OperationalError):
                self._admin = self.connect("template1")
                return
            real_sleep(0.005)
        raise DagtestError(f"PostgreSQL did not start:\n{os.pread(log.fileno(), 2000, 0).decode(errors='replace')}")

    def address(self, database: str, user: str, options: str) -> str:
        """All of it, so that no PG* variable has a say."""
        from psycopg2.extensions import make_dsn

        fixed = "port=5432 hostaddr='' client_encoding=utf8 channel_binding=disable"
        return make_dsn(fixed, host=str(self.folder), dbname=database, user=user, options=options)

    def connect(self, database: str, user: str = "postgres", options: str = "") -> Any:
        from psycopg2.extensions import connection  # A test may have mocked `psycopg2.connect`.

        made = connection(self.address(database, user, options))
        made.autocommit = True
        return made

    def ask(self, sql: str, *parameters: Any) -> list[Any]:
        with self._admin.cursor() as cursor:
            cursor.execute(sql, parameters or None)
            return cursor.fetchall() if cursor.description else []

    def set_clock(self, moment: datetime) -> None:
        """It stands there until it is set again."""
        self._moment = moment
        with suppress(FileNotFoundError), self._clock.open("r+b") as file:  # The server must never find it empty.
            file.write(f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S.%f}\n".encode())

    def tick(self, seconds: float) -> None:
        """For a statement that takes long. On a clock that stands still, pg_sleep and timeouts would never end."""
        self.set_clock(self._moment + timedelta(seconds=seconds))

    @contextmanager
    def ticking(self) -> Iterator[None]:
        def tick() -> None:
            while not over.wait(0.05):
                self.tick(0.05)

        over = threading.Event()
        threading.Thread(target=tick, daemon=True).start()
        try:
            yield
        finally:
            over.set()

    def stop(self) -> None:
        if self._keeper.returncode is None:
            self._keeper.communicate(b"\n" if hasattr(self, "_admin") else None)  # A fork may hold the pipe open.


def find_programs() -> Path:
    """Those on PATH, or else the newest."""
    on_path = [Path(found).resolve().parent] if (found := shutil.which("initdb")) else []
    installed = [folder for pattern in _PROGRAMS for folder in Path("/").glob(f"{pattern}/bin")]
    installed.sort(key=lambda folder: [int(number) for number in re.findall(r"\d+", str(folder))], reverse=True)
    for folder in on_path + installed:
        if (folder / "postgres").exists() and (os.geteuid() or _is_open_to_all(folder)):
            return folder
    raise DagtestError(f"The stand-in for PostgreSQL needs the server's programs. Install them with {INSTALL}.")


def private_folder() -> Path:
    """A socket's path must be short, and under root the server's user must be able to get there."""
    for place in (Path(each).resolve() for each in (tempfile.gettempdir(), "/tmp", "/dev/shm")):
        if len(bytes(place)) < 60 and os.access(place, os.W_OK) and (os.geteuid() or _is_open_to_all(place)):
            return Path(tempfile.mkdtemp(prefix="dagtest-pg-", dir=place))
    raise DagtestError("The stand-in for PostgreSQL needs a temporary folder with a short path. Set TMPDIR to one.")


def passing_folder(at_exit: ExitStack) -> Path:
    """A private folder that goes with our process, however that ends."""
    folder = private_folder()
    script = ["/bin/sh", "-c", 'read _; rm -rf "$0"', str(folder)]
    keeper = subprocess.Popen(script, stdin=subprocess.PIPE, cwd="/", start_new_session=True)
    at_exit.callback(keeper.communicate, b"\n")
    return folder


def _is_open_to_all(folder: Path) -> bool:
    return all(each.stat().st_mode & 1 for each in (folder, *folder.parents))


def _hand_over(folder: Path, uid: int) -> dict[str, Any]:
    """Under root, give the folder to that user. Gives the arguments that start a program as its owner."""
    if os.geteuid():
        return {}
    try:
        os.chown(folder, uid, uid)
    except OSError:
        shutil.rmtree(folder)
        raise DagtestError(
            "PostgreSQL refuses to run as root, and this system has no other user. Run as one."
        ) from None
    return {"user": uid, "group": uid, "extra_groups": []}


def _copy_empty_cluster(programs: Path, target: Path) -> None:
    """`initdb` takes half a second, so its result is cached, as one file that is there whole or not at all."""
    import platformdirs

    key = hashlib.sha256(f"{programs} {(programs / 'postgres').stat().st_mtime_ns}".encode()).hexdigest()[:12]
    cached = platformdirs.user_cache_path("dagtest") / f"postgres-{key}.tar"
    if cached.exists():
        shutil.copyfile(cached, target)
    else:
        folder = private_folder()
        user = _hand_over(folder, pwd.getpwnam("nobody").pw_uid)  # This program wants an account.
        run = functools.partial(subprocess.run, capture_output=True, text=True, cwd=folder, env={"PATH": os.defpath})
        # Text then sorts as in en_US, which most servers have. That takes PostgreSQL 15.
        for sorting in (["--locale-provider=icu", "--icu-locale=en-US"], []):
            locale = "--locale=" + ("en_US.UTF-8" if sys.platform == "darwin" else "C.UTF-8")
            if not (done := run([programs / "initdb", *_INITDB, locale, *sorting], **user)).returncode:
                done = run(["tar", "cf", target, "-C", "data", "."])
                break
        shutil.rmtree(folder)
        if done.returncode:
            raise DagtestError(f"PostgreSQL could not make its files:\n{done.stderr}")
        with suppress(OSError):
            cached.parent.mkdir(parents=True, exist_ok=True)
            Path(shutil.copyfile(target, cached.with_suffix(f".{target.parent.name}"))).replace(cached)
    target.chmod(0o644)


def _faketime(clock: Path) -> list[str]:
    """The variables under which a program reads the time from that file."""
    found = (path for folder in _LIBRARIES for path in Path("/").glob(f"{folder}/libfaketime.*1*"))
    preload = "DYLD_INSERT_LIBRARIES" if sys.platform == "darwin" else "LD_PRELOAD"
    switches = [f"{name}=1" for name in ("FAKETIME_NO_CACHE", "FAKETIME_DONT_FAKE_MONOTONIC", "NO_FAKE_STAT")]
    return [f"{preload}={next(found, '')}", f"FAKETIME_TIMESTAMP_FILE={clock}", *switches]
