"""Which tests a change affects, learned from the files that each test used when it last ran."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from dagtest.imports import closure
from dagtest.project import Project


@dataclass
class Known:
    """What is known of one test."""

    uses: set[Path] = field(default_factory=set)
    opaque: bool = False  # It reaches the project in a way that cannot be followed, if at all.
    failed: bool = False
    due: bool = True


History = dict[Path, dict[str, Known]]
"""By test file, then node id. A file that is not in it is always collected, and all its tests are due."""


def mark_due(history: History, changed: set[Path], project: Project) -> None:
    tests = [test for file in history.values() for test in file.values()]
    used = set().union(*(test.uses for test in tests))
    sources = {path for path in changed if path not in history and not path.match("test_*.py")}
    # Any code may open a data file, so only Python files and recordings can be traced to their tests.
    traced = {path for path in changed & used if path.suffix == ".py"}
    traced |= {path for path in changed if path.parent.parent == project.fixtures / "http" and path.parent in used}
    changed_in = changed.union(*(path.parents for path in changed))  # A test can use a whole folder.
    if not sources <= traced or any(path.name == "conftest.py" for path in changed):
        history.clear()
    for file, known in list(history.items()):
        for test in known.values():
            test.due |= bool(test.uses & changed_in or (test.opaque and sources))
        if file in changed or not known:
            del history[file]


class Selector:
    """A pytest plugin that runs the tests that are due, failures first, and brings `history` up to date."""

    def __init__(self, history: History, project: Project, files_used: Callable[[], Iterable[Path]]) -> None:
        self.history, self._roots, self._files_used = history, project.import_roots, files_used
        self._imports: dict[Path, dict[Path, list[Path]]] = {}  # By the folder that they are looked for in first.

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        if hasattr(config.option, "numprocesses"):
            config.option.numprocesses = 0  # Each xdist worker would import Airflow again.
        return (yield)

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        known = self.history.get(collection_path.resolve())
        return True if known and not any(test.due for test in known.values()) else None

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        collected: History = {}
        for item in items:
            file = item.path.resolve()
            collected.setdefault(file, {})[item.nodeid] = self.history.get(file, {}).get(item.nodeid, Known())
        self.history.update(collected)
        config.hook.pytest_deselected(items=[item for item in items if not self._known(item).due])
        items[:] = sorted((item for item in items if self._known(item).due), key=lambda i: not self._known(i).failed)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        test = self._known(item)
        test.failed = report.failed or (test.failed and report.when != "setup")
        if report.when == "teardown":
            test.due = test.failed
        else:
            file = item.path.resolve()
            test.uses = self._with_imports([file, *self._files_used()])
            parses = "DagBag" in getattr(getattr(item, "module", None), "__dict__", ())
            test.opaque = parses or test.uses == {file}
            plugins = item.config.pluginmanager.list_name_plugin()
            test.uses |= self._with_imports(Path(name) for name, _ in plugins if name.endswith("conftest.py"))
        return report

    def _known(self, item: pytest.Item) -> Known:
        return self.history[item.path.resolve()][item.nodeid]

    def _with_imports(self, files: Iterable[Path]) -> set[Path]:
        found = set()
        for file in files:
            known = self._imports.setdefault(file.parent, {})
            is_code = file.suffix == ".py"
            found |= {*closure(file, [file.parent, *self._roots], known), file.resolve()} if is_code else {file}
        return found
