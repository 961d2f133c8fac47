"""Finds and parses DAGs. Airflow's DagBag does the parsing, on the modules that tests import."""

import copy
import importlib.util
import re
import traceback
import weakref
from bdb import BdbQuit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from dagtest.engine import logs
from dagtest.engine.lookups import Lookup, Lookups, Seen, advice_for
from dagtest.engine.modules import Guard, Modules
from dagtest.engine.tracebacks import own_traceback
from dagtest.engine.versions import is_airflow_3, moved
from dagtest.errors import BrokenDag, DagtestError, did_you_mean
from dagtest.imports import closure, stamp
from dagtest.project import Project

_Execute = Callable[[ModuleType], None]
_executor: ContextVar[Callable[[ModuleType, _Execute], None] | None] = ContextVar("executor", default=None)


def divert_dag_bags(guard: Guard) -> None:
    """Mends: DagBag runs each file afresh under a name of its own, so no patch reaches it and no guard holds."""
    real = importlib.util.spec_from_loader

    def spec_from_loader(name: str, loader: Any, **options: Any) -> Any:
        if name.startswith("unusual_prefix_"):
            execute = loader.exec_module

            def guarded(module: ModuleType) -> None:
                with guard(Path(module.__file__ or "")):
                    execute(module)

            ours = _executor.get()
            loader.exec_module = (lambda module: ours(module, guarded)) if ours else guarded
        return real(name, loader, **options)

    importlib.util.spec_from_loader = spec_from_loader


@dataclass
class Parsed:
    path: Path
    dags: list[Any] = field(default_factory=list)
    """Those that Airflow accepts. Two may share an id."""
    error: str | None = None
    exception: BaseException | None = None
    """What the import raised. A DAG that Airflow refuses after the import has only `error`."""
    missing: list[Lookup] = field(default_factory=list)


class Loader:
    def __init__(self, project: Project, modules: Modules, lookups: Lookups) -> None:
        self._project, self._modules, self._lookups = project, modules, lookups
        self._bagged: dict[int, weakref.ref[Any]] = {}
        self._whole: tuple[Any, Any] = (None, None)
        self._failures: dict[Path, Parsed] = {}
        self.homes: dict[str, Path] = {}
        self.parsed: set[Path] = set()

    def files(self) -> list[Path]:
        """The files that Airflow would look at, with `.airflowignore` applied."""
        from airflow.configuration import conf

        syntax = conf.get("core", "dag_ignore_file_syntax")
        if not self._project.dags.is_dir():
            return []
        found = map(Path, moved("find_path_from_directory")(self._project.dags, ".airflowignore", syntax))
        return sorted(path for path in found if path.suffix in (".py", ".zip"))

    def parse(self, path: Path, *, safe_mode: bool | None = None) -> Parsed:
        from airflow.configuration import conf

        if safe_mode is None:
            safe_mode = conf.getboolean("core", "dag_discovery_safe_mode")
        self.parsed.add(path)
        with self._bag() as bag, self._lookups.noted({}) as seen:
            dags = bag.process_file(str(path), only_if_updated=False, safe_mode=safe_mode)
        parsed = self._failures.get(path.resolve()) or Parsed(path, error="\n".join(bag.import_errors.values()) or None)
        if loaded := self._modules.loaded.get(path.resolve()):
            seen = loaded.lookups | seen
        parsed.dags = sorted(dags, key=lambda dag: dag.dag_id)
        parsed.missing = [lookup for lookup, value in seen.items() if value is None]
        return parsed

    def whole_folder(self) -> Any:
        """A DagBag of the dags folder. It is parsed again only when something that it depends on has changed."""
        loaded = self._modules.loaded
        state = [(path, stamp(path)) for path in self.files()]
        if (
            self._whole[0] != (state, [*map(id, loaded.values())])
            or self._whole[1].import_errors
            or any(map(self._modules.is_stale, loaded.values()))
        ):
            with self._bag() as bag:
                bag.collect_dags(only_if_updated=False)
            for name in bag.import_errors:
                if failure := self._failures.get((self._project.dags / name).resolve()):
                    bag.import_errors[name] = failure.error
            self._whole = (state, [*map(id, loaded.values())]), bag
        bag = copy.copy(self._whole[1])
        bag.dags, bag.import_errors = dict(bag.dags), dict(bag.import_errors)
        return bag

    def find(self, dag_id: str) -> Any:
        """The DAG with this id. The likeliest files are parsed first, and no more of them than it takes."""
        known, broken = set(), []
        for path, likely in self._by_likelihood(dag_id):
            parsed = self.parse(path)
            known |= {dag.dag_id for dag in parsed.dags}
            self.homes |= {dag.dag_id: path for dag in parsed.dags}
            if found := [dag for dag in parsed.dags if dag.dag_id == dag_id]:
                return found[-1]
            if parsed.error:
                broken.append((parsed, likely))
        if broken and broken[0][1]:
            raise BrokenDag(f"DAG {dag_id!r} cannot be loaded. {self.describe_failure(broken[0][0])}")
        lines = [
            f"There is no DAG {dag_id!r} in {self._project.relative(self._project.dags)}. {did_you_mean(dag_id, known)}"
        ]
        lines += [f"It may be in a file that does not import. {self.describe_failure(each)}" for each, _ in broken[:3]]
        raise UnknownDag("\n".join(lines))

    def as_of(self, dag: Any, moment: datetime) -> Any:
        """`dag` as a parse at `moment` gives it, which differs only if its file reads the clock."""
        if not self._modules.reads_clock(Path(dag.fileloc).resolve()):
            return dag
        with patch.object(self._modules, "moment", moment):
            return self.find(dag.dag_id)

    def describe_failure(self, parsed: Parsed) -> str:
        return f"{self._project.relative(parsed.path)} does not import:\n{parsed.error}"

    def asset_consumers(self) -> Iterator[Any]:
        for path in self.files():
            sources = (file.read_bytes() for file in closure(path, self._project.import_roots))
            if any(re.search(rb"(?i)asset|dataset|timetable|yaml|json", source) for source in sources):
                yield from self.parse(path).dags

    def _by_likelihood(self, dag_id: str) -> Iterator[tuple[Path, bool]]:
        if (home := self.homes.get(dag_id)) and home.exists():
            yield home, True
        files = [path for path in self.files() if path != home]
        first = [path for path in files if path.stem == dag_id]
        yield from ((path, True) for path in first)
        mention = re.compile(rb"""(["']|def\s+)%b(?![\w.-])""" % re.escape(dag_id.encode()))
        rest = {path: bool(mention.search(path.read_bytes())) for path in files if path not in first}
        yield from sorted(rest.items(), key=lambda item: not item[1])

    @contextmanager
    def _bag(self) -> Iterator[Any]:
        options = {"bundle_path": self._project.dags} if is_airflow_3() else {}
        bag = moved("DagBag")(dag_folder=str(self._project.dags), collect_dags=False, **options)
        token = _executor.set(self._adopt)
        try:
            with logs.captured(), patch.object(bag, "bag_dag", self._once(bag.bag_dag)):
                yield bag
        finally:
            _executor.reset(token)

    def _once(self, bag_dag: Callable[..., None]) -> Callable[..., None]:
        """Cluster policies change a DAG in place, so a DAG that is bagged again must not meet them again."""

        def bag_once(dag: Any, **options: Any) -> None:
            from airflow import settings

            if (seen := self._bagged.get(id(dag))) and seen() is dag:
                with patch.multiple(settings, dag_policy=id, task_policy=id):
                    bag_dag(dag=dag, **options)
            else:
                bag_dag(dag=dag, **options)
                self._bagged[id(dag)] = weakref.ref(dag)

        return bag_once

    def _adopt(self, stand_in: ModuleType, execute: _Execute) -> None:
        """Give DagBag's module the DAGs of the one that tests import."""
        path = Path(stand_in.__file__ or "").resolve()
        self._failures.pop(path, None)
        seen: Seen = {}
        try:
            with self._lookups.noted(seen):
                # A relative import fails under DagBag's name, and must fail here as it does in production.
                if (
                    path.suffix != ".py"
                    or not path.is_file()
                    or path.stem == "__init__"
                    or re.search(rb"(?m)^from \.", path.read_bytes())
                ):
                    execute(stand_in)
                else:
                    loaded = self._modules.current(path)
                    vars(stand_in).update({name: value for name, value in loaded.names.items() if name[:2] != "__"})
                    vars(stand_in).update({f"dag {number}": dag for number, dag in enumerate(loaded.dags)})
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt | BdbQuit):
                raise
            text = str(error) if isinstance(error, DagtestError) else own_traceback(error)
            text = "\n".join([text, *advice_for("".join(traceback.format_exception_only(error)), seen, self._project)])
            self._failures[path] = Parsed(path, error=text, exception=error)
            raise ImportError(text) from None


class UnknownDag(DagtestError):
    pass
