"""Where DAG code may change files."""

import functools
import os
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, NamedTuple

from dagtest.project import Project

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

# As they were when dagtest started, since a test or a task may change the environment.
_HOME = Path(os.path.realpath(os.path.expanduser("~")))  # noqa: PTH111
_CACHES = [".cache", "Library/Caches", ".config/matplotlib", ".matplotlib", ".fontconfig", ".npm", ".ivy2", ".nv"]
_CACHES += [
    ".local/share/virtualenv",
    ".kube/cache",
    ".java/fonts",
    ".keras/keras.json",
    ".duckdb/extensions",
    ".dbt/.user.yml",
]
_CACHE_VARIABLES = ["XDG_CACHE_HOME", "MPLCONFIGDIR", "PIP_CACHE_DIR", "UV_CACHE_DIR", "PYTHONPYCACHEPREFIX"]
_NAMED_CACHES = [Path(os.environ[name]) for name in _CACHE_VARIABLES if os.environ.get(name)]
_ALWAYS = [Path(tempfile.gettempdir()), Path("/tmp"), Path("/dev/shm"), *(_HOME / name for name in _CACHES)]
# These are closed even where they lie in the temporary folder or in the project.
_CLOSED = {_HOME, *(_HOME / name for name in (".aws", ".ssh", ".gnupg", "airflow"))}
_OWN_STREAM = re.compile(r"/dev/(std(in|out|err)|fd/\d+)$|/proc/self/fd/\d+$")

SCRATCH_ROUND = "DAGTEST_SCRATCH_ROUND"
"""A variable that changes whenever the scratch folders are emptied."""

tests_own: set[Path] = set()
"""pytest's base for `tmp_path`, which can be anywhere."""


class Change(NamedTuple):
    verb: str  # As in "tried to delete".
    path: str
    follows_link: bool = False  # Whether a symbolic link at the end of the path is followed, or is itself changed.


class Writable:
    before_change: ClassVar[Callable[[Path], object] | None] = None
    """Is told of each path of the user's that is about to change."""

    def __init__(self, project: Project) -> None:
        own = [project.root, project.dags, project.fixtures, *project.paths, *filter(None, project.paths.values())]
        self.folders, self._own = [*_usual_folders(), *own, *tests_own], own
        self._scratch = [point for point, source in project.paths.items() if not source]
        self.main_cache = _HOME / ".cache"
        coverage = getattr(sys.modules.get("coverage"), "Coverage", None)
        measuring = coverage and coverage.current()
        self.coverage_data = os.path.realpath(measuring.config.data_file) if measuring else None

    def refused(self, change: Change, pid: int | str = "self") -> Path | None:
        """The real path that process `pid` would change, unless it may."""
        if change.verb == "write" and _OWN_STREAM.match(change.path):
            return None
        given = Path(re.sub(r"^/proc/self/|^/dev/(?=fd/)", f"/proc/{pid}/", change.path))
        is_whole = change.follows_link or given.name == ".." or change.path.endswith("/")
        path = Path(os.path.realpath(given)) if is_whole else Path(os.path.realpath(given.parent), given.name)
        nearest = next((each for each in (path, *path.parents) if each in self.folders or each in _CLOSED), None)
        if nearest in self._scratch:
            os.environ.get(SCRATCH_ROUND)  # A file that writes here as it is parsed is thus parsed again for each test.
        is_harmless = (
            nearest in self.folders
            or "__pycache__" in path.parts
            or (self.coverage_data and str(path).startswith(self.coverage_data))
            or (change.verb == "create" and os.path.lexists(path))
            or (change.verb == "delete" and not os.path.lexists(path))  # Airflow does so after a virtualenv task.
            or (change.verb == "create" and any(path in folder.parents for folder in self.folders))
            or re.match(r"/proc/\d+/", str(path))  # A pipe, or a process's own settings.
            or (change.verb == "write" and os.path.exists(path) and (path.is_char_device() or path.is_fifo()))  # noqa: PTH110
        )
        is_users = nearest in self._own and nearest not in self._scratch and "__pycache__" not in path.parts
        if Writable.before_change and is_users and not (change.verb == "create" and os.path.lexists(path)):
            Writable.before_change(path)
        return None if is_harmless else path


@functools.cache
def _usual_folders() -> list[Path]:
    return [Path(os.path.realpath(folder)) for folder in (*_ALWAYS, *_NAMED_CACHES)]
