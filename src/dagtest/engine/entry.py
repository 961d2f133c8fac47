"""The way in: Airflow's own `dag.test()`, corrected where it makes the run and where it drives it."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import datetime
from typing import Any
from unittest.mock import patch

from dagtest.engine.binding import entering
from dagtest.engine.catalog import Catalog
from dagtest.engine.scheduler import Scheduler
from dagtest.engine.scheduler_job import scheduler_dag
from dagtest.engine.script import Script
from dagtest.engine.timetable import Slot
from dagtest.engine.versions import installed, is_a, is_airflow_3, moved
from dagtest.errors import DagtestError
from dagtest.sandbox.database import MemoryDatabase, stored_time


def run_dag_test(
    dag: Any,
    slot: Slot,
    now: datetime,
    script: Script,
    scheduler: Scheduler,
    catalog: Catalog,
    options: Mapping[str, Any],
) -> Any:
    """Gives the finished DagRun."""

    def create_run(*, session: Any, conf: Any, **_: Any) -> Any:
        """Mends: `dag.test()` makes only manual runs, and runs that have no tasks."""
        seen_as = scheduler_dag(scheduler.airflow, dag.dag_id, session)
        dag_run = _create(seen_as, slot, now, conf, session, catalog)
        _refuse_if_empty(dag, dag_run, script, catalog.database)

        def drive(session: Any) -> tuple[list[Any], None]:
            """Mends: its loop runs tasks one by one, and knows no timeout, trigger, or run but this one."""
            del dag_run.update_state
            session.refresh(dag_run)
            session.close()
            scheduler.play(dag_run, seen_as)
            session.close()
            session.add(dag_run)
            session.refresh(dag_run)
            return [], None

        dag_run.update_state = drive
        return dag_run

    with _seams(dag, create_run):
        date_option = "logical_date" if is_airflow_3() else "execution_date"
        return dag.test(**{date_option: slot.logical_date}, **options)


@contextmanager
def _seams(dag: Any, create_run: Callable[..., Any]) -> Iterator[None]:
    home, name = ("dagrun", "get_or_create_dagrun") if installed() >= (3, 1) else ("dag", "_get_or_create_dagrun")
    module = importlib.import_module(f"airflow.models.{home}")
    with ExitStack() as early:  # All is put back as soon as the run is made, since tasks may need it.
        early.callback(entering.reset, entering.set(True))

        def make_run(**given: Any) -> Any:
            early.close()
            return create_run(**given)

        early.enter_context(patch.object(module, name, make_run))
        # Mends: with no logical date it clears every run of the DAG. `_create` removes just the one that is replaced.
        clearer = moved("SerializedDAG") if installed() >= (3, 1) else module.DAG
        early.enter_context(patch.object(clearer, "clear_dags" if is_airflow_3() else "clear", lambda *_, **__: 0))
        if installed() >= (3, 3):  # Mends: it parses and stores the whole dags folder for each run.
            from airflow.dag_processing.bundles.manager import DagBundlesManager

            nothing: dict[str, Any] = dict.fromkeys(("__init__", "sync_bundles_to_db"), lambda *_, **__: None)
            early.enter_context(patch.multiple(DagBundlesManager, get_all_dag_bundles=lambda _: [], **nothing))
        yield


def _create(dag: Any, slot: Slot, now: datetime, conf: Any, session: Any, catalog: Catalog) -> Any:
    from airflow.utils import types

    run_type = types.DagRunType(
        slot.kind if slot.kind != "asset" else "asset_triggered" if is_airflow_3() else "dataset_triggered"
    )
    if is_airflow_3():
        cause = {"scheduled": "timetable", "manual": "ui", "asset": "asset"}[slot.kind]
        options = {
            "logical_date": slot.logical_date,
            "run_after": slot.run_after,
            "triggered_by": types.DagRunTriggeredByType(cause),
        }
        named_for = slot.run_after if installed() >= (3, 2) else slot.logical_date or slot.run_after
        run_id = dag.timetable.generate_run_id(run_type=run_type, run_after=named_for, data_interval=slot.data_interval)
        if slot.logical_date is None:  # Airflow adds a random ending, which would differ from one test run to the next.
            run_id = run_type.generate_run_id(suffix=slot.run_after.isoformat())
    else:
        options = {"execution_date": slot.logical_date, "external_trigger": slot.kind == "manual"}
        run_id = dag.timetable.generate_run_id(
            run_type=run_type, logical_date=slot.logical_date, data_interval=slot.data_interval
        )
    date = slot.logical_date and stored_time(slot.logical_date)
    catalog.remove_run(f"dag_id = ? AND (run_id = ? OR {next(iter(options))} = ?)", [dag.dag_id, run_id, date])
    options |= {"run_id": run_id, "run_type": run_type, "data_interval": slot.data_interval, **(slot.partition or {})}
    try:
        dag_run = dag.create_dagrun(**options, conf=conf, state="running", start_date=now, session=session)
    except Exception as error:
        if is_a(error, "ParamValidationError") or str(error).startswith("Invalid input for param"):
            raise DagtestError(f"The conf does not fit the params of DAG {dag.dag_id!r}. {error}") from None
        raise
    if slot.kind == "asset":
        _add_events(dag_run, now, session, catalog.database)
    session.commit()
    return dag_run


def _add_events(dag_run: Any, now: datetime, session: Any, database: MemoryDatabase) -> None:
    """An asset-triggered run always has events: here, one for each asset that the DAG is scheduled on."""
    word = "asset" if is_airflow_3() else "dataset"
    event = getattr(importlib.import_module(f"airflow.models.{word}"), f"{word.title()}Event")
    scheduled_on = f"SELECT {word}_id FROM dag_schedule_{word}_reference WHERE dag_id = ? ORDER BY 1"
    session.commit()
    for [asset_id] in database.own.execute(scheduled_on, [dag_run.dag_id]).fetchall():
        getattr(dag_run, f"consumed_{word}_events").append(event(**{f"{word}_id": asset_id}, timestamp=now, extra={}))


def _refuse_if_empty(dag: Any, dag_run: Any, script: Script, database: MemoryDatabase) -> None:
    of_run, key = "task_instance WHERE dag_id = ? AND run_id = ?", [dag_run.dag_id, dag_run.run_id]
    task_ids = {task_id for [task_id] in database.own.execute(f"SELECT task_id FROM {of_run}", key)}
    if not task_ids or (script.only and script.only not in task_ids):
        why = f"{dag_run.logical_date} is outside its start_date and end_date" if dag.tasks else "the DAG has none"
        raise DagtestError(f"A run of DAG {dag.dag_id!r} would have no tasks, since {why}.")
    if script.only:
        passed_over = [[*key, task_id] for task_id in task_ids - {script.only, *script.stubs}]
        database.own.executemany(
            "UPDATE task_instance SET state = 'success' WHERE dag_id = ? AND run_id = ? AND task_id = ?", passed_over
        )
