"""The process environment: the shell's Airflow is hidden, and a throwaway home stands in for it."""

import atexit
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dagtest.errors import DagtestError
from dagtest.project import Project

VARIABLE, CONNECTION = "AIRFLOW_VAR_", "AIRFLOW_CONN_"

_NAMES_A_REAL_AIRFLOW = re.compile(r"AIRFLOW_(HOME|CONFIG)$|AIRFLOW__\w+__SQL_ALCHEMY_CONN(_ASYNC)?(_CMD|_SECRET)?$")
_NAMES_REAL_SECRETS = re.compile(r"AIRFLOW__(SECRETS__BACKEND|WORKERS__SECRETS_BACKEND)")
_DEFAULTS = {
    "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
    "AIRFLOW__CORE__FERNET_KEY": "",
    "AIRFLOW__CORE__HOSTNAME_CALLABLE": "socket.gethostname",  # The default asks DNS.
    "AIRFLOW__CORE__DAGBAG_IMPORT_ERROR_TRACEBACK_DEPTH": "4",
    "AIRFLOW__DATABASE__LOAD_DEFAULT_CONNECTIONS": "False",
    "AIRFLOW__STANDARD__VENV_INSTALL_METHOD": "pip",  # uv fetches pip even for a venv with no requirements.
    "AIRFLOW__METRICS__TIMER_UNIT_CONSISTENCY": "True",  # Else Airflow 2.11 warns of itself.
}


class Environment:
    """Made once for each process, before Airflow is imported."""

    def __init__(self) -> None:
        self.shell = {name: os.environ.pop(name) for name in list(os.environ) if re.match("_?AIRFLOW_", name)}
        self.home = Path(tempfile.mkdtemp(prefix="dagtest-")).resolve()
        self.database_path = self.home / "airflow.db"
        (self.home / "airflow.cfg").touch()  # Spares Airflow from writing its own.
        self._applied: dict[str, str] = {}
        self._allowed: Mapping[str, str] = {}
        atexit.register(self._remove_home, os.getpid())

    def apply(self, project: Project, fixture_env: Mapping[str, str]) -> None:
        """Set the project's values. What a conftest or a test has set since the last call stays."""
        if refused := [name for name in project.env if _NAMES_A_REAL_AIRFLOW.match(name)]:
            raise DagtestError(f"dagtest_env cannot set {refused[0]}: tests have their own Airflow home and database.")
        folders = {"AIRFLOW__CORE__DAGS_FOLDER": project.dags, "AIRFLOW__CORE__PLUGINS_FOLDER": project.plugins}
        wanted = _DEFAULTS | {name: str(path) for name, path in folders.items()} | project.env | dict(fixture_env)
        for name in self._applied.keys() - wanted.keys():
            os.environ.pop(name, None)
        os.environ.update({name: value for name, value in wanted.items() if self._applied.get(name) != value})
        self._applied, self._allowed = wanted, project.env
        sys.path.extend(str(root) for root in project.import_roots if str(root) not in sys.path)
        self.enforce()

    def enforce(self) -> None:
        """Undo whatever would point Airflow at a real installation."""
        for name in [name for name in os.environ if name.startswith("AIRFLOW_") and name not in self._allowed]:
            if _NAMES_A_REAL_AIRFLOW.match(name) or _NAMES_REAL_SECRETS.match(name):
                del os.environ[name]
        os.environ.update(home_env(self.home))

    def from_shell(self, *prefixes: str) -> dict[str, str]:
        return {name: value for name, value in self.shell.items() if name.startswith(prefixes)}

    def _remove_home(self, owner: int) -> None:
        if os.getpid() == owner:  # A forked child shares the home.
            shutil.rmtree(self.home, ignore_errors=True)


def home_env(home: Path) -> dict[str, str]:
    return {"AIRFLOW_HOME": str(home), "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{home / 'airflow.db'}"}


@contextmanager
def laid_over(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        set_environ(before)


def set_environ(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def reads_noted(reads: dict[str, str | None]) -> Iterator[None]:
    """Note in `reads` each environment variable that is read before it is written, with its value."""
    plain: Any = type(os.environ)
    written = set()

    def read(environ: Mapping[str, str], name: str) -> str:
        value = None
        try:
            value = plain.__getitem__(environ, name)
            return value
        finally:
            if name not in written:
                reads.setdefault(name, value)

    def write(environ: Mapping[str, str], name: str, value: str) -> None:
        written.add(name)
        reads.pop(name, None)
        plain.__setitem__(environ, name, value)

    os.environ.__class__ = type("NotingEnviron", (plain,), {"__getitem__": read, "__setitem__": write})
    try:
        yield
    finally:
        os.environ.__class__ = plain
