"""Whether two parses of a file gave the same DAGs."""

import json
import os
import re
from datetime import UTC, datetime
from typing import Any

from dagtest.checks.findings import FileResult


def comparable(serialized: dict[str, Any]) -> str:
    """A serialized DAG as JSON, without what differs between any two processes."""
    tasks = {task["task_id"]: task for task in (each.get("__var", each) for each in serialized["tasks"])}
    for task in tasks.values():
        task.pop("start_trigger_args", None)  # Airflow's own time sensors keep today's date there.
    # A form may well offer today's date, so only a param's time of day counts.
    for owner in (serialized, *tasks.values()):
        owner["params"] = re.sub(r"\d{4}-\d\d-\d\d", "", json.dumps(owner.get("params"), default=str))
    whole = {"the order of its tasks": " ".join(tasks), **serialized, "tasks": tasks}
    text = json.dumps(whole, default=str).replace(os.environ["AIRFLOW_HOME"], "")
    text = re.sub(r"\{('[^']*'(?:, '[^']*')+)\}", lambda match: " ".join(sorted(match[1].split(", "))), text)
    return re.sub(r" at 0x[\da-f]+", "", text)


def difference(first: FileResult, second: FileResult) -> list[tuple[str | None, str, str]]:
    """For each DAG that differs: its id, the name of what differs, and how."""
    before, after = first.serialized, second.serialized
    if before.keys() != after.keys():
        failure = "".join(f" {each.cause}" for each in second.findings[:1] if not second.imported)
        return [(None, "", f"the ids of its DAGs: {_short(sorted(before))}, then {_short(sorted(after))}.{failure}")]
    twins = {each.dag_id for each in first.findings if each.name == "duplicate-id"}  # Either may come last.
    changed = (dag_id for dag_id in before if before[dag_id] != after[dag_id] and dag_id not in twins)
    found = ((dag_id, _first(json.loads(before[dag_id]), json.loads(after[dag_id]), [])) for dag_id in changed)
    return [(dag_id, *change) for dag_id, change in found if change]


def _first(a: Any, b: Any, path: list[str]) -> tuple[str, str] | None:
    if isinstance(a, dict) and isinstance(b, dict):
        inner = (_first(a.get(key), b.get(key), path if key[:2] == "__" else [*path, key]) for key in {**a, **b})
        return next(filter(None, inner), None)
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        if all(isinstance(each, str) for each in a + b):  # Airflow sorts these before it compares.
            a, b = sorted(a), sorted(b)
        return next(filter(None, (_first(*pair, path) for pair in zip(a, b, strict=True))), None)
    if json.dumps(a) == json.dumps(b):
        return None
    if path[-1].endswith("_date") and isinstance(a, float) and isinstance(b, float):
        a, b = datetime.fromtimestamp(a, UTC), datetime.fromtimestamp(b, UTC)
    return path[-1], f"{'.'.join(path)}: {_short(a)}, then {_short(b)}."


def _short(value: Any) -> str:
    return text if len(text := str(value)) <= 120 else f"{text[:120]}..."
