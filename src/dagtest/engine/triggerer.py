"""Runs a deferred task's trigger as the triggerer does: from what was stored of it."""

import asyncio
import pkgutil
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dagtest.engine.job import Job
from dagtest.engine.readiness import load_tis
from dagtest.engine.versions import is_airflow_3, moved


def run_trigger(job: Job, submit_event: Callable[[Job, int, Any], None]) -> None:
    """Wait for the trigger's first event and hand it to Airflow."""
    from airflow.models.trigger import Trigger
    from airflow.utils.session import create_session

    instance = job.instance
    assert instance
    with create_session() as session:
        ti = load_tis([instance], session)[instance]
        stored = session.get(Trigger, ti.trigger_id)
    instance.waits_for = f"its trigger {stored.classpath.rpartition('.')[2]}"
    try:
        trigger = _rebuild(stored, ti)
        with job.dag_code():
            event = asyncio.run(_first_event(trigger))
        if event is None:
            raise RuntimeError("The trigger ended without an event.")
        submit_event(job, stored.id, event)
    except Exception as error:
        instance.trigger_error = error
        Trigger.submit_failure(stored.id, exc=error)


def _rebuild(stored: Any, ti: Any) -> Any:
    kwargs = stored.kwargs
    if decode := moved("smart_decode_trigger_kwargs"):
        kwargs = {name: decode(value) for name, value in kwargs.items()}
    trigger = pkgutil.resolve_name(stored.classpath)(**kwargs)
    if is_airflow_3():
        ti.task = None  # Its triggerer has no operator.
    trigger.task_instance, trigger.trigger_id = ti, stored.id
    return trigger


async def _first_event(trigger: Any) -> Any:
    try:
        return await anext(trigger.run(), None)
    finally:
        with suppress(Exception):
            await trigger.cleanup()
