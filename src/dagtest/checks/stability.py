"""Whether two parses of a file gave the same DAGs."""

import json
import os
import re
from collections.abc import Iterator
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


def difference(first: FileResult, second: FileResult) -> Iterator[tuple[str | None, str, str]]:
    """For each DAG that differs: its id, the name of what differs, and how. A moving date hides nothing else."""
    before, after = first.serialized, second.serialized
    if before.keys() != after.keys():
        failure = "".join(f" {each.cause}" for each in second.findings[:1] if not second.imported)
        yield None, "DAG ids", f"the ids of its DAGs: {_short(sorted(before))}, then {_short(sorted(after))}.{failure}"
        return
    twins = {each.dag_id for each in first.findings if each.name == "duplicate-id"}  # Either may come last.
    for dag_id in (dag_id for dag_id in before if before[dag_id] != after[dag_id] and dag_id not in twins):
        changes = [*_changes(json.loads(before[dag_id]), json.loads(after[dag_id]), [])]
        firsts = {name.endswith("_date"): (dag_id, name, how) for name, how in reversed(changes)}
        yield from firsts.values()


def _changes(a: Any, b: Any, path: list[str]) -> Iterator[tuple[str, str]]:
    if isinstance(a, dict) and isinstance(b, dict):
        for key in {**a, **b}:
            yield from _changes(a.get(key), b.get(key), path if key[:2] == "__" else [*path, key])
    elif isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        if all(isinstance(each, str) for each in a + b):  # Airflow sorts these before it compares.
            a, b = sorted(a), sorted(b)
        for pair in zip(a, b, strict=True):
            yield from _changes(*pair, path)
    elif json.dumps(a) != json.dumps(b):
        if path[-1].endswith("_date") and isinstance(a, float) and isinstance(b, float):
            a, b = datetime.fromtimestamp(a, UTC), datetime.fromtimestamp(b, UTC)
        yield path[-1], f"{'.'.join(path)}: {_short(a)}, then {_short(b)}."


def _short(value: Any) -> str:
    return text if len(text := str(value)) <= 120 else f"{text[:120]}..."
