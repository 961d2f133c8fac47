"""Which tasks, and which ways out of branches and short circuits, the tests really went through."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from dagtest.report.records import Record, shape_of


@dataclass
class Coverage:
    tasks: dict[str, str] = field(default_factory=dict)  # For each task: "ran", "stubbed" or "missed".
    ways: dict[tuple[str, str], bool] = field(default_factory=dict)
    """For each task and way out of it, whether it was taken."""

    def expect(self, shape: Record) -> None:
        for task_id, task in shape["tasks"].items():
            self.tasks.setdefault(task_id, "missed")
            for way in task["ways"]:
                self.ways.setdefault((task_id, way), False)

    def add(self, run: Record) -> None:
        for task_id, task in run["tasks"].items():
            for each in task["instances"] or [task]:
                if each["ran"]:
                    self.tasks[task_id] = "ran"
                    self.ways |= {(task_id, way): True for way in each["ways_taken"] if (task_id, way) in self.ways}
                elif each["stubbed"] and self.tasks[task_id] == "missed":
                    self.tasks[task_id] = "stubbed"

    @property
    def ran(self) -> int:
        return sum(status == "ran" for status in self.tasks.values())

    @property
    def taken(self) -> int:
        return sum(self.ways.values())

    @property
    def missing(self) -> list[str]:
        notes = {"missed": "", "stubbed": " (stubbed)"}
        tasks = [task_id + notes[status] for task_id, status in self.tasks.items() if status in notes]
        return tasks + [f"{task_id} -> {way}" for (task_id, way), taken in self.ways.items() if not taken]


def measure(report: Record) -> dict[str, Coverage]:
    """The coverage of each DAG in the dags folder. A DAG that a test built counts for nothing, whatever its id."""
    dags = {dag_id: Coverage() for dag_id in report["dags"]}
    for dag_id, shape in report["dags"].items():
        dags[dag_id].expect(shape)
    for run in (run for test in report["tests"] for run in test["runs"]):
        if (shape := shape_of(run, report))["file"]:
            dags[run["dag_id"]].expect(shape)
            dags[run["dag_id"]].add(run)
    return dags


def percent(dags: Collection[Coverage]) -> float:
    total = sum(len(dag.tasks) + len(dag.ways) for dag in dags)
    return 100 * sum(dag.ran + dag.taken for dag in dags) / total if total else 100.0


def rows(dags: Mapping[str, Coverage]) -> list[tuple[str, ...]]:
    """A table with a heading, a row for each DAG and a total. Rounding is down, so that 100% means all."""

    def row(name: str, some: Collection[Coverage], missing: list[str]) -> tuple[str, ...]:
        tasks = f"{sum(dag.ran for dag in some)}/{sum(len(dag.tasks) for dag in some)}"
        ways = f"{sum(dag.taken for dag in some)}/{sum(len(dag.ways) for dag in some)}"
        more = f" and {len(missing) - 20} more" if missing[20:] else ""
        return name, tasks, ways, f"{int(percent(some))}%", ", ".join(missing[:20]) + more

    body = [row(dag_id, [dag], dag.missing) for dag_id, dag in dags.items()]
    return [("DAG", "Tasks", "Branches", "Cover", "Missing"), *body, row("TOTAL", dags.values(), [])]


def lines(dags: Mapping[str, Coverage]) -> Iterable[str]:
    table = rows(dags)
    width = max(len(row[0]) for row in table)
    return (f"{name:{width}} {ran:>9} {ways:>9} {cover:>6}  {rest}".rstrip() for name, ran, ways, cover, rest in table)
