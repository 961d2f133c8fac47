"""What Airflow 2 and 3 have in common. `protocol.AirflowAdapter` says what each method is for."""

import contextlib
import functools
import json
import os
import sys
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from types import ModuleType
from typing import Any

from dagtest.adapter import logs
from dagtest.adapter.dag_test import call_dag_test, catch_dag_test
from dagtest.adapter.database import Content, MetadataDatabase
from dagtest.adapter.lazy_imports import LazyImports
from dagtest.adapter.names import moved, moved_target
from dagtest.adapter.protocol import ImportFile
from dagtest.adapter.tracked import TrackedRun
from dagtest.errors import BrokenDag
from dagtest.fixtures.values import CONNECTION, from_environ
from dagtest.patching import Patch, PatchGroup, mends, remembers, skips, swapped
from dagtest.results import RunPlan
from dagtest.sandbox.process.edge import alarm_kept
from dagtest.services.service import Connection
from dagtest.tracebacks import own_traceback
from dagtest.versions import since

GuardParse = Callable[[Path], AbstractContextManager[Any]]

_MET = "A DAG that is bagged again has met it already."
_NO_POLICIES = PatchGroup(skips(f"airflow.settings:{name}", _MET) for name in ("dag_policy", "task_policy"))
_REGISTRY = moved_target("DagContext.autoregistered_dags")
_ALL_DAGS_MADE = Patch(_REGISTRY, "Airflow 3 drops a DAG that looks like another, unseen.", lambda made, _: made)
_WRITE = "airflow.models.serialized_dag:SerializedDagModel.write_dag"
_SAME_ROWS = Patch(_WRITE, "The next test of the same DAG would get the same rows.", is_shortcut=True)
_CRON_IN_WORDS = remembers("airflow.timetables._cron:ExpressionDescriptor", "Each one reads a file of translations.")


class _MadeDags(list[tuple[Any, Any]]):
    add = list.append


class BaseAdapter(ABC):
    DATE_OPTION: str  # What `dag.test()` calls the logical date.

    def __init__(self, database: MetadataDatabase, guard_parse: GuardParse, dag_test: Callable[..., Any]) -> None:
        self._database, self._guard_parse = database, guard_parse
        self._import_file: ImportFile | None = None
        self._bagged: dict[int, weakref.ref[Any]] = {}
        self._last_stored: tuple[str, Content, Content] = "", {}, {}  # A DAG, and the database before and after.
        LazyImports()
        BaseAdapter._load_file.apply(self)
        catch_dag_test.apply_on_import(dag_test)
        _CRON_IN_WORDS.apply_on_import()

    @mends("importlib.util:spec_from_loader")
    def _load_file(self, make_spec: Callable[..., Any], name: str, loader: Any, **options: Any) -> Any:
        """DagBag runs each file afresh under a name of its own, so no mock would reach it and no guard hold."""
        if name.startswith("unusual_prefix_"):
            execute, ours = loader.exec_module, self._import_file

            def guarded(module: ModuleType) -> None:
                with self._guard_parse(Path(module.__file__ or "")):
                    execute(module)

            loader.exec_module = (lambda module: ours(module, guarded)) if ours else guarded
        return make_spec(name, loader, **options)

    @property
    def is_parsing(self) -> bool:
        return self._import_file is not None

    def start(self) -> None:
        moved("DagContext")

    def files_in(self, folder: Path) -> list[Path]:
        from airflow.configuration import conf

        syntax = conf.get("core", "dag_ignore_file_syntax")
        found = moved("find_path_from_directory")(folder, ".airflowignore", syntax) if folder.is_dir() else []
        return sorted(path for path in map(Path, found) if path.suffix in (".py", ".zip"))

    def might_contain_dag(self, path: Path) -> bool:
        from airflow.configuration import conf
        from airflow.utils.file import might_contain_dag

        options = {"conf": conf} if since(3, 4) else {}
        safe_mode = conf.getboolean("core", "dag_discovery_safe_mode")
        return path.suffix == ".zip" or might_contain_dag(str(path), safe_mode=safe_mode, **options)

    def import_timeout(self, path: Path) -> float:
        from airflow import settings

        return settings.get_dagbag_import_timeout(str(path))

    @contextmanager
    def dag_bag(self, folder: Path, import_file: ImportFile) -> Iterator[Any]:
        options = {"bundle_path": folder} if since(3) else {}
        bag = moved("DagBag")(dag_folder=str(folder), collect_dags=False, **options)
        BaseAdapter._bag_dag.apply(self, to=bag)
        with swapped(self, _import_file=import_file), logs.captured(), alarm_kept():
            yield bag

    @mends(moved_target("DagBag.bag_dag"))
    def _bag_dag(self, bag_dag: Callable[..., None], dag: Any, **options: Any) -> None:
        """Cluster policies change a DAG in place, and a parse is kept, so each DAG must meet them only once."""
        is_known = (seen := self._bagged.get(id(dag))) and seen() is dag
        with _NO_POLICIES.apply() if is_known else contextlib.nullcontext():
            bag_dag(dag=dag, **options)
        self._bagged[id(dag)] = weakref.ref(dag)

    @contextmanager
    def dags_made_by(self, module_name: str) -> Iterator[list[Any]]:
        dags, made = list[Any](), _MadeDags()
        if "airflow" not in sys.modules:
            yield dags
            return
        with swapped(moved("DagContext"), current_autoregister_module_name=module_name), _ALL_DAGS_MADE.apply(made):
            yield dags
        dags += sorted({id(dag): dag for dag, _ in made}.values(), key=lambda dag: dag.dag_id)

    def serialize(self, dag: Any, *, validate: bool) -> dict[str, Any]:
        return self._to_dict(dag)["dag"] if validate else _serializer().serialize_dag(dag)

    def _to_dict(self, dag: Any) -> dict[str, Any]:
        serialized = _serializer().to_dict(dag)
        try:
            json.dumps(serialized, allow_nan=False, default=str, skipkeys=True)
        except ValueError:
            raise ValueError(
                "It holds a float that is NaN or infinite, and PostgreSQL refuses to store those."
            ) from None
        return serialized

    def store_dag(self, dag: Any, *, with_next_run: bool) -> None:
        database = self._database
        try:
            serialized = self._to_dict(dag)
        except Exception as error:
            cause = own_traceback(error)
            raise BrokenDag(f"DAG {dag.dag_id!r} does not serialize, so no scheduler would run it:\n{cause}") from None
        is_first = not database.has("dag")
        key = (repr(serialized), database.content()) if is_first and not with_next_run and _SAME_ROWS.is_open else None
        if key == self._last_stored[:2]:
            database.fill(self._last_stored[2])
            return
        self._write(dag, serialized)
        database.own.execute("UPDATE dag SET is_paused = 0 WHERE dag_id = ?", [dag.dag_id])
        if key:
            self._last_stored = *key, database.content()

    @abstractmethod
    def _write(self, dag: Any, serialized: dict[str, Any]) -> None:
        """As the DAG processor does."""

    def connections(self) -> dict[str, Connection]:
        ask = f"SELECT {', '.join(Connection._fields)} FROM connection"
        rows = self._database.own.execute(ask).fetchall() if self._database.filled else []
        texts = {row[0]: json.dumps(dict(zip(Connection._fields[1:], row[1:], strict=True))) for row in rows}
        texts |= {name.removeprefix(CONNECTION): os.environ[name] for name in os.environ if name.startswith(CONNECTION)}
        found = (_read_connection(name.lower(), from_environ(text)) for name, text in texts.items())
        return {each.conn_id: each for each in found if each}

    def forget_file_systems(self) -> None:
        for name in ("airflow.io.store", "airflow.sdk.io.store"):
            getattr(sys.modules.get(name), "__dict__", {}).get("_STORE_CACHE", {}).clear()
        if fsspec := sys.modules.get("fsspec.spec"):
            kinds = [fsspec.AbstractFileSystem]
            for kind in kinds:
                kinds += kind.__subclasses__()
                kind.clear_instance_cache()
        if memory := sys.modules.get("fsspec.implementations.memory"):
            memory.MemoryFileSystem.store.clear()
            memory.MemoryFileSystem.pseudo_dirs[:] = [""]

    def sample_dag(self) -> Any:
        with moved("DAG")("dagtest_warm_up", start_date=datetime(2025, 1, 1, tzinfo=UTC), schedule="@daily") as dag:
            step = moved("task")(lambda number: number + 1, task_id="step")
            step.expand(number=[step(step(1))])  # Plain tasks would not need Airflow 3's API server.
        return dag

    def through_dag_test(self, dag: Any, plan: RunPlan, options: Any, play: Callable[[], TrackedRun]) -> Any:
        from dagtest.adapter.rows import load_dag_run

        options = {self.DATE_OPTION: plan.logical_date, **options}
        return call_dag_test(dag, options, lambda session: load_dag_run(play(), session))


@functools.lru_cache(maxsize=1024)
def _read_connection(conn_id: str, text: str) -> Connection | None:
    from airflow.models.connection import Connection as Model

    # A task that asks for it gets Airflow's own error.
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        found = Model.from_json(text, conn_id=conn_id) if text.lstrip().startswith("{") else Model(conn_id, uri=text)
        return Connection(*(getattr(found, name) for name in Connection._fields[:-1]), json.loads(found.extra or "{}"))  # type: ignore[call-arg]
    return None


def _serializer() -> Any:
    from airflow.serialization import serialized_objects

    return serialized_objects.DagSerialization if since(3, 2) else serialized_objects.SerializedDAG
