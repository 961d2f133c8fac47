"""Finds and parses DAGs. Airflow's DagBag does the parsing, on the modules that tests import."""

import copy
import re
import traceback
from bdb import BdbQuit
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from types import ModuleType
from typing import Any

from dagtest.adapter.lookups import Lookup, Lookups, Seen, advice_for
from dagtest.adapter.protocol import AirflowAdapter
from dagtest.adapter.structure import file_of
from dagtest.errors import BrokenDag, DagtestError, UnknownDag, did_you_mean
from dagtest.imports import closure, stamp
from dagtest.parsing.modules import ProjectModules
from dagtest.patching import swapped
from dagtest.project import Project
from dagtest.sandbox.environment import laid_over
from dagtest.tracebacks import own_traceback

_CONTEXT = "_AIRFLOW_PARSING_CONTEXT"


@dataclass
class ParsedFile:
    path: Path
    dags: list[Any] = field(default_factory=list)  # Those that Airflow accepts. Two may share an id.
    error: str | None = None
    exception: BaseException | None = None
    """What the import raised. A DAG that Airflow refuses after the import has only `error`."""
    missing: list[Lookup] = field(default_factory=list)


class DagParser:
    def __init__(self, project: Project, airflow: AirflowAdapter, modules: ProjectModules, lookups: Lookups) -> None:
        self._project, self._airflow, self._modules, self._lookups = project, airflow, modules, lookups
        self._whole: tuple[Any, Any] = (None, None)
        self._failures: dict[Path, ParsedFile] = {}
        self._file_of: dict[str, Path] = {}
        self._listed: list[Path] = []
        self.parsed: set[Path] = set()

    def files(self) -> list[Path]:
        self._listed = self._airflow.files_in(self._project.dags)
        return self._listed

    def dag_files(self) -> list[Path]:
        """Those that Airflow would import."""
        files = filter(Path.is_file, self.files())  # An editor's lock is a link to nothing.
        return list(filter(self._airflow.might_contain_dag, files))

    def parse(self, path: Path, *, force: bool = False) -> ParsedFile:
        """With `force`, also a file that safe mode passes over."""
        self.parsed.add(path)
        if not (force or (path.is_file() and self._airflow.might_contain_dag(path))):
            return ParsedFile(path)
        with self._airflow.dag_bag(self._project.dags, self._import) as bag, self._lookups.noted({}) as seen:
            dags = bag.process_file(str(path), only_if_updated=False, safe_mode=False)
        error = "\n".join(bag.import_errors.values()) or None
        parsed = self._failures.get(path.resolve()) or ParsedFile(path, error=error)
        if record := self._modules.records.get(path.resolve()):
            seen = record.lookups | seen
        parsed.dags = sorted(dags, key=lambda dag: dag.dag_id)
        parsed.missing = [lookup for lookup, value in seen.items() if value is None]
        self._file_of |= {dag.dag_id: path for dag in dags}
        return parsed

    def whole_folder(self) -> Any:
        """A DagBag of the dags folder. It is parsed again only when something that it depends on has changed."""
        records = self._modules.records
        state = [(path, stamp(path)) for path in self.files()]
        has_changed = self._whole[0] != (state, [*map(id, records.values())])
        if has_changed or self._whole[1].import_errors or any(map(self._modules.is_stale, records.values())):
            with self._airflow.dag_bag(self._project.dags, self._import) as bag:
                bag.collect_dags(only_if_updated=False)
            for name in bag.import_errors:
                if failure := self._failures.get((self._project.dags / name).resolve()):
                    bag.import_errors[name] = failure.error
            self._whole = (state, [*map(id, records.values())]), bag
        bag = copy.copy(self._whole[1])
        bag.dags, bag.import_errors = dict(bag.dags), dict(bag.import_errors)
        return bag

    def find(self, dag_id: str) -> Any:
        """The DAG with this id. The likeliest files are parsed first, and no more of them than it takes."""
        known, broken = set(), []
        for path, likely in self._by_likelihood(dag_id):
            parsed = self.parse(path)
            known |= {dag.dag_id for dag in parsed.dags}
            if found := [dag for dag in parsed.dags if dag.dag_id == dag_id]:
                return found[-1]
            if parsed.error:
                broken.append((parsed, likely))
        if broken and broken[0][1]:
            raise BrokenDag(f"DAG {dag_id!r} cannot be loaded. {self.describe_failure(broken[0][0])}")
        folder = self._project.relative(self._project.dags)
        lines = [f"There is no DAG {dag_id!r} in {folder}. {did_you_mean(dag_id, known)}"]
        lines += [f"It may be in a file that does not import. {self.describe_failure(each)}" for each, _ in broken[:3]]
        raise UnknownDag("\n".join(lines))

    def as_of(self, dag: Any, moment: datetime) -> Any:
        """`dag` as a parse at `moment` gives it, which differs only if its file reads the clock."""
        if not self._modules.reads_clock(file_of(dag)):
            return dag
        with swapped(self._modules, moment=moment):
            return self.find(dag.dag_id)

    def for_worker(self, operator: Any) -> Any:
        """The task as its own worker's parse gives it, which differs only if its file asks what it is parsed for."""
        path, (dag_id, task_id) = file_of(operator.dag), (operator.dag_id, operator.task_id)
        record, context = (
            self._modules.records.get(path),
            {f"{_CONTEXT}_DAG_ID": dag_id, f"{_CONTEXT}_TASK_ID": task_id},
        )
        if not record or context.keys().isdisjoint(record.env):
            return operator
        with laid_over(context), swapped(self._modules, records=self._modules.records.copy()):
            parsed = self.parse(path, force=True)
        for dag in parsed.dags:
            if dag.dag_id == dag_id and task_id in dag.task_dict:
                return dag.task_dict[task_id]
        raise LookupError(
            f"Its worker parses {self._project.relative(path)} with get_parsing_context() set to DAG {dag_id!r} and "
            f"task {task_id!r}, and then the file does not make that task. {parsed.error or ''}"
        )

    def describe_failure(self, parsed: ParsedFile) -> str:
        return f"{self._project.relative(parsed.path)} does not import:\n{parsed.error}"

    def asset_consumers(self) -> Iterator[Any]:
        for path in self.files():
            sources = (file.read_bytes() for file in closure(path, self._project.import_roots))
            if any(re.search(rb"(?i)asset|dataset|timetable|yaml|json", source) for source in sources):
                yield from self.parse(path).dags

    def _by_likelihood(self, dag_id: str) -> Iterator[tuple[Path, bool]]:
        """Each file once. Listing a large folder takes longer than a run, so the last listing is tried first."""
        mention, tried = re.compile(rb"""(["']|def\s+)%b(?![\w.-])""" % re.escape(dag_id.encode())), set[Path]()

        def likely() -> Iterator[Path]:
            yield from filter(None, [self._file_of.get(dag_id)])
            for is_fresh in (False, True):
                files = self.files() if is_fresh else self._listed
                yield from (path for path in files if path.stem == dag_id)
                yield from (path for path in files if path.is_file() and mention.search(path.read_bytes()))

        for path in likely():
            if path not in tried and path.exists():
                tried.add(path)
                yield path, True
        yield from ((path, False) for path in self._listed if path not in tried)

    def _import(self, stand_in: ModuleType, execute: Callable[[ModuleType], None]) -> None:
        """Give DagBag's module the DAGs of the one that tests import."""
        path = Path(stand_in.__file__ or "").resolve()
        self._failures.pop(path, None)
        seen: Seen = {}
        try:
            with self._lookups.noted(seen):
                # A relative import fails under DagBag's name, and must fail here as it does in production.
                is_a_module = path.suffix == ".py" and path.is_file() and path.stem != "__init__"
                if not is_a_module or re.search(rb"(?m)^from \.", path.read_bytes()):
                    execute(stand_in)
                else:
                    record = self._modules.current(path)
                    vars(stand_in).update({name: value for name, value in record.names.items() if name[:2] != "__"})
                    vars(stand_in).update({f"dag {number}": dag for number, dag in enumerate(record.dags)})
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt | BdbQuit):
                raise
            text = str(error) if isinstance(error, DagtestError) else own_traceback(error)
            text = "\n".join([text, *advice_for("".join(traceback.format_exception_only(error)), seen, self._project)])
            self._failures[path] = ParsedFile(path, error=text, exception=error)
            raise ImportError(text) from None
