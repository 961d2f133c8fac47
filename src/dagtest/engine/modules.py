"""The project's own modules. Each file is one module, whoever imports it and under whatever name."""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import datetime
from pathlib import Path
from types import ModuleType
from typing import Any

from dagtest.engine.loaded import Loaded, deep_patch, is_from_a_test, patched_lookups
from dagtest.engine.lookups import Lookups
from dagtest.engine.tracebacks import INSTALLED
from dagtest.engine.versions import moved
from dagtest.errors import DagtestError
from dagtest.imports import closure, stamp
from dagtest.project import Project
from dagtest.results import Request
from dagtest.sandbox.clock import readers_noted
from dagtest.sandbox.environment import reads_noted
from dagtest.sandbox.isolation import SharedData

Guard = Callable[[Path], AbstractContextManager[list[Request]]]

_OUR_PACKAGE = Path(__file__).parents[1]


class Modules:
    """An import hook for the project's files, and the record of what they did."""

    def __init__(self, project: Project, lookups: Lookups, guard: Guard) -> None:
        self.loaded: dict[Path, Loaded] = {}
        self.on_load: Callable[[Loaded], None] | None = None
        self._project, self._lookups, self._guard = project, lookups, guard
        self.moment: datetime | None = None
        """The time that a file sees as it runs. None is the present."""
        self._running: list[Loaded] = []
        self._before_test: dict[Path, Loaded] = {}
        self._at_test_start: set[Path] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        if (
            spec
            and type(spec.loader) is importlib.machinery.SourceFileLoader
            and spec.origin
            and not INSTALLED.search(spec.origin)
            and self.holds(file := Path(spec.origin).resolve())
        ):
            spec.loader = _Loader(name, str(file), self)
        return spec

    def holds(self, file: Path) -> bool:
        inside = any(file.is_relative_to(root) for root in self._project.import_roots)
        foreign = file.is_relative_to(_OUR_PACKAGE) or file.is_relative_to(Path(os.__file__).resolve().parent)
        return inside and not foreign and file.suffix == ".py"

    def is_ours(self, module_name: str | None) -> bool:
        return isinstance(getattr(sys.modules.get(module_name or ""), "__loader__", None), _Loader)

    def current(self, path: Path) -> Loaded:
        """The module in `path`, run again first if what it read or imported has changed."""
        for file in closure(path, self._project.import_roots) if self.loaded else []:
            if (loaded := self.loaded.get(file)) and self.is_stale(loaded):
                self._run_again(loaded)
        if path not in self.loaded:
            self._import(path)
        return self.loaded[path]

    def used_by(self, loaded: Loaded) -> list[Loaded]:
        named = (self.loaded.get(file) for file in closure(loaded.path, self._project.import_roots))
        return [*filter(None, named), *loaded.imported]

    def is_stale(self, loaded: Loaded) -> bool:
        return (
            loaded.requested
            or (loaded.reads_clock and loaded.moment != self.moment and not deep_patch(loaded))
            or loaded.stamp != stamp(loaded.path)
            or any(self.loaded.get(each.path) is not each or each.stamp != stamp(each.path) for each in loaded.imported)
            or any(os.environ.get(name) != value for name, value in loaded.env.items())
            or any(self._lookups.value(lookup) != value for lookup, value in loaded.lookups.items())
            or (bool(loaded.lookups or loaded.mocked_lookups) and loaded.mocked_lookups != patched_lookups())
        )

    def reads_clock(self, path: Path) -> bool:
        return path in self.loaded and any(each.reads_clock for each in self.used_by(self.loaded[path]))

    def begin_test(self) -> None:
        self._before_test, self._at_test_start = {}, set(self.loaded)

    def end_test(self) -> None:
        """No module keeps this test's values or mocks: one that ran again is put back, and a new one is dropped."""
        for path, before in self._before_test.items():
            if self.loaded[path].module is before.module:
                self.loaded[path] = before
                vars(before.module).clear()
                vars(before.module).update(before.names)
        for loaded in [each for path, each in self.loaded.items() if path not in self._at_test_start]:
            if self.is_stale(loaded) or any(map(is_from_a_test, loaded.names.values())):
                self._forget(loaded)

    def forget_all(self) -> None:
        for loaded in list(self.loaded.values()):
            self._forget(loaded)

    def _forget(self, loaded: Loaded) -> None:
        del self.loaded[loaded.path]
        for name in [name for name, module in sys.modules.items() if module is loaded.module]:
            del sys.modules[name]
            package, _, child = name.rpartition(".")
            getattr(sys.modules.get(package), "__dict__", {}).pop(child, None)

    def share(self, loaded: Loaded, data: SharedData) -> None:
        """Add a module's data, but not what a test has put there: the test will want to look at that."""
        if id(names := vars(loaded.module)) not in data.seen:
            data.seen.add(id(names))
            data.add(
                names, (value for name, value in loaded.names.items() if names.get(name) is value and name[:2] != "__")
            )

    def execute(self, module: ModuleType, path: Path) -> None:
        loaded = Loaded(module, path, stamp(path), patched_lookups(), moment=self.moment)
        source = path.read_bytes()
        code = compile(source, path, "exec", dont_inherit=True)  # Bytecode can outlive an edit made in its second.
        deployed = path.is_relative_to(self._project.dags) or path.is_relative_to(self._project.plugins)
        if deployed and "airflow" not in sys.modules and b"airflow" in source:
            moved("DagContext")  # What Airflow reads as it starts is not this file's doing.
        guard = self._guard(path) if deployed and not self._running else nullcontext([])
        self._running.append(loaded)

        def note_reader(name: str) -> None:
            # TimeSensor fixes its day as it is made.
            loaded.reads_clock |= self.is_ours(name) or name.endswith((".sensors.time", ".sensors.time_sensor"))

        clock = readers_noted(self.moment, note_reader) if deployed else nullcontext()
        try:
            with (
                guard as requests,
                clock,
                reads_noted(loaded.env),
                self._lookups.noted(loaded.lookups),
                _dags_noted(loaded),
            ):
                exec(code, vars(module))
        finally:
            self._running.pop()
        loaded.requested = bool(requests)
        loaded.names = vars(module).copy()
        own = [value for value in loaded.names.values() if isinstance(value, type) and self.is_ours(value.__module__)]
        loaded.task_functions = {
            name: each.function for name, each in loaded.names.items() if type(each).__name__ == "_TaskDecorator"
        }
        loaded.classes = {kind: dict(vars(kind)) for kind in own}
        imported = closure(path, self._project.import_roots) if self.loaded else []
        loaded.imported += [self.loaded[file] for file in imported if file in self.loaded and file != path]
        for outer in self._running:
            outer.imported.append(loaded)
        if path in self.loaded:
            self._before_test.setdefault(path, self.loaded[path])
        self.loaded[path] = loaded
        if self.on_load:
            self.on_load(loaded)

    def _import(self, path: Path) -> None:
        """Import `path` under the name that a test would use, unless that name is another module's."""
        root = next((root for root in self._project.import_roots if path.is_relative_to(root)), path.parent)
        name = ".".join(path.relative_to(root).with_suffix("").parts)
        top = name.partition(".")[0]
        found = sys.modules[top].__spec__ if top in sys.modules else importlib.util.find_spec(top) if top else None
        place = found and (found.origin or next(iter(found.submodule_search_locations or []), None))
        if "." in name or not place or Path(place).resolve() != path:
            name = f"dagtest_dag_{len(self.loaded)}_{path.stem.replace('.', '_')}"
        spec = importlib.util.spec_from_file_location(name, path, loader=_Loader(name, str(path), self))
        assert spec
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            self.execute(module, path)
        except BaseException:
            del sys.modules[name]
            raise

    def _run_again(self, loaded: Loaded) -> None:
        if patched := deep_patch(loaded):
            raise DagtestError(
                f"{self._project.relative(loaded.path)} must be parsed again, since a value that it reads at parse "
                f"time has changed, and that would drop the patch of {patched}. Call load_dag with the same "
                "variables and connections first, and patch after it."
            )
        names, patches = vars(loaded.module), loaded.patches()
        before = names.copy()
        for name in [name for name in names if name[:2] != "__" and not isinstance(names[name], ModuleType)]:
            del names[name]
        try:
            self.execute(loaded.module, loaded.path)
        except BaseException:
            names.clear()
            names.update(before)
            raise
        names.update(patches)


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, modules: Modules) -> None:
        super().__init__(name, path)
        self._modules = modules
        self._alias = False

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType | None:
        """`dags.etl` and `etl` are one module, so that a patch under either name reaches the run."""
        loaded = self._modules.loaded.get(Path(self.path))
        self._alias = loaded is not None and sys.modules.get(loaded.module.__name__) is loaded.module
        return loaded.module if loaded and self._alias else None

    def exec_module(self, module: ModuleType) -> None:
        if self._alias:
            module.__spec__ = self._modules.loaded[Path(self.path)].names["__spec__"]
        else:
            self._modules.execute(module, Path(self.path))


@contextmanager
def _dags_noted(loaded: Loaded) -> Iterator[None]:
    """Airflow finds a DAG that is bound to no name only while DagBag imports its file. This does the same."""
    if "airflow" not in sys.modules:
        yield
        return
    context = moved("DagContext")
    outer_name, before = context.current_autoregister_module_name, set(context.autoregistered_dags)
    context.current_autoregister_module_name = loaded.module.__name__
    try:
        yield
    finally:
        found = context.autoregistered_dags - before
        loaded.dags = sorted((dag for dag, _ in found), key=lambda dag: dag.dag_id)
        context.current_autoregister_module_name = outer_name
        context.autoregistered_dags -= found
