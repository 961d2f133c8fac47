"""Deadline alerts, from Airflow 3.1: the scheduler notes the miss, and a triggerer or a worker calls back."""

import asyncio
import pkgutil
from collections.abc import Callable
from datetime import UTC, datetime
from types import SimpleNamespace
from typing import Any, NamedTuple

import structlog
from airflow.utils.session import create_session
from sqlalchemy import select, text

from dagtest.adapter.names import moved
from dagtest.adapter.tracked import TrackedRun
from dagtest.versions import since

NOT_MISSED = "NOT missed" if since(3, 2) else "callback_state IS NULL"


class Missed(NamedTuple):
    trigger: Any  # The row that a triggerer would get. None for a worker's callback.
    data: dict[str, Any]


def miss(run: TrackedRun) -> list[Missed]:
    from airflow.models.deadline import Deadline

    missed = []
    with create_session() as session:
        due = select(Deadline).where(Deadline.dagrun_id == run.id, Deadline.deadline_time < datetime.now(UTC))
        for deadline in session.scalars(due.where(text(NOT_MISSED))).unique().all():
            deadline.handle_miss(session)
            holder = deadline.callback if since(3, 2) else deadline
            missed.append(Missed(getattr(holder, "trigger", None), getattr(holder, "data", {})))
    return missed


def call_back(missed: Missed, refuse_unimportable: Callable[[Any, str], None]) -> None:
    """Airflow turns the callback's error into text. This raises it."""
    log = structlog.get_logger("airflow.task")
    if stored := missed.trigger:
        kwargs = {name: moved("smart_decode_trigger_kwargs")(value) for name, value in stored.kwargs.items()}
        refuse_unimportable(pkgutil.resolve_name(kwargs["callback_path"]), kwargs["callback_path"])
        outcome = asyncio.run(_last_event(pkgutil.resolve_name(stored.classpath)(**kwargs))).payload
        went_well, error = "success" in outcome.values(), outcome.get("body")
    elif since(3, 3):
        from airflow.sdk.execution_time.callback_supervisor import execute_callback

        path, kwargs = missed.data["path"], missed.data["kwargs"]
        encoding = [missed.data.get("kwargs_encoding")] * since(3, 4)
        went_well, error = execute_callback(path, kwargs, None, None, log, *encoding)
    else:
        from airflow.executors.workloads.callback import execute_callback_workload

        went_well, error = execute_callback_workload(SimpleNamespace(data=missed.data, id=""), log)
    if not went_well:
        raise RuntimeError(error)


async def _last_event(trigger: Any) -> Any:
    return [event async for event in trigger.run()][-1]
