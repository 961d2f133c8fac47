"""The project's own modules. Each file is one module, whoever imports it and under whatever name."""

import functools
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from datetime import datetime
from pathlib import Path
from types import ModuleType
from typing import Any

from dagtest.adapter.lookups import Lookups
from dagtest.adapter.mocks import hear_mock_calls, is_from_a_test, mocked_lookups
from dagtest.adapter.protocol import AirflowAdapter
from dagtest.errors import DagtestError
from dagtest.imports import Stamp, closure, stamp
from dagtest.parsing.module_record import ModuleRecord, patch_on_an_object
from dagtest.patching import swapped
from dagtest.project import Project
from dagtest.results import Request
from dagtest.sandbox.environment import reads_noted
from dagtest.sandbox.process.module_data import SharedData
from dagtest.sandbox.time.clock import readers_noted
from dagtest.tracebacks import INSTALLED, OUR_PACKAGE

GuardParse = Callable[[Path], AbstractContextManager[list[Request]]]


class ProjectModules:
    """An import hook for the project's files, and the record of what they did."""

    def __init__(self, project: Project, airflow: AirflowAdapter, lookups: Lookups, guard: GuardParse) -> None:
        self.records: dict[Path, ModuleRecord] = {}
        self.on_load: Callable[[ModuleRecord], None] | None = None
        self._project, self._airflow, self._lookups, self._guard = project, airflow, lookups, guard
        self.closures: dict[Path, list[Path]] | None = None  # Kept while a simulation lasts.
        self.moment: datetime | None = None  # The time that a file sees as it runs. None is the present.
        self._running: list[ModuleRecord] = []
        self._imports: dict[Path, list[Path]] = {}  # Good for as long as the outermost file runs.
        self._before_test: dict[Path, ModuleRecord] = {}
        self._at_test_start: set[Path] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        file = spec.origin if spec and type(spec.loader) is importlib.machinery.SourceFileLoader else None
        if spec and file and not INSTALLED.search(file) and self.holds(Path(file).resolve()):
            spec.loader = _Loader(name, str(Path(file).resolve()), self)
            spec.origin = spec.loader.path if self._project.package else file  # Not the way through our link.
        return spec

    def holds(self, file: Path) -> bool:
        inside = any(file.is_relative_to(root) for root in self._project.import_roots)
        foreign = file.is_relative_to(OUR_PACKAGE) or file.is_relative_to(Path(os.__file__).resolve().parent)
        return inside and not foreign and file.suffix == ".py"

    def is_ours(self, module_name: str | None) -> bool:
        return isinstance(getattr(sys.modules.get(module_name or ""), "__loader__", None), _Loader)

    def current(self, path: Path) -> ModuleRecord:
        """The module in `path`, run again first if what it read or imported has changed."""
        stamp_once = functools.cache(stamp)
        for file in self._closure(path):
            if (record := self.records.get(file)) and self.is_stale(record, stamp_once):
                self._run_again(record)
        if path not in self.records:
            self._import(path)
        for record in self.used_by(self.records[path]):
            self._lookups.store_variables(record.stored)  # As each parse would.
        return self.records[path]

    def used_by(self, record: ModuleRecord) -> list[ModuleRecord]:
        named = (self.records.get(file) for file in self._closure(record.path))
        return [*filter(None, named), *record.imported]

    def _closure(self, path: Path) -> list[Path]:
        known = {} if self.closures is None else self.closures
        if self.records and path not in known:
            # Each module of a package asks as it runs, and most of them lead to all the others.
            known[path] = closure(path, self._project.import_roots, self._imports if self._running else None)
        return known.get(path, [])

    def is_stale(self, record: ModuleRecord, stamp: Callable[[Path], Stamp] = stamp) -> bool:
        return (
            record.requested
            or (bool(record.clock_readers) and record.moment != self.moment and not patch_on_an_object(record))
            or (record.called_a_mock and not patch_on_an_object(record))
            or record.stamp != stamp(record.path)
            or any(self.records.get(one.path) is not one or one.stamp != stamp(one.path) for one in record.imported)
            or any(os.environ.get(name) != value for name, value in record.env.items())
            or any(self._lookups.value(lookup) != value for lookup, value in record.lookups.items())
            or (bool(record.lookups or record.mocked_lookups) and record.mocked_lookups != mocked_lookups())
        )

    def reads_clock(self, path: Path) -> bool:
        return path in self.records and any(each.clock_readers for each in self.used_by(self.records[path]))

    def begin_test(self) -> None:
        self._before_test, self._at_test_start = {}, set(self.records)

    def end_test(self) -> None:
        """No module keeps this test's values or mocks: one that ran again is put back, and a new one is dropped."""
        for path, before in self._before_test.items():
            if self.records[path].module is before.module:
                self.records[path] = before
                vars(before.module).clear()
                vars(before.module).update(before.names)
        for record in [each for path, each in self.records.items() if path not in self._at_test_start]:
            if self.is_stale(record) or any(map(is_from_a_test, record.names.values())):
                self._forget(record)

    def forget_all(self) -> None:
        for record in list(self.records.values()):
            self._forget(record)

    def _forget(self, record: ModuleRecord) -> None:
        del self.records[record.path]
        for name in [name for name, module in sys.modules.items() if module is record.module]:
            del sys.modules[name]
            package, _, child = name.rpartition(".")
            getattr(sys.modules.get(package), "__dict__", {}).pop(child, None)

    def track_data(self, record: ModuleRecord, data: SharedData) -> None:
        """Add a module's data, but not what a test has put there: the test will want to look at that."""
        if id(names := vars(record.module)) not in data.seen:
            data.seen.add(id(names))
            own = (value for name, value in record.names.items() if names.get(name) is value and name[:2] != "__")
            data.add(names, own)

    def execute(self, module: ModuleType, path: Path) -> None:
        record = ModuleRecord(module, path, stamp(path), mocked_lookups(), moment=self.moment)
        source = path.read_bytes()
        self._imports = self._imports if self._running else {}
        code = compile(source, path, "exec", dont_inherit=True)  # Bytecode can outlive an edit made in its second.
        deployed = path.is_relative_to(self._project.dags) or path.is_relative_to(self._project.plugins)
        if deployed and "airflow" not in sys.modules and b"airflow" in source:
            self._airflow.start()  # What Airflow reads as it starts is not this file's doing.
        guard = self._guard(path) if deployed and not self._running else nullcontext([])

        def note_reader(name: str) -> None:
            if self.is_ours(name):
                record.clock_readers.add(Path(sys.modules[name].__file__ or path))
            elif name.endswith((".sensors.time", ".sensors.time_sensor")):  # TimeSensor fixes its day as it is made.
                record.clock_readers.add(path)

        stored = self._lookups.stored_variables()
        with guard as requests, self._airflow.dags_made_by(module.__name__) as dags, ExitStack() as watching:
            watching.enter_context(swapped(self, _running=[*self._running, record]))
            watching.enter_context(readers_noted(self.moment, note_reader) if deployed else nullcontext())
            watching.enter_context(hear_mock_calls.apply(lambda _: setattr(record, "called_a_mock", deployed)))
            with reads_noted(record.env), self._lookups.noted(record.lookups):
                exec(code, vars(module))
        record.requested, record.dags = bool(requests), dags
        record.stored = [row for key, row in self._lookups.stored_variables().items() if stored.get(key) != row]
        record.names = vars(module).copy()
        own = [value for value in record.names.values() if isinstance(value, type) and self.is_ours(value.__module__)]
        decorated = (name for name, each in record.names.items() if type(each).__name__ == "_TaskDecorator")
        record.task_functions = {name: record.names[name].function for name in decorated}
        record.classes = {kind: dict(vars(kind)) for kind in own}
        record.imported += [self.records[file] for file in self._closure(path) if file in self.records and file != path]
        for outer in self._running:
            outer.imported.append(record)
        if path in self.records:
            self._before_test.setdefault(path, self.records[path])
        self.records[path] = record
        if self.on_load:
            self.on_load(record)

    def rename_if_a_plugin(self, module: ModuleType, path: Path) -> None:
        """Airflow knows a plugin's classes by their module's name, so a test's `import plugins.x` must not set it."""
        if not self._running and path.is_relative_to(self._project.plugins):
            name = ".".join(path.relative_to(self._project.plugins).with_suffix("").parts).removesuffix(".__init__")
            if module.__name__.endswith(f".{name}"):
                module.__name__ = name

    def _import(self, path: Path) -> None:
        """Import `path` under the name that a test would use, unless that name is another module's."""
        root = next((root for root in self._project.import_roots if path.is_relative_to(root)), path.parent)
        name = ".".join(path.relative_to(root).with_suffix("").parts)
        top = name.partition(".")[0]
        found = sys.modules[top].__spec__ if top in sys.modules else importlib.util.find_spec(top) if top else None
        place = found and (found.origin or next(iter(found.submodule_search_locations or []), None))
        if "." in name or not place or Path(place).resolve() != path:
            name = f"dagtest_dag_{len(self.records)}_{path.stem.replace('.', '_')}"
        spec = importlib.util.spec_from_file_location(name, path, loader=_Loader(name, str(path), self))
        assert spec
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            self.execute(module, path)
        except BaseException:
            del sys.modules[name]
            raise

    def _run_again(self, record: ModuleRecord) -> None:
        if patched := patch_on_an_object(record):
            raise DagtestError(
                f"{self._project.relative(record.path)} must be parsed again, since a value that it reads at parse "
                f"time has changed, and that would drop the patch of {patched}. Call load_dag with the same "
                "variables and connections first, and patch after it."
            )
        names, patches = vars(record.module), record.patches()
        before = names.copy()
        for name in [name for name in names if name[:2] != "__" and not isinstance(names[name], ModuleType)]:
            del names[name]
        try:
            self.execute(record.module, record.path)
        except BaseException:
            names.clear()
            names.update(before)
            raise
        names.update(patches)


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, modules: ProjectModules) -> None:
        super().__init__(name, path)
        self._modules = modules
        self._alias = False

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType | None:
        """`dags.etl` and `etl` are one module, so that a patch under either name reaches the run."""
        record = self._modules.records.get(Path(self.path))
        self._alias = record is not None and any(each is record.module for each in sys.modules.values())
        return record.module if record and self._alias else None

    def exec_module(self, module: ModuleType) -> None:
        if self._alias:
            module.__spec__ = self._modules.records[Path(self.path)].names["__spec__"]
        else:
            self._modules.rename_if_a_plugin(module, Path(self.path))
            self._modules.execute(module, Path(self.path))
