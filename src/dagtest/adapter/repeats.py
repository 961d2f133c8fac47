"""Answers that Airflow works out again for each task and each run, and that a simulation remembers."""

import os
from typing import Any

from dagtest.patching import PatchGroup, Target, speeds_up

REPEATS = PatchGroup()
Memory = dict[Any, Any]

_SETTINGS: Target = {
    (2,): "airflow.configuration:AirflowConfigParser.get",
    (3, 2): "airflow.sdk.configuration:AirflowSDKConfigParser.get",
}


@speeds_up(_SETTINGS, REPEATS)
def _setting(known: Memory, get: Any, parser: Any, section: str, key: str, *args: Any, **options: Any) -> Any:
    """It looks in seven places. Only the environment and `conf.set` can change what it finds."""
    changeable = os.environ.get(f"AIRFLOW__{section}__{key}".upper()), parser._sections.get(section, {}).get(key)
    if (asked := (id(parser), section, key, changeable, repr((args, options)))) not in known:
        known[asked] = get(parser, section, key, *args, **options)
    return known[asked]


def _tick(known: Memory, find: Any, timetable: Any, current: Any) -> Any:
    """It reads the cron line anew, and is asked about the same moments several times."""
    asked = find, timetable._expression, timetable._timezone, current.isoformat()
    if asked not in known:
        known[asked] = find(timetable, current)
    return known[asked]


for _name in ("_get_next", "_get_prev"):
    speeds_up(f"airflow.timetables._cron:CronMixin.{_name}", REPEATS)(_tick)


@speeds_up({(3,): "structlog._config:BoundLoggerLazyProxy.__getattr__"}, REPEATS)
def _logger(known: Memory, get: Any, proxy: Any, name: str) -> Any:
    """Under pytest, Airflow has each logger made anew for each line."""
    if name not in ("debug", "info"):
        return get(proxy, name)
    if (proxy, name) not in known:
        known[proxy, name] = get(proxy, name)
    return known[proxy, name]
