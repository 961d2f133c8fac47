"""`dagtest watch`: run the tests that a change affects, as soon as it is saved."""

import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import watchfiles

from dagtest.cli.affected import History, mark_due
from dagtest.cli.warm import WarmParent
from dagtest.errors import DagtestError
from dagtest.project import CONFIG_FILES, OWN_FILE, Project

_EDITORS_FILES = [".*", "*~", "#*#", "*___jb_*"]
_NOISE = [*_EDITORS_FILES, "*.log", "__pycache__", "pytest-cache-files-*", "*.egg-info", "node_modules", "*-packages"]

_READ_AT_START = {*CONFIG_FILES, OWN_FILE, "airflow.cfg", "airflow_local_settings.py", ".env", ".airflowignore"}


def main(pytest_args: list[str]) -> int:
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    project = _project(pytest_args)
    parent = WarmParent(project, pytest_args)
    history: History | None = None
    echoes = _Echoes()
    try:
        for saved in _changes(project):
            changed = echoes.drop(saved)
            if not (changed or history is None or parent.stale):
                continue
            if changed:
                print(f"\nChanged: {', '.join(sorted(map(project.relative, changed))[:5])}", flush=True)
            if parent.stale or parent.ended or any(_is_read_at_start(path, project) for path in changed):
                parent.close()
                try:
                    project = _project(pytest_args)
                except DagtestError as error:
                    print(error, flush=True)
                    continue
                parent, history = WarmParent(project, pytest_args), None
            mark_due(history := history or {}, changed, project)
            history = parent.run(history)
            echoes.run_ended = True
            print("Watching for changes. Ctrl-C stops.", flush=True)
    except KeyboardInterrupt:
        pass
    finally:
        parent.close()
    return 0


class _Echoes:
    """Keeps the files that the tests write from starting one run after another.

    Data files that change during a run may be the user's doing, and get one more run. Those that change in it do not.
    """

    def __init__(self) -> None:
        self.run_ended = self._in_doubt = False
        self._outputs: set[Path] = set()

    def drop(self, changed: set[Path]) -> set[Path]:
        if not self.run_ended:
            return changed
        if self._in_doubt:
            self._outputs |= {path for path in changed if path.suffix != ".py"}
        changed = changed - self._outputs
        self.run_ended, self._in_doubt = False, bool(changed) and all(path.suffix != ".py" for path in changed)
        return changed


def _project(pytest_args: list[str]) -> Project:
    named = [Path(arg.partition("::")[0]) for arg in pytest_args if not arg.startswith("-")]
    for start in [*named, Path.cwd()]:
        with contextlib.suppress(OSError):  # An option's value can be too long for a path.
            if start.exists() and (project := Project.find(start)):
                return project
    raise DagtestError("There is no dags folder or dagtest setting here. Run `dagtest watch` in a DAG repository.")


def _is_read_at_start(path: Path, project: Project) -> bool:
    return path.name in _READ_AT_START or project.plugins in path.parents


def _changes(project: Project) -> Iterator[set[Path]]:
    """The files saved since the last batch. An empty batch comes a few times a second."""
    outside = [path for path in (project.dags, project.fixtures) if project.root not in path.parents and path.is_dir()]
    folders = [project.root, *outside]

    def matters(change: watchfiles.Change, name: str) -> bool:
        path = Path(name)
        parts = next((path.relative_to(folder).parts for folder in folders if folder in path.parents), ())
        if any(Path(part).match(noise) for part in parts if part not in _READ_AT_START for noise in _NOISE):
            return False
        return change != watchfiles.Change.modified or not path.is_dir()

    quickly: dict[str, Any] = {"step": 20, "rust_timeout": 100, "yield_on_timeout": True}
    for batch in watchfiles.watch(*folders, watch_filter=None, ignore_permission_denied=True, **quickly):
        changed = {Path(name) for change, name in batch if matters(change, name)}
        for added in changed & {Path(name) for change, name in batch if change == watchfiles.Change.added}:
            if added.is_dir():  # Its first files can come before it is watched.
                changed |= set(added.rglob("*.py"))
            elif not added.exists():  # Editors save through a short-lived file beside the real one.
                changed.remove(added)
        yield changed
