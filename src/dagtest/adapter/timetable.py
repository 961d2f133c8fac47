"""When a DAG runs, by Airflow's own timetable."""

import bisect
import itertools
from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta
from typing import Any

from dagtest.adapter.names import is_a
from dagtest.errors import DagtestError
from dagtest.results import Interval, RunPlan, ScheduledRun
from dagtest.versions import since

Moment = str | date
FIXED_DAY = datetime(2025, 1, 1, tzinfo=UTC)
MOST_RUNS = 100_000


def as_moment(value: Moment, option: str) -> Any:
    """An aware datetime. As in Airflow, a time with no zone is in the default one, which is UTC unless set."""
    import pendulum
    from airflow import settings

    try:
        value = datetime.fromisoformat(value.strip()) if isinstance(value, str) else value
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    except (TypeError, ValueError):
        raise DagtestError(f"{option} takes a datetime or ISO text such as 2025-03-01T09:30Z, not {value!r}.") from None
    return pendulum.instance(moment, tz=settings.TIMEZONE).in_timezone("UTC")


def core_timetable(dag: Any) -> Any:
    """The one that the scheduler has. From Airflow 3.2, a DAG file's own only describes it."""
    if not since(3, 2):
        return dag.timetable
    from airflow.serialization.encoders import coerce_to_core_timetable

    return coerce_to_core_timetable(dag.timetable)


def is_on_assets(dag: Any) -> bool:
    return is_a(core_timetable(dag), "AssetTriggeredTimetable", "DatasetTriggeredTimetable")


def schedule(dag: Any, start: Moment, end: Moment) -> list[ScheduledRun]:
    """The scheduled runs whose logical date is from `start` to `end`, both included."""
    first, last = as_moment(start, "start"), as_moment(end, "end")
    infos = itertools.takewhile(lambda info: _date_of(info) <= last, _runs_from(dag, first))
    return [ScheduledRun(i.logical_date, i.data_interval and Interval(*i.data_interval), i.run_after) for i in infos]


def plan_run(
    dag: Any, logical_date: Moment | None, *, manual: bool, now: datetime | None, events: Any = None
) -> RunPlan:
    timetable = core_timetable(dag)
    if events is not None and (manual or not is_on_assets(dag)):
        raise DagtestError(f"events start an asset-triggered run, and this run of DAG {dag.dag_id!r} is not one.")
    asked = None if logical_date is None else as_moment(logical_date, "logical_date")
    on_time = timetable.can_be_scheduled and (not is_on_assets(dag) or hasattr(timetable, "timetable"))
    if on_time and not manual and events is None:
        if (info := next(_runs_from(dag, asked), None)) is None:
            raise DagtestError(
                f"DAG {dag.dag_id!r} has no scheduled run{f' at or after {asked}' if asked else ''}: "
                f"its schedule is {timetable.summary}, from {dag.start_date} to {dag.end_date or 'no end'}. "
                "Give another logical_date, or manual=True."
            )
        keys = ("partition_key", "partition_date") if since(3, 2) else ()
        partition = {name: value for name in keys if (value := getattr(info, name))}
        return RunPlan("scheduled", info.run_after, info.logical_date, info.data_interval, partition)
    moment = asked or as_moment(now or _date_range(dag)[0] or FIXED_DAY, "logical_date")
    if is_on_assets(dag) and not manual:
        date, interval = (None, None) if since(3) else (moment, (moment, moment))
        return RunPlan("asset", moment, date, interval, events=events)
    return RunPlan("manual", moment, moment, timetable.infer_manual_data_interval(run_after=moment))


def after_backfill(dag: Any, last: Any) -> Any:
    """A moment at which every run up to the logical date `last` lies in the past, since a later one is due."""
    from airflow.timetables.base import TimeRestriction

    later = TimeRestriction(last + timedelta(seconds=1), None, catchup=True)
    info = _next_info(core_timetable(dag), None, later)
    return max(last, info.run_after if info else last) + timedelta(seconds=1)


def count_in_span(dag: Any, start: Any, end: Any, most: int) -> int:
    """How many runs fall due up to `end`, if the DAG is switched on at `start`."""
    first, last = _date_range(dag)
    if is_a(timetable := core_timetable(dag), "ContinuousTimetable") or not timetable.can_be_scheduled:
        return 0
    first = (first or start) if dag.catchup else max(first or start, start)
    # The last tick only opens an interval.
    is_cut = is_a(timetable, "_DataIntervalTimetable") and (not last or last >= end)
    return max(0, count_ticks(dag, first, min(last or end, end), most) - is_cut)


def count_ticks(dag: Any, first: Any, last: Any, most: int) -> int:
    """From `first` to `last`. A timetable that must be walked, which is slow, is counted only to just past `most`."""
    from croniter import croniter_range

    timetable = core_timetable(dag)
    timetable = getattr(timetable, "timetable", timetable)
    if last < first or type(step := getattr(timetable, "_delta", None)) is timedelta:
        return 0 if last < first else int((last - first).total_seconds() // step.total_seconds()) + 1  # type: ignore[union-attr]
    if not is_a(timetable, "CronMixin"):
        due = itertools.takewhile(lambda info: _date_of(info) <= last, _runs_from(dag, first))
        return len(list(itertools.islice(due, most + 2)))
    fields, day = timetable._expression.split(), datetime(2000, 1, 1)
    each_day = " ".join([*fields[:2], "* * *", *fields[5:6]])
    times = [tick - day for tick in croniter_range(day, datetime.combine(day, time.max), each_day)]
    first, last = (
        datetime.combine((local := at.astimezone(timetable._timezone)).date(), local.time()) for at in (first, last)
    )
    days = croniter_range(datetime.combine(first, time()), last, " ".join(["0 0", *fields[2:5]]))
    return sum(bisect.bisect_right(times, last - day) - bisect.bisect_left(times, first - day) for day in days)


def _date_range(dag: Any) -> tuple[Any, Any]:
    # A start such as datetime.min stands for "always", and no clock or cron can count from it.
    starts = [each.start_date for each in (dag, *dag.tasks) if each.start_date and each.start_date.year >= 1970]
    ends = [task.end_date for task in dag.tasks]
    end = max(filter(None, [*ends, dag.end_date])) if ends and all(ends) else dag.end_date
    return starts and as_moment(min(starts), "start_date"), end and as_moment(end, "end_date")


def _date_of(info: Any) -> datetime:
    return info.logical_date or info.run_after


def _runs_from(dag: Any, first: Any) -> Iterator[Any]:
    from airflow.timetables.base import TimeRestriction

    timetable = core_timetable(dag)
    start, end = _date_range(dag)
    earliest = start or first or as_moment(FIXED_DAY, "start")
    # A cron schedule can be joined anywhere. Others count from the start, so they are walked from there.
    if first and first > earliest:
        step = getattr(timetable, "_delta", None)
        if is_a(timetable, "CronMixin", "ContinuousTimetable"):
            # Joined right at a change of the clocks, it can miss a tick.
            earliest = max(earliest, first - timedelta(hours=3 * is_a(timetable, "CronMixin")))
        elif type(step) is timedelta:
            earliest += timedelta(seconds=(first - earliest).total_seconds()) // step * step
    restriction, info = TimeRestriction(earliest, end, catchup=True), None
    for _ in range(MOST_RUNS):
        if (info := _next_info(timetable, info, restriction)) is None:
            return
        if not first or _date_of(info) >= first:
            yield info
    raise DagtestError(f"That takes more than {MOST_RUNS:,} runs of DAG {dag.dag_id!r}. Give a shorter span.")


def _next_info(timetable: Any, last: Any, restriction: Any) -> Any:
    if since(3, 2):
        return timetable.next_dagrun_info_v2(last_dagrun_info=last, restriction=restriction)
    return timetable.next_dagrun_info(last_automated_data_interval=last and last.data_interval, restriction=restriction)
