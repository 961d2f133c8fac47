"""The differences between two reports, as indented lines."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from dagtest.report.noise import alike, outline, steady
from dagtest.report.records import Record, shape_of

WIDEST_VALUE = 160
_RUN_FIELDS = ("state", "run_type", "logical_date", "data_interval", "callbacks")
_TASK_FIELDS = ("state", "tries", "stubbed", "output", "xcoms", "rendered", "callbacks")

Runs = tuple[Record, Record]


def differences(a: Record, b: Record) -> list[str]:
    def runs(old: Record, new: Record) -> Iterator[str]:
        if old["shape"] or new["shape"]:
            yield from _shapes(shape_of(old, a), shape_of(new, b))
        yield from _runs(old, new)

    def tests(old: Record, new: Record) -> Iterator[str]:
        yield from _values("outcome", old["outcome"], new["outcome"])
        yield from _pairs("run of", numbered(old["runs"], "dag_id"), numbered(new["runs"], "dag_id"), runs)

    before, after = numbered(a["tests"], "name"), numbered(b["tests"], "name")
    # A test that runs no DAG says nothing about the pipelines by coming or going.
    both = before.keys() & after.keys()
    before, after = ({name: t for name, t in side.items() if t["runs"] or name in both} for side in (before, after))
    return [*_pairs("DAG", a["dags"], b["dags"], _shapes), *_pairs("test", before, after, tests)]


def _pairs(noun: str, a: Record, b: Record, compare: Callable[[Any, Any], Iterable[str]]) -> Iterator[str]:
    for name in {**a, **b}:
        if name not in a or name not in b:
            yield f"{'-' if name in a else '+'} {noun} {name}"
        elif inner := [f"    {line}" for line in compare(a[name], b[name])]:
            yield from (f"~ {noun} {name}", *inner)


def numbered(records: list[Record], key: str) -> dict[str, Record]:
    seen: Counter[str] = Counter()
    by_name = {}
    for record in records:
        seen[name := record[key]] += 1
        by_name[name if seen[name] == 1 else f"{name} ({seen[name]})"] = record
    return by_name


def _shapes(a: Record, b: Record) -> Iterator[str]:
    yield from _values("schedule", a["schedule"], b["schedule"])
    settings = ("operator", "trigger_rule", "mapped")
    yield from _pairs("task", a["tasks"], b["tasks"], partial(_fields, settings, runs=None))
    edges = [{f"{name} -> {to}": 0 for name, t in side["tasks"].items() for to in t["downstream"]} for side in (a, b)]
    yield from _pairs("edge", edges[0], edges[1], lambda *_: ())


def _runs(a: Record, b: Record) -> Iterator[str]:
    # Airflow 3 renamed datasets, which changes nothing that a DAG does.
    old, new = ({**run, "run_type": run["run_type"].replace("dataset", "asset")} for run in (a, b))
    yield from _fields(_RUN_FIELDS, old, new, (a, b))
    yield from _fields({"conf"} & a.keys() & b.keys(), a, b, (a, b))
    yield from _requests(a["requests"], b["requests"], (a, b))
    yield from _effects(a, b, (a, b))
    yield from _pairs("task", a["tasks"], b["tasks"], partial(_tasks, runs=(a, b)))


def _tasks(a: Record, b: Record, runs: Runs) -> Iterator[str]:
    if a["instances"] and b["instances"]:
        yield from _values("state", a["state"], b["state"])
        instances = numbered(a["instances"], "name"), numbered(b["instances"], "name")
        yield from _pairs("instance", instances[0], instances[1], partial(_tasks, runs=runs))
        return
    yield from _fields(_TASK_FIELDS, a, b, runs)
    # Messages and subjects hold durations and Airflow's own wording, so only the kind and the address are compared.
    errors = [task["error"] and task["error"].partition(":")[0] for task in (a, b)]
    yield from _values("error", errors[0], errors[1])
    yield from _values("emails to", [email["to"] for email in a["emails"]], [email["to"] for email in b["emails"]])
    yield from _requests(a["requests"], b["requests"], runs)
    yield from _effects(a, b, runs)


def _requests(a: list[Record], b: list[Record], runs: Runs) -> Iterator[str]:
    """Their order is left out, since threads make it vary. So are their replies, which are no work of the DAG."""
    a, b = ([request | {"reply": None} for request in side] for side in (a, b))
    gone, others = [], defaultdict(list)
    for request in sorted(b, key=steady, reverse=True):
        others[outline(request)].append(request)
    for request in sorted(a, key=steady):
        if (near := others[outline(request)]) and alike(request, near[-1], runs):
            near.pop()
        else:
            gone.append(request)
    new = sorted((request for near in others.values() for request in near), key=steady)
    if len(gone) == len(new):  # Most likely the same requests, with something changed in each.
        for old, fresh in zip(gone, new, strict=True):
            yield from _fields(("method", "url", "body", "status"), old, fresh, runs, f"request {steady(old['url'])} ")
        return
    for sign, some in ("-", gone), ("+", new):
        bodies = ["" if each["body"] is None else f" {_window(steady(each['body']), 0)}" for each in some]
        texts = Counter(f"{each['method']} {steady(each['url'])}{bodies[at]}" for at, each in enumerate(some))
        yield from (f"{sign} request {text}{f' ({n} times)' if n > 1 else ''}" for text, n in texts.items())


def _effects(a: Record, b: Record, runs: Runs) -> Iterator[str]:
    """A file from before there were effects has none to compare. Requests and emails are compared apart."""

    def named(side: Record) -> dict[str, Record]:
        effects = [each for each in side["effects"] if each["service"] not in ("http", "email")]
        return numbered(
            [each | {"name": f"{each['service']} {each['action']} {steady(each['target'])}"} for each in effects],
            "name",
        )

    if "effects" in a and "effects" in b:
        yield from _pairs(
            "effect", named(a), named(b), lambda old, new: _values("detail", old["detail"], new["detail"], runs)
        )


def _fields(names: Iterable[str], a: Record, b: Record, runs: Runs | None, prefix: str = "") -> Iterator[str]:
    for name in names:
        yield from _values(prefix + name, a[name], b[name], runs)


def _values(path: str, a: Any, b: Any, runs: Runs | None = None) -> Iterator[str]:
    if alike(a, b, runs):
        return
    old, new = steady(a), steady(b)
    if isinstance(a, dict) and isinstance(b, dict):
        for key in {**a, **b}:
            inner = f"{path}.{key}" if key.isidentifier() else f"{path}[{steady(key)}]"
            if key in a and key in b:
                yield from _values(inner, a[key], b[key], runs)
            # Operators gain and lose template fields from release to release. One that is not set does nothing.
            elif (value := a.get(key, b.get(key))) or path != "rendered":
                yield f"{'-' if key in a else '+'} {inner}: {_window(steady(value), 0)}"
    elif isinstance(a, list) and isinstance(b, list) and len(a) == len(b) and len(old) > WIDEST_VALUE:
        for index in range(len(a)):
            yield from _values(f"{path}[{index}]", a[index], b[index], runs)
    else:
        first = next((i for i, char in enumerate(old) if char != new[i : i + 1]), len(old))
        start = first - 40 if first > WIDEST_VALUE - 40 else 0
        yield f"~ {path}: {_window(old, start)} -> {_window(new, start)}"


def _window(text: str, start: int) -> str:
    return "..." * bool(start) + text[start : start + WIDEST_VALUE] + "..." * (len(text) > start + WIDEST_VALUE)
