"""Makes Airflow's ORM objects of the rows that plain SQL finds."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from sqlalchemy import inspect, select, text
from sqlalchemy.orm import make_transient_to_detached
from sqlalchemy.orm.attributes import set_committed_value

from dagtest.adapter.database import MetadataDatabase
from dagtest.patching import Patch

_BY_HAND = Patch("sqlalchemy.orm.loading:instances", "It prepares each column anew for each query.", is_shortcut=True)
_RUN_OF_TASK = "SELECT * FROM dag_run WHERE dag_id = :dag_id AND run_id = :run_id"


def load(model: Any, session: Any, query: str, **values: Any) -> list[Any]:
    """As `session.scalars` does: an object that the session has already is left as it is."""
    if _BY_HAND.is_wanted:
        cursor = MetadataDatabase.current.own.execute(query, values)
        names = [column[0] for column in cursor.description]
        found = [_object(inspect(model), session, dict(zip(names, row, strict=True))) for row in cursor.fetchall()]
    else:
        found = session.scalars(select(model).from_statement(text(query)), values).all()
    for ti in (each for each in found if model is TaskInstance and "dag_run" not in vars(each)):
        set_committed_value(ti, "dag_run", *load(DagRun, session, _RUN_OF_TASK, dag_id=ti.dag_id, run_id=ti.run_id))
    return found


def _object(mapper: Any, session: Any, row: Mapping[str, Any]) -> Any:
    columns = _columns(mapper, session.bind.dialect)
    key = mapper.identity_key_from_primary_key([columns[each.name][1](row[each.name]) for each in mapper.primary_key])
    if (known := session.identity_map.get(key)) is not None:
        return known
    made = mapper.class_manager.new_instance()
    vars(made).update({attribute: read(row[name]) for name, (attribute, read) in columns.items()})
    make_transient_to_detached(made)
    session.add(made)
    mapper.class_manager.dispatch.load(inspect(made), None)
    return made


@functools.cache
def _columns(mapper: Any, dialect: Any) -> dict[str, tuple[str, Callable[[Any], Any]]]:
    """For each column, its attribute and how its stored value is read."""
    return {
        column.name: (attribute, column.type.dialect_impl(dialect).result_processor(dialect, None) or (lambda v: v))
        for attribute, column in mapper.columns.items()
    }
