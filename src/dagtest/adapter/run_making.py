"""How runs come to be: from the test, from a timetable, from assets, from a backfill and from the Clear button."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

from airflow.utils.session import create_session

from dagtest.adapter.database import MetadataDatabase, read_time, stored_time
from dagtest.adapter.names import is_a
from dagtest.adapter.rows import Rows, hold_dag_models
from dagtest.adapter.tracked import TrackedRun
from dagtest.errors import DagtestError, did_you_mean
from dagtest.results import RunPlan
from dagtest.sandbox.own_work import unguarded
from dagtest.versions import since

DATE = "logical_date" if since(3) else "execution_date"


class RunMaking(Rows, ABC):
    ASSET: str  # This version's word for an asset, as its tables have it.
    EVENT: Any  # Its class for an asset's event.
    job: Any

    def __init__(self, database: MetadataDatabase, led_to: Mapping[int, list[int]]) -> None:
        Rows.__init__(self, database)
        self._led_to = led_to
        self._switched_on: list[str] = []
        self._until = datetime.fromtimestamp(0, UTC)
        self._serialized: dict[str, Any] = {}
        self._asset_queues = [f"{self.ASSET}_dag_run_queue", *["partitioned_asset_key_log"] * since(3, 2)]
        for table in self._asset_queues:
            database.watch(table, "created_at")

    @abstractmethod
    def _load_serialized(self, dag_id: str, session: Any) -> Any: ...

    @abstractmethod
    def _run_options(self, dag: Any, plan: RunPlan) -> dict[str, Any]:
        """For `create_dagrun`."""

    @abstractmethod
    def _start_backfill(self, dag: Any, infos: list[Any], conf: Any) -> None: ...

    @abstractmethod
    def _clear(self, run: TrackedRun, task_ids: list[str] | None) -> None: ...

    def serialized(self, dag_id: str) -> Any:
        """The DAG as the scheduler has it. All its runs share the one object."""
        if dag_id not in self._serialized:
            with create_session() as session:
                self._serialized[dag_id] = self._load_serialized(dag_id, session)
        return self._serialized[dag_id]

    def create_run(self, dag_id: str, plan: RunPlan, conf: Any) -> int:
        dag = self.serialized(dag_id)
        options = self._run_options(dag, plan) | {"data_interval": plan.data_interval, "conf": conf}
        self._remove_same(dag_id, options["run_id"], plan.logical_date)
        with create_session() as session:
            try:
                dag_run = dag.create_dagrun(**options, state="queued", session=session)
            except Exception as error:
                if is_a(error, "ParamValidationError") or str(error).startswith("Invalid input for param"):
                    raise DagtestError(f"The conf does not fit the params of DAG {dag_id!r}. {error}") from None
                raise
            dag_run.state, dag_run.start_date = "running", (now := datetime.now(UTC))
            if plan.kind == "asset":
                with unguarded():  # These events are no effects.
                    session.commit()
                    for asset_id, extra in self._events(dag_id, plan.events or {}):
                        event = self.EVENT(**{f"{self.ASSET}_id": asset_id}, timestamp=now, extra=extra)
                        getattr(dag_run, f"consumed_{self.ASSET}_events").append(event)
                    session.commit()
        return dag_run.id

    def _events(self, dag_id: str, given: Mapping[str, Any]) -> list[tuple[int, Any]]:
        """The given ones. If the schedule needs more, then also an empty one for each other asset."""
        word, label = self.ASSET, "name" if since(3) else "uri"
        assets = self._ask(
            f"SELECT id, uri, {label} FROM {word} JOIN dag_schedule_{word}_reference "
            f"ON id = {word}_id WHERE dag_id = ? ORDER BY id",
            [dag_id],
        ).fetchall()
        # Airflow may add a slash to a URI, or take one off.
        ids = {name.rstrip("/"): asset_id for asset_id, *names in assets for name in names}
        events = []
        for name, extras in given.items():
            if (name := str(getattr(name, "uri", name)).rstrip("/")) not in ids:
                raise DagtestError(
                    f"events names {name!r}, and DAG {dag_id!r} has no such asset. {did_you_mean(name, ids)}"
                )
            events += [(ids[name], extra or {}) for extra in (extras if isinstance(extras, list) else [extras])]
        [condition] = self._ask(f"SELECT {self.ASSET}_expression FROM dag WHERE dag_id = ?", [dag_id]).fetchone()
        met = {uri for asset_id, uri, _ in assets if asset_id in dict(events)}
        if not (met and _is_met(json.loads(condition), met)):
            events += [(asset_id, {}) for asset_id, uri, _ in assets if uri not in met]
        return events

    def _remove_same(self, dag_id: str, run_id: str | None, date: datetime | None) -> None:
        same = f"SELECT id FROM dag_run WHERE dag_id = ? AND (run_id = ? OR {DATE} = ?)"
        for [replaced] in self._ask(same, [dag_id, run_id, date and stored_time(date)]).fetchall():
            self.remove_runs([replaced, *self._led_to.get(replaced, [])])

    def remove_runs(self, run_ids: Iterable[int]) -> None:
        for run_id in run_ids:
            if since(3):
                self._ask("DELETE FROM backfill_dag_run WHERE dag_run_id = ?", [run_id])
            self._ask("DELETE FROM dag_run WHERE id = ?", [run_id])

    def switch_on(self, dag_ids: list[str], until: datetime) -> None:
        self._switched_on, self._until = dag_ids, until

    def start_backfill(self, dag_id: str, first: datetime, last: datetime, conf: Any) -> None:
        dag = self.serialized(dag_id)
        if not (infos := list(dag.iter_dagrun_infos_between(first, last)) if dag.timetable.periodic else []):
            raise DagtestError(
                f"A backfill of DAG {dag_id!r} on {dag.timetable.summary!r} has no run from {first} to {last}."
            )
        for info in infos:
            self._remove_same(dag_id, None, info.logical_date)
        self._start_backfill(dag, infos, conf)

    def clear(self, run: TrackedRun, task_ids: Iterable[str]) -> None:
        run.scheduler_dag = dag = self.serialized(run.dag_id)
        chosen = list(task_ids) and list(
            dag.partial_subset(task_ids, include_downstream=True, include_upstream=False).task_dict
        )
        self._add(run)
        self._clear(run, chosen or None)

    def reopen(self, run: TrackedRun, state: str) -> None:
        run.scheduler_dag = self.serialized(run.dag_id)
        self._ask("UPDATE dag_run SET state = ? WHERE id = ?", [state, run.id])
        self._add(run)

    def has_asset_events(self) -> bool:
        return any([self._touched.pop(table, None) for table in self._asset_queues])  # noqa: C419

    def start_runs(self, now: datetime) -> datetime | None:
        on = self._switched_on if now <= self._until else []
        before = None
        # Each of Airflow's passes makes one run of a DAG at the most.
        while (needs := self._needs_runs(on)) and needs != before:
            before = needs
            with create_session() as session:
                self.job._create_dagruns_for_dags(session, session)
        if queued := {dag_id for [dag_id] in self._ask("SELECT dag_id FROM dag_run WHERE state = 'queued'")}:
            with create_session() as session:
                _held = hold_dag_models(queued, session)
                self.job._start_queued_dagruns(session)
        self.has_asset_events()  # Taking them off the queue is no news.
        coming = "SELECT min(next_dagrun_create_after) FROM dag WHERE next_dagrun_create_after > ? AND NOT is_paused"
        [moment] = self._ask(coming, [stored_time(datetime.now(UTC))]).fetchone() if on else [None]
        return moment and read_time(moment)

    def _needs_runs(self, dag_ids: list[str]) -> list[Any]:
        """What may call for a new run. Only these DAGs fall due, and only until the span's end."""
        events = [row for table in self._asset_queues for row in self._ask(f"SELECT rowid FROM {table}")]
        if not (dag_ids or events):
            return []
        off = "dag_id NOT IN (SELECT value FROM json_each(?)) OR next_dagrun_create_after > ?"
        self._ask(
            f"UPDATE dag SET next_dagrun_create_after = NULL WHERE {off}",
            [json.dumps(dag_ids), stored_time(self._until)],
        )
        due = "SELECT next_dagrun_create_after FROM dag WHERE next_dagrun_create_after <= current_timestamp"
        return [*events, *self._ask(due)]


def _is_met(condition: Any, uris: set[str]) -> bool:
    match condition:
        case {"all": parts}:
            return all(_is_met(part, uris) for part in parts)
        case {"any": parts}:
            return any(_is_met(part, uris) for part in parts)
        case {"asset": {"uri": uri}} | str(uri):
            return uri in uris
    return False
