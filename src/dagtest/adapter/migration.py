"""The migrated, empty metadata database that every test starts from, cached for each environment."""

import hashlib
import os
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path

from dagtest.errors import DagtestError
from dagtest.sandbox.files.home import home_env
from dagtest.sandbox.own_work import unguarded

_KEPT = 30


@unguarded()
def migrated_database(settings: Mapping[str, str], scratch: Path) -> sqlite3.Connection:
    """An in-memory copy. The cached file is built first if it is missing, damaged or stale."""
    import platformdirs

    key = _key(settings)
    path = platformdirs.user_cache_path("dagtest") / f"template-{key:08x}.db"
    if database := _read(path, key):
        return database
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        path = scratch / path.name
    from filelock import FileLock

    with FileLock(path.with_suffix(".lock")):
        if not (database := _read(path, key)):  # Another process may have built it meanwhile.
            _build(path, key, settings)
            database = _read(path, key)
    assert database
    return database


def _key(settings: Mapping[str, str]) -> int:
    """Changes with the installed packages and the project's Airflow settings."""
    entries = (entry for folder in sys.path if Path(folder).is_dir() for entry in os.scandir(folder or "."))
    installed = (entry for entry in entries if entry.name.endswith(".dist-info"))
    packages = {(entry.name, entry.stat().st_mtime_ns if "airflow" in entry.name else 0) for entry in installed}
    facts = (sorted(packages), sorted(item for item in settings.items() if item[0].startswith("AIRFLOW__")))
    return int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:4]) // 2  # Fits SQLite's user_version.


def _read(path: Path, key: int) -> sqlite3.Connection | None:
    database = sqlite3.connect(":memory:", check_same_thread=False)
    with suppress(OSError, sqlite3.Error):
        database.deserialize(path.read_bytes() or b"empty")
        stamp, verdict = (database.execute(f"PRAGMA {ask}").fetchone()[0] for ask in ("user_version", "quick_check"))
        if (stamp, verdict) == (key, "ok"):
            return database
    database.close()
    return None


def _build(path: Path, key: int, settings: Mapping[str, str]) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        home = Path(folder)
        env = {name: value for name, value in os.environ.items() if not name.startswith(("AIRFLOW_", "PYTHONPATH"))}
        env |= {name: value for name, value in settings.items() if name.startswith("AIRFLOW__DATABASE__")}
        env |= {name: value for name, value in settings.items() if name.endswith(("SLOT_COUNT", "AUTH_MANAGER"))}
        env |= {"AIRFLOW__DATABASE__LOAD_DEFAULT_CONNECTIONS": "False", "AIRFLOW__CORE__LOAD_EXAMPLES": "False"}
        env["AIRFLOW__CORE__HOSTNAME_CALLABLE"] = "socket.gethostname"  # The default asks DNS.
        env |= home_env(home) | {"PYTHONPATH": os.pathsep.join(filter(_holds_packages, sys.path))}
        migrate = "import gc; gc.disable(); from airflow.utils import db; db.upgradedb()"
        done = subprocess.run([sys.executable, "-c", migrate], env=env, cwd=home, capture_output=True, text=True)
        if done.returncode:
            raise DagtestError(f"Airflow could not create its database:\n{(done.stdout + done.stderr)[-3000:]}")
        with closing(sqlite3.connect(home / "airflow.db")) as database:
            database.execute("PRAGMA journal_mode=DELETE")  # A database in WAL mode cannot be opened from memory.
            database.execute(f"PRAGMA user_version={key}")
        (home / "airflow.db").replace(path)
    for old in sorted(path.parent.glob("template-*.db"), key=os.path.getmtime)[:-_KEPT]:
        old.unlink(missing_ok=True)
        old.with_suffix(".lock").unlink(missing_ok=True)


def _holds_packages(folder: str) -> bool:
    """Keeps the project's own code, such as its airflow_local_settings, out of the migration."""
    return any(Path(folder).glob("*.dist-info"))
