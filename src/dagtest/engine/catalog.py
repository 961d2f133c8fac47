"""Tells the metadata database of DAGs, as the DAG processor does, but only of those that a test needs."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

from dagtest.engine.loader import Loader, UnknownDag
from dagtest.engine.timetable import is_on_assets
from dagtest.engine.tracebacks import own_traceback
from dagtest.engine.versions import is_airflow_3, moved
from dagtest.errors import BrokenDag
from dagtest.sandbox.database import MemoryDatabase

BUNDLE = "dags-folder"


class Catalog:
    """Lives for one test."""

    def __init__(self, loader: Loader, database: MemoryDatabase) -> None:
        self.dags: dict[str, Any] = {}
        self.started_by: defaultdict[int, list[int]] = defaultdict(list)
        """The runs that each of the test's runs has led to, by DagRun id."""
        self._loader, self.database = loader, database
        self._consumers_known = False

    def add(self, dag: Any) -> None:
        self._write(dag)
        if not self._consumers_known and any(task.outlets for task in dag.tasks):
            self._consumers_known = True
            for each in self._loader.asset_consumers():
                if each.dag_id not in self.dags and is_on_assets(each):
                    with suppress(BrokenDag):  # No scheduler would run it either, and it is not this test's DAG.
                        self._write(each)

    def need(self, dag_id: str) -> None:
        """A task is about to ask for this DAG. If there is none, Airflow says so itself."""
        if dag_id not in self.dags:
            try:
                self.add(self._loader.find(dag_id))
            except UnknownDag:
                return

    def remove_run(self, where: str, values: list[Any]) -> None:
        """A run that is replaced takes those that it triggered with it, or their ids would be taken."""
        for [run] in self.database.own.execute(f"SELECT id FROM dag_run WHERE {where}", values).fetchall():
            for each in (run, *self.started_by.pop(run, [])):
                self.database.own.execute("DELETE FROM dag_run WHERE id = ?", [each])

    def _write(self, dag: Any) -> None:
        from airflow.utils.session import create_session

        with create_session() as session:
            (_write_on_3 if is_airflow_3() else _write_on_2)(dag, session)
        self.dags[dag.dag_id] = dag
        self.database.own.execute("UPDATE dag SET is_paused = 0 WHERE dag_id = ?", [dag.dag_id])
        if is_airflow_3() and is_on_assets(dag):  # It takes only events that came after it, in real time.
            for table in ("dag_schedule_asset_reference", "dag_schedule_asset_alias_reference"):
                self.database.own.execute(f"UPDATE {table} SET created_at = '1970-01-01 00:00:00.000000'")


def serializer() -> Any:
    return moved("DagSerialization") or moved("SerializedDAG")


def _refusal(dag: Any, error: Exception) -> BrokenDag:
    return BrokenDag(f"DAG {dag.dag_id!r} does not serialize, so no scheduler would run it:\n{own_traceback(error)}")


def _write_on_2(dag: Any, session: Any) -> None:
    from airflow.models.serialized_dag import SerializedDagModel

    try:
        SerializedDagModel.write_dag(dag, session=session)
    except Exception as error:
        raise _refusal(dag, error) from None
    moved("DAG").bulk_write_to_db([dag], session=session)


def _write_on_3(dag: Any, session: Any) -> None:
    from airflow.models.dagbundle import DagBundleModel
    from airflow.models.serialized_dag import SerializedDagModel
    from airflow.serialization.serialized_objects import LazyDeserializedDAG

    dag.relative_fileloc = dag.relative_fileloc or dag.fileloc  # A DAG built in a test has none.
    try:
        lazy = LazyDeserializedDAG(data=serializer().to_dict(dag))
    except Exception as error:
        raise _refusal(dag, error) from None
    if not session.get(DagBundleModel, BUNDLE):
        session.add(DagBundleModel(name=BUNDLE))
        session.flush()
    moved("SerializedDAG").bulk_write_to_db(BUNDLE, None, [lazy], session=session)
    SerializedDagModel.write_dag(lazy, bundle_name=BUNDLE, session=session)
