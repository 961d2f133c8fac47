"""A throwaway Airflow home, and the environment that points Airflow at it and away from the user's own."""

import atexit
import functools
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from dagtest.errors import DagtestError
from dagtest.project import Project
from dagtest.sandbox.files.mounts import DeployedFolders
from dagtest.sandbox.hosts import NO_CLOUD_PROBES

_NAMES_A_REAL_AIRFLOW = re.compile(r"AIRFLOW_(HOME|CONFIG)$|AIRFLOW__\w+__SQL_ALCHEMY_CONN(_ASYNC)?(_CMD|_SECRET)?$")
_NAMES_REAL_SECRETS = re.compile(r"AIRFLOW__(SECRETS__BACKEND|WORKERS__SECRETS_BACKEND)")
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "true",  # dag-factory, Cosmos, dbt and many more.
    "SCARF_NO_ANALYTICS": "true",
    "DBT_SEND_ANONYMOUS_USAGE_STATS": "false",
    "GX_ANALYTICS_ENABLED": "false",
    "GE_USAGE_STATS": "false",
    "RUNTIME__DLTHUB_TELEMETRY": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_DEFAULTS = {
    **NO_CLOUD_PROBES,
    **_NO_TELEMETRY,
    "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
    "AIRFLOW__CORE__FERNET_KEY": "",
    "AIRFLOW__CORE__HOSTNAME_CALLABLE": "socket.gethostname",  # The default asks DNS.
    "AIRFLOW__CORE__DAGBAG_IMPORT_ERROR_TRACEBACK_DEPTH": "4",
    "AIRFLOW__DATABASE__LOAD_DEFAULT_CONNECTIONS": "False",
    "AIRFLOW__STANDARD__VENV_INSTALL_METHOD": "pip",  # uv fetches pip even for a venv with no requirements.
    "AIRFLOW__METRICS__TIMER_UNIT_CONSISTENCY": "True",  # Else Airflow 2.11 warns of itself.
}


class AirflowHome:
    """Made once for each process, before Airflow is imported."""

    def __init__(self) -> None:
        self.shell = {name: os.environ.pop(name) for name in list(os.environ) if re.match("_?AIRFLOW_", name)}
        self.folders = DeployedFolders()
        self._applied: dict[str, str] = {}
        self._allowed: Mapping[str, str] = {}

    @functools.cached_property
    def path(self) -> Path:
        """Made after the mounts, which could keep it from being removed."""
        path = Path(tempfile.mkdtemp(prefix="dagtest-")).resolve()
        (path / "airflow.cfg").touch()  # Spares Airflow from writing its own.
        atexit.register(self._remove_home, os.getpid())
        return path

    @property
    def database_path(self) -> Path:
        return self.path / "airflow.db"

    def apply(self, project: Project, fixture_env: Mapping[str, str]) -> None:
        """Set the project's values. What a conftest or a test has set since the last call stays."""
        if refused := [name for name in project.env if _NAMES_A_REAL_AIRFLOW.match(name)]:
            raise DagtestError(f"dagtest_env cannot set {refused[0]}: tests have their own Airflow home and database.")
        self.folders.prepare(project)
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
        os.environ.update(home_env(self.path))

    def from_shell(self, *prefixes: str) -> dict[str, str]:
        return {name: value for name, value in self.shell.items() if name.startswith(prefixes)}

    def _remove_home(self, owner: int) -> None:
        if os.getpid() == owner:  # A forked child shares the home.
            shutil.rmtree(self.path, ignore_errors=True)


def child_defaults() -> dict[str, str]:
    """What a child process needs to stay in the sandbox, also if it is given an environment of its own."""
    ours = {"AIRFLOW_HOME", *_DEFAULTS}
    return {name: os.environ[name] for name in os.environ if name in ours or name.startswith("AIRFLOW__")}


def home_env(home: Path) -> dict[str, str]:
    return {"AIRFLOW_HOME": str(home), "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{home / 'airflow.db'}"}
