"""Makes Airflow's frequent queries cheap. It still writes them, and acts on what they find.

SQLAlchemy takes far longer to build a statement than SQLite takes to answer it.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from datetime import datetime
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from airflow import settings
from sqlalchemy import event, false, literal_column, null, select

from dagtest.adapter.database import MetadataDatabase, stored_time
from dagtest.adapter.loading import load
from dagtest.adapter.serving import is_serving
from dagtest.patching import PatchGroup, Target, speeds_up
from dagtest.versions import UNTESTED, Version, since

QUERIES = PatchGroup()

_RUN, _JOB = "airflow.models.dagrun:DagRun", "airflow.jobs.scheduler_job_runner:SchedulerJobRunner"
_SERIALIZED = "airflow.models.serialized_dag:SerializedDagModel"
_written: dict[tuple[str, str], tuple[str, Any]] = {}
_signature = functools.cache(inspect.signature)


def _between(target: str, first: Version, last: Version = UNTESTED) -> Target:
    return {first: target, last: None}


def _write_once(target: Target, answer: Callable[[list[Any]], Any], *varying: str, unless: str = "") -> None:
    """For a function that comes down to its last query, `unless` that table has rows.

    `answer` is given the query's objects or rows. `varying` are the arguments, or `argument.attribute`, that it only
    compares with columns. Each value of its other arguments gets a query of its own.
    """
    arguments = {path.partition(".")[0] for path in varying}

    def ask(database: MetadataDatabase, real: Any, /, *args: Any, **options: Any) -> Any:
        """It builds the same query each time."""
        call = _signature(real).bind(*args, **options)
        call.apply_defaults()
        given, session = call.arguments, call.arguments["session"]
        is_allowed = getattr(session, "bind", None) is settings.engine and (is_serving() or not database.is_barred())
        if not is_allowed or (unless and database.has(unless)):
            return real(*args, **options)
        given |= {name: list(value) for name, value in given.items() if isinstance(value, Iterator)}
        values = {path.rpartition(".")[2]: attrgetter(path)(SimpleNamespace(**given)) for path in varying}
        values |= {name: stored_time(value) for name, value in values.items() if isinstance(value, datetime)}
        key = real.__qualname__, repr([each for each in given.items() if each[0] not in {"session", *arguments}])
        if key not in _written:
            blanks: dict[str, Any] = {name: literal_column(f":{name}") for name in values}
            given |= {name: blanks.get(name, SimpleNamespace(**blanks)) for name in arguments}
            _written[key] = _last_query(session, lambda: real(*call.args, **call.kwargs))
        query, model = _written[key]
        return answer(
            load(model, session, query, **values) if model else database.own.execute(query, values).fetchall()
        )

    speeds_up(target, QUERIES)(ask)


def _last_query(session: Any, ask: Callable[[], object]) -> tuple[str, Any]:
    """Its SQL, and the class of the objects that it gives, if it gives any. Meanwhile each query finds nothing."""

    def note(call: Any) -> Any:
        made.append(call.statement)
        return call.invoke_statement(select(null()).where(false())).freeze()()

    made: list[Any] = []
    event.listen(session, "do_orm_execute", note)
    try:
        ask()
    finally:
        event.remove(session, "do_orm_execute", note)
    kind = made[-1].column_descriptions[0]["type"]
    return str(made[-1].compile(session.bind, compile_kwargs={"literal_binds": True})), isinstance(kind, type) and kind


class _Scalars(list[Any]):
    all = list.copy


def _first(found: list[Any]) -> Any:
    return next(iter(found), None)


def _value(rows: list[Any]) -> Any:
    return rows[0][0] if rows else None


_DAG, _QUEUE = "airflow.models.dag:", f"{'asset' if since(3) else 'dataset'}_dag_run_queue"
_write_once(_between(f"{_DAG}DagModel.dags_needing_dagruns", (2,)), lambda due: (_Scalars(due), {}), unless=_QUEUE)
_write_once(_between(f"{_RUN}.active_runs_of_dags", (2,)), dict)
_write_once(_between(f"{_RUN}.fetch_task_instances", (2,)), list, "dag_id", "run_id")
_write_once(_between(f"{_RUN}.get_queued_dag_runs_to_set_running", (3,)), _Scalars)
_write_once(_between("airflow.models.dag_version:DagVersion.get_latest_version", (3,)), _first, "dag_id")
_write_once(_between(f"{_SERIALIZED}.get", (3,)), _first, "dag_id")
_in_airflow_2 = functools.partial(_between, first=(2,), last=(3,))
_write_once(_in_airflow_2(f"{_RUN}.next_dagruns_to_examine"), _Scalars)
_write_once(_in_airflow_2(f"{_RUN}.get_previous_dagrun"), _first, "dag_run.dag_id", "dag_run.execution_date")
_write_once(_in_airflow_2(f"{_RUN}.fetch_task_instance"), _first, "dag_id", "dag_run_id", "task_id", "map_index")
_write_once(_in_airflow_2(f"{_DAG}DAG.get_num_active_runs"), _value, "self.dag_id")
_write_once(_in_airflow_2(f"{_SERIALIZED}.get_latest_version_hash"), _value, "dag_id")


@speeds_up(_between(f"{_JOB}._create_dagruns_for_partitioned_asset_dags", (3, 2)), QUERIES)
def _partitioned_runs(database: MetadataDatabase, make: Any, *args: Any, **options: Any) -> Any:
    """Most projects have no partitions."""
    return make(*args, **options) if database.has("asset_partition_dag_run") else set()


@speeds_up(_between(f"{_JOB}._verify_integrity_if_dag_changed", (3,)), QUERIES)
def _follow_changes(database: MetadataDatabase, follow: Any, *args: Any, **options: Any) -> Any:
    """A DAG that has one version has not changed."""
    return not database.has("dag_version WHERE version_number > 1") or follow(*args, **options)


@speeds_up(f"{_RUN}.schedule_tis", QUERIES)
def _schedule(_: MetadataDatabase, schedule: Any, run: Any, schedulable_tis: Any, *args: Any, **options: Any) -> int:
    """It builds its statement also when there is no task."""
    return schedule(run, schedulable_tis, *args, **options) if schedulable_tis else 0
