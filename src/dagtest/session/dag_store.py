"""Tells the metadata database of DAGs, as the DAG processor does, but only of those that a test needs."""

from collections import defaultdict
from collections.abc import Container
from contextlib import suppress
from typing import Any

from dagtest.adapter.protocol import AirflowAdapter
from dagtest.adapter.timetable import is_on_assets
from dagtest.adapter.tracked import TrackedRun
from dagtest.errors import BrokenDag, UnknownDag
from dagtest.parsing.parser import DagParser


class DagStore:
    """Lives for one test."""

    def __init__(self, airflow: AirflowAdapter, parser: DagParser) -> None:
        self.dags: dict[str, Any] = {}
        self.led_to: defaultdict[int, list[int]] = defaultdict(list)
        """The runs that each of the test's runs has led to, by DagRun id."""
        self.latest: dict[int, TrackedRun] = {}  # The runs that are in the database, by DagRun id.
        self._airflow, self._parser = airflow, parser
        self._given: set[str] = set()  # Those that the test gave as objects. The others come from their files.
        self.begin_run()

    def begin_run(self) -> None:
        """Each run has its own variables, with which a file may make another DAG."""
        self._current, self._consumers_known = set(self._given), False

    def add(self, *dags: Any, given: Container[str] = (), with_next_run: bool = False) -> None:
        for dag in dags:
            (self._given.add if dag.dag_id in given else self._given.discard)(dag.dag_id)
            self._store(dag, with_next_run)
        if not self._consumers_known and any(task.outlets for dag in dags for task in dag.tasks):
            self._consumers_known = True
            for each in self._parser.asset_consumers():
                if each.dag_id not in self._current and is_on_assets(each):
                    with suppress(BrokenDag):  # No scheduler would run it either, and it is not this test's DAG.
                        self._store(each)

    def is_given(self, dag_id: str) -> bool:
        return dag_id in self._given

    def find(self, dag_id: str) -> Any:
        return self.dags[dag_id] if dag_id in self._current else self._parser.find(dag_id)

    def need(self, dag_id: str) -> None:
        """A task is about to ask for this DAG. If there is none, Airflow says so itself."""
        if dag_id not in self._current:
            with suppress(UnknownDag):
                self.add(self._parser.find(dag_id))

    def _store(self, dag: Any, with_next_run: bool = False) -> None:
        self._airflow.store_dag(dag, with_next_run=with_next_run)
        self.dags[dag.dag_id] = dag
        self._current.add(dag.dag_id)
